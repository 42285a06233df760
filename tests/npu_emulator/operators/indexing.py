"""Operators that read, write or sort by index.

The source of each entry is `docs/aclnn<Name>.md` of ops-nn (ops-math for OneHot and Sort), with the
dtype lists of `op_api/aclnn_<name>.cpp` and the AI Core conditions of the kernel's launcher. The
documents of Gather, IndexAdd and the scatters name only the A2 and the A3, and that of
EmbeddingDenseBackward leaves out the 310P. Their source still serves the other chips, and the
entries follow the source.

An index out of range is an error here. A device would read or write other memory.
"""

import math

import numpy as np

from .dtypes import ALL, COMMON, HALF_AND_SINGLE, INDICES, INTEGERS, NUMBERS, scalar_like
from .float_status import cast_down_to_float16
from .layout import EXCEPT_F64
from .registry import aclnn
from .rules import (
    OUT,
    OUT2,
    accepts,
    ai_core,
    axes,
    rank,
    require,
    same_dtype,
    same_shape,
)

GATHER_KERNEL = ai_core(EXCEPT_F64, 0, on_a2="f64")
SCATTER_UPDATE_KERNEL = ai_core("f16 f32 i32", 0, on_a2="bf16 i64")


def in_range(indices, count, allows_negative=False):
    lowest = -count if allows_negative else 0
    is_valid = not indices.size or lowest <= indices.min() <= indices.max() < count
    require(is_valid, f"An index is outside the range from {lowest} to {count - 1}.")
    return indices


def take(x, axis, indices, allows_negative=False):
    return np.take(x, in_range(indices, x.shape[axis], allows_negative), axis)


def element_index(x, axis, indices, allows_negative=False):
    """Return the NumPy index of the elements of `x` that a gather or a scatter names."""
    index = list(np.indices(indices.shape, sparse=True))
    index[axis] = in_range(indices, x.shape[axis], allows_negative)
    return tuple(index)


def gather(x, axis, indices):
    x, indices = np.atleast_1d(x, indices)
    return x[element_index(x, axis, indices, allows_negative=True)]


def index_fits(call):
    """The index must have the input's rank, and no larger size except along the axis."""
    x, axis, indices = call.inputs[:3]
    shape, index_shape = tuple(x.shape) or (1,), tuple(indices.shape) or (1,)
    require(len(shape) == len(index_shape), "The index must have as many axes as the input.")
    fits = (np.delete(index_shape, axis) <= np.delete(shape, axis)).all()
    require(fits, f"The index of shape {index_shape} is larger than the input of shape {shape}.")


def scatter(x, axis, indices, source, reduction=0):
    """`reduction` is 0 to replace, 1 to add and 2 to multiply."""
    result, indices = np.atleast_1d(x.copy(), indices)
    index = element_index(result, axis, indices)
    if np.ndim(source):
        source = source[tuple(map(slice, indices.shape))]
    source = np.asarray(scalar_like(x, source)).astype(x.dtype)
    if reduction == 0:
        result[index] = source
    else:
        {1: np.add, 2: np.multiply}[reduction].at(result, index, source)
    return result


def scatter_placement(x, axis, indices, chip):
    """Return where scatter_elements.cpp runs a scatter.

    On a 910A the source compares a row with half of the core's buffer, whose size it asks of the
    device. The 128 KB here is an assumption.
    """
    if x.dtype not in ("float16", "bfloat16", "float32", "int8", "uint8", "int32"):
        return "ai_cpu"
    shape = tuple(x.shape) or (1,)
    if chip == "310p":
        is_rows = len(shape) == 2 and axis in (1, -1)
        fits = is_rows and shape[1] < 48_000 and indices.shape[0] >= 3
    elif chip == "910a":
        is_small = math.prod(shape) <= 2**21 and math.prod(indices.shape) <= 30_000
        fits = is_small or shape[axis] * np.dtype(x.dtype).itemsize <= 2**17
    else:
        fits = True
    return "ai_core" if fits else "ai_cpu"


