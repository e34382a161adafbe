"""Reading Hugging Face models, from a folder or from hf://OWNER/NAME."""
