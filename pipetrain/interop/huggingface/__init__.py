"""Hugging Face models: a folder, or hf://OWNER/NAME."""
