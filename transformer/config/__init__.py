"""The config schema, and the code that loads a config. This package does not import MindSpore."""
