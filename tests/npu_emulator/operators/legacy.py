"""Operators of the legacy interface, aclop."""

import numpy as np

from .float_status import STATUS
from .indexing import take, top_k
from .layers import gelu, slope
from .registry import aclop


def segment_sum(x, ids, count):
    sums, kept = np.zeros((count, *x.shape[ids.ndim :]), x.dtype), ids >= 0
    np.add.position(sums, ids[kept], x[kept])
    return sums


def strided(
    begin,
    end,
    strides,
    begin_mask=0,
    end_mask=0,
    ellipsis_mask=0,
    new_axis_mask=0,
    shrink_axis_mask=0,
):
    index = []
    for position, (start, stop, step) in enumerate(zip(begin, end, strides)):
        bit = 1 << position
        whole = slice(None if begin_mask & bit else start, None if end_mask & bit else stop, step)
        item = start if shrink_axis_mask & bit else whole
        index.append(... if ellipsis_mask & bit else None if new_axis_mask & bit else item)
    return tuple(index)


def strided_slice_grad(shape, begin, end, strides, dy, **masks):
    dx = np.zeros(shape, dy.dtype)
    dx[strided(begin, end, strides, **masks)] = dy
    return dx


def plain_slice(x, begin, size):
    return x[
        tuple(slice(position, None if n < 0 else position + n) for position, n in zip(begin, size))
    ]


def legacy_reduction(function):
    def reduce(x, axes, keep_dims=False, noop_with_empty_axes=True):
        """Unlike aclnn's, these do nothing when they are given no axes."""
        axes = tuple(np.ravel(axes))
        return function(x, axes if axes or noop_with_empty_axes else None, keepdims=keep_dims)

    return reduce


def adam(g, v, m, weight, rate, beta1, rest1, beta2, rest2, decay, epsilon):
    v, m = beta2 * v + rest2 * g * g, beta1 * m + rest1 * g
    return v, m, weight - rate * (m / (np.sqrt(v) + epsilon) + decay * weight)


def one_hot(ids, depth, on, off, axis=-1):
    return np.moveaxis(np.where(ids[..., None] == np.arange(depth.item()), on, off), -1, axis)


def gather(x, indices, axis, batch_dims=0, negative_index_support=False):
    assert batch_dims == 0
    return (
        np.take(x, indices, axis.item())
        if negative_index_support
        else take(x, indices, axis.item())
    )


aclop("AdamApplyOneWithDecayAssign", adam, in_place=(1, 2, 3), is_compiled_online=True)
aclop("AddN", lambda *parts, N: sum(parts))
aclop("Assign", lambda x, value, **_: value, in_place=(0,))
aclop("AssignAdd", lambda x, value, **_: x + value, in_place=(0,))
aclop("BiasAdd", lambda x, bias, data_format: x + bias)
aclop("BiasAddGrad", lambda dy, data_format: dy.sum(0))
aclop("BitwiseAnd", np.bitwise_and)
aclop("BitwiseXor", np.bitwise_xor)
aclop("Fill", lambda shape, value: np.full(shape, value))
aclop("GatherV2", gather)
aclop("Gelu", gelu)
aclop("GeluGrad", lambda dy, x, y: dy * slope(gelu, x))
aclop("Identity", lambda x: x)
aclop("NPUClearFloatStatusV2", lambda *_: setattr(STATUS, "is_set", False) or ())
aclop("NPUGetFloatStatusV2", lambda *_: np.array([STATUS.is_set] + [0] * 7))
aclop("OneHot", one_hot)
aclop("OnesLike", np.ones_like)
aclop("Pack", lambda *parts, axis, N: np.stack(parts, axis))
aclop("Range", lambda start, stop, step: np.arange(start.item(), stop.item(), step.item()))
aclop("ReduceMax", legacy_reduction(np.max))
aclop("ReduceMean", legacy_reduction(np.mean))
aclop("ReduceSum", legacy_reduction(np.sum))
aclop("RightShift", np.right_shift, is_compiled_online=True)
aclop("RsqrtGrad", lambda y, dy: -0.5 * y**3 * dy)
aclop("Slice", plain_slice)
aclop("Split", lambda axis, x, num_split: tuple(np.split(x, num_split, axis.item())))
aclop("StridedSlice", lambda x, *where, **masks: x[strided(*where, **masks)])
aclop("StridedSliceGrad", strided_slice_grad)
aclop("TensorMove", lambda x: x)
aclop("TopK", lambda x, k, sorted=True, dim=-1, largest=True: top_k(x, k.item(), dim, largest))
aclop("Unpack", lambda x, axis, num: tuple(np.moveaxis(x, axis, 0)))
aclop("UnsortedSegmentSum", lambda x, ids, count: segment_sum(x, ids, count.item()))
aclop("ZerosLike", np.zeros_like)
