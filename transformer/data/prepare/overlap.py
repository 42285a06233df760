"""Compute hash keys that detect validation and test pairs in the training data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from transformer.config.schema import Config
from transformer.data.corpus import CorpusReader
from transformer.data.prepare.survey import text_keys, unordered_keys
from transformer.text.tokenizers.pair import SIDES

# Multiplying by an odd number keeps different 64-bit keys different.
_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class EvaluationKeys(NamedTuple):
    """The sorted hash keys of the pairs in the validation and test sets."""

    ordered: np.ndarray  # one key for each source and reference, exactly as in the file
    unordered: np.ndarray  # keys that ignore the direction, and a tag at the start of the source


def pair_keys(source_keys: np.ndarray, target_keys: np.ndarray) -> np.ndarray:
    """Return a key for each pair. Swapping source and target gives a different key."""
    return source_keys * _ODD_MULTIPLIER + target_keys


def is_among(keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return for each key whether it is in `wanted`.

    np.isin gives the same result, but sorts the keys of the whole corpus and needs much memory.
    """
    if not len(wanted):
        return np.zeros(len(keys), bool)
    wanted = np.unique(wanted)
    return np.asarray(wanted.take(np.searchsorted(wanted, keys), mode="clip") == keys)


def evaluation_keys(
    config: Config, valid: Sequence[CorpusReader], test: Sequence[CorpusReader]
) -> tuple[EvaluationKeys, list[str]]:
    """Return the keys of all validation and test pairs, and a list of warnings.

    There is a warning for each test set that shares pairs with a validation set.
    """
    keys = {reader: _keys_of_set(config, reader) for reader in (*valid, *test)}
    warnings = [
        f"data.test.{test_set.name} shares {shared_count:,} pair(s) with "
        f"data.valid.{valid_set.name}, in the same or the opposite direction. Validation selects "
        "the best model, so the test score may be too high. Remove those pairs from one of the "
        "sets."
        for test_set in test
        for valid_set in valid
        if (
            shared_count := len(np.intersect1d(keys[test_set].unordered, keys[valid_set].unordered))
        )
    ]
    no_keys = np.empty(0, np.uint64)
    merged = EvaluationKeys(
        np.unique(np.concatenate([no_keys, *(part.ordered for part in keys.values())])),
        np.unique(np.concatenate([no_keys, *(part.unordered for part in keys.values())])),
    )
    return merged, warnings


def _keys_of_set(config: Config, reader: CorpusReader) -> EvaluationKeys:
    """Return the keys of the pairs in one validation or test set."""
    pairs = [
        (source.strip(), reference.strip())
        for shard in reader.shards
        for _, (source, *references) in reader.records(shard)
        for reference in references
    ]
    raw_sides = [[pair[index] for pair in pairs] for index in range(len(SIDES))]
    ordered = pair_keys(*(text_keys(config, side, texts) for side, texts in zip(SIDES, raw_sides)))

    # A source may already start with a tag. Such a pair also gets a key without the tag.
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
