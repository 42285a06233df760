"""Products with int8 weights, and the quantization of their inputs.

The source of each entry is `docs/aclnn<Name>.md` of ops-nn. Only int8 weights with a scale for each
output or for the whole matrix are emulated. Groups, int4, packed scales and quantized outputs are
refused, although CANN has them.
"""

import numpy as np

from .dtypes import A2_AND_A3
from .registry import aclnn
from .rules import (
    OUT,
    OUT2,
    accepts,
    chips,
    rank,
    require,
    require_output_shape,
    same_dtype,
    same_shape,
)

MAX_AXIS_SIZE = 65535


def require_absent(**optional_inputs):
    for name, value in optional_inputs.items():
        require(value is None, f"The input {name} is not emulated.")


def dynamic_quant(x, smooth_scales):
    """The document does not say what a row of zeros gives. Its scale of 0 hides its integers."""
    scales = np.abs(x).max(axis=-1) / np.float32(127)
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(np.rint(x / scales[..., None])).astype(np.int8), scales


def dynamic_quant_rule(call):
    x, smooth_scales = call.inputs
    require_absent(smoothScales=smooth_scales)
    require(call.outputs[1].shape == x.shape[:-1], "There must be one scale for each row.")
    is_aligned = call.chip in A2_AND_A3 or x.shape[-1] % 32 == 0
    require(is_aligned, "On this chip, the last axis must be a multiple of 32.")


def quant_matmul(left, right, scales, offset, token_scales, bias, transpose_left, transpose_right):
    left = left.T if transpose_left else left
    right = right.T if transpose_right else right
    sums = left.astype(np.float64) @ right.astype(np.float64)  # These are exact, as in int32.
    result = sums.astype(np.float32) * scales
    return result if token_scales is None else result * token_scales[:, None]


def quant_matmul_rule(call):
    left, right, scales, offset, token_scales, bias, transpose_left, transpose_right = call.inputs
    require_absent(offset=offset, bias=bias)
    rows, inner = left.shape[::-1] if transpose_left else left.shape
    right_inner, columns = right.shape[::-1] if transpose_right else right.shape
    require(inner == right_inner, f"{left.shape} and {right.shape} cannot be multiplied.")
    require(min(rows, inner, columns) > 0, "A tensor is empty.")
    # Newer releases of CANN lift this limit for some types of scale.
    require(max(left.shape[-1], right.shape[-1]) <= MAX_AXIS_SIZE, "A last axis is too long.")
    require_output_shape(call, (rows, columns))
    require(scales.shape in ((1,), (columns,)), f"There must be 1 or {columns} scales.")
    has_token_scales = token_scales is not None
    require(not has_token_scales or token_scales.shape == (rows,), "A row needs one token scale.")
    if call.outputs[0].dtype == "float16":
        is_valid = has_token_scales and scales.dtype == "float32"
        require(is_valid, "A float16 output needs float32 scales and token scales.")


def weight_quant_matmul(x, weight, scales, *unused):
    return x @ (weight.astype(np.float32) * scales.reshape(-1))


def weight_quant_matmul_rule(call):
    x, weight, scales, offset, quant_scale, quant_offset, bias, group_size = call.inputs
    require_absent(offset=offset, quantScale=quant_scale, quantOffset=quant_offset, bias=bias)
    require(group_size == 0, "Groups are not emulated.")
    (rows, inner), (weight_inner, columns) = x.shape, weight.shape
    require(inner == weight_inner, f"{x.shape} and {weight.shape} cannot be multiplied.")
    require(min(rows, inner, columns) > 0, "A tensor is empty.")
    require(max(inner, columns) <= MAX_AXIS_SIZE, f"k and n must be at most {MAX_AXIS_SIZE}.")
    require_output_shape(call, (rows, columns))
    matrix_shape = (1, columns) if call.chip in A2_AND_A3 else (columns, 1)
    is_valid = scales.shape in ((1,), (1, 1), (columns,), matrix_shape)
    require(is_valid, f"The scales cannot have the shape {scales.shape}.")


# fmt: off
aclnn("DynamicQuant", "TTOO", dynamic_quant, accepts("f16 bf16", 0), accepts("i8", OUT),
      accepts("f32", OUT2), rank(2, 8, 0), same_shape(0, OUT), dynamic_quant_rule)
# A 310P needs packed scales, or weights in the NZ layout.
aclnn("QuantMatmulV4", "TTTTTTbbO", quant_matmul, chips("a2", "a3"), accepts("i8", 0, 1),
      accepts("f32 bf16", 2), accepts("f32", 4), accepts("f16 bf16", OUT), rank(2, 2, 0, 1),
      quant_matmul_rule)
aclnn("WeightQuantBatchMatmulV2", "TTTTTTTtO", weight_quant_matmul, chips("a2", "a3", "310p"),
      accepts("f16 bf16", 0), accepts("i8", 1), same_dtype(0, 2, OUT), rank(2, 2, 0, 1),
      weight_quant_matmul_rule)
# fmt: on
