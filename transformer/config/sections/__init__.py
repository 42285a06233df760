"""The sections of the config schema.

`scripts/config_reference.py` copies the docstring of each section and the comment on each field
into `docs/reference.md`, so both are written for users.
"""
