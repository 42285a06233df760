"""Where a table's data starts, below any title and header, and which columns hold the texts."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from transformer.data.readers.columns import (
    SOURCE_NAMES,
    TARGET_NAMES,
    ColumnSelection,
    column_language,
    is_counter,
    plain_name,
)
from transformer.utils.errors import UserError

Row = tuple[int, list[str]]  # the line that it starts on, and its cells

_MOST_TITLE_ROWS = 20
_WORD = "|".join([*SOURCE_NAMES, *TARGET_NAMES, "text", "sentence", "segment", "language"])
_LABEL = re.compile(rf"({_WORD})( ({_WORD}))? ?[0-9]?")
_SHORT_NUMBER = re.compile(r"[0-9]{1,18}")
_ID = re.compile(r"(?=.*[0-9])[!-~]+")  # such as 17, 17.0, seg-17 or a UUID


class Layout(NamedTuple):
    first_line: int
    columns: list[int]
    width: int


def filled(cells: Sequence[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def find_layout(path: Path, head: list[Row], request: ColumnSelection) -> Layout:
    corpus = request.corpus
    is_named = any(isinstance(column, str) for column in corpus.columns or ())
    rows = [(line, cells) for line, cells in head if filled(cells)]
    wide = [(line, cells) for line, cells in rows if len(filled(cells)) > 1]
    if not wide:  # no pair in sight: the reader finds out why
        places = enumerate(corpus.columns or "st")
        columns = [one - 1 if isinstance(one, int) else at for at, one in places]
        return Layout(1, columns, max(columns) + 1)
    counters = _number_columns(wide[1:])
    header = None if corpus.header is False else _find_header(rows, request, is_named)
    if header is None and corpus.header and _is_header_of_pandas(rows[0][1], wide):
        header = rows[0]
    if header is None and _starts_with_header(wide[0][1], counters, request, is_named):
        header = wide[0]
    if header is None:
        width = Counter(len(cells) for _, cells in wide).most_common(1)[0][0]
        if is_named and width not in request.earlier_columns:
            raise request.cannot_choose(f"{path}, line {wide[0][0]}", wide[0][1], "columns")
        above = [(line, cells) for line, cells in head if line < wide[0][0]]
        first_line, names = _last_title_line(above, corpus.format == "csv") + 1, [""] * width
    else:
        first_line, names = header[0] + 1, header[1]
    is_certain = is_named or (header == wide[0] and request.choose(names))
    if first_line > 1 and corpus.header == "auto" and not is_certain:
        skipped = "line 1 is" if first_line == 2 else f"lines 1 to {first_line - 1} are"
        request.warn(
            f"{path}: {skipped} taken for a title or header. Set {request.prefix}header to true "
            "or false to settle it."
        )
    columns = _columns(path, names, header is not None, request)
    if header:
        request.earlier_columns[len(names)] = columns
    if not corpus.columns:
        data_rows = [cells for line, cells in wide if line >= first_line]
        _check_columns_hold_text(path, names, header is not None, data_rows, columns, request)
    return Layout(first_line, columns, len(names))


def _check_columns_hold_text(
    path: Path,
    names: list[str],
    has_header: bool,
    rows: list[list[str]],
    columns: list[int],
    request: ColumnSelection,
) -> None:
    """Refuse a column whose name and cells both show ids, and warn if only one of them does."""
    for side, column in zip(("source", "target"), columns):
        name = names[column]
        cells = [row[column].strip() for row in rows if column < len(row) and row[column].strip()]
        if not cells:
            continue
        are_numbers = all(map(str.isdigit, cells))
        counts_up = len(cells) > 1 and all(
            _SHORT_NUMBER.fullmatch(cell) and int(cell) == int(cells[0]) + index
            for index, cell in enumerate(cells)
        )
        is_named_as_id = has_header and is_counter(name)
        # A column called "number" may be the source of a model that spells numbers.
        are_ids = counts_up if plain_name(name) == "number" else all(map(_ID.fullmatch, cells))
        if is_named_as_id and are_ids:
            raise UserError(
                f"{path} has no {side} column: column {column + 1}, {name[:40]!r}, holds ids such "
                f"as {cells[0][:40]!r}. Add the {side} text to the table. If that column is the "
                f"{side}, name it with {request.prefix}columns."
            )
        if are_numbers and (len(names) > 2 or (counts_up and len(cells) > 2)):
            doubt = "holds only numbers"
        elif is_named_as_id and name.strip() and not any(" " in cell for cell in cells):
            doubt = f"is called {name[:40]!r} and holds only single words"
        else:
            continue
        request.warn(
            f"{path}: column {column + 1} is read as text, but {doubt}. Name the source and target "
            f"with {request.prefix}columns."
        )
        return


def _starts_with_header(
    first: list[str], counters: set[int], request: ColumnSelection, is_named: bool
) -> bool:
    """Though its names say nothing: the user says so, or one stands above the rows' numbers."""
    setting = request.corpus.header
    is_later_shard = is_named and request.earlier_columns
    names_a_counter = any(is_counter(first[at]) for at in counters if at < len(first))
    return (setting is True and not is_later_shard) or bool(setting and names_a_counter)


