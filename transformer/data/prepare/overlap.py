"""Telling when two pairs are the same, whatever their direction and their tags."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from transformer.config.schema import Config
from transformer.data.corpus import CorpusReader
from transformer.data.prepare.survey import text_keys, unordered_keys
from transformer.text.tokenizers.pair import SIDES

_ODD = np.uint64(0x9E3779B97F4A7C15)


class EvaluationKeys(NamedTuple):
    """The sorted keys of the pairs in validation and test sets."""

    ordered: np.ndarray  # of each source with each reference, as they are written
    unordered: np.ndarray  # the same in either direction, and without a tag in the source's text


def pair_keys(source_keys: np.ndarray, target_keys: np.ndarray) -> np.ndarray:
    return source_keys * _ODD + target_keys


def is_among(keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Like np.isin, which would sort the keys of the whole corpus and take much memory."""
    if not len(wanted):
        return np.zeros(len(keys), bool)
    wanted = np.unique(wanted)
    return np.asarray(wanted.take(np.searchsorted(wanted, keys), mode="clip") == keys)


def evaluation_keys(
    config: Config, valid: Sequence[CorpusReader], test: Sequence[CorpusReader]
) -> tuple[EvaluationKeys, list[str]]:
    """Return the keys, and a warning for each test set that shares pairs with a validation set."""
    keys = {reader: _keys_of_set(config, reader) for reader in (*valid, *test)}
    warnings = [
        f"data.test.{test_set.name} shares {shared:,} pair(s) with data.valid.{valid_set.name}, in "
        "the same or the opposite direction. Validation chooses the model, so the test score may "
        "be too high. Remove those pairs from one of the sets."
        for test_set in test
        for valid_set in valid
        if (shared := len(np.intersect1d(keys[test_set].unordered, keys[valid_set].unordered)))
    ]
    nothing = np.empty(0, np.uint64)
    merged = EvaluationKeys(
        np.unique(np.concatenate([nothing, *(part.ordered for part in keys.values())])),
        np.unique(np.concatenate([nothing, *(part.unordered for part in keys.values())])),
    )
    return merged, warnings


def _keys_of_set(config: Config, reader: CorpusReader) -> EvaluationKeys:
    pairs = [
        (source.strip(), reference.strip())
        for shard in reader.shards
        for _, (source, *references) in reader.records(shard)
        for reference in references
    ]
    written = [[pair[index] for pair in pairs] for index in range(len(SIDES))]
    ordered = pair_keys(*(text_keys(config, side, texts) for side, texts in zip(SIDES, written)))

    tags = config.data.tags
    pairs = [pair for pair in pairs if any(pair)]
    pairs += [
        (source.removeprefix(tag).lstrip(), reference)
        for source, reference in pairs
        for tag in tags
        if source.startswith(f"{tag} ")
    ]
    sides = [[pair[index] for pair in pairs] for index in range(len(SIDES))]
    return EvaluationKeys(ordered, unordered_keys(config, sides))
