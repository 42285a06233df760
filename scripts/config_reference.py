"""Writes docs/reference.md from the schema: its types, its defaults and its comments.

.venv/bin/python scripts/config_reference.py
"""

from __future__ import annotations

import ast
import functools
import inspect
import json
import sys
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from transformer.config.error_messages import section_in
from transformer.config.registry import KINDS, PartConfig
from transformer.config.schema import Config
from transformer.config.sections.data import Corpus

PAGE = Path(__file__).resolve().parents[1] / "docs" / "reference.md"

_HEAD = """# Every config key

`scripts/config_reference.py` writes this page from the schema. [Configuration](configuration.md)
has the rules. These are the defaults of a config that extends nothing; `base.yaml` changes a few.

A *length* is a number of updates, or has a unit: `2ep`, `5e6tok` (real target tokens), or `10%` of
the run. LLM Foundry's `100ba` and `0.1dur` mean the same.
"""
_HOLDERS: dict[Any, str] = {dict: ".<label>", list: "[]"}
_TYPES = {bool: "true, false", int: "integer", float: "number", str: "text", Any: "any"}
Model = type[BaseModel]


def reference() -> str:
    return "\n".join([_HEAD, *_section(Config, ""), *_titled("A corpus", Corpus)])


def _section(section: Model, key: str, level: int = 2) -> Iterator[str]:
    yield from _titled(f"`{key}`" if key else "The top level", section, level)
    yield from _inner_sections(section, key, level + bool(key))


def _inner_sections(section: Model, key: str, level: int) -> Iterator[str]:
    for name, field in section.model_fields.items():
        inner, own_key = section_in(field.annotation), f"{key}.{name}".lstrip(".")
        own_key += _HOLDERS.get(typing.get_origin(field.annotation), "")
        if inner and issubclass(inner, PartConfig):
            yield from _parts(inner, own_key, min(level, 3))
        elif inner and inner is not Corpus:
            yield from _section(inner, own_key, min(level, 3))


def _parts(base: type[PartConfig], key: str, level: int) -> Iterator[str]:
    kind = KINDS[base.kind]
    names: dict[type[PartConfig], list[str]] = {}
    for name, entry in kind.entries.items():
        if isinstance(entry.builder, str):
            names.setdefault(entry.options, []).append(name)
    default = f" The default is `{kind.default}`." if kind.default else ""
    yield f"{'#' * level} `{key}`\n\n`name` chooses the {base.kind}.{default}\n"
    yield from _table(base, [name for name in base.model_fields if name != "name"])
    yield from _inner_sections(base, key, level + 1)
    shown: dict[Any, str] = dict.fromkeys((base, Corpus), "")
    for options, own in names.items():
        like = max(
            (one for one in shown if issubclass(options, one)),
            key=lambda one: len(one.model_fields),
        )
        known = like.model_fields
        differing = [
            name
            for name, field in options.model_fields.items()
            if name != "name" and (name not in known or known[name].default != field.default)
        ]
        inherited = f" It has the keys of `{shown[like]}`." if shown[like] else ""
        yield f"{'#' * (level + 1)} {', '.join(f'`{name}`' for name in own)}\n"
        yield f"{' '.join(inspect.getdoc(options).split())}{inherited}\n"  # type: ignore[union-attr]
        yield from _table(options, differing)
        shown[options] = own[0]
        if vars(options)["__annotations__"].keys() == {"name"}:  # it has shown all of its base
            shown.setdefault(options.__base__, own[0])


def _titled(title: str, section: Model, level: int = 2) -> Iterator[str]:
    yield f"{'#' * level} {title}\n"
    if own := vars(section).get("__doc__"):
        yield f"{' '.join(own.split())}\n"
    yield from _table(section, list(section.model_fields))


def _table(section: Model, names: list[str]) -> Iterator[str]:
    rows = ["| key | type | default | meaning |", "|---|---|---|---|"]
    for name in names:
        field, spellings = section.model_fields[name], getattr(section, "spellings", {})
        keys = [name, *(other for other, own in spellings.items() if own == name)]
        meaning = next(filter(None, (_comments(one).get(name) for one in section.__mro__)), None)
        if not meaning:
            raise ValueError(f"{section.__name__}.{name} needs a comment that says what it means")
        cells = (
            ", ".join(f"`{one}`" for one in keys),
            _type(field.annotation),
            _default(field),
            meaning,
        )
        rows.append(f"| {' | '.join(cells)} |")
    yield from ["\n".join(rows) + "\n"] * bool(names)


@functools.cache
def _comments(section: type) -> dict[str, str]:
    """Of each field, the comment after it, or else the one above it."""
    if not section.__module__.startswith("transformer."):
        return {}
    source, found = inspect.getsource(section), {}
    lines = source.splitlines()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            own, above = (
                [line.partition("  # ")[2] for line in lines[node.lineno - 1 : node.end_lineno]],
                node.lineno - 2,
            )
            while lines[above].lstrip().startswith("# "):
                own.insert(0, lines[above].lstrip()[2:])
                above -= 1
            found[node.target.id] = " ".join(filter(None, own))
    return found


def _type(annotation: Any) -> str:
    origin, inner = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return ", ".join(f"`{_as_yaml(one)}`" for one in inner)
    if origin is typing.Annotated:
        return _type(inner[0])
    if origin is typing.Union:
        kinds = [_type(one) for one in inner if one is not type(None)]
        return "length" if kinds == ["integer", "text"] else " or ".join(kinds)
    return "list" if origin in (list, tuple) else _TYPES.get(annotation, "map")


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "needed"
    is_empty = field.default in (None, [], {}) or isinstance(field.default, BaseModel)
    return "" if is_empty else f"`{_as_yaml(field.default)}`"


def _as_yaml(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:g}"
    return value if isinstance(value, str) and value.strip() else json.dumps(value)


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
