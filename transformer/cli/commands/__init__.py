"""One module for each `mindseq` command."""
