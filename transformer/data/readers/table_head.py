"""Where a table's data starts, below any title and header, and which columns hold the texts."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from transformer.data.readers.request import (
    SOURCE_NAMES,
    TARGET_NAMES,
    Request,
    is_counter,
    plain_name,
)
from transformer.errors import UserError
from transformer.text.languages import language_of

Row = tuple[int, list[str]]  # the line that it starts on, and its cells

_MOST_TITLE_ROWS = 20
_WORD = "|".join([*SOURCE_NAMES, *TARGET_NAMES, "text", "sentence", "segment", "language"])
_LABEL = re.compile(rf"({_WORD})( ({_WORD}))? ?[0-9]?")


class Layout(NamedTuple):
    first_line: int
    columns: list[int]
    width: int


def filled(cells: Sequence[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def find_layout(path: Path, head: list[Row], request: Request) -> Layout:
    corpus = request.corpus
    is_named = any(isinstance(column, str) for column in corpus.columns or ())
    rows = [(line, cells) for line, cells in head if filled(cells)]
    wide = [(line, cells) for line, cells in rows if len(filled(cells)) > 1]
    if not wide:  # no pair in sight: the reader finds out why
        return Layout(1, list(range(len(corpus.columns or "st"))), 2)
    header = None if corpus.header is False else _find_header(rows, request, is_named)
    if header is None and corpus.header is True:
        header = wide[0]
    if header is None:
        if is_named:
            raise request.cannot_choose(f"{path}, line {wide[0][0]}", wide[0][1], "columns")
        # A line without the delimiter, above all pairs, is a title. In TSV only `#` or a blank
        # line after it shows that, as there it may as well be a pair that has lost its tab.
        above = [(line, cells) for line, cells in head if line < wide[0][0]]
        is_set_off = corpus.format == "csv" or (above and not filled(above[-1][1]))
        titles = [
            line
            for line, cells in above
            if cells[:1] == ["sep="]
            or (len(cells) == len(filled(cells)) == 1 and (is_set_off or cells[0].startswith("#")))
        ]
        width = Counter(len(cells) for _, cells in wide).most_common(1)[0][0]
        first_line, names = max(titles, default=0) + 1, [""] * width
    else:
        first_line, names = header[0] + 1, header[1]
    is_certain = is_named or (header == wide[0] and request.choose(names))
    if first_line > 1 and corpus.header == "auto" and not is_certain:
        skipped = "line 1 is" if first_line == 2 else f"lines 1 to {first_line - 1} are"
        request.warn(
            f"{path}: {skipped} taken for a title or header. Set {request.prefix}header to true "
            "or false to settle it."
        )
    return Layout(first_line, _columns(path, names, header is not None, request), len(names))


def _find_header(rows: list[Row], request: Request, is_named: bool) -> Row | None:
    """A row of column names. Below a row that could be a pair, it must be an unmistakable one."""
    could_be_pairs = 0
    for line, cells in rows[:_MOST_TITLE_ROWS]:
        labels = [cell for cell in cells if _LABEL.fullmatch(plain_name(cell))]
        # Not one language twice, as in the pair "English, Englisch".
        languages = {language_of(cell) for cell in cells} - {None}
        is_sure = len(set(labels)) > 1 or (
            len(languages) > 1
            and all(cell.strip().islower() for cell in cells if language_of(cell))
        )
        if is_named:
            is_header = request.choose(cells) is not None
        else:
            is_header = is_sure if could_be_pairs else len(labels) + len(languages) > 1
        if is_header:
            return line, cells
        could_be_pairs += len(filled(cells)) > 1
        if could_be_pairs > 3 and not is_named:
            break
    return None


def _columns(path: Path, names: list[str], has_header: bool, request: Request) -> list[int]:
    if request.corpus.columns and not has_header:
        return [int(column) - 1 for column in request.corpus.columns]
    if has_header and (chosen := request.choose(names)):
        return chosen
    if request.corpus.columns:
        raise request.cannot_choose(path, names, "columns")
    if not has_header:
        return [0, 1]
    texts = [at for at, name in enumerate(names) if not is_counter(name)]
    languages = [at for at in texts if language_of(names[at])]
    for candidates in (languages, texts, range(len(names))):
        if len(candidates) > 1:
            return list(candidates[:2])
    raise UserError(f"{path} has one column. It needs a source and a target.")
