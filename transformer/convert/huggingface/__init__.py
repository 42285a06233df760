"""Reads and writes Hugging Face folders, without PyTorch and without running a model's code.

Everything that depends on the model family, such as T5 or BART, is in `families/`.
"""
