"""The tokenizers, with one module for each kind."""
