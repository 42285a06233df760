"""JSON Lines and Parquet, with nested fields such as Hugging Face's `translation`."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from transformer.data.readers.columns import ColumnSelection, Record
from transformer.utils.errors import UserError
from transformer.utils.extras import import_extra
from transformer.utils.text_files import BAD_BYTES, MAX_LINE_LENGTH, TextEncoding, iter_lines

FieldPath = tuple[str, ...]

_DEEPEST_FIELD = 4
_RECORDS_THAT_SHOW_FIELDS = 100
_ROWS_AT_A_TIME = 1024
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
# A number is still that text, and NaN is how pandas spells a missing one.
_parse_json = json.JSONDecoder(
    parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False
).decode


def read_jsonl(path: Path, request: ColumnSelection) -> Iterator[Record]:
    decoding = request.decoding()
    objects = _iter_objects(path, decoding)
    head = list(itertools.islice(objects, _RECORDS_THAT_SHOW_FIELDS))
    seen = {field: None for _, record in head for field in _leaves(record or {})}
    fields = _choose(path, list(seen), request) if any(one is not None for _, one in head) else []
    for line, record in itertools.chain(head, objects):
        texts = tuple([_text(record, field, path, line) for field in fields])
        if record is None or any(map(_NOT_TEXT.search, texts)):  # an escape can spell anything
            if not decoding.marks_bad_bytes:
                raise decoding.refusal(path, line)
            texts = (BAD_BYTES, BAD_BYTES)
        yield line, texts


def _iter_objects(
    path: Path, decoding: TextEncoding
) -> Iterator[tuple[int, dict[str, Any] | None]]:
    """None stands for a line that bad bytes have broken."""
    for line, text in enumerate(iter_lines(path, decoding), start=1):
        if not text.strip():
            continue
        try:
            record = _parse_json(text)
            if not isinstance(record, dict):
                raise ValueError("not an object")
        except (ValueError, RecursionError) as error:
            if BAD_BYTES not in text:
                raise UserError(
                    f"{path}, line {line}: not a JSON object ({getattr(error, 'msg', error)}). "
                    "JSON Lines has one whole object on each line, with no commas or brackets "
                    "around them."
                ) from None
            record = None
        yield line, record


def read_parquet(path: Path, request: ColumnSelection) -> Iterator[Record]:
    parquet = import_extra("pyarrow.parquet", "parquet", f"reading {path}")
    import pyarrow

    row = 0
    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            fields = _choose(path, list(_schema_leaves(file.schema_arrow)), request)
            roots = list(dict.fromkeys(field[0] for field in fields))
            for batch in file.iter_batches(_ROWS_AT_A_TIME, columns=roots):
                columns = [_column(batch, field, path) for field in fields]
                for row, cells in enumerate(zip(*columns), start=row + 1):  # noqa: B020
                    yield row, tuple([_decoded(cell, path, row, request) for cell in cells])
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a sound Parquet file ({error}). Fetch it again.") from error


def _choose(origin: object, fields: list[FieldPath], request: ColumnSelection) -> list[FieldPath]:
    """Never by their order, which many tools make alphabetical."""
    if any(isinstance(column, int) for column in request.corpus.columns or ()):
        raise UserError(f"{request.prefix}columns should name fields: {origin} has no fixed order.")
    nested = [field for field in fields if field[0] == "translation" and len(field) > 1]
    for candidates in (nested, fields):
        if chosen := request.choose([".".join(field) for field in candidates]):
            return [candidates[at] for at in chosen]
    raise request.cannot_choose(origin, [".".join(field) for field in fields], "fields")


def _leaves(record: dict[str, Any], above: FieldPath = ()) -> Iterator[FieldPath]:
    for name, value in record.items():
        if isinstance(value, dict) and len(above) < _DEEPEST_FIELD:
            yield from _leaves(value, (*above, name))
        else:
            yield (*above, name)


def _schema_leaves(fields: Iterable[Any], above: FieldPath = ()) -> Iterator[FieldPath]:
    import pyarrow

    for field in fields:
        if pyarrow.types.is_struct(field.type):
            yield from _schema_leaves(field.type, (*above, field.name))
        else:
            yield (*above, field.name)


def _text(record: Any, field: FieldPath, path: Path, line: int) -> str:
    """A field that is missing or null is empty."""
    for name in field:
        record = record.get(name) if isinstance(record, dict) else None
    if not isinstance(record, (str, type(None))):
        raise UserError(
            f"{path}, line {line}: {'.'.join(field)} should be text, not {type(record).__name__}."
        )
    return record or ""


def _column(batch: Any, field: FieldPath, path: Path) -> list[bytes | None]:
    """As bytes, since nothing has checked that they are UTF-8."""
    import pyarrow
    import pyarrow.compute

    column = batch.column(field[0])
    for name in field[1:]:
        column = pyarrow.compute.struct_field(column, [name])
    if pyarrow.types.is_nested(column.type):
        raise UserError(f"{path}: {'.'.join(field)} should be text, not {column.type}.")
    if pyarrow.types.is_primitive(column.type):
        column = column.cast(pyarrow.string())
    return list(column.cast(pyarrow.large_binary()).to_pylist())


def _decoded(cell: bytes | None, path: Path, row: int, request: ColumnSelection) -> str:
    text = (cell or b"").decode(errors="mindseq-mark").replace("\0", BAD_BYTES)
    if len(text) > MAX_LINE_LENGTH:
        raise UserError(
            f"{path}, row {row}: over the limit of {MAX_LINE_LENGTH:,} characters. Split the text "
            "into sentences."
        )
    if BAD_BYTES in text and request.bad_bytes != "drop":
        advice = " To leave such pairs out, set data.bad_bytes to drop." * bool(request.bad_bytes)
        raise UserError(f"{path}, row {row}: not UTF-8 text.{advice}")
    return text
