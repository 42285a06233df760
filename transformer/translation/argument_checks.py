"""Check the types of the arguments of `Translator`. This module does not import MindSpore."""

from __future__ import annotations

import functools
import numbers
import os
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import numpy as np

from transformer.config.sections.decoding import DecodingConfig
from transformer.model.saved_model import StoredModel
from transformer.text.chat.chat_format import ChatOptions
from transformer.utils.errors import UserError
from transformer.utils.text_files import MAX_LINE_LENGTH

_LARGEST_INTEGER = 2**31 - 1


def wrong_type(name: str, expected: str, value: Any) -> UserError:
    """Return the error for the argument `name`, whose `value` is not of the `expected` type."""
    actual = "None" if value is None else type(value).__name__
    return UserError(f"{name} should be {expected}, not {actual}.")


def check_text(name: str, text: Any) -> None:
    """Raise a UserError unless `text` is a valid Unicode string within the length limit."""
    if not isinstance(text, str):
        raise wrong_type(name, "a string", text)
    if len(text) > MAX_LINE_LENGTH:
        raise UserError(f"{name} is over the limit of {MAX_LINE_LENGTH:,} characters.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{name} is not valid Unicode: {error.reason}.") from None


def as_texts(name: str, lines: Any, first_line_number: int = 1) -> list[str]:
    """Return the iterable `lines` as a list. Raise a UserError if any item is not valid text."""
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
            f"{name} cannot be read as {error.encoding}. Open the file with the correct encoding."
        ) from error
    for number, text in enumerate(texts, start=first_line_number):
        check_text(f"line {number} of {name}", text)
    return texts


def as_chat_options(chat: Any, instruction: Any = None, system_prompt: Any = None) -> ChatOptions:
    if not (chat is None or isinstance(chat, bool)):
        raise wrong_type("chat", "True or False", chat)
    for name, text in (("instruction", instruction), ("system_prompt", system_prompt)):
        if text is not None:
            check_text(name, text)
    return ChatOptions(chat, instruction, system_prompt)


def as_integer(name: str, value: Any, smallest: int) -> int:
    """Return `value` as an int. Raise a UserError if it is not an integer or is out of range."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise wrong_type(name, "a whole number", value)
    if int(value) < smallest:
        raise UserError(f"{name} should be at least {smallest}, not {value}.")
    if int(value) > _LARGEST_INTEGER:
        raise UserError(f"{name} should be at most {_LARGEST_INTEGER:,}.")
    return int(value)


def as_models(model: Any) -> list[str | os.PathLike[str] | StoredModel]:
    """Return a single model or an ensemble as a list. Raise a UserError for any other type."""
    models = list(model) if isinstance(model, (list, tuple)) else [model]
    for member in models:
        location = os.fspath(member) if isinstance(member, os.PathLike) else member
        if not isinstance(location, (str, StoredModel)):
            raise wrong_type("model", "a path, a Hugging Face name or a list of them", location)
    return models


def check_option_types(options: Mapping[str, Any]) -> None:
    """Raise a UserError for a decoding option whose type differs from that in `DecodingConfig`.

    `DecodingConfig` itself would convert such a value, for example "4" to 4 or 1 to True.
    """
    for name, value in options.items():
        if name not in DecodingConfig.model_fields or value is None:
            continue
        declared_type = _declared_type(name)
        if declared_type is bool:
            if not isinstance(value, (bool, np.bool_)):
                raise wrong_type(name, "True or False", value)
        elif declared_type is list:
            _check_token_ids(name, value)
        elif declared_type in (str, Literal):
            check_text(name, value)
        else:
            _check_number(name, value)


@functools.cache
def _declared_type(option: str) -> Any:
    """Return the type of a field of `DecodingConfig`, without `Optional` and constraints."""
    annotation = DecodingConfig.model_fields[option].annotation
    while get_origin(annotation) in (Union, Annotated):
        annotation = get_args(annotation)[0]
    return get_origin(annotation) or annotation


def _check_token_ids(name: str, value: Any) -> None:
    if isinstance(value, (str, bytes)) or not isinstance(value, Iterable):
        raise wrong_type(name, "a list of token ids", value)
    # An iterator can be read only once, so `DecodingConfig` checks its items instead.
    if isinstance(value, (list, tuple, set)):
        for token in value:
            _check_number(f"each item of {name}", token)


def _check_number(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Number):
        raise wrong_type(name, "a number", value)


def as_languages(source: Any, target: Any) -> tuple[str | None, str | None]:
    """Return the source and target language. Raise a UserError unless each is text or None."""
    for name, language in (("source_language", source), ("target_language", target)):
        if language is not None:
            check_text(name, language)
    return source, target