def scatter_rule(call):
    index_fits(call)
    require(call.inputs[4:] in ([], [0], [1], [2]), "The reduction must be 0, 1 or 2.")
    return scatter_placement(*call.inputs[:3], call.chip)


def source_covers_index(call):
    index_shape, shape = (tuple(tensor.shape) or (1,) for tensor in call.inputs[2:4])
    covers = len(shape) == len(index_shape) and np.less_equal(index_shape, shape).all()
    require(covers, f"The source of shape {shape} does not cover the index of {index_shape}.")


def index_add(x, axis, indices, source, alpha):
    result = x.copy()
    indices = in_range(indices.reshape(-1), x.shape[axis])
    rows = np.moveaxis(source * scalar_like(x, alpha), axis, 0).astype(x.dtype)
    np.add.at(np.moveaxis(result, axis, 0), indices, rows)
    return result


def one_slice_for_each_index(call):
    x, axis, indices, source = call.inputs[:4]
    expected = list(x.shape) or [1]
    expected[axis] = math.prod(indices.shape)
    require((list(source.shape) or [1]) == expected, f"The source must have the shape {expected}.")


def index_copy(x, axis, indices, source):
    result = x.copy()
    indices = in_range(indices.reshape(-1), x.shape[axis])
    np.moveaxis(result, axis, 0)[indices] = np.moveaxis(source, axis, 0)
    return result


def embedding_backward(dy, indices, row_count, padding_index, divides_by_count):
    indices = in_range(indices.astype(np.int64).reshape(-1), row_count)
    table = np.zeros((row_count, dy.shape[-1]), dy.dtype)
    np.add.at(table, indices, dy.reshape(-1, dy.shape[-1]))
    if divides_by_count:
        table /= np.maximum(np.bincount(indices, minlength=row_count), 1)[:, None]
    if 0 <= padding_index < row_count:
        table[padding_index] = 0
    return table


def one_row_for_each_index(call):
    dy, indices = call.inputs[:2]
    is_equal = math.prod(dy.shape[:-1]) == math.prod(indices.shape)
    require(is_equal, "The gradient must have one row for each index.")


def advanced_index(indices):
    """An empty tensor in the list stands for a whole axis."""
    return tuple(slice(None) if index.shape == (0,) else index for index in indices)


def index_placement(call):
    indices = [index for index in call.inputs[1] if tuple(index.shape) != (0,)]
    require(len(call.inputs[1]) <= len(call.inputs[0].shape), "There are more indices than axes.")
    has_mask = any(index.dtype == "bool" for index in indices)
    return "ai_cpu" if has_mask or len({tuple(index.shape) for index in indices}) > 1 else "ai_core"


def one_hot(indices, depth, on, off, axis):
    """An index outside the classes gives a row of `off`."""
    rows = np.where(indices[..., None] == np.arange(depth), on.flat[0], off.flat[0])
    return np.moveaxis(rows, -1, axis)


def sort(x, stable, axis, descending):
    """Equal values keep their order, and NaN counts as the largest value."""
    if descending:
        reversed_order = np.argsort(np.flip(x, axis), axis, kind="stable")
        order = x.shape[axis] - 1 - np.flip(reversed_order, axis)
    else:
        order = np.argsort(x, axis, kind="stable")
    return np.take_along_axis(x, order, axis), order


def sort_placement(call):
    x, _, axis, _ = call.inputs
    dtypes = ("float16",) if call.chip == "910a" else ("float16", "bfloat16", "float32")
    return "ai_core" if x.dtype in dtypes and x.shape[axis] > 1 else "ai_cpu"


def top_k(x, k, axis, largest, is_sorted):
    require(0 <= k <= x.shape[axis], f"An axis of length {x.shape[axis]} has no top {k}.")
    return tuple(result.take(range(k), axis) for result in sort(x, True, axis, largest))


