"""Reading text in bounded memory so that line N is line N, however the file was saved."""

from __future__ import annotations

import codecs
import contextlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from transformer.utils.compression import iter_bytes
from transformer.utils.errors import UserError

MAX_LINE_LENGTH = 1_000_000  # characters
BAD_BYTES = "\udc80"  # stands for what did not decode: no valid text holds a lone surrogate

# UTF-32's marks come first, as one of them starts with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}


def _mark_bad_bytes(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    # A broken character of GBK must not take the line end after it along.
    return BAD_BYTES, error.end if error.encoding.startswith("utf") else error.start + 1


codecs.register_error("mindseq-mark", _mark_bad_bytes)


class TextEncoding(NamedTuple):
    """How bytes become text. A byte order mark goes before `encoding`."""

    encoding: str = "utf-8"
    advice: str = "Save the file as UTF-8."  # ends the message about bytes that do not decode
    marks_bad_bytes: bool = False  # with BAD_BYTES, in place of that message

    def refusal(self, origin: object, line: int) -> UserError:
        return UserError(
            f"{origin}, line {line}: not {self.encoding.upper()} text, or a NUL. {self.advice}"
        )


UTF_8 = TextEncoding()


def check_encoding(name: str) -> str:
    try:
        b"a".decode(name, "mindseq-mark")
    except (LookupError, ValueError):
        raise ValueError("should be an encoding such as utf-8, gb18030, big5 or cp1252") from None
    return name


@contextlib.contextmanager
def open_input(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as stream:
            yield stream
    except FileNotFoundError:
        raise UserError(f"{path} does not exist. Check the path.") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Name a readable file.") from error


def iter_lines(path: Path, decoding: TextEncoding = UTF_8) -> Iterator[str]:
    """The lines of a plain or compressed file, without their endings."""
    return itertools.chain.from_iterable(iter_line_groups(path, decoding))


def read_text(path: Path, limit: int = 50_000_000) -> str:
    """All of a file that should be small: at most `limit` characters."""
    lines, size = [], 0
    for line in iter_lines(path):
        lines.append(line)
        size += len(line) + 1
        if size > limit:
            raise UserError(
                f"{path} is over the limit of {limit:,} characters. Is it the right file?"
            )
    return "\n".join(lines)


def seems_to_be_utf_8_instead(path: Path, decoding: TextEncoding) -> bool:
    """A legacy encoding takes most UTF-8 without a fault, and makes nonsense of it."""
    if codecs.lookup(decoding.encoding).name.startswith("utf") or not path.is_file():
        return False
    with open_input(path) as stream:
        head = next(iter_bytes(stream, str(path)), b"")
    text = codecs.getincrementaldecoder("utf-8")("mindseq-mark").decode(head)
    return not (text.isascii() or BAD_BYTES in text or text.startswith("\ufeff"))


def iter_line_groups(path: Path, decoding: TextEncoding = UTF_8) -> Iterator[list[str]]:
    with open_input(path) as stream:
        yield from iter_stream_line_groups(stream, str(path), decoding)


def iter_stream_line_groups(
    stream: IO[bytes], origin: str, decoding: TextEncoding = UTF_8
) -> Iterator[list[str]]:
    """The lines that have come so far, again and again.

    Only `\\n` ends a line, or `\\r` in a text with no `\\n` at all.
    """
    done = 0
    for text, ending in _whole_lines(iter_text(iter_bytes(stream, origin), decoding.encoding)):
        lines = text.split(ending)
        if "\r" in text or "\ufeff" in text:  # a mark on any line, since files get concatenated
            lines = [line.rstrip("\r").removeprefix("\ufeff") for line in lines]
        if BAD_BYTES in text and not decoding.marks_bad_bytes:
            at = next(at for at, line in enumerate(lines) if BAD_BYTES in line)
            raise decoding.refusal(origin, done + at + 1)
        if len(text) > MAX_LINE_LENGTH:
            for number, line in enumerate(lines, start=done + 1):
                if len(line) > MAX_LINE_LENGTH:
                    raise UserError(
                        f"{origin}, line {number}: over the limit of {MAX_LINE_LENGTH:,} "
                        "characters. Split the text into sentences, one a line."
                    )
        done += len(lines)
        yield lines


def iter_text(blocks: Iterator[bytes], encoding: str) -> Iterator[str]:
    """Decode `blocks`, with BAD_BYTES for what is not text."""
    head = b""
    while any(mark.startswith(head) for mark in _BYTE_ORDER_MARKS) and (more := next(blocks, b"")):
        head += more
    encoding = codecs.lookup(encoding).name
    if encoding in ("utf-16", "utf-32"):  # with no mark, as Windows writes them
        encoding += "-le"
    encoding = next(
        (to for mark, to in _BYTE_ORDER_MARKS.items() if head.startswith(mark)), encoding
    )
    decoder = codecs.getincrementaldecoder(encoding)("mindseq-mark")
    for block in itertools.chain([head], blocks):
        yield decoder.decode(block).replace("\0", BAD_BYTES)
    # All that is pending: a decoder hands back one broken character a call.
    while rest := decoder.decode(b"", final=True):
        yield rest


def _whole_lines(texts: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Runs of whole lines, each with the ending between them. An overlong line ends the runs."""
    rest, ending, has_newline = "", "\n", False
    for text in texts:
        rest += text
        if "\n" in text:
            if ending == "\r":  # so all before it was one line
                yield " " * (MAX_LINE_LENGTH + 1), ending
            has_newline = True
        elif not has_newline and len(rest) > MAX_LINE_LENGTH + 1:
            ending = "\r"
        if ending in rest:
            whole, _, rest = rest.rpartition(ending)
            yield whole, ending
        if len(rest) > MAX_LINE_LENGTH + 2:  # with room for a mark and a carriage return
            yield rest.replace("\r", " "), ending
    if rest not in ("", "\ufeff"):
        yield (rest, "\n") if has_newline else (rest.removesuffix("\r"), "\r")
