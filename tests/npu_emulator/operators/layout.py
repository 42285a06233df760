"""Operators that fill, copy, join and split tensors.

The source of each entry is `docs/aclnn<Name>.md` of ops-math, with the dtype lists of
`op_api/aclnn_<name>.cpp` and the AI Core lists of the kernel's launcher beside that file. The
documents of Permute, Slice, SplitWithSize and Tril leave out the 310P, and that of Flip leaves out
the 910A too. Their source still serves those chips, and the entries follow the source.
"""

import math

import numpy as np

from .dtypes import ALL, COMMON, FLOATS, HALF_AND_SINGLE, INTEGERS, WIDE_UNSIGNED, scalar_like
from .registry import aclnn
from .rules import (
    OUT,
    accepts,
    ai_core,
    axes,
    broadcast_shape,
    broadcasts,
    rank,
    require,
    require_output_shape,
    same_dtype,
    same_shape,
)

EXCEPT_F64 = f"{HALF_AND_SINGLE} {INTEGERS} {WIDE_UNSIGNED} bool"
FILL_KERNEL = f"{HALF_AND_SINGLE} i8 i32 i64 bool"
_KEEPS_DTYPE = same_dtype(0, OUT)


def fill(x, value):
    return np.full_like(x, np.reshape(scalar_like(x, value), ()))


def single_value(call):
    shape = tuple(call.inputs[1].shape)
    require(shape in ((), (1,)), f"The value has the shape {shape}, but must be one number.")


def arange(start, end, step):
    return start + step * np.arange(math.ceil((end - start) / step))


def arange_rule(call):
    start, end, step = call.inputs
    require(step != 0 and (end - start) * step >= 0, "The step must lead from start to end.")


def expand(x, sizes):
    old_sizes = (1,) * (len(sizes) - x.ndim) + x.shape
    return np.broadcast_to(x, [old if new == -1 else new for old, new in zip(old_sizes, sizes)])


def expand_rule(call):
    require_output_shape(call, broadcast_shape(call.inputs[0].shape, call.outputs[0].shape))


def repeat_rule(call):
    x, repeats = call.inputs
    require(len(x.shape) <= len(repeats) <= 8, "Each axis needs a count, and 8 is the most.")
    repeated_count = sum(count != 1 for count in repeats[1:])
    require(repeated_count <= 3, "Besides the first axis, at most 3 axes can be repeated.")


def permute_rule(call):
    x, order = call.inputs
    require(len(order) == len(x.shape), "The order must name every axis.")


def cat(parts, axis):
    return np.concatenate([part for part in parts if part.shape != (0,)] or parts, axis)


def cat_rule(call):
    """A list may have any length, since op_api joins a long one in several rounds."""
    parts, axis = call.inputs
    require(parts, "The list of tensors is empty.")
    other_sizes = set()
    for shape in (tuple(part.shape) for part in parts if tuple(part.shape) != (0,)):
        require(-len(shape) <= axis < len(shape), f"The shape {shape} has no axis {axis}.")
        other_sizes.add(tuple(np.delete(shape, axis)))
    require(len(other_sizes) <= 1, "The tensors may differ only along the joined axis.")


def stack_rule(call):
    parts, axis = call.inputs
    require(parts, "The list of tensors is empty.")
    count = len(parts[0].shape) + 1
    require(-count <= axis < count, f"An output of {count} axes has no axis {axis}.")


def split_evenly(x, size, axis):
    return np.split(x, range(size, x.shape[axis], size), axis)


def split_with_sizes(x, sizes, axis):
    return np.split(x, np.cumsum(sizes)[:-1], axis)


def sizes_rule(call):
    x, sizes, axis = call.inputs
    require(sum(sizes) == x.shape[axis], "The sizes must add up to the length of the axis.")
    require(len(sizes) <= 32 or x.dtype != "float64", "float64 can be split in 32 parts at most.")


def slice_axis(x, axis, start, end, step):
    return x[(slice(None),) * (axis % x.ndim) + (slice(start, end, step),)]


def positive_step(call):
    require(call.inputs[4] > 0, "The step must be positive.")


