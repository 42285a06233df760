"""This package turns the training text into tokenizers, token ids and a report.

`preparation.py` runs the steps in this order: survey, cleaning, vocabulary, tokenizing, report.
"""
