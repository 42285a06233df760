"""Flash attention and its gradient. B is rows, N query heads, T queries, S keys, D the head size.

The facts come from the documentation, the tiling code and the kernels of `flash_attention_score`
and `flash_attention_score_grad` in CANN's ops-transformer.
"""

import math
from typing import NamedTuple

import numpy as np

from .dropout import unpack_mask
from .registry import aclnn
from .rules import require

_FLOATS = ("float16", "bfloat16", "float32")
_STATISTICS_WIDTH = 8  # Each softmax maximum and sum is stored this many times.
# For each layout, this is the order of axes that turns a tensor with split heads into [B, N, T, D].
_AXES = {"BNSD": (0, 1, 2, 3), "BSND": (0, 2, 1, 3), "BSH": (0, 2, 1, 3), "SBH": (1, 2, 0, 3)}


class _Options(NamedTuple):
    """The last eight inputs, which the operator and its gradient share."""

    scale: float
    keep_rate: float
    tokens_before: int
    tokens_after: int
    heads: int
    layout: str
    inner_precise: int
    sparse_mode: int


def _head_size(query_shape, options):
    return query_shape[-1] // options.heads if len(options.layout) == 3 else query_shape[-1]


def _split_heads(x, head_size, layout):
    """Rearrange a tensor of the given layout as [B, heads, T, D]."""
    return x.reshape(*x.shape[:2], -1, head_size).transpose(_AXES[layout])


def _merge_heads(x, shape, layout):
    """Undo `_split_heads`, for a tensor that had the given shape."""
    return x.transpose(np.argsort(_AXES[layout])).reshape(shape)


