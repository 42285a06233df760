"""Attention masks and positions from segment numbers: 0 is padding, 1, 2, 3... are sentences."""

from __future__ import annotations

import mindspore as ms
from mindspore import Tensor, ops

from transformer.kernels.basic_ops import cast, reshape

_sum = ops.ReduceSum()


def is_real(segments: Tensor) -> Tensor:
    return cast(segments > 0, ms.int32)


def positions(segments: Tensor) -> Tensor:
    """int32 [B, L]: each token's place in its own sentence; 0 for padding."""
    earlier = _same_sentence(segments, segments) * _not_later(segments)  # [B, L, L]
    return (cast(_count_keys(earlier), ms.int32) - 1) * is_real(segments)


def visible_keys(query_segments: Tensor, key_segments: Tensor, causal: bool) -> Tensor:
    """fp32 [B, T, S]: 1 where a query may see a key.

    A query with nothing to see, such as padding, sees key 0: no kernel meets a fully masked row.
    """
    visible = _same_sentence(query_segments, key_segments)
    if causal:
        visible = visible * _not_later(key_segments)
    # Not `<`: that becomes an operator which older MindSpore lacks, and exports hold this code.
    is_blind = cast(_count_keys(visible) <= 0.5, ms.float32)  # [B, T]
    is_first = cast(columns(key_segments) <= 0, ms.float32)  # [S]
    return visible + ops.expand_dims(is_blind, 2) * is_first


def _same_sentence(query_segments: Tensor, key_segments: Tensor) -> Tensor:
    keys = key_segments + is_real(key_segments) - 1  # padding becomes -1, which no query equals
    return cast(ops.expand_dims(query_segments, 2) == ops.expand_dims(keys, 1), ms.float32)


def _not_later(segments: Tensor) -> Tensor:
    places = columns(segments)
    return cast(ops.expand_dims(places, 1) >= places, ms.float32)  # [L, L]


def columns(segments: Tensor) -> Tensor:
    return cast(ops.range(0, segments.shape[1], 1), ms.int32)


def _count_keys(visible: Tensor) -> Tensor:
    rows, queries, keys = visible.shape
    return reshape(_sum(reshape(visible, (-1, keys)), 1), (rows, queries))
