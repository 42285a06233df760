"""Run a model on examples whose corpora state different languages."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

from transformer.data.corpus_languages import Languages
from transformer.translation.translator import Translator

_Result = TypeVar("_Result")


def map_by_languages(
    translator: Translator,
    languages: Sequence[Languages],
    function: Callable[..., Sequence[_Result]],
    *columns: Sequence[str],
) -> list[_Result]:
    """Return a result for each example, given its languages and its texts in `columns`.

    `function` is called once for each pair of languages. It gets a Translator for that pair, and
    the texts of that pair's examples.
    """
    groups = defaultdict(list)
    for index, pair in enumerate(languages):
        groups[translator.card.usable_languages(*pair)].append(index)
    results: dict[int, _Result] = {}
    for pair, indices in groups.items():
        texts = ([column[index] for index in indices] for column in columns)
        results.update(zip(indices, function(translator.for_languages(*pair), *texts)))
    return [results[index] for index in range(len(languages))]


def direction_name(languages: Languages, tag: str) -> str:
    """Return the name under which the scores of an example are reported, such as `en-de`."""
    return " ".join(filter(None, ["-".join(filter(None, languages)), tag]))
