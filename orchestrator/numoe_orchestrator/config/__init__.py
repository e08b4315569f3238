"""The files that users write, and the Hugging Face hub."""
