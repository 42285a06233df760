"""Undoing gzip, bzip2, xz and zstd. They are told by a file's first bytes, not by its name."""

from __future__ import annotations

import importlib
import io
from collections.abc import Iterator
from typing import IO, Any

from transformer.utils.errors import UserError
from transformer.utils.extras import import_extra

SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")

_BLOCK = 1 << 16
_FORMAT_OF_MAGIC = {
    b"\x1f\x8b": "gzip",
    # "BZh" alone could be text. The block size follows, then a block's mark or the end's.
    **{b"BZh%d%s" % (size, mark): "bzip2" for size in range(10) for mark in (b"1AY&", b"\x17rE8")},
    b"\xfd7zXZ\0": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x50\x2a\x4d\x18": "zstd",  # the skippable frame that pzstd starts with
    b"PK\x03\x04": "zip",
}


def iter_bytes(stream: IO[bytes], origin: str) -> Iterator[bytes]:
    """The plain content in blocks, each as soon as it has come: a pipe is never waited on idly."""
    read = getattr(stream, "read1", stream.read)
    head = b""
    while any(magic.startswith(head) for magic in _FORMAT_OF_MAGIC) and (more := read(_BLOCK)):
        head += more
    kind = next((name for magic, name in _FORMAT_OF_MAGIC.items() if head.startswith(magic)), None)
    if kind is None:
        while head:
            yield head
            head = read(_BLOCK)
        return
    if kind == "zip":
        raise UserError(
            f"{origin} is a ZIP archive or a workbook. Unpack it, or save the sheet as CSV."
        )
    if kind == "zstd":
        module = import_extra("backports.zstd", "zstd", f"reading {origin}")
    else:
        module = importlib.import_module({"bzip2": "bz2", "xz": "lzma"}.get(kind, kind))
    try:
        with module.open(_Rejoined(head, read), "rb") as plain:
            while block := plain.read1(_BLOCK):
                yield block
    except Exception as error:  # each library has errors of its own
        if isinstance(error, OSError) and error.errno:
            raise
        raise UserError(
            f"{origin}: the {kind} data is damaged ({error}). Fetch it again."
        ) from error


class _Rejoined(io.RawIOBase):
    """A stream with the bytes that were read from it put back; a pipe cannot seek."""

    def __init__(self, head: bytes, read_more: Any) -> None:
        self._head, self._read_more = head, read_more

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self._head[: len(buffer)] or self._read_more(len(buffer))
        self._head = self._head[len(buffer) :]
        buffer[: len(block)] = block
        return len(block)
