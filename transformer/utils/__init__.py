"""Helpers that the whole package uses: errors, files, text input, progress bars and downloads."""
