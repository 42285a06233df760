"""Preparing a corpus: surveying, cleaning and tokenizing it, and reporting on it."""
