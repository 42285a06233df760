"""Turn pydantic's validation errors into messages that name the file, the key and the fix."""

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

_MAX_ERRORS_SHOWN = 5


def explain_validation_error(
    error: ValidationError,
    merged: dict[str, Any],
    layers: Sequence[tuple[str, dict[str, Any]]],
    fallback_origin: str,
) -> str:
    """Return a message with one line for each problem, starting with the file that caused it.

    `layers` holds the (origin, content) pairs that were merged into `merged`. A later layer
    overrides an earlier one. A problem that no layer caused is attributed to `fallback_origin`.
    """
    lines = []
    for details in error.errors()[:_MAX_ERRORS_SHOWN]:
        names, section = _locate(details["loc"], merged)
        origins = [origin for origin, layer in layers if _sets_key(layer, names)]
        problem = _describe_problem(details, ".".join(names), section)
        lines.append(f"{origins[-1] if origins else fallback_origin}: {problem}")
    return "\n".join(lines)


def complaint(details: Any) -> str:
    """Return the text of one pydantic error, in a form that can follow a key or a flag.

    An example is "should be greater than 0".
    """
    return str(details["msg"]).removeprefix("Value error, ").removeprefix("Input ")


def _describe_problem(details: Any, key: str, section: type[BaseModel]) -> str:
    if details["type"] == "extra_forbidden":
        return f"unknown key '{key}'. {_suggest_key(key, section)}"
    if details["type"] == "missing":
        parent, _, name = key.rpartition(".")
        return f"{parent} has too few values." if name.isdecimal() else f"{parent} needs {name}."
    shown_value = reprlib.repr(details["input"])
    if details["type"] in ("model_type", "dict_type", "model_attributes_type"):
        return f"{key} should be a map such as {{key: value}}, not {shown_value}."
    text = complaint(details).split(", unable")[0]
    if text.startswith(".name "):
        return f"{key}{text}."
    if isinstance(details["input"], dict) and details["type"] == "value_error":
        return f"{text}." if text.startswith(key) else f"{key} {text}."
    return f"{key} {text[0].lower()}{text[1:]}, not {shown_value}."


def _suggest_key(key: str, section: type[BaseModel]) -> str:
    """Return a sentence that suggests what the user meant by the unknown `key`."""
    prefix, _, name = key.rpartition(".")
    siblings = list(section.model_fields)
    keys_with_same_name = [other for other in _all_keys(Config, "") if other.split(".")[-1] == name]
    is_part_option = issubclass(section, PartConfig) and section.kind != "tokenizer"
    if keys_with_same_name and key not in keys_with_same_name and not is_part_option:
        return f"Did you mean '{keys_with_same_name[0]}'?"
    if close_matches := difflib.get_close_matches(name, siblings, n=1):
        return f"Did you mean '{prefix + '.' if prefix else ''}{close_matches[0]}'?"
    return f"The valid keys in that section are: {', '.join(siblings)}."


def _locate(location: Sequence[Any], values: Any) -> tuple[list[str], type[BaseModel]]:
    """Return the names in the dotted key at pydantic's `location`, and the key's section."""
    section: type[BaseModel] = Config
    subsection: type[BaseModel] | None = Config
    is_label = False  # This is true if the next step is a label in a map or an index in a list.
    for step in location:
        if subsection and not is_label:
            section = subsection
            if issubclass(section, PartConfig):
                with contextlib.suppress(ValueError, AttributeError):
                    section = options_for(section, values)
            field = section.model_fields.get(str(step))
            subsection = section_in(field.annotation) if field else None
            is_label = field is not None and typing.get_origin(field.annotation) in (dict, list)
            values = values.get(step) if isinstance(values, dict) else None
        else:
            values = by_label(values).get(step) if isinstance(values, dict) else None
            is_label = False
    return list(map(str, location)), section


def section_in(annotation: Any) -> type[BaseModel] | None:
    """Return the section class inside a type annotation, or None if there is none.

    The section may be optional, or may be the item type of a map or a list.
    """
    if isinstance(annotation, type(BaseModel)):
        return annotation
    return next(filter(None, map(section_in, typing.get_args(annotation))), None)


def _all_keys(section: type[BaseModel], prefix: str) -> Iterator[str]:
    """Yield the dotted keys of `section` and of its subsections.

    For a part that is chosen by `name`, such as the optimizer, the default choice is used.
    """
    for name, field in section.model_fields.items():
        yield prefix + name
        subsection = section_in(field.annotation)
        if subsection and typing.get_origin(field.annotation) not in (dict, list):
            if issubclass(subsection, PartConfig) and field.default is not None:
                subsection = type(field.default)
            yield from _all_keys(subsection, f"{prefix}{name}.")


def _sets_key(layer: Any, names: Sequence[str]) -> bool:
    """Return whether `layer` sets the key `names`, such as ["model", "heads"]."""
    for name in names:
        if isinstance(layer, list):
            break
        if not isinstance(layer, dict) or name not in layer:
            return False
        layer = layer[name]
    return True
