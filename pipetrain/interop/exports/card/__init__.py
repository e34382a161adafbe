"""The model card of an export: a README.md in the convention of the Hugging Face Hub."""
