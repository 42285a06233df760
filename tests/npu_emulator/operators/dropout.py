"""Operators that make and apply dropout masks."""

import math

import numpy as np

from .registry import aclnn


def dropout_mask(shape, rate, seed, offset, dtype=None):
    """One bit an element, padded to 128. The bits are not CANN's, but depend on what its do."""
    random = np.random.default_rng([int(seed) % 2**64, int(offset) % 2**64])
    return np.packbits(random.random(-(-math.prod(shape) // 128) * 128) >= rate, bitorder="little")


def dropout(x, mask, rate):
    return x * np.unpackbits(mask, count=x.size, bitorder="little").reshape(x.shape) / (1 - rate)


aclnn("DropoutGenMaskV2", "AdiitO", dropout_mask)
aclnn("DropoutDoMask", "TTdO", dropout)
