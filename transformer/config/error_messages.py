"""Pydantic's findings, reworded as one message that names the file, the key and the way out."""

from __future__ import annotations

import contextlib
import difflib
import reprlib
import typing
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from transformer.config.registry import PartConfig, by_label, options_for
from transformer.config.schema import Config

_MOST_SHOWN = 5


def explain_validation_error(
    error: ValidationError,
    merged: dict[str, Any],
    layers: Sequence[tuple[str, dict[str, Any]]],
    fallback_origin: str,
) -> str:
    """`layers` are the origins and contents that were merged, the last one winning."""
    lines = []
    for finding in error.errors()[:_MOST_SHOWN]:
        names, section = _follow(finding["loc"], merged)
        origins = [origin for origin, layer in layers if _holds(layer, names)]
        problem = _problem(finding, ".".join(names), section)
        lines.append(f"{origins[-1] if origins else fallback_origin}: {problem}")
    return "\n".join(lines)


def complaint(finding: Any) -> str:
    """Pydantic's message without its lead-in, to follow the name of a key or flag."""
    return str(finding["msg"]).removeprefix("Value error, ").removeprefix("Input ")


def _problem(finding: Any, key: str, section: type[BaseModel]) -> str:
    if finding["type"] == "extra_forbidden":
        return f"unknown key '{key}'. {_suggestion(key, section)}"
    if finding["type"] == "missing":
        holder, _, name = key.rpartition(".")
        return f"{holder} has too few values." if name.isdecimal() else f"{holder} needs {name}."
    given = reprlib.repr(finding["input"])
    if finding["type"] in ("model_type", "dict_type", "model_attributes_type"):
        return f"{key} should be a map such as {{key: value}}, not {given}."
    text = complaint(finding).split(", unable")[0]
    if text.startswith(".name "):
        return f"{key}{text}."
    if isinstance(finding["input"], dict) and finding["type"] == "value_error":
        return f"{text}." if text.startswith(key) else f"{key} {text}."
    return f"{key} {text[0].lower()}{text[1:]}, not {given}."


def _suggestion(key: str, section: type[BaseModel]) -> str:
    prefix, _, name = key.rpartition(".")
    siblings = list(section.model_fields)
    elsewhere = [known for known in _all_keys(Config, "") if known.split(".")[-1] == name]
    is_a_parts = issubclass(section, PartConfig) and section.kind != "tokenizer"
    if elsewhere and key not in elsewhere and not is_a_parts:
        return f"Did you mean '{elsewhere[0]}'?"
    if close := difflib.get_close_matches(name, siblings, n=1):
        return f"Did you mean '{prefix + '.' if prefix else ''}{close[0]}'?"
    return f"The keys there are: {', '.join(siblings)}."


def _follow(location: Sequence[Any], given: Any) -> tuple[list[str], type[BaseModel]]:
    """The key that a finding is about, and the section that holds it."""
    holder: type[BaseModel] = Config
    inner: type[BaseModel] | None = Config
    is_label = False
    for step in location:
        if inner and not is_label:
            holder = inner
            if issubclass(holder, PartConfig):
                with contextlib.suppress(ValueError, AttributeError):
                    holder = options_for(holder, given)
            field = holder.model_fields.get(str(step))
            inner = section_in(field.annotation) if field else None
            is_label = field is not None and typing.get_origin(field.annotation) in (dict, list)
            given = given.get(step) if isinstance(given, dict) else None
        else:
            given = by_label(given).get(step) if isinstance(given, dict) else None
            is_label = False
    return list(map(str, location)), holder


def section_in(annotation: Any) -> type[BaseModel] | None:
    """The section that a field holds, be it optional, in a map or in a list."""
    if isinstance(annotation, type(BaseModel)):
        return annotation
    return next(filter(None, map(section_in, typing.get_args(annotation))), None)


def _all_keys(section: type[BaseModel], prefix: str) -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        if typing.get_origin(field.annotation) not in (dict, list) and (
            inner := section_in(field.annotation)
        ):
            is_a_part = issubclass(inner, PartConfig) and field.default is not None
            yield from _all_keys(type(field.default) if is_a_part else inner, f"{prefix}{name}.")


def _holds(layer: Any, names: Sequence[str]) -> bool:
    for name in names:
        if isinstance(layer, list):
            break
        if not isinstance(layer, dict) or name not in layer:
            return False
        layer = layer[name]
    return True