def _is_header_of_pandas(first: list[str], wide: list[Row]) -> bool:
    """pandas saves a single column of text with an unnamed column of row numbers before it."""
    return len(first) == 2 and not first[0] and wide[0][1][0] == "0" and 0 in _number_columns(wide)


def _last_title_line(above: list[Row], is_csv: bool) -> int:
    """Among the rows above all pairs, or 0. A line without the delimiter is a title.

    In TSV only `#` or a blank line after it shows that, as it may be a pair that has lost its tab.
    """
    has_gap = above and not filled(above[-1][1])

    def is_title(cells: list[str]) -> bool:
        if not filled(cells[:1]):
            return False
        stands_alone = len(cells) == 1 and (is_csv or cells[0].startswith("#"))
        return bool(has_gap or stands_alone or cells[0] == "sep=")

    return max((line for line, cells in above if is_title(cells)), default=0)


def _number_columns(rows: list[Row]) -> set[int]:
    columns = zip(*(cells for _, cells in rows))
    return {at for at, cells in enumerate(columns) if all(one.strip().isdigit() for one in cells)}


def _find_header(rows: list[Row], request: ColumnSelection, is_named: bool) -> Row | None:
    """A row of column names. Below a row that could be a pair, it must be an unmistakable one."""
    could_be_pairs = 0
    for line, cells in rows[:_MOST_TITLE_ROWS]:
        labels = [cell for cell in cells if _LABEL.fullmatch(plain_name(cell))]
        # Not one language twice, as in the pair "English, Englisch".
        languages = {column_language(cell) for cell in cells} - {None}
        is_sure = len(set(labels)) > 1 or (
            len(languages) > 1
            and all(cell.strip().islower() for cell in cells if column_language(cell))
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


def _columns(path: Path, names: list[str], has_header: bool, request: ColumnSelection) -> list[int]:
    if not has_header and len(names) in request.earlier_columns:
        return request.earlier_columns[len(names)]
    if request.corpus.columns and not has_header:
        return [int(column) - 1 for column in request.corpus.columns]
    if has_header and (chosen := request.choose(names)):
        return chosen
    if request.corpus.columns:
        raise request.cannot_choose(path, names, "columns")
    if not has_header:
        return [0, 1]
    texts = [at for at, name in enumerate(names) if not is_counter(name)]
    languages = [at for at in texts if column_language(names[at])]
    if len(languages) > 1 and any(request.languages):
        raise request.cannot_choose(path, names, "columns")
    for candidates in (languages, texts, range(len(names))):
        if len(candidates) > 1:
            return list(candidates[:2])
    raise UserError(f"{path} has one column. It needs a source and a target.")
