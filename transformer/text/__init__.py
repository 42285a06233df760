"""Lines, languages, writing systems and tokenizers. This package does not import MindSpore."""
