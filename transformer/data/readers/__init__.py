"""This package has a reader for each corpus format.

A reader yields records. A record is a line number and the texts on that line.
"""