def _repeated_heads(tensors, options):
    """Return each tensor as [B, N, T or S, D]. Adjacent query heads share a key and value head."""
    head_size = _head_size(tensors[0].shape, options)
    split = [_split_heads(tensor, head_size, options.layout) for tensor in tensors]
    return [tensor.repeat(options.heads // tensor.shape[1], 1) for tensor in split]


def _scores(query, key, mask, options):
    scores = query @ key.swapaxes(-1, -2) * np.float32(options.scale)
    return np.where(mask, np.finfo(np.float32).min, scores) if _is_given(mask) else scores


def _dropout_factors(drop_mask, shape, options):
    """The bits of the mask follow the order [B, N, T, S], whatever the layout is."""
    if not _is_given(drop_mask):
        return np.float32(1)
    return unpack_mask(drop_mask, shape) / np.float32(options.keep_rate)


def _is_given(tensor):
    return tensor is not None and len(tensor.shape) > 0 and math.prod(tensor.shape) > 0


def flash_attention(query, key, value, shift, drop_mask, padding, mask, prefix, *options):
    options, shape = _Options(*options), query.shape
    query, key, value = _repeated_heads((query, key, value), options)
    scores = _scores(query, key, mask, options)
    maximum = scores.max(-1, keepdims=True)
    weights = np.exp(scores - maximum)
    total = weights.sum(-1, keepdims=True)
    context = (weights / total * _dropout_factors(drop_mask, scores.shape, options)) @ value
    statistics = (tensor.repeat(_STATISTICS_WIDTH, -1) for tensor in (maximum, total))
    return *statistics, None, _merge_heads(context, shape, options.layout)


def flash_attention_grad(query, key, value, context_grad, *inputs):
    _, drop_mask, _, mask, maximum, total, _, context, _, *options = inputs
    options, shapes = _Options(*options), (query.shape, key.shape, value.shape)
    group = options.heads // _sizes(key.shape, query, options)[1]
    query, key, value, context, context_grad = _repeated_heads(
        (query, key, value, context, context_grad), options
    )
    weights = np.exp(_scores(query, key, mask, options) - maximum[..., :1]) / total[..., :1]
    factors = _dropout_factors(drop_mask, weights.shape, options)
    weights_grad = context_grad @ value.swapaxes(-1, -2) * factors
    scores_grad = weights * (weights_grad - (context_grad * context).sum(-1, keepdims=True))
    scores_grad = scores_grad * np.float32(options.scale)
    key_grad, value_grad = (
        grad.reshape(grad.shape[0], -1, group, *grad.shape[2:]).sum(2)
        for grad in (
            scores_grad.swapaxes(-1, -2) @ query,
            (weights * factors).swapaxes(-1, -2) @ context_grad,
        )
    )
    grads = zip((scores_grad @ key, key_grad, value_grad), shapes)
    return *(_merge_heads(grad, shape, options.layout) for grad, shape in grads), None


def _sizes(shape, query, options):
    """Return B, the number of heads, the length and D of a query, key or value of this shape."""
    if len(shape) == 3:
        head_size = _head_size(query.shape, options)
        require(head_size and shape[2] % head_size == 0, "The width must hold whole heads.")
        shape = (*shape[:2], shape[2] // head_size, head_size)
    return tuple(shape[axis] for axis in _AXES[options.layout])


def _check_shared_inputs(chip, query, key, value, optional_inputs, prefix, options):
    """Check what both operators take, and return the shape of the softmax statistics."""
    shift, drop_mask, padding, mask = optional_inputs
    require(chip in ("a2", "a3"), "Only Atlas A2 and A3 have this operator.")
    require(options.layout in _AXES, f"The layout must be one of {', '.join(_AXES)}.")
    require(
        not (_is_given(shift) or _is_given(padding) or prefix or options.sparse_mode > 1),
        "The emulator has no shift, padding mask, prefix or compressed mask.",
    )
    require(
        query.dtype in _FLOATS and query.dtype == key.dtype == value.dtype,
        f"The query, key and value must have the same type, one of {', '.join(_FLOATS)}.",
    )
    require(
        len(query.shape) == len(key.shape) == len(options.layout) and key.shape == value.shape,
        "The query and key must have the axes of the layout, and the value the shape of the key.",
    )
    require(1 <= options.heads <= 256, "There must be 1 to 256 query heads.")
    rows, heads, queries, head_size = _sizes(query.shape, query, options)
    key_rows, key_heads, keys, key_head_size = _sizes(key.shape, query, options)
    require(heads == options.heads, "headNum must be the number of query heads.")
    require((rows, head_size) == (key_rows, key_head_size), "The query and key must share B and D.")
    require(heads % key_heads == 0, "The number of key heads must divide that of query heads.")
    require(head_size <= 768, "The head size must be at most 768.")
    require(0 < options.keep_rate <= 1, "keepProb must be above 0 and at most 1.")
    if _is_given(mask):
        shapes = [(*first, queries, keys) for first in ((rows, heads), (rows, 1), (1, 1), ())]
        require(mask.dtype in ("bool", "uint8"), "The attention mask must be bool or uint8.")
        require(tuple(mask.shape) in shapes, f"The mask must have one of the shapes {shapes}.")
        require(
            options.sparse_mode == 1
            or (options.tokens_before >= queries and options.tokens_after >= keys),
            "The emulator has no window that hides keys.",
        )
    require(
        _is_given(drop_mask) == (options.keep_rate < 1),
        "A dropout mask must be given if, and only if, keepProb is below 1.",
    )
    if _is_given(drop_mask):
        has_enough_bits = 8 * math.prod(drop_mask.shape) >= rows * heads * queries * keys
        require(
            drop_mask.dtype == "uint8" and has_enough_bits,
            "The dropout mask must be uint8, with a bit for each score.",
        )
    return rows, heads, queries, _STATISTICS_WIDTH


def _check_statistics(tensors, shape):
    require(
        all((tensor.dtype, tuple(tensor.shape)) == ("float32", shape) for tensor in tensors),
        f"The softmax maximum and sum must be float32 of shape {shape}.",
    )


def _check_forward(call):
    inputs, options = call.inputs, _Options(*call.inputs[8:])
    shape = _check_shared_inputs(call.chip, *inputs[:3], inputs[3:7], inputs[7], options)
    _check_statistics(call.outputs[:2], shape)
    require(call.outputs[3] == inputs[0], "The output must have the query's type and shape.")


def _check_backward(call):
    inputs, options = call.inputs, _Options(*call.inputs[13:])
    shape = _check_shared_inputs(call.chip, *inputs[:3], inputs[4:8], inputs[12], options)
    _check_statistics(inputs[8:10], shape)
    require(
        inputs[0] == inputs[3] == inputs[11],
        "The attention's output and its gradient must have the query's type and shape.",
    )
    require(call.outputs[:3] == inputs[:3], "Each gradient must have its input's type and shape.")


aclnn("FlashAttentionScore", "TTTTTTTAddiiisiiOOOO", flash_attention, _check_forward)
aclnn("FlashAttentionScoreGrad", "TTTTTTTTTTTTAddiiisiiOOOO", flash_attention_grad, _check_backward)
