"""Matrix products.

The source of each entry is `docs/aclnn<Name>.md` of ops-nn (ops-math for Dot). The rounding to HF32
is that of the golden scripts under `matmul/` in ops-nn.

The last input of a product is its `cubeMathType`, which says what happens to float32 operands:

    value                            910A and 310P     A2 and A3
    0  KEEP_DTYPE                    refused           float32
    1  ALLOW_FP32_DOWN_PRECISION     float16           HF32
    2  USE_FP16                      float16           float16
    3  USE_HF32                      refused           HF32
    4                                refused           float32
"""

import numpy as np

from .dtypes import A2_AND_A3, HALF_AND_SINGLE
from .float_status import cast_down_to_float16
from .registry import aclnn
from .rules import (
    OUT,
    accepts,
    broadcast_shape,
    common_dtype,
    rank,
    require,
    require_output_shape,
    same_dtype,
    same_shape,
)

KEEP_DTYPE, ALLOW_FP32_DOWN_PRECISION, USE_FP16, USE_HF32 = range(4)


def round_to_hf32(values):
    """Keep 11 bits of the mantissa, and round a tie away from zero."""
    bits = np.asarray(values, np.float32).view(np.uint32)
    rounded = ((bits + np.uint32(0x800)) & np.uint32(0xFFFFF000)).view(np.float32)
    return np.where(np.isfinite(values), rounded, values)


def product_shape(left, right):
    """Return the shape of the product. As in NumPy, an operand may be a vector."""
    inner = right[-2] if len(right) > 1 else right[0]
    require(left[-1] == inner, f"The shapes {left} and {right} cannot be multiplied.")
    columns = right[-1:] if len(right) > 1 else ()
    return (*broadcast_shape(left[:-2], right[:-2]), *left[-2:-1], *columns)


def product(name, signature, function, lowest_rank, highest_rank, *, batched=False):
    """Declare a product. With three tensors, the first is added to the product of the others."""
    has_addend = signature[2] == "T"
    left, right = (1, 2) if has_addend else (0, 1)

    def shape_rule(call):
        shape = product_shape(call.inputs[left].shape, call.inputs[right].shape)
        require_output_shape(call, shape)
        if has_addend:
            fits = broadcast_shape(call.inputs[0].shape, shape) == shape
            require(fits, f"The addend does not broadcast to the product's shape {shape}.")

    def math_type_rule(call):
        math_type, dtype = call.inputs[-1], common_dtype(call, (left, right))
        message = f"The cubeMathType {math_type} cannot be used with {dtype}."
        require(math_type in range(5), message)
        if call.chip not in A2_AND_A3:
            require(math_type != USE_HF32 and (math_type != 4 or not has_addend), message)
            require(dtype != "float32" or math_type in (1, 2), message)
        elif not batched:  # The batched products ignore a value that does not fit the dtype.
            require(math_type != USE_FP16 or dtype != "bfloat16", message)
            require(math_type != USE_HF32 or dtype == "float32", message)

    def round_inputs(call, values):
        math_type = call.inputs[-1]
        if common_dtype(call, (left, right)) == "float32" and math_type in (1, 2, 3):
            uses_hf32 = call.chip in A2_AND_A3 and math_type != USE_FP16
            rounded = round_to_hf32 if uses_hf32 else cast_down_to_float16
            values[left], values[right] = rounded(values[left]), rounded(values[right])
        return values

    rules = (accepts(HALF_AND_SINGLE), rank(lowest_rank, highest_rank, left, right))
    aclnn(name, signature, function, *rules, shape_rule, math_type_rule, round_inputs=round_inputs)


def multiply(left, right, math_type):
    return left @ right


def multiply_and_add(addend, left, right, beta, alpha, math_type):
    """If `beta` is 0 the addend is not read, so an inf or a NaN in it has no effect."""
    result = alpha * (left @ right)
    return result if beta == 0 else beta * addend + result


product("Mm", "TTOc", multiply, 2, 2)
product("Matmul", "TTOc", multiply, 1, 6)
product("BatchMatMul", "TTOc", multiply, 3, 3, batched=True)
product("Addmm", "TTTSSOc", multiply_and_add, 2, 2)
product("InplaceAddmm", "MTTSSc", multiply_and_add, 2, 2)
product("Baddbmm", "TTTSSOc", multiply_and_add, 3, 3, batched=True)
# fmt: off
aclnn("Dot", "TTO", np.dot, accepts(f"{HALF_AND_SINGLE} i8 u8 i32"), same_dtype(0, 1, OUT),
      rank(1, 1), same_shape())
# fmt: on
