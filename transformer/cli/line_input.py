"""Reads the input of `translate` in groups of lines, from a file, a shard, a pipe or a terminal."""

from __future__ import annotations

import contextlib
import os
import re
import select
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from transformer.utils.errors import UserError
from transformer.utils.text_files import TextEncoding, iter_stream_line_groups, open_input

_MAX_GROUP_LINES = 16384
_MAX_GROUP_CHARACTERS = 2_000_000
_PAUSE_SECONDS = 0.05  # A writer that pauses for longer may be waiting for the translation.


class LineInput:
    """The lines that `translate` reads.

    A file is read once in advance, so that an error in it is reported before translation starts.
    """

    def __init__(self, path: str | None, encoding: TextEncoding, shard: str | None) -> None:
        self._path = None if path in (None, "-") else Path(str(path))
        self._encoding = encoding
        self.is_terminal = self._path is None and sys.stdin.isatty()
        # Only the lines with an index in range(start, stop) are translated.
        self._start, self._stop = 0, sys.maxsize
        # These counts are None for a pipe or a terminal.
        self.shard_line_count: int | None = None
        self.total_line_count: int | None = None
        shard_number, shard_count = _parse_shard(shard or "1/1")
        # A folder or a missing path is also opened here, so that its error is raised early.
        if self._path and (self._path.is_file() or self._path.is_dir() or not self._path.exists()):
            with self._open() as stream:
                total = sum(map(len, self._read_available_lines(stream)))
            self._start = (shard_number - 1) * total // shard_count
            self._stop = shard_number * total // shard_count
            self.shard_line_count = self._stop - self._start
            self.total_line_count = total
        elif shard:
            raise UserError("--shard counts the lines first, so it needs a file as --input.")

    def groups(self, size: int) -> Iterator[tuple[int, list[str]]]:
        """Yield (number of the first line, lines) for each group of at most `size` lines.

        A group also ends when the input pauses.
        """
        max_lines = min(size, _MAX_GROUP_LINES)
        group: list[str] = []
        lines_read = characters = 0
        with self._open() as stream:
            for lines in self._read_available_lines(stream):
                for line in lines[: self._stop - lines_read]:
                    lines_read += 1
                    if lines_read > self._start:
                        group.append(line)
                        characters += len(line)
                    if len(group) == max_lines or characters > _MAX_GROUP_CHARACTERS:
                        yield lines_read - len(group) + 1, group
                        group, characters = [], 0
                if lines_read == self._stop:
                    break
                if group and _is_paused(stream):
                    yield lines_read - len(group) + 1, group
                    group, characters = [], 0
        if group:
            yield lines_read - len(group) + 1, group

    def _open(self) -> contextlib.AbstractContextManager[IO[bytes]]:
        return open_input(self._path) if self._path else contextlib.nullcontext(sys.stdin.buffer)

    def _read_available_lines(self, stream: IO[bytes]) -> Iterator[list[str]]:
        origin = os.fspath(self._path or "standard input")
        return iter_stream_line_groups(stream, origin, self._encoding)


def _parse_shard(shard: str) -> tuple[int, int]:
    """Return I and N from the text "I/N"."""
    match = re.fullmatch("([0-9]{1,9})/([0-9]{1,9})", shard)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UserError(f"--shard should be I/N with I from 1 to N, such as 1/8, not {shard!r}.")
    return int(match[1]), int(match[2])


def _is_paused(stream: IO[bytes]) -> bool:
    """Return whether no more input arrives within `_PAUSE_SECONDS`."""
    try:
        readable, _, _ = select.select([stream], [], [], _PAUSE_SECONDS)
    except (OSError, ValueError):  # The stream has no file descriptor.
        return False
    return not readable
