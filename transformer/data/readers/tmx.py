"""TMX translation memories, parsed as a stream. Nothing outside the file is ever opened."""

from __future__ import annotations

import html.entities
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn
from xml.parsers import expat

from transformer.data.readers.columns import ColumnSelection, Record, find_name, matching_names
from transformer.utils.compression import iter_bytes
from transformer.utils.errors import UserError
from transformer.utils.text_files import (
    BAD_BYTES,
    MAX_LINE_LENGTH,
    check_encoding,
    iter_text,
    open_input,
)

MAX_ENTITIES = 1000
MAX_ENTITY_LENGTH = 256
MAX_NESTING = 100

_UNITS_THAT_SHOW_LANGUAGES = 100
_DECLARED_ENCODING = re.compile(rb"<\?xml[^>]*encoding\s*=\s*[\"']([\w.-]+)")
_OTHER_ENTITY = re.compile(r"&(?!#|(?:amp|lt|gt|quot|apos);)")
_FORMATTING = ("bpt", "ept", "it", "ph", "ut")  # they hold the document's markup, not its text
_STAND_IN = "\ufdd0"  # a noncharacter: the parser takes no BAD_BYTES

Unit = tuple[int, dict[str, str]]  # its line, and its text by language


def read_tmx(path: Path, request: ColumnSelection) -> Iterator[Record]:
    parser = _Parser(path)
    units = _iter_units(path, request, parser)
    head = list(itertools.islice(units, _UNITS_THAT_SHOW_LANGUAGES))
    if not head:
        return
    wanted = _wanted_languages(path, head, parser.source_language, request)
    places: dict[tuple[str, ...], list[int]] = {}
    is_seen = [False] * len(wanted)
    for line, unit in itertools.chain(head, units):
        languages, texts = tuple(unit), [*unit.values(), ""]  # a missing one, at -1, is empty
        if languages not in places:
            if any(len(matching_names(one, languages)) > 1 for one in wanted):
                raise request.cannot_choose(f"{path}, line {line}", languages, "languages")
            places[languages] = [find_name(one, languages) for one in wanted]
            is_seen = [before or at >= 0 for before, at in zip(is_seen, places[languages])]
        yield line, tuple([texts[at] for at in places[languages]])
    if not all(is_seen):
        raise request.cannot_choose(path, sorted(set().union(*places)), "languages")


def _wanted_languages(
    path: Path, head: list[Unit], declared: str, request: ColumnSelection
) -> list[str]:
    if request.corpus.columns:
        return [str(column) for column in request.corpus.columns]
    source, target = request.languages
    if source and target:
        return [source, target]
    found = list(dict.fromkeys(language for _, unit in head for language in unit))
    chosen = request.choose(found)
    if not chosen and not (source or target) and len(found) == 2:
        at = find_name(declared, found)
        chosen = [at, 1 - at] if at >= 0 else None
    if not chosen:
        raise request.cannot_choose(path, found, "languages")
    return [found[at] for at in chosen]


def _iter_units(path: Path, request: ColumnSelection, parser: _Parser) -> Iterator[Unit]:
    with open_input(path) as stream:
        blocks = iter_bytes(stream, str(path))
        head = next(blocks, b"")
        declared = _DECLARED_ENCODING.match(head)
        # A declaration that can be read as ASCII is wrong if it says UTF-16.
        encoding = declared[1].decode() if declared else "utf-8"
        try:
            encoding = "utf-8" if encoding.lower().startswith("utf") else check_encoding(encoding)
        except ValueError:
            encoding = "utf-8"
        decoding, line = request.decoding(default=encoding), 1
        for text in iter_text(itertools.chain([head], blocks), decoding.encoding):
            if BAD_BYTES in text and not decoding.marks_bad_bytes:
                raise decoding.refusal(path, line + text.count("\n", 0, text.index(BAD_BYTES)))
            line += text.count("\n")
            yield from parser.feed(text.replace(BAD_BYTES, _STAND_IN))
    yield from parser.feed("", is_last=True)


class _Parser:
    def __init__(self, path: Path) -> None:
        self.source_language = ""
        self._path = path
        self._open: list[str] = []  # the elements around this point
        self._units: list[Unit] = []
        self._unit: Unit = (0, {})
        self._language, self._entities = "", 0
        self._segment: list[str] = []
        self._unit_size = self._unparsed = 0
        self._expat = expat.ParserCreate("utf-8")
        self._expat.buffer_text = True
        self._expat.StartElementHandler, self._expat.EndElementHandler = self._start, self._end
        self._expat.CharacterDataHandler = self._text
        self._expat.EntityDeclHandler = self._declare_entity
        self._expat.SkippedEntityHandler = self._undeclared_entity

    def feed(self, text: str, is_last: bool = False) -> list[Unit]:
        """The units that `text` completes."""
        self._unparsed += len(text)
        try:
            self._expat.Parse(text.encode(), is_last)
        except expat.ExpatError as error:
            raise UserError(
                f"{self._path}, line {error.lineno}: not valid XML "
                f"({expat.ErrorString(error.code)}). Export it again."
            ) from error
        if self._unparsed > 2 * MAX_LINE_LENGTH:
            self._refuse(f"a tag, comment or text is over {MAX_LINE_LENGTH:,} characters")
        units, self._units = self._units, []
        return units

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        name, self._unparsed = name.rpartition(":")[2], 0
        if not self._open and name != "tmx":
            raise UserError(f"{self._path} is not TMX: its root element is <{name[:40]}>.")
        self._open.append(name)
        if len(self._open) > MAX_NESTING:
            self._refuse(f"elements are nested more than {MAX_NESTING} deep")
        if name == "header":
            self.source_language = attributes.get("srclang", "")
        elif name == "tu":
            self._unit, self._unit_size = (self._expat.CurrentLineNumber, {}), 0
        elif name == "tuv":
            self._language = attributes.get("xml:lang", attributes.get("lang", ""))[:40].lower()

    def _end(self, _: str) -> None:
        name = self._open.pop()
        if name == "seg":
            text = "".join(self._segment).replace(_STAND_IN, BAD_BYTES)
            self._unit[1].setdefault(self._language, text)
            self._segment = []
        elif name == "tu":
            self._units.append(self._unit)

    def _text(self, text: str) -> None:
        if "seg" in self._open and not any(name in _FORMATTING for name in self._open):
            self._segment.append(text)
            self._unit_size += len(text)
            if self._unit_size > MAX_LINE_LENGTH:
                self._refuse(f"a unit has over {MAX_LINE_LENGTH:,} characters")

    def _declare_entity(self, name: str, is_parameter: bool, value: str | None, *_: Any) -> None:
        self._entities += 1
        if value is None or is_parameter or _OTHER_ENTITY.search(value) or "<" in value:
            self._refuse(f"the entity {name[:40]} holds a file, markup or other entities")
        if len(value) > MAX_ENTITY_LENGTH or self._entities > MAX_ENTITIES:
            self._refuse(
                f"there are over {MAX_ENTITIES:,} entities, or one of over {MAX_ENTITY_LENGTH} "
                "characters"
            )

    def _undeclared_entity(self, name: str, _: bool) -> None:
        if f"{name};" not in html.entities.html5:
            raise UserError(
                f"{self._path}, line {self._expat.CurrentLineNumber}: the entity {name[:40]} is "
                "not declared. Export the file again."
            )
        self._text(html.entities.html5[f"{name};"])

    def _refuse(self, what: str) -> NoReturn:
        raise UserError(
            f"{self._path}, line {self._expat.CurrentLineNumber}: {what}, which is past the limit "
            "for TMX. Export it again as plain TMX."
        )