def top_k_placement(call):
    """A 910A sends a large input with k under 8 to the AI CPU (topk.cpp)."""
    x, k = call.inputs[:2]
    is_slow = call.chip == "910a" and math.prod(x.shape) > 32_768 and k < 8
    return "ai_core" if x.dtype in ("float16", "bfloat16", "float32") and not is_slow else "ai_cpu"


def round_top_k(call, values):
    """The 910A's kernel has only float16, so float32 values are cast down and back."""
    is_float32 = call.inputs[0].dtype == "float32"
    if call.chip == "910a" and is_float32 and top_k_placement(call) == "ai_core":
        values[0] = cast_down_to_float16(values[0])
    return values


_READS = (accepts(ALL, 0), accepts(INDICES, 2), same_dtype(0, OUT), axes(1))
_SCATTER = (accepts(COMMON, 0), accepts(INDICES, 2), same_dtype(0, OUT), axes(1), scatter_rule)
_FROM_TENSOR = (same_dtype(0, 3), source_covers_index)
# fmt: off
aclnn("Gather", "TiTO", gather, *_READS, index_fits, same_shape(2, OUT), ai_core(EXCEPT_F64, 0))
aclnn("IndexSelect", "TiTO", take, *_READS, rank(0, 1, 2), GATHER_KERNEL)
aclnn("Index", "TLO", lambda x, indices: x[advanced_index(indices)], accepts(COMMON, 0),
      accepts(f"{INDICES} bool", 1), same_dtype(0, OUT), index_placement,
      ai_core(f"{HALF_AND_SINGLE} i8 u8 i32 i64 bool", 0))
aclnn("Embedding", "TTO", lambda table, indices: take(table, 0, indices), accepts(COMMON, 0),
      accepts(INDICES, 1), same_dtype(0, OUT), rank(2, 2, 0), GATHER_KERNEL)
aclnn("EmbeddingDenseBackward", "TTiibO", embedding_backward, accepts(HALF_AND_SINGLE, 0, OUT),
      accepts(COMMON, 1), same_dtype(0, OUT), rank(2, 2, OUT), one_row_for_each_index)
aclnn("IndexAdd", "TiTTSO", index_add, accepts(COMMON, 0), accepts(INDICES, 2), axes(1),
      same_dtype(0, 3, OUT), rank(0, 1, 2), one_slice_for_each_index,
      ai_core(HALF_AND_SINGLE, 0, on_a2="i16 i32"))
aclnn("InplaceIndexCopy", "MiTT", index_copy, accepts(COMMON, 0), accepts(INDICES, 2), axes(1),
      same_dtype(0, 3), rank(0, 1, 2), one_slice_for_each_index, SCATTER_UPDATE_KERNEL)
aclnn("Scatter", "TiTTiO", scatter, *_SCATTER, *_FROM_TENSOR)
aclnn("InplaceScatter", "MiTTi", scatter, *_SCATTER, *_FROM_TENSOR)
aclnn("ScatterValue", "TiTSiO", scatter, *_SCATTER)
aclnn("InplaceScatterValue", "MiTSi", scatter, *_SCATTER)
aclnn("ScatterAdd", "TiTTO", lambda *inputs: scatter(*inputs, 1), *_SCATTER, *_FROM_TENSOR)
# The number of classes is a C int, which the letter t passes too.
aclnn("OneHot", "TtTTiO", one_hot, accepts(INDICES, 0), accepts("f16 f32 i32 i64", 2, 3, OUT),
      same_dtype(2, 3, OUT), rank(0, 7, 0))
aclnn("Sort", "TbibOO", sort, accepts(f"{HALF_AND_SINGLE} {INTEGERS} bool"), accepts("i64", OUT2),
      axes(2), sort_placement)
aclnn("Topk", "TiibbOO", top_k, accepts(NUMBERS), same_dtype(0, OUT), accepts("i64", OUT2), axes(2),
      top_k_placement, round_inputs=round_top_k)
# fmt: on
