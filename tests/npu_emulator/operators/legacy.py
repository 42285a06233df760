"""Operators of the legacy interface, aclop.

The inputs, attributes and dtypes of each entry come from its `REG_OP` in a `*_proto.h` of ops-math
or ops-nn. Those files name some sets, such as NumberType, without listing them. Here NumberType is
every dtype but bool, and an operator that only moves data takes bool too.

No source was found for these facts:

- Which chips have each operator. Every chip is taken to have all but the float status operators.
  MindSpore's `op_info.config` lists only AI CPU, AKG and CPU kernels.
- Where a legacy call runs. An entry has the AI Core list that op_api has for the same kernel.
  Where there is no such list, the call counts as running on the AI Core.
- Which kernels are prebuilt. The repositories list none of these kernels for the emulated chips.
  `is_compiled_online` is set where MindSpore was seen to ask for a compile.
"""

import numpy as np

from .dtypes import ALL, FLOATS, HALF_AND_SINGLE, INDICES, INTEGERS, NUMBERS, WIDE_UNSIGNED
from .elementwise import BITWISE_KERNEL
from .float_status import STATUS, cast_down_to_float16
from .indexing import (
    GATHER_KERNEL,
    SCATTER_UPDATE_KERNEL,
    index_copy,
    one_hot,
    scatter,
    scatter_placement,
    take,
    top_k,
)
from .layers import gelu, gelu_backward, log_softmax, log_softmax_backward
from .layout import EXCEPT_F64, FILL_KERNEL
from .reductions import EXTREMUM_KERNEL, sum_kernel
from .registry import aclop
from .rules import (
    OUT,
    accepts,
    ai_core,
    always_ai_cpu,
    broadcasts,
    chips,
    rank,
    require,
    same_dtype,
    same_shape,
)

_NUMBER_TYPE = f"{NUMBERS} {WIDE_UNSIGNED}"
_INTEGER_TYPE = f"{INTEGERS} {WIDE_UNSIGNED}"


def adam(gradient, v, m, weight, rate, beta1, rest1, beta2, rest2, decay, epsilon):
    """`rest1` and `rest2` are 1 - beta1 and 1 - beta2. There is no bias correction.

    This follows the operator's golden script. The formula in its README leaves out the decay.
    """
    v = beta2 * v + rest2 * gradient * gradient
    m = beta1 * m + rest1 * gradient
    return v, m, weight - rate * (m / (np.sqrt(v) + epsilon) + decay * weight)


def channel_axis(x, data_format):
    return 1 if data_format.startswith("NC") else x.ndim - 1


def bias_add(x, bias, data_format="NHWC"):
    return x + bias.reshape((-1,) + (1,) * (x.ndim - 1 - channel_axis(x, data_format)))


def bias_add_grad(dy, data_format="NHWC"):
    return dy.sum(tuple(np.delete(range(dy.ndim), channel_axis(dy, data_format))))


def reduction(function):
    def reduce(x, axes, keep_dims=False, noop_with_empty_axes=True):
        """With no axes this does nothing by default, whereas aclnn reduces all axes."""
        axes = tuple(np.ravel(axes))
        if not axes and noop_with_empty_axes:
            return x
        return function(x, axes or None, keepdims=keep_dims)

    return reduce


def strided_index(
    begin,
    end,
    strides,
    begin_mask=0,
    end_mask=0,
    ellipsis_mask=0,
    new_axis_mask=0,
    shrink_axis_mask=0,
):
    """Return the NumPy index of a strided slice. Bit i of each mask belongs to entry i."""
    index = []
    for entry, (start, stop, step) in enumerate(zip(begin, end, strides)):
        bit = 1 << entry
        if ellipsis_mask & bit:
            index.append(...)
        elif new_axis_mask & bit:
            index.append(None)
        elif shrink_axis_mask & bit:
            index.append(start)
        else:
            start = None if begin_mask & bit else start
            index.append(slice(start, None if end_mask & bit else stop, step))
    return tuple(index)


def strided_slice_grad(shape, begin, end, strides, dy, **masks):
    dx = np.zeros(shape, dy.dtype)
    dx[strided_index(begin, end, strides, **masks)] = dy
    return dx


def plain_slice(x, offsets, sizes):
    """A size of -1 reaches to the end of its axis."""
    ends = np.where(sizes == -1, x.shape, offsets + sizes)
    require((offsets >= 0).all() and (ends <= x.shape).all(), "The slice is outside the tensor.")
    return x[tuple(map(slice, offsets, ends))]


