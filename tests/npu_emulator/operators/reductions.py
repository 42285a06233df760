"""Operators that reduce or scan along axes.

The source of each entry is `docs/aclnn<Name>.md` of ops-math (ops-nn for the norms), with the dtype
lists of `op_api/aclnn_<name>.cpp` and the AI Core lists of the kernel's launcher beside that file.
The documents of Cummax and LinalgVectorNorm leave out the 310P. Their source serves it as it serves
the 910A, and the entries follow the source.

An empty list of axes means all axes. The legacy reductions differ in this.
"""

import numpy as np

from .dtypes import (
    ACL_DTYPES,
    COMMON,
    HALF_AND_SINGLE,
    INDICES,
    INTEGERS,
    NUMBERS,
    casts_on_ai_core,
    converted,
)
from .registry import aclnn
from .rules import (
    OUT,
    OUT2,
    accepts,
    ai_core,
    always_ai_cpu,
    axes,
    chips,
    require,
    same_dtype,
    same_shape,
)


def as_axes(x, given):
    return tuple(given) if given and x.ndim else None


def reduction(function):
    return lambda x, given, keep: function(x, as_axes(x, given), keepdims=keep)


def reduce_sum(x, given, keep, dtype):
    x = converted(x, dtype)
    return x.sum(as_axes(x, given), x.dtype, keepdims=keep)


def mean(x, given, keep, dtype):
    return converted(x, dtype).mean(as_axes(x, given), keepdims=keep)


def logsumexp(x, axis, keepdims):
    x = x if x.dtype.kind == "f" else x.astype(np.float32)
    largest = x.max(axis, keepdims=True)
    largest = np.where(np.isinf(largest), 0, largest)
    total = np.log(np.exp(x - largest).sum(axis, keepdims=True)) + largest
    return total if keepdims else total.squeeze(axis)


def vector_norm(x, order, given, keep, dtype=None):
    sizes, axis = np.abs(x), as_axes(x, given)
    if np.isinf(order):
        return (np.max if order > 0 else np.min)(sizes, axis, keepdims=keep)
    if order == 0:
        return (sizes != 0).sum(axis, keepdims=keep)
    return (sizes**order).sum(axis, keepdims=keep) ** (1 / order)


def norm_dtype(call):
    """The norm may be computed in the input's dtype or in float32, but not in a narrower one."""
    dtype = ACL_DTYPES.get(call.inputs[4])
    require(dtype in (call.inputs[0].dtype, "float32"), f"The input cannot be cast to {dtype}.")


def along_axis(function):
    return lambda x, axis, keep: function(np.atleast_1d(x), axis, keepdims=keep)


def with_indices(function, index_function):
    return lambda *inputs: (along_axis(function)(*inputs), along_axis(index_function)(*inputs))


def cumsum(x, axis, dtype):
    x = converted(x, dtype)
    return np.cumsum(np.atleast_1d(x), axis, x.dtype)


def cummax(x, axis):
    """Among equal values, the index is that of the last."""
    x = np.moveaxis(np.atleast_1d(x), axis, -1)
    values = np.maximum.accumulate(x, -1)
    records = np.where((x == values) | (x != x), np.arange(x.shape[-1]), 0)
    indices = np.maximum.accumulate(records, -1)
    return np.moveaxis(values, -1, axis), np.moveaxis(indices, -1, axis)


def sum_placement(call):
    source, dtype = call.inputs[0].dtype, call.outputs[0].dtype
    if (source, dtype) == ("bool", "int64"):  # op_api counts in float32, and casts the count.
        return "ai_core" if casts_on_ai_core(call.chip, "float32", dtype) else "ai_cpu"
    return sum_kernel(OUT)(call) if casts_on_ai_core(call.chip, source, dtype) else "ai_cpu"


def sum_kernel(position):
    return ai_core(HALF_AND_SINGLE, position, on_910a="i32", on_310p="i64", on_a2="i32 i64")


EXTREMUM_KERNEL = ai_core(f"{HALF_AND_SINGLE} u8 i32 bool", 0, on_a2="i8 i64")
_EXTREMUM = (accepts(COMMON), same_dtype(0, OUT), EXTREMUM_KERNEL)
_EXTREMUM_WITH_INDEX = (
    accepts(f"{HALF_AND_SINGLE} i64 bool"),
    accepts(INDICES, OUT2),
    same_dtype(0, OUT),
    axes(1),
)
_INDEX_OF_EXTREMUM = (accepts(NUMBERS), accepts(INDICES, OUT), axes(1))
_TRUTH = (accepts(COMMON), accepts("bool u8", OUT), axes(1))
# fmt: off
aclnn("ReduceSum", "TAbtO", reduce_sum, accepts(COMMON, 0, OUT), axes(1), sum_placement)
aclnn("Mean", "TAbtO", mean, accepts(NUMBERS, 0, OUT), axes(1), ai_core(HALF_AND_SINGLE, OUT))
aclnn("Amax", "TAbO", reduction(np.max), *_EXTREMUM, axes(1))
aclnn("Amin", "TAbO", reduction(np.min), *_EXTREMUM, axes(1))
aclnn("Max", "TO", np.max, *_EXTREMUM)
aclnn("Min", "TO", np.min, *_EXTREMUM)
aclnn("MaxDim", "TibOO", with_indices(np.max, np.argmax), *_EXTREMUM_WITH_INDEX)
aclnn("MinDim", "TibOO", with_indices(np.min, np.argmin), *_EXTREMUM_WITH_INDEX)
aclnn("ArgMax", "TibO", along_axis(np.argmax), *_INDEX_OF_EXTREMUM,
      ai_core(HALF_AND_SINGLE, on_910a="i64", on_a2="i32 i64"))
aclnn("ArgMin", "TibO", along_axis(np.argmin), *_INDEX_OF_EXTREMUM,
      ai_core(HALF_AND_SINGLE, on_910a="i64", on_a2="i64"))
aclnn("Any", "TAbO", reduction(np.any), *_TRUTH)
aclnn("All", "TAbO", reduction(np.all), *_TRUTH)
aclnn("LogSumExp", "TAbO", reduction(logsumexp), accepts(f"{HALF_AND_SINGLE} {INTEGERS} bool"),
      accepts(HALF_AND_SINGLE, OUT), axes(1))
aclnn("Norm", "TSAbO", vector_norm, accepts(HALF_AND_SINGLE, 0, OUT), axes(2))
aclnn("LinalgVectorNorm", "TSAbtO", vector_norm, accepts(HALF_AND_SINGLE, 0, OUT), axes(2),
      norm_dtype)
aclnn("Cumsum", "TitO", cumsum, accepts(NUMBERS, OUT), axes(1), same_shape(0, OUT),
      ai_core(f"{HALF_AND_SINGLE} i32", OUT))
aclnn("Cummax", "TiOO", cummax, accepts(COMMON), accepts(INDICES, OUT2), axes(1),
      same_shape(0, OUT, OUT2), always_ai_cpu)
# This operator is MindSpore's, not CANN's. The wheel has its header `aclnn_all_finite.h` and its
# kernels for these chips. In spite of its name, the result is True if an element is not finite.
aclnn("AllFinite", "TO", lambda x: not np.isfinite(x).all(), chips("a2", "a3", "310p"),
      accepts(HALF_AND_SINGLE), accepts("bool", OUT))
# fmt: on