def constant_pad(x, padding, value):
    """The pairs of `padding` start from the last axis, and a negative number cuts."""
    pairs = np.zeros((x.ndim, 2), int)
    pairs[x.ndim - len(padding) // 2 :] = np.reshape(padding, (-1, 2))[::-1]
    padded = np.pad(x, np.maximum(pairs, 0), constant_values=scalar_like(x, value))
    cuts = np.maximum(-pairs, 0)
    return padded[tuple(slice(start, size - end) for (start, end), size in zip(cuts, padded.shape))]


def padding_rule(call):
    x, padding, _ = call.inputs
    is_valid = len(padding) % 2 == 0 and len(padding) <= 2 * len(x.shape)
    require(is_valid, "The padding must be pairs, and at most one pair for each axis.")


# fmt: off
aclnn("InplaceCopy", "MT", lambda x, source: np.broadcast_to(source, x.shape),
      accepts(ALL), broadcasts)
aclnn("InplaceZero", "M", np.zeros_like, accepts(f"{COMMON} u16"), ai_core(f"{FILL_KERNEL} u8"))
aclnn("InplaceOne", "M", np.ones_like, accepts(COMMON),
      ai_core(f"{HALF_AND_SINGLE} i8 u8 i32", on_a2="bool"))
aclnn("InplaceFillScalar", "MS", fill, accepts(COMMON, on_a2=WIDE_UNSIGNED),
      ai_core(FILL_KERNEL, on_a2=WIDE_UNSIGNED))
aclnn("InplaceFillTensor", "MT", fill, accepts(COMMON), single_value, ai_core(FILL_KERNEL, 0))
aclnn("Arange", "SSSO", arange, accepts(f"{FLOATS} i32 i64", OUT), arange_rule,
      ai_core(f"{HALF_AND_SINGLE} i32 i64", OUT))

aclnn("Expand", "TAO", expand, accepts(f"{FILL_KERNEL} u8"), _KEEPS_DTYPE, expand_rule)
aclnn("Repeat", "TAO", np.tile, accepts(f"{COMMON} u32 u64", on_a2="u16", on_310p="u16"),
      _KEEPS_DTYPE, repeat_rule,
      ai_core(f"{HALF_AND_SINGLE} i32 i64 bool", on_a2=EXCEPT_F64, on_310p=EXCEPT_F64))
aclnn("Permute", "TAO", np.transpose, accepts(ALL), _KEEPS_DTYPE, axes(1), permute_rule,
      ai_core(EXCEPT_F64))
aclnn("Flip", "TAO", lambda x, flipped: np.flip(x, tuple(flipped)), accepts(COMMON), _KEEPS_DTYPE,
      axes(1), ai_core(f"{HALF_AND_SINGLE} i16 i32 i64"))
aclnn("Tril", "TiO", np.tril, accepts(ALL), _KEEPS_DTYPE, rank(2, 8))
aclnn("Triu", "TiO", np.triu, accepts(ALL), _KEEPS_DTYPE, rank(2, 8))

aclnn("Cat", "LiO", cat, accepts(COMMON), cat_rule, ai_core(COMMON))
aclnn("Stack", "LiO", np.stack, accepts(ALL), stack_rule, same_shape(), ai_core(ALL))
SPLIT_KERNEL = f"{HALF_AND_SINGLE} i8 u8 i64"
aclnn("SplitTensor", "TiiO", split_evenly, accepts(COMMON), rank(1, 8), axes(2),
      ai_core(SPLIT_KERNEL))
aclnn("SplitWithSize", "TAiO", split_with_sizes, accepts(COMMON), rank(1, 8), axes(2), sizes_rule,
      ai_core(SPLIT_KERNEL))
aclnn("Slice", "TiiiiO", slice_axis, accepts(f"{FILL_KERNEL} u8"), _KEEPS_DTYPE, rank(1, 8),
      axes(1), positive_step)
aclnn("ConstantPadNd", "TASO", constant_pad, accepts(ALL), _KEEPS_DTYPE, padding_rule,
      ai_core(f"{HALF_AND_SINGLE} i32", on_a2="i8"))
# fmt: on
