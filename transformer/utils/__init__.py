"""Plumbing that every part uses: errors, files, text input, progress bars and downloads."""
