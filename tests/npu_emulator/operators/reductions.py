"""Operators that reduce axes."""

import numpy as np

from .registry import aclnn


def reduction(function):
    return lambda x, axes, keep, dtype=None: function(x, tuple(axes) or None, keepdims=keep)


aclnn("ReduceSum", "TAbtO", reduction(np.sum))
aclnn("Mean", "TAbtO", reduction(np.mean))
aclnn("Amax", "TAbO", reduction(np.max))
aclnn("Any", "TAbO", reduction(np.any))
aclnn("All", "TAbO", reduction(np.all))
