"""A reader for each corpus format. Each yields records: a line number, and that line's texts."""
