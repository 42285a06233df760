"""The size of the KV cache that validation keeps. This module does not import MindSpore."""

from __future__ import annotations

from transformer.decoding.engines.paged import DEFAULT_CACHE_MEGABYTES
from transformer.model.spec import ModelSpec
from transformer.runtime.chips import Chip
from transformer.runtime.rank_layout import RankLayout

_SMALL_CACHE_BYTES = 64 * 2**20
_MIN_TOKENS = 2048
_MAX_SEQUENCES = 512


def validation_cache_bytes(
    spec: ModelSpec, chip: Chip, layout: RankLayout, bytes_per_value: int
) -> int:
    """Return the most that the cache of the decoding graphs takes on one rank."""
    widths = spec.attention_heads.split(layout.tensor).widths[1:]
    token_bytes = spec.decoder_layers * sum(widths) * bytes_per_value
    if has_small_cache(chip, layout):
        return max(_SMALL_CACHE_BYTES, _MIN_TOKENS * token_bytes)
    return min(DEFAULT_CACHE_MEGABYTES * 2**20, _MAX_SEQUENCES * spec.max_positions * token_bytes)


def has_small_cache(chip: Chip, layout: RankLayout) -> bool:
    """CPU ranks share their memory, so the usual cache would undo what splitting a model saves."""
    return chip.is_cpu and layout.is_split
