"""The languages that a corpus states for itself, and the examples that carry them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Optional

from transformer.config.sections.data import SPLITS, Corpus, DataConfig
from transformer.text.language_codes import is_same_language
from transformer.text.tokenizers.pair import SIDES
from transformer.utils.errors import UserError

Languages = tuple[Optional[str], Optional[str]]  # the source language and the target language
NO_LANGUAGES: Languages = (None, None)


class _ExampleWithLanguages(tuple[str, ...]):
    languages: Languages


def with_languages(example: Iterable[str], languages: Sequence[str | None]) -> tuple[str, ...]:
    """Return the example as a tuple of texts, from which `languages_of` can read `languages`."""
    if not any(languages):
        return tuple(example)
    labelled = _ExampleWithLanguages(example)
    labelled.languages = (languages[0], languages[1])
    return labelled


def languages_of(example: Sequence[str]) -> Languages:
    """Return the languages that an example's corpus states. None stands for the model's default."""
    return example.languages if isinstance(example, _ExampleWithLanguages) else NO_LANGUAGES


def corpus_languages(corpus: Corpus, data: DataConfig) -> Languages:
    """Return the languages that the corpus states, or else those of the `data` section."""
    return (
        corpus.source_language or data.source_language,
        corpus.target_language or data.target_language,
    )


def common_language(data: DataConfig, side: str) -> str | None:
    """Return the language of a side, if all training corpora state the same one."""
    first, *others = [getattr(corpus, f"{side}_language") for corpus in data.train.values()] or [""]
    is_common = first and all(other and is_same_language(first, other) for other in others)
    return first if is_common else None


def check_corpus_languages(
    data: DataConfig, takes_language: Callable[[str], bool], check: Callable[[str, str], None]
) -> None:
    """Raise a UserError if a language of a corpus is missing, is unknown, or has no effect.

    `takes_language(side)` says whether the model is told the language of that side.
    `check(side, language)` raises a UserError for a language that the model does not know.
    """
    if data.is_sample:
        _check_known("data.", (data.source_language, data.target_language), takes_language, check)
    for split in SPLITS:
        for name, corpus in getattr(data, split).items():
            prefix = f"data.{split}.{name}."
            check_languages_are_used(corpus, prefix, takes_language, is_scored=split != "train")
            _check_known(prefix, corpus_languages(corpus, data), takes_language, check)


def check_languages_are_used(
    corpus: Corpus, prefix: str, takes_language: Callable[[str], bool], is_scored: bool
) -> None:
    """Raise a UserError if a corpus states a language that has no effect.

    A language also selects a column of a table, and BLEU's tokenizer for a set that is scored.
    """
    if corpus.format not in ("text", "mindrecord") and not corpus.columns:
        return
    for side in ["source"] if is_scored else SIDES:
        if getattr(corpus, f"{side}_language") and not takes_language(side):
            raise UserError(
                f"{prefix}{side}_language has no effect, because this model cannot be told its "
                f"{side} language. Remove that key. To train one model for several target "
                "languages, give each corpus a tag such as <2de>."
            )


def _check_known(
    prefix: str,
    languages: Languages,
    takes_language: Callable[[str], bool],
    check: Callable[[str, str], None],
) -> None:
    for side, language in zip(SIDES, languages):
        if not takes_language(side):
            continue
        if not language:
            raise UserError(
                f"this model or its instruction needs the {side} language of each corpus. "
                f"Set {prefix}{side}_language"
                + ("." if prefix == "data." else f", or data.{side}_language for all corpora.")
            )
        try:
            check(side, language)
        except UserError as error:
            raise UserError(f"{prefix}{side}_language: {error}") from None
