"""This package turns the training text into tokenizers, token ids and a report.

`preparation.py` runs the steps in this order: survey (a first pass over the text), cleaning,
vocabulary, tokenizing, report.
"""
