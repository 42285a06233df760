"""Pydantic's findings, reworded as one message that names the file, the key and the way out."""

from __future__ import annotations

import difflib
import reprlib
import typing
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from transformer.config.schema import Config

_MOST_SHOWN = 5


def explain_validation_error(
    error: ValidationError, layers: Sequence[tuple[str, dict[str, Any]]], fallback_origin: str
) -> str:
    """`layers` are the origins and contents that were merged, the last one winning."""
    lines = []
    for finding in error.errors()[:_MOST_SHOWN]:
        names, section = _follow(finding["loc"])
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
    if finding["type"] == "union_tag_invalid":
        context = finding["ctx"]
        return f"{key}.name should be one of {context['expected_tags']}, not {context['tag']!r}."
    if finding["type"] == "missing":  # only a list can lack something
        return f"{key.rpartition('.')[0]} has too few values."
    given = reprlib.repr(finding["input"])
    if finding["type"] in ("model_type", "dict_type", "model_attributes_type"):
        return f"{key} should be a map such as {{key: value}}, not {given}."
    text = complaint(finding).split(", unable")[0]
    if isinstance(finding["input"], dict) and finding["type"] == "value_error":
        return f"{text}." if text.startswith(key) else f"{key} {text}."
    return f"{key} {text[0].lower()}{text[1:]}, not {given}."


def _suggestion(key: str, section: type[BaseModel]) -> str:
    prefix, _, name = key.rpartition(".")
    siblings = list(section.model_fields)
    elsewhere = [known for known in _all_keys(Config, "") if known.split(".")[-1] == name]
    if elsewhere and key not in elsewhere:
        return f"Did you mean '{elsewhere[0]}'?"
    if close := difflib.get_close_matches(name, siblings, n=1):
        return f"Did you mean '{prefix + '.' if prefix else ''}{close[0]}'?"
    return f"The keys there are: {', '.join(siblings)}."


def _follow(location: Sequence[Any]) -> tuple[list[str], type[BaseModel]]:
    """The key that a finding is about, as the user writes it, and the section that holds it."""
    names: list[str] = []
    holder: type[BaseModel] = Config
    choices: list[type[BaseModel]] = [Config]
    is_corpus_name = False
    for step in map(str, location):
        if len(choices) > 1:  # the name of an optimizer or schedule is no key
            choices = [one for one in choices if one.model_fields["name"].default == step]
            continue
        names.append(step)
        if is_corpus_name or not choices:
            is_corpus_name = False
            continue
        holder = choices[0]
        field = holder.model_fields.get(step)
        choices = _sections(field.annotation) if field else []
        is_corpus_name = field is not None and typing.get_origin(field.annotation) is dict
    return names, holder


def _sections(annotation: Any) -> list[type[BaseModel]]:
    options = typing.get_args(annotation) or (annotation,)
    return [
        one for one in options if isinstance(one, type(BaseModel)) and issubclass(one, BaseModel)
    ]


def _all_keys(section: type[BaseModel], prefix: str) -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        if typing.get_origin(field.annotation) is not dict:
            for inner in _sections(field.annotation):
                yield from _all_keys(inner, f"{prefix}{name}.")


def _holds(layer: Any, names: Sequence[str]) -> bool:
    for name in names:
        if isinstance(layer, list):
            break
        if not isinstance(layer, dict) or name not in layer:
            return False
        layer = layer[name]
    return True
