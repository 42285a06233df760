"""TSV, in which every character but the tab is text, and CSV as spreadsheets save it."""

from __future__ import annotations

import contextlib
import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from transformer.data.readers.columns import ColumnSelection, Record
from transformer.data.readers.table_header import Row, filled, find_layout
from transformer.utils.errors import UserError
from transformer.utils.text_files import BAD_BYTES, MAX_LINE_LENGTH, iter_lines

# A tie goes to the earlier one: text is likelier to hold a comma on every line than a tab.
_DELIMITERS = {"tab": "\t", "semicolon": ";", "comma": ",", "pipe": "|"}
_HEAD = 100  # lines that show a file's form
_Item = TypeVar("_Item")
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
# A cell that a spreadsheet quoted because it holds a tab.
_QUOTED_TAB = re.compile(r'(?:^|\t)"(?:[^"\t]|"")*\t(?:[^"]|"")*"(?:\t|$)')


def read_tsv(path: Path, request: ColumnSelection) -> Iterator[Record]:
    first_lines, lines = _peek(iter_lines(path, request.decoding()))
    if delimiter := _delimiter_in_place_of_tabs(first_lines):
        request.warn(f"{path} starts with no tab, so it is read as CSV, split at each {delimiter}.")
        return _csv_records(path, lines, delimiter, request)
    return _tsv_records(path, lines, request)


def read_csv(path: Path, request: ColumnSelection) -> Iterator[Record]:
    first_lines, lines = _peek(iter_lines(path, request.decoding()))
    asked = request.corpus.delimiter
    delimiter = _likeliest_delimiter(first_lines) if asked == "auto" else asked
    return _csv_records(path, lines, delimiter, request)


def _tsv_records(path: Path, lines: Iterator[str], request: ColumnSelection) -> Iterator[Record]:
    head, rows = _peek(enumerate((line.split("\t") for line in lines), start=1))
    cells = [cell for _, row in head for cell in filled(row)]
    quoted = [cell for cell in cells if _QUOTED.fullmatch(cell)]
    if quoted and (len(quoted) == len(cells) or any('""' in cell[1:-1] for cell in quoted)):
        request.warn(
            f"{path} looks quoted by a spreadsheet, and in TSV quotes are text. To undo the "
            f"quoting, name the file under {request.prefix}csv."
        )
    layout = find_layout(path, head, request)
    is_warned_of_width = is_warned_of_quotes = False
    for line, row in rows:
        if line < layout.first_line:
            continue
        if len(row) > layout.width:
            if _QUOTED_TAB.search("\t".join(row)):
                if not is_warned_of_quotes:
                    request.warn(
                        f"{path}, line {line}: a cell in quotes holds a tab. In TSV quotes are "
                        "text, so such a cell is split there and the pair may be wrong. To undo "
                        f"the quoting, name the file under {request.prefix}csv."
                    )
                is_warned_of_quotes = True
            elif filled(row[layout.width :]) and not is_warned_of_width:
                is_warned_of_width = True
                request.warn(f"{path}, line {line}: {_describe_extra_cells(row, layout.width)}")
        if len(row) > max(layout.columns):
            yield line, tuple([row[at] for at in layout.columns])
        elif any(BAD_BYTES in cell for cell in row):
            yield line, (BAD_BYTES, BAD_BYTES)
        elif filled(row):
            problem = "no tab" if len(row) == 1 else f"only {len(row)} columns"
            raise UserError(
                f"{path}, line {line}: {problem}. Each line needs a source, a tab and a target. "
                f"For commas, semicolons or quoting, name the file under {request.prefix}csv."
            )
        else:
            yield line, ("",) * len(layout.columns)


def _describe_extra_cells(row: list[str], width: int) -> str:
    if width == 2:
        return (
            "a third column, where most lines have two. Such lines are cut at their second tab: "
            "check that it is no part of their text."
        )
    return (
        f"{len(row)} columns, where the table has {width}. A tab inside a text moves the rest of "
        "that text into the next column: check such lines."
    )


def _csv_records(
    path: Path, lines: Iterator[str], name: str, request: ColumnSelection
) -> Iterator[Record]:
    head, rows = _peek(_csv_rows(path, lines, name))
    layout = find_layout(path, head, request)
    for line, row in rows:
        if line < layout.first_line or not any(map(str.strip, row)):
            continue
        # A cell too many is an unquoted delimiter, which would move text into the wrong column.
        if len(row) <= max(layout.columns) or filled(row[layout.width :]):
            raise UserError(
                f"{path}, line {line}: {len(row)} cell(s) where the table has {layout.width}, "
                f"split at each {name}. Put a cell that holds one in quotes, or set "
                f"{request.prefix}delimiter."
            )
        yield line, tuple([row[at] for at in layout.columns])


def _peek(rows: Iterable[_Item]) -> tuple[list[_Item], Iterator[_Item]]:
    rows = iter(rows)
    head = list(itertools.islice(rows, _HEAD))
    return head, itertools.chain(head, rows)


def _csv_rows(path: object, lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
    row_size = 0

    def feed() -> Iterator[str]:
        nonlocal row_size
        for line in lines:
            row_size += len(line) + 1
            if row_size > 2 * MAX_LINE_LENGTH:
                raise csv.Error(f"a row is over the limit of {2 * MAX_LINE_LENGTH:,} characters")
            yield line.replace("\r", "\udc0d") + "\n"  # the parser would end a row at \r

    reader = csv.reader(
        feed(), delimiter=_DELIMITERS[delimiter], skipinitialspace=True, strict=True
    )
    line = 1
    try:
        for row in reader:
            yield line, [cell.replace("\udc0d", "\r") for cell in row]
            line, row_size = reader.line_num + 1, 0
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}: not valid CSV ({error}). A cell that starts with a quote must "
            "end with one, and the quotes inside it are doubled."
        ) from error


def _delimiter_in_place_of_tabs(lines: list[str]) -> str | None:
    """A spreadsheet may save a TSV file again as CSV. Only a table that is even counts as that."""
    if any("\t" in line for line in lines):
        return None
    name = _likeliest_delimiter(lines)
    try:
        widths = [len(row) for _, row in _csv_rows("", lines, name) if filled(row)]
    except UserError:
        return None
    return name if len(widths) > 1 and min(widths) == max(widths) > 1 else None


def _likeliest_delimiter(lines: list[str]) -> str:
    """The one that Excel's `sep=` line names, or that gives the most rows of one width."""

    def merit(name: str) -> tuple[bool, int]:
        widths: Counter[int] = Counter()
        with contextlib.suppress(UserError):  # the head may end inside a quoted cell
            for _, row in _csv_rows("", lines, name):
                widths[len(row)] += len(row) > 1 and bool(filled(row))
        is_named = bool(lines) and lines[0].strip('"').lower() == f"sep={_DELIMITERS[name]}"
        return is_named, max(widths.values(), default=0)

    best = max(_DELIMITERS, key=merit)
    return best if any(merit(best)) else "comma"
