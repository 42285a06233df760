"""Keeping line N of one text with line N of another."""

from __future__ import annotations

import array
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from transformer.text.line_shift import find_shift
from transformer.utils.errors import UserError
from transformer.utils.text_files import TextEncoding, iter_lines

_LINE_BREAK = re.compile("\r\n|[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")

# White space, control characters, and Unicode's Default_Ignorable_Code_Point, such as U+200B.
_INVISIBLE = re.compile(
    r"[\s\x00-\x1f\x7f-\x9f\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f"
    r"\u202a-\u202e\u2060-\u206f\u3164\ufe00-\ufe0f\ufeff\uffa0\ufff0-\ufff8"
    r"\U0001bca0-\U0001bca3\U0001d173-\U0001d17a\U000e0000-\U000e0fff]*"
)


def is_blank(text: str) -> bool:
    """Whether `text` has no visible character."""
    return _INVISIBLE.fullmatch(text) is not None


def without_line_end(text: str) -> str:
    """Remove what `open` leaves on a line and `iter_lines` does not: its end, a byte order mark."""
    return text.rstrip("\r\n").removeprefix("\ufeff")


def iter_parallel(
    files: Sequence[Path], decodings: Sequence[TextEncoding], warn: Callable[[str], None]
) -> Iterator[tuple[str, ...]]:
    """Line N of every file together. Unequal lengths are an error, blank lines at the end aside."""
    lengths = [array.array("i") for _ in files]  # of each line, and 0 for a blank one
    readers = [
        _measured(iter_lines(file, decoding), own)
        for file, decoding, own in zip(files, decodings, lengths)
    ]
    for lines in itertools.zip_longest(*readers):
        if None not in lines:
            yield lines
    counts = [_count_without_blank_end(own) for own in lengths]
    for file, count, own in zip(files[1:], counts[1:], lengths[1:]):
        if count == counts[0]:
            continue
        if len(own) == len(lengths[0]):  # the last pair may have an empty side
            short, long = (file, files[0]) if count < counts[0] else (files[0], file)
            warn(
                f"{short} is blank from line {min(count, counts[0]) + 1} on, and {long} is not. "
                "If a line is missing further up, the two are shifted."
            )
            continue
        shift = find_shift(lengths[0], own)
        where = "" if shift is None else f" Their lengths stop agreeing near line {shift + 1}."
        raise UserError(
            f"{files[0]} has {counts[0]} lines but {file} has {count}. Line N of one must be "
            f"the translation of line N of the other.{where}"
        )


def _measured(lines: Iterator[str], lengths: array.array[int]) -> Iterator[str]:
    for line in lines:
        lengths.append(0 if is_blank(line) else len(line))
        yield line


def _count_without_blank_end(lengths: Sequence[int]) -> int:
    return next((at for at in range(len(lengths), 0, -1) if lengths[at - 1]), 0)


def replace_line_breaks(text: str) -> str:
    """`text` with a space for everything that some reader takes for a line break."""
    return _LINE_BREAK.sub(" ", text)
