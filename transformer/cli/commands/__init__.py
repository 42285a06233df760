"""Each `mindseq` command has a module here.

A module defines `add_arguments(parser)` and `run(options)`. `run` may return an exit status and a
message. If it returns None, the command has succeeded.
"""
