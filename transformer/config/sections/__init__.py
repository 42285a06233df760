"""The sections of the config schema. The comment on each field is its entry in the reference."""
