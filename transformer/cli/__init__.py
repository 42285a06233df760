"""The `mindseq` command line. `commands/` has the commands, and the other modules support them."""
