"""Checks of the types of the arguments that `Translator` takes. No MindSpore."""

from __future__ import annotations

import numbers
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from transformer.config.sections.decoding import DecodingConfig
from transformer.model.saved_model import StoredModel
from transformer.utils.errors import UserError
from transformer.utils.text_files import MAX_LINE_LENGTH

_LARGEST_INTEGER = 2**31 - 1


def wrong_type(name: str, expected: str, value: Any) -> UserError:
    found = "None" if value is None else type(value).__name__
    return UserError(f"{name} should be {expected}, not {found}.")


def check_text(name: str, text: Any) -> None:
    if not isinstance(text, str):
        raise wrong_type(name, "a string", text)
    if len(text) > MAX_LINE_LENGTH:
        raise UserError(f"{name} is over the limit of {MAX_LINE_LENGTH:,} characters.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{name} is not valid Unicode: {error.reason}.") from None


def as_texts(name: str, lines: Any, first_line_number: int = 1) -> list[str]:
    if isinstance(lines, str):
        raise UserError(
            f'{name} should be a list of strings. For one sentence, pass ["the sentence"].'
        )
    if isinstance(lines, (bytes, bytearray)):
        raise wrong_type(name, "a list of strings", lines)
    try:
        iterator = iter(lines)
    except TypeError:
        raise wrong_type(name, "a list of strings", lines) from None
    try:
        texts = list(iterator)
    except UnicodeDecodeError as error:
        raise UserError(
            f"{name} cannot be read as {error.encoding}. Open the file with its encoding."
        ) from error
    for number, text in enumerate(texts, start=first_line_number):
        check_text(f"line {number} of {name}", text)
    return texts


def as_integer(name: str, value: Any, smallest: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise wrong_type(name, "a whole number", value)
    if int(value) < smallest:
        raise UserError(f"{name} should be at least {smallest}, not {value}.")
    if int(value) > _LARGEST_INTEGER:
        raise UserError(f"{name} should be at most {_LARGEST_INTEGER:,}.")
    return int(value)


def as_models(model: Any) -> list[str | os.PathLike[str] | StoredModel]:
    models = list(model) if isinstance(model, (list, tuple)) else [model]
    for member in models:
        location = os.fspath(member) if isinstance(member, os.PathLike) else member
        if not isinstance(location, (str, StoredModel)):
            raise wrong_type("model", "a path, a Hugging Face name or a list of them", location)
    return models


def check_option_types(options: Mapping[str, Any]) -> None:
    """Refuse what `DecodingConfig` would convert, such as "4" to a number or 1 to True."""
    for name, value in options.items():
        field = DecodingConfig.model_fields.get(name)
        if field is None or value is None:
            continue
        if field.annotation is bool:
            if not isinstance(value, (bool, np.bool_)):
                raise wrong_type(name, "True or False", value)
        elif name == "banned_ids":
            if isinstance(value, (str, bytes)) or not isinstance(value, Iterable):
                raise wrong_type(name, "a list of token ids", value)
            # An iterator can be read only once, so it is left to `DecodingConfig`.
            for token in value if isinstance(value, (list, tuple, set)) else ():
                _check_number(f"each of {name}", token)
        elif name == "length_measure":
            check_text(name, value)
        else:
            _check_number(name, value)


def _check_number(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Number):
        raise wrong_type(name, "a number", value)
