"""Hugging Face folders, in and out, with neither PyTorch nor any code from a model's repository."""
