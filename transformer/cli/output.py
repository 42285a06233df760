"""Opens the file or stream that a command writes its result to."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from transformer.utils.errors import UserError
from transformer.utils.files import atomic_file, explain_write_errors


@contextlib.contextmanager
def open_output(path: str | None, *inputs: str | os.PathLike[str] | None) -> Iterator[IO[bytes]]:
    """Open standard output, or a file that appears only after it is completely written.

    Raise a UserError if the file is one of the command's `inputs`.
    """
    if path in (None, "-", "/dev/stdout"):
        with explain_write_errors(Path("standard output")):
            yield sys.stdout.buffer
            sys.stdout.buffer.flush()
        return
    path = os.path.expanduser(str(path))
    input_files = [file for file in inputs if file and os.path.isfile(file)]
    for input_file in input_files:
        if os.path.isfile(path) and os.path.samefile(input_file, path):
            raise UserError(f"--output {path} is also an input. Choose another file.")
    with atomic_file(Path(path)) as stream:
        yield stream