def gather(x, indices, axis, batch_dims=0, is_preprocessed=False, negative_index_support=False):
    require(batch_dims == 0, "GatherV2 with batch_dims is not emulated.")
    return take(x, axis.item(), indices, negative_index_support)


def scatter_elements(x, indices, updates, axis=0, reduction="none"):
    return scatter(x, axis, indices, updates, ("none", "add", "mul").index(reduction))


def scatter_elements_placement(call):
    x, indices, _ = call.inputs
    return scatter_placement(x, call.attributes.get("axis", 0), indices, call.chip)


def scatter_update(x, indices, updates, use_locking=False):
    return index_copy(x, 0, indices, updates.reshape(-1, *x.shape[1:]))


def segment_sum(x, ids, count):
    """A negative id drops its row."""
    sums = np.zeros((count.item(), *x.shape[ids.ndim :]), x.dtype)
    np.add.at(sums, ids[ids >= 0], x[ids >= 0])
    return sums


def legacy_top_k(x, k, sorted=True, largest=True, dim=-1):
    return top_k(x, k.item(), dim, largest, sorted)


def allow_fp32_to_fp16(call, values):
    """Cast the first input down on a 910A, for an operator whose kernel there has only float16.

    MindSpore runs legacy operators on that chip in the precision mode `allow_fp32_to_fp16`. By its
    description in `op_precision.py`, an operator with no float32 kernel then runs in float16.
    """
    if call.chip == "910a" and call.inputs[0].dtype == "float32":
        values[0] = cast_down_to_float16(values[0])
    return values


def assign(ref, value, validate_shape=True, use_locking=False):
    return value


_FLOAT = (accepts(HALF_AND_SINGLE), same_dtype())
_UPDATE = (accepts(ALL), same_dtype(), same_shape())
_BITWISE = (accepts(_INTEGER_TYPE), same_dtype(), broadcasts)
_REDUCE = (accepts(_NUMBER_TYPE, 0), accepts(INDICES, 1), same_dtype(0, OUT))
_MOVES = (same_dtype(0, OUT), ai_core(EXCEPT_F64, 0))
# fmt: off
aclop("Assign", assign, *_UPDATE, in_place=(0,))
aclop("AssignAdd", lambda ref, value, use_locking=False: ref + value, *_UPDATE, in_place=(0,))
aclop("AssignSub", lambda ref, value, use_locking=False: ref - value, *_UPDATE, in_place=(0,))
aclop("AdamApplyOneWithDecayAssign", adam, *_FLOAT, same_shape(0, 1, 2, 3), in_place=(1, 2, 3),
      is_compiled_online=True)

aclop("AddN", lambda *parts, N: sum(parts), accepts(_NUMBER_TYPE), same_dtype(), broadcasts)
aclop("BiasAdd", bias_add, accepts(_NUMBER_TYPE), same_dtype(), rank(2, 8, 0), rank(1, 1, 1))
aclop("BiasAddGrad", bias_add_grad, accepts(_NUMBER_TYPE), rank(2, 8))
aclop("BitwiseAnd", np.bitwise_and, *_BITWISE, BITWISE_KERNEL)
aclop("BitwiseOr", np.bitwise_or, *_BITWISE, BITWISE_KERNEL)
aclop("BitwiseXor", np.bitwise_xor, *_BITWISE, BITWISE_KERNEL)
# right_shift.cpp has an AI Core kernel only for chips later than the A3.
aclop("RightShift", np.right_shift, *_BITWISE, always_ai_cpu, is_compiled_online=True)
aclop("FloorDiv", np.floor_divide, accepts(f"{NUMBERS} u16"), same_dtype(), broadcasts,
      ai_core(f"{HALF_AND_SINGLE} i8 u8 i32"))
aclop("FloorMod", np.mod, accepts(f"{FLOATS} i32 i64"), same_dtype(), broadcasts,
      ai_core(f"{HALF_AND_SINGLE} i32 i64"))
aclop("RsqrtGrad", lambda y, dy: -0.5 * y * y * y * dy, accepts(f"{FLOATS} i8 i32"), same_dtype())
aclop("SqrtGrad", lambda y, dy: 0.5 * dy / y, accepts(FLOATS), same_dtype())
aclop("Gelu", gelu, *_FLOAT)
aclop("GeluGrad", lambda dy, x, y: gelu_backward(dy, x), *_FLOAT)
aclop("LogSoftmaxV2", lambda x, axes=(-1,): log_softmax(x, tuple(axes)), accepts(FLOATS),
      ai_core(HALF_AND_SINGLE))
