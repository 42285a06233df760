"""The fused attention for inference, with one query a row and a paged KV cache.

The facts come from `aclnnFusedInferAttentionScoreV2.md` in CANN's ops-transformer, and its rules
for "Q_S equal to 1". The rule that a block size is a multiple of 16 is from the document of
`aclnnIncreFlashAttentionV4`, which serves that case. Other uses of the operator are refused here.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from .indexing import in_range
from .registry import aclnn
from .rules import chips, require, tensors_in


class _Inputs(NamedTuple):
    """The inputs that paged attention uses. `unused` holds the other optional ones."""

    query: Any
    keys: list
    values: list
    mask: Any  # true where a key is hidden
    lengths: Any
    block_tables: Any
    heads: int
    scale: float
    layout: str
    kv_heads: int
    block_size: int
    unused: list

    @classmethod
    def from_arguments(cls, arguments):
        heads, scale, _, _, layout, kv_heads, _, _, block_size, _, returns_lse = arguments[24:35]
        require(not returns_lse, "The emulator does not return the log-sum-exp.")
        unused = [arguments[3], *arguments[7:14], *arguments[15:23]]
        tensors = (*arguments[:3], arguments[4], arguments[6], arguments[14])
        return cls(*tensors, heads, scale, layout, kv_heads or heads, block_size, unused)


def paged_attention(*arguments):
    inputs = _Inputs.from_arguments(arguments)
    (keys,), (values,) = inputs.keys, inputs.values
    head_size = keys.shape[2] // inputs.kv_heads
    context = np.zeros_like(inputs.query)
    for row, length in enumerate(np.broadcast_to(inputs.lengths, len(context))):
        blocks = inputs.block_tables[row, : math.ceil(length / inputs.block_size)]
        key, value = (
            pool[in_range(blocks, len(pool))].reshape(-1, inputs.kv_heads, head_size)[:length]
            for pool in (keys, values)
        )
        query = inputs.query[row].reshape(inputs.kv_heads, -1, head_size)
        scores = query @ key.transpose(1, 2, 0) * np.float32(inputs.scale)
        if inputs.mask is not None:
            scores = np.where(inputs.mask[row].ravel()[:length], np.finfo(np.float32).min, scores)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
        context[row] = (weights @ value.transpose(1, 0, 2)).reshape(-1)
    return context, None


def _check_tensors(call):
    inputs = _Inputs.from_arguments(call.inputs)
    query = inputs.query
    require(
        inputs.layout == "BSH" and len(query.shape) == 3 and query.shape[1] == 1,
        "The emulator has only the layout BSH, with one query a row.",
    )
    require(
        not any(tensor.shape and math.prod(tensor.shape) for tensor in tensors_in(inputs.unused)),
        "The emulator has no shift, quantization, padding or shared prefix.",
    )
    require(len(inputs.keys) == len(inputs.values) == 1, "The keys must be one tensor.")
    (keys,), (values,) = inputs.keys, inputs.values
    require(keys == values, "The keys and the values must have the same type and shape.")
    require(
        query.dtype == keys.dtype and query.dtype in ("float16", "bfloat16"),
        "The query and the keys must both be float16 or both be bfloat16.",
    )
    require(
        0 < inputs.heads <= 256 and inputs.heads % inputs.kv_heads == 0,
        "There must be 1 to 256 query heads, and the number of key heads must divide that number.",
    )
    head_size, remainder = divmod(query.shape[2], inputs.heads)
    require(not remainder and head_size <= 512, "The query must hold whole heads of at most 512.")
    require(
        inputs.block_size in range(16, 513, 16),
        "The block size must be a multiple of 16, up to 512.",
    )
    width = inputs.kv_heads * head_size
    require(
        tuple(keys.shape[1:]) == (inputs.block_size, width) and width <= 2**16,
        "The keys must be [blocks, block size, key heads * head size], and at most 64K wide.",
    )
    require(call.outputs[0] == query, "The output must have the query's type and shape.")


def _check_tables(call):
    inputs = _Inputs.from_arguments(call.inputs)
    rows, tables = inputs.query.shape[0], inputs.block_tables
    require(tables is not None, "The emulator has no attention without a block table.")
    require(
        tables.dtype == "int32" and len(tables.shape) == 2 and tables.shape[0] == rows <= 2**16,
        "The block table must be int32, with a row for each of at most 65,536 queries.",
    )
    require(
        inputs.lengths and len(inputs.lengths) in (1, rows),
        "The lengths of the keys must be given once, or once for each row.",
    )
    blocks = -(-np.broadcast_to(inputs.lengths, rows) // inputs.block_size)
    require(blocks.max() <= tables.shape[1], "The block table is too narrow for the lengths.")
    if (mask := inputs.mask) is not None:
        require(mask.dtype in ("bool", "int8", "uint8"), "The mask must be bool, int8 or uint8.")
        require(
            tuple(mask.shape[:-1]) in ((rows,), (rows, 1), (rows, 1, 1))
            and mask.shape[-1] >= blocks.max() * inputs.block_size,
            "The mask must have a row for each query, which covers the longest row's blocks.",
        )
    require(
        blocks.sum() <= inputs.keys[0].shape[0],
        "The cache must have at least as many blocks as all rows need together.",
    )


_SIGNATURE = "TLLTTAA" + "T" * 16 + "AidiisiiiiibiiOO"
aclnn(
    "FusedInferAttentionScoreV2",
    _SIGNATURE,
    paged_attention,
    chips("a2", "a3"),
    _check_tensors,
    _check_tables,
)
