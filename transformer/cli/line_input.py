"""The input of `translate`, in bounded groups: a file, a part of one, a pipe or a terminal."""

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

_MOST_LINES = 16384
_MOST_CHARACTERS = 2_000_000
_PATIENCE_SECONDS = 0.05  # a writer that pauses for longer may be waiting for the answer


class LineInput:
    """A file is read through once first, so that a fault in it costs no translating."""

    def __init__(self, path: str | None, decoding: TextEncoding, shard: str | None) -> None:
        self._path, self._decoding = None if path in (None, "-") else Path(str(path)), decoding
        self.is_terminal = self._path is None and sys.stdin.isatty()
        self._first, self._stop = 0, sys.maxsize
        self.count: int | None = None  # of the lines to translate, where that is known
        self.total: int | None = None  # with those of the other shards
        part, parts = _parse_shard(shard or "1/1")
        if self._path and (self._path.is_file() or self._path.is_dir() or not self._path.exists()):
            with self._open() as stream:
                total = sum(map(len, self._arriving(stream)))
            self._first, self._stop = (part - 1) * total // parts, part * total // parts
            self.count, self.total = self._stop - self._first, total
        elif shard:
            raise UserError("--shard counts the lines first, so it needs a file as --input.")

    def groups(self, size: int) -> Iterator[tuple[int, list[str]]]:
        """Each group with the number of its first line. A pause in the input ends a group."""
        group: list[str] = []
        read = characters = 0
        with self._open() as stream:
            for lines in self._arriving(stream):
                for line in lines[: self._stop - read]:
                    read += 1
                    if read > self._first:
                        group.append(line)
                        characters += len(line)
                    if len(group) == min(size, _MOST_LINES) or characters > _MOST_CHARACTERS:
                        yield read - len(group) + 1, group
                        group, characters = [], 0
                if read == self._stop:
                    break
                if group and _is_paused(stream):
                    yield read - len(group) + 1, group
                    group, characters = [], 0
        if group:
            yield read - len(group) + 1, group

    def _open(self) -> contextlib.AbstractContextManager[IO[bytes]]:
        return open_input(self._path) if self._path else contextlib.nullcontext(sys.stdin.buffer)

    def _arriving(self, stream: IO[bytes]) -> Iterator[list[str]]:
        origin = os.fspath(self._path or "standard input")
        return iter_stream_line_groups(stream, origin, self._decoding)


def _parse_shard(shard: str) -> tuple[int, int]:
    match = re.fullmatch("([0-9]{1,9})/([0-9]{1,9})", shard)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UserError(f"--shard should be I/N with I from 1 to N, such as 1/8, not {shard!r}.")
    return int(match[1]), int(match[2])


def _is_paused(stream: IO[bytes]) -> bool:
    try:
        return not select.select([stream], [], [], _PATIENCE_SECONDS)[0]
    except (OSError, ValueError):  # not a file of the system's
        return False
