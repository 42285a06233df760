"""Operators that fill, copy, join and split tensors."""

import numpy as np

from .registry import aclnn

aclnn("InplaceCopy", "MT", lambda x, y: np.broadcast_to(y, x.shape))
aclnn("InplaceZero", "M", np.zeros_like)
aclnn("InplaceOne", "M", np.ones_like)
aclnn("InplaceFillScalar", "MS", np.full_like)
aclnn("InplaceFillTensor", "MT", np.full_like)
aclnn("Expand", "TAO", np.broadcast_to)
aclnn("Repeat", "TAO", np.tile)
aclnn("Permute", "TAO", np.transpose)
aclnn("Cat", "LiO", np.concatenate)
aclnn("Stack", "LiO", np.stack)
aclnn(
    "SplitTensor", "TiiO", lambda x, size, axis: np.split(x, range(size, x.shape[axis], size), axis)
)
aclnn("SplitWithSize", "TAiO", lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis))
