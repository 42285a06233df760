"""Start the ranks of a job with `msrun`, and supervise them.

This package does not import MindSpore.
"""
