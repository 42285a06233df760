"""Where a command's result goes."""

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
    """Standard output, or a file that appears only once it is whole."""
    if path in (None, "-", "/dev/stdout"):
        with explain_write_errors(Path("standard output")):
            yield sys.stdout.buffer
            sys.stdout.buffer.flush()
        return
    path = os.path.expanduser(str(path))
    for one in inputs:
        if one and os.path.isfile(one) and os.path.isfile(path) and os.path.samefile(one, path):
            raise UserError(f"--output {path} is also an input. Choose another file.")
    with atomic_file(Path(path)) as stream:
        yield stream
