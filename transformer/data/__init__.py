"""This package reads corpora, prepares them for training, and packs them into batches.

It works with NumPy arrays, and does not import MindSpore in the calling process.
"""
