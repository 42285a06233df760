"""The `Translator`, which takes text and returns text."""
