"""Operators that read or write by index."""

import numpy as np

from .registry import aclnn


def inside(indices, count):
    """NumPy would wrap a negative index, where a device reads what lies there."""
    assert not indices.size or 0 <= indices.min() <= indices.max() < count, "index out of range"
    return indices


def take(x, indices, axis):
    return np.take(x, inside(indices, x.shape[axis]), axis)


def top_k(x, k, axis=-1, largest=True, is_sorted=True):
    order = np.argsort(-x if largest else x, axis, kind="stable").take(range(int(k)), axis)
    return np.take_along_axis(x, order, axis), order


aclnn(
    "Gather",
    "TiTO",
    lambda x, axis, position: np.take_along_axis(x, inside(position, x.shape[axis]), axis),
)
aclnn("IndexSelect", "TiTO", lambda x, axis, position: take(x, position, axis))
aclnn("Embedding", "TTO", lambda table, position: take(table, position, 0))
aclnn("Topk", "TiibbOO", top_k)
