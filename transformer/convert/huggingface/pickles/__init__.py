"""Reads the tensors in PyTorch's pickled files, without PyTorch and without Python's unpickler."""
