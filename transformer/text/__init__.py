"""Lines, languages, scripts and tokenizers. This package does not import MindSpore."""
