"""Recognise the source and target columns of a corpus file by their names."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from transformer.text.languages import language_of

SOURCE_NAMES = (
    "source",
    "src",
    "input",
    "prompt",
    "original",
    "question",
    "原文",
    "源文",
    "源语言",
)
TARGET_NAMES = (
    *("target", "tgt", "trg", "output", "completion", "translation", "reference", "ref"),
    *("answer", "response", "summary", "译文", "譯文", "目标语言"),
)
# These parts of a column name say nothing about its language or side.
_FILLER = re.compile(r"\b(text|sentence|segment)s?\b|句子|文本|\(.{1,20}\)")
_ID_COLUMN_NAME = re.compile(
    r"|#|id|\w+ id|idx|index|key|no\.?|nr\.?|number|row|unnamed: 0|序号|编号"
)


def guess_columns(names: Sequence[str], languages: tuple[str | None, str | None]) -> list[int]:
    """Return the indices of the source and target columns, with -1 for a column not found.

    A column is recognised by its language, or by a usual name such as `source`. If only one side
    is recognised and only one other column could hold text, that column is the other side.
    """
    indices = [
        _find_first_name((languages[0], *SOURCE_NAMES), names),
        _find_first_name((languages[1], *TARGET_NAMES), names),
    ]
    if indices.count(-1) != 1:
        return indices
    missing_side = indices.index(-1)
    candidates = [index for index in range(len(names)) if index not in indices]
    if len(candidates) > 1:
        candidates = [index for index in candidates if column_language(names[index])]
    candidates = [index for index in candidates if not is_id_column(names[index])]
    if languages[missing_side]:  # a column in another language must not replace the requested one
        candidates = [index for index in candidates if not column_language(names[index])]
    if len(candidates) == 1:
        indices[missing_side] = candidates[0]
    return indices


def _find_first_name(wanted_names: Sequence[str | None], names: Sequence[str]) -> int:
    """Return the index in `names` of the first wanted name that is found, or -1."""
    for wanted in wanted_names:
        if wanted and (index := find_name(wanted, names)) >= 0:
            return index
    return -1


def find_name(wanted: str, names: Sequence[str]) -> int:
    """Return the index of `wanted` in `names`, or -1 if it is missing or ambiguous."""
    matches = matching_names(wanted, names)
    return matches[0] if len(matches) == 1 else -1


def matching_names(wanted: str, names: Sequence[str]) -> list[int]:
    """Return the indices of the names that match `wanted` best.

    For example, `en` also matches ` EN`, `translation.en`, `en-GB` and `English text`.
    """
    normalised, language = normalise_name(wanted), language_of(wanted)
    # The first rule that matches any name decides.
    rules: list[Callable[[str], object]] = [
        # If a file has both src_text and src, then src holds a language code.
        lambda name: normalise_name(name) == f"{normalised} text" and normalised in ("src", "tgt"),
        lambda name: name == wanted,
        lambda name: normalise_name(name) == normalised,
        lambda name: normalise_name(name.rpartition(".")[2]) == normalised,
        lambda name: _without_filler(name) == normalised,
        lambda name: len(normalised) <= 3 and name.casefold().startswith(f"{normalised}-"),
        # zh-CN matches a column called zh, but not a column called zh-TW.
        lambda name: (
            language
            and column_language(name) == language
            and (" " not in normalised or " " not in _without_filler(name))
        ),
    ]
    for rule in rules:
        if matches := [index for index, name in enumerate(names) if rule(name)]:
            return matches
    return []


def column_language(name: str) -> str | None:
    """Return the language that a column name refers to, or None.

    This recognises names such as `zh-CN`, `text_zh`, `Chinese (Simplified)` and `中文句子`.
    """
    return language_of(name) or language_of(_without_filler(name))


def is_id_column(name: str) -> bool:
    """Return whether a column name suggests row numbers or ids.

    The result is true for `id` and `no`, although they are also language codes.
    """
    return bool(_ID_COLUMN_NAME.fullmatch(normalise_name(name)))


def normalise_name(name: str) -> str:
    """Return `name` in lower case, with single spaces in place of `_`, `-` and white space."""
    return " ".join(re.split(r"[\s_-]+", name.strip().casefold()))


def _without_filler(name: str) -> str:
    """Return the normalised name without words such as `text` and without text in brackets."""
    return _FILLER.sub("", normalise_name(name)).strip()
