"""Operators that make and apply dropout masks.

A mask has one bit for each value, and is padded to a multiple of 128 bits. A set bit keeps its
value, and the first value has the lowest bit of its byte. The reference script of
`drop_out_do_mask` in CANN's ops-math reads the bits in this order.
"""

import math

import numpy as np

from .registry import aclnn

_ALIGNMENT = 128
_FLOAT_CODES = {0: "float32", 1: "float16", 27: "bfloat16"}  # These are ACL's numbers of the types.


def unpack_mask(mask, shape):
    """Return the first bits of `mask` as a float32 array of zeros and ones with the given shape."""
    bits = np.unpackbits(mask.ravel(), count=math.prod(shape), bitorder="little")
    return bits.reshape(shape).astype(np.float32)


def _padded_bit_count(shape):
    return math.ceil(math.prod(shape) / _ALIGNMENT) * _ALIGNMENT


def generate_mask(shape, rate, seed, offset, dtype):
    """The bits are not those of CANN's generator, but they depend on the same arguments."""
    random = np.random.default_rng([int(seed) % 2**64, int(offset) % 2**64])
    return np.packbits(random.random(_padded_bit_count(shape)) >= rate, bitorder="little")


def apply_mask(x, mask, rate):
    """A dropped value becomes 0 even if it is not finite, because the kernel selects."""
    scale = np.float32(1 / (1 - rate) if rate < 1 else 0)
    return np.where(unpack_mask(mask, x.shape), x * scale, np.float32(0))


def _check(chip, dtype, shape, mask, rate):
    dtypes = ["float32", "float16"] + (["bfloat16"] if chip in ("a2", "a3") else [])
    if dtype not in dtypes:
        raise ValueError(f"The type must be one of {', '.join(dtypes)}, but it is {dtype}.")
    if not 0 <= rate <= 1:
        raise ValueError(f"The dropout rate must be between 0 and 1, but it is {rate}.")
    size = _padded_bit_count(shape) // 8
    if (mask.dtype, math.prod(mask.shape)) != ("uint8", size):
        raise ValueError(f"The mask must be uint8 with {size} elements, but it is {mask}.")


def _check_generate(call):
    shape, rate, _, _, dtype = call.inputs
    _check(call.chip, _FLOAT_CODES.get(dtype, dtype), shape, call.outputs[0], rate)
    # Only Atlas A2 and A3 have a hardware unit that generates random bits.
    return None if call.chip in ("a2", "a3") else "ai_cpu"


def _check_apply(call):
    x, mask, rate = call.inputs
    _check(call.chip, x.dtype, x.shape, mask, rate)
    if call.outputs[0].shape != x.shape:
        raise ValueError("The output must have the shape of the input.")


aclnn("DropoutGenMaskV2", "AdiitO", generate_mask, _check_generate)
aclnn("DropoutDoMask", "TTdO", apply_mask, _check_apply)
