"""Parts that pass metrics on to other tools."""