aclop("LogSoftmaxGrad", lambda dy, y, axis=(-1,): log_softmax_backward(dy, y, tuple(axis)), *_FLOAT)

aclop("ReduceSum", reduction(np.sum), *_REDUCE, sum_kernel(0))
aclop("ReduceMean", reduction(np.mean), *_REDUCE, ai_core(HALF_AND_SINGLE, 0))
aclop("ReduceMax", reduction(np.max), *_REDUCE, EXTREMUM_KERNEL)
aclop("ReduceMin", reduction(np.min), *_REDUCE, EXTREMUM_KERNEL)

aclop("Identity", lambda x: x, accepts(ALL), same_dtype(0, OUT))
aclop("TensorMove", lambda x: x, accepts(ALL), same_dtype(0, OUT))
aclop("ZerosLike", np.zeros_like, accepts(ALL), ai_core(f"{FILL_KERNEL} u8"))
aclop("OnesLike", np.ones_like, accepts(f"{NUMBERS} u16 bool"),
      ai_core(f"{HALF_AND_SINGLE} i8 u8 i32", on_a2="bool"))
aclop("Fill", lambda shape, value: np.full(shape, value.item(), value.dtype), accepts(INDICES, 0),
      ai_core(FILL_KERNEL, 1, on_a2=WIDE_UNSIGNED))
aclop("Range", lambda start, stop, step: np.arange(start.item(), stop.item(), step.item()),
      accepts(f"{FLOATS} i32 i64"), ai_core(f"{HALF_AND_SINGLE} i32 i64", OUT))
aclop("Pack", lambda *parts, N, axis=0: np.stack(parts, axis), accepts(ALL), same_dtype(),
      same_shape())
aclop("Unpack", lambda x, num, axis=0: tuple(np.moveaxis(x, axis, 0)), accepts(ALL), rank(1, 8))
aclop("Split", lambda axis, x, num_split: tuple(np.split(x, num_split, axis.item())),
      accepts("i32", 0), rank(1, 8, 1))
aclop("Slice", plain_slice, accepts(INDICES, 1, 2), *_MOVES)
aclop("StridedSlice", lambda x, *limits, **masks: x[strided_index(*limits, **masks)],
      accepts(INDICES, 1, 2, 3), *_MOVES)
aclop("StridedSliceGrad", strided_slice_grad, accepts(INDICES, 0, 1, 2, 3), same_dtype(4, OUT))

aclop("GatherV2", gather, accepts(INDICES, 1, 2), same_dtype(0, OUT), GATHER_KERNEL)
aclop("ScatterElements", scatter_elements, accepts(_NUMBER_TYPE, 0), accepts(INDICES, 1),
      same_dtype(0, 2), scatter_elements_placement)
aclop("ScatterUpdate", scatter_update, accepts(ALL, 0), accepts(INDICES, 1), same_dtype(0, 2),
      SCATTER_UPDATE_KERNEL, in_place=(0,))
aclop("UnsortedSegmentSum", segment_sum, accepts(_NUMBER_TYPE, 0), accepts(INDICES, 1, 2))
aclop("MaskedFill", lambda x, mask, value: np.where(mask, value, x), accepts(FILL_KERNEL, 0),
      accepts("bool", 1), same_dtype(0, 2), ai_core(f"{HALF_AND_SINGLE} i8 i32 bool", 0))
aclop("OneHot", lambda ids, depth, on, off, axis=-1: one_hot(ids, depth.item(), on, off, axis),
      accepts(f"{INDICES} u8", 0), accepts(INDICES, 1), same_dtype(2, 3, OUT))
# topk.cpp shows that the 910A's kernel has only float16.
aclop("TopK", legacy_top_k, accepts(_NUMBER_TYPE, 0), accepts("i32", 1),
      ai_core(HALF_AND_SINGLE, 0), round_inputs=allow_fp32_to_fp16)

# The repositories have no prototype of these two. They follow MindSpore's docstrings in
# ops/operations/math_ops.py, and the chips are those on which its loss scale cell uses them.
_STATUS = (chips("910a", "a2", "a3"), accepts("i32"))
aclop("NPUClearFloatStatusV2", lambda *dummy: STATUS.clear(), *_STATUS)
aclop("NPUGetFloatStatusV2", lambda *dummy: np.array([STATUS.is_set] + [0] * 7), *_STATUS)
# fmt: on
