"""Attention masks and positions, computed from segment numbers.

In a packed row, the segment number 0 marks padding, and 1, 2, 3... mark the sentences. In shapes, B
is rows, L the row length, T queries and S keys. `uses_aclnn` is the backend's field of that name.
"""

from __future__ import annotations

import mindspore as ms
from mindspore import Tensor, mint, ops

from transformer.kernels.basic_ops import cast, reshape

_sum = ops.ReduceSum()


def is_real(segments: Tensor) -> Tensor:
    """Return an int32 tensor that is 1 for tokens and 0 for padding."""
    return cast(segments > 0, ms.int32)


def positions(segments: Tensor, uses_aclnn: bool = False) -> Tensor:
    """Return each token's position within its sentence, as int32 [B, L]. Padding gets 0."""
    if uses_aclnn:
        indices = columns(segments, True)
        is_earlier = reshape(indices, (-1, 1)) > indices  # [L, L]
        is_counted = mint.logical_and(_are_in_same_sentence(segments, segments), is_earlier)
        return cast(mint.sum(is_counted, 2, dtype=ms.float32), ms.int32)
    earlier = _same_sentence(segments, segments) * _causal_mask(segments)  # [B, L, L]
    return (cast(_count_keys(earlier), ms.int32) - 1) * is_real(segments)


def visible_keys(query_segments: Tensor, key_segments: Tensor, causal: bool) -> Tensor:
    """Return an fp32 tensor [B, T, S] that is 1 where a query may attend to a key.

    A query that has no such key, such as padding, attends to key 0. No kernel then has to handle a
    row in which every key is masked.
    """
    visible = _same_sentence(query_segments, key_segments)
    if causal:
        visible = visible * _causal_mask(key_segments)
    # Do not use `<` here. Exports contain this code, and older MindSpore lacks that operator.
    sees_no_key = cast(_count_keys(visible) <= 0.5, ms.float32)  # [B, T]
    is_first = cast(columns(key_segments) <= 0, ms.float32)  # [S]
    return visible + ops.expand_dims(sees_no_key, 2) * is_first


def _same_sentence(query_segments: Tensor, key_segments: Tensor) -> Tensor:
    return cast(_are_in_same_sentence(query_segments, key_segments), ms.float32)


def _are_in_same_sentence(query_segments: Tensor, key_segments: Tensor) -> Tensor:
    keys = key_segments + is_real(key_segments) - 1  # Padding becomes -1, which matches no query.
    return ops.expand_dims(query_segments, 2) == ops.expand_dims(keys, 1)


def _causal_mask(segments: Tensor) -> Tensor:
    indices = columns(segments)
    return cast(ops.expand_dims(indices, 1) >= indices, ms.float32)  # [L, L]


def columns(segments: Tensor, uses_aclnn: bool = False) -> Tensor:
    """Return the column indices 0 to L - 1, as int32."""
    if uses_aclnn:
        return mint.arange(segments.shape[1], dtype=ms.int32)
    return cast(ops.range(0, segments.shape[1], 1), ms.int32)


def _count_keys(visible: Tensor) -> Tensor:
    rows, queries, keys = visible.shape
    return reshape(_sum(reshape(visible, (-1, keys)), 1), (rows, queries))
