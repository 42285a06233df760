"""Operators that work on each element by itself.

The source of each entry is `docs/aclnn<Name>.md` of ops-math, with the dtype lists of
`op_api/aclnn_<name>.cpp` and the AI Core lists of the kernel's launcher beside that file. The
documents of many operators, Add among them, leave out the 310P, and those of Exp, Log and Sign
leave out the 910A too. Their source still serves those chips, and the entries follow the source.
"""

import math

import numpy as np

from .dtypes import (
    ACL_DTYPES,
    ALL,
    COMMON,
    FLOATS,
    HALF_AND_SINGLE,
    INTEGERS,
    NUMBERS,
    WIDE_UNSIGNED,
    casts_on_ai_core,
    is_float,
    round_to,
    scalar_like,
)
from .registry import aclnn
from .rules import (
    OUT,
    accepts,
    ai_core,
    broadcasts,
    common_dtype,
    float_output,
    rank,
    require,
    same_dtype,
)

erf = np.vectorize(math.erf, otypes=[np.float64])


def elementwise(name, signature, function, *rules, in_place=False, wraps=True, **options):
    """Declare an operator whose inputs broadcast.

    `in_place` also declares `Inplace<name>`. With `wraps`, an integer scalar takes the dtype of an
    integer tensor, and wraps around if it does not fit.
    """

    def with_wrapped_scalars(*values):
        tensor = values[signature.replace("M", "T").index("T")]
        values = [
            scalar_like(tensor, value) if letter == "S" else value
            for letter, value in zip(signature, values)
        ]
        return function(*values)

    declaration = (with_wrapped_scalars if wraps else function, *rules, broadcasts)
    aclnn(name, signature, *declaration, **options)
    if in_place:
        aclnn(f"Inplace{name}", "M" + signature[1:-1], *declaration, **options)


def round_scalar(*dtypes, chips=None):
    """The second input is a scalar that CANN rounds to the tensor's dtype, if that is listed."""

    def round_inputs(call, values):
        dtype = call.inputs[0].dtype
        if dtype in dtypes and (chips is None or call.chip in chips):
            values[1] = round_to(dtype, values[1]).item()
        return values

    return round_inputs


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


# One input, and a floating-point result. An integer input is cast first.
_FLOAT_KERNEL = (float_output, ai_core(HALF_AND_SINGLE, 0, OUT))
for _name, _function, _dtypes, _in_place in [
    ("Cos", np.cos, COMMON, False),
    ("Sin", np.sin, COMMON, False),
    ("Erf", erf, f"{FLOATS} i64 bool", False),
    ("Exp", np.exp, f"{FLOATS} i64 bool", True),
    ("Expm1", np.expm1, f"{HALF_AND_SINGLE} i64 bool", False),
    ("Log", np.log, COMMON, True),
    ("Log1p", np.log1p, COMMON, False),
    ("Reciprocal", np.reciprocal, COMMON, False),
    ("Rsqrt", lambda x: 1 / np.sqrt(x), COMMON, False),
    ("Sigmoid", sigmoid, COMMON, True),  # ops-nn
    ("Sqrt", np.sqrt, COMMON, False),
    ("Tanh", np.tanh, f"{HALF_AND_SINGLE} {INTEGERS} bool", True),
]:
    elementwise(
        _name,
        "TO",
        lambda x, function=_function: function(x if x.dtype.kind == "f" else x.astype(np.float32)),
        accepts(_dtypes),
        *_FLOAT_KERNEL,
        in_place=_in_place,
    )


def float_kernel_or_integers(call):
    """Floor and IsFinite need no kernel for integers, so only float64 reaches the AI CPU."""
    return "ai_cpu" if call.inputs[0].dtype == "float64" else "ai_core"


def cast_rule(call):
    source, target = call.inputs[0].dtype, call.outputs[0].dtype
    require(ACL_DTYPES.get(call.inputs[1]) == target, "The output must have the dtype asked for.")
    return "ai_core" if casts_on_ai_core(call.chip, source, target) else "ai_cpu"


_SINGLE_AND_I32 = f"{HALF_AND_SINGLE} i32"
_KEEPS_DTYPE = same_dtype(0, OUT)
# fmt: off
elementwise("Abs", "TO", np.abs, accepts(COMMON), _KEEPS_DTYPE,
            ai_core(_SINGLE_AND_I32, on_a2="i64"))
elementwise("Neg", "TO", np.negative, accepts(f"{FLOATS} i8 i32 i64"),
            ai_core(f"{_SINGLE_AND_I32} i8", on_a2="i64"))
elementwise("Sign", "TO", lambda x: x if x.dtype == bool else np.sign(x),
            accepts(f"{FLOATS} i32 i64 bool"), _KEEPS_DTYPE, ai_core(f"{_SINGLE_AND_I32} bool"))
elementwise("Floor", "TO", lambda x: np.floor(x) if x.dtype.kind == "f" else x,
            accepts(f"{NUMBERS} {WIDE_UNSIGNED}"), float_kernel_or_integers, in_place=True)
elementwise("Ceil", "TO", np.ceil, accepts(FLOATS), ai_core(HALF_AND_SINGLE))
elementwise("Round", "TO", np.round, accepts(f"{FLOATS} i32 i64"), ai_core(_SINGLE_AND_I32))
elementwise("RoundDecimals", "TiO", np.round, accepts(f"{FLOATS} i32 i64"),
            ai_core(_SINGLE_AND_I32))
elementwise("IsFinite", "TO", np.isfinite, accepts(COMMON), accepts("bool", OUT),
            float_kernel_or_integers)
elementwise("Cast", "TtO", lambda x, dtype: x, accepts(ALL), cast_rule)
# fmt: on


def add(x, y, alpha):
    return x + y if alpha == 1 else x + y * alpha


def subtract(x, y, alpha):
    return x - y if alpha == 1 else x - y * alpha


def truncated_quotient(x, y):
    if np.result_type(x, y).kind == "f":
        return np.trunc(x / y)
    return (x - np.fmod(x, y)) // y


def divide_with_mode(x, y, mode):
    return (np.divide, truncated_quotient, np.floor_divide)[mode](x, y)


def division_mode(call):
    require(call.inputs[2] in (0, 1, 2), "The mode must be 0 (none), 1 (truncate) or 2 (floor).")
    return _FLOOR_DIVISION[1](call) if call.inputs[2] == 2 else true_division(call)


def true_division(call):
    """Integers are cast to float32, except that an A2 or A3 divides two int32 tensors itself."""
    dtype = common_dtype(call)
    has_kernel = dtype != "float64" and (
        is_float(dtype) or casts_on_ai_core(call.chip, dtype, "float32")
    )
    return "ai_core" if has_kernel else "ai_cpu"


def integer_exponent(call):
    base, exponent = call.inputs
    is_integer = not is_float(base.dtype) and isinstance(exponent, int)
    require(not is_integer or exponent >= 0, "An integer cannot be raised to a negative power.")


def lerp(start, end, weight):
    return start + weight * (end - start)


def clamp(x, lowest, highest=None):
    x = x if lowest is None else np.maximum(x, lowest)
    return x if highest is None else np.minimum(x, highest)


def has_a_limit(call):
    require(any(limit is not None for limit in call.inputs[1:]), "At least one limit is needed.")


_BYTES_TO_I32 = f"{_SINGLE_AND_I32} i8 u8"
_ARITHMETIC = (accepts(COMMON), ai_core(f"{_BYTES_TO_I32} i64 bool"))
_DIVISION = (accepts(COMMON), true_division)
_FLOOR_DIVISION = (accepts(COMMON), ai_core(_BYTES_TO_I32))
_POWER = (accepts(COMMON), ai_core(_BYTES_TO_I32))
_REMAINDER = (accepts(f"{FLOATS} i32 i64", OUT), ai_core(f"{_SINGLE_AND_I32} i64"))
_FMOD = (accepts(f"{FLOATS} i8 u8 i32 i64"), ai_core(_BYTES_TO_I32))
_EXTREMUM = (accepts(COMMON), ai_core(f"{_SINGLE_AND_I32} i8 i64 bool"))
_CLAMP = (accepts(NUMBERS, 0, OUT), has_a_limit, ai_core(f"{_SINGLE_AND_I32} i64"))
_ROUNDS_TO_HALF = round_scalar("float16", "bfloat16")
# fmt: off
elementwise("Add", "TTSO", add, *_ARITHMETIC, in_place=True)
elementwise("Sub", "TTSO", subtract, *_ARITHMETIC, in_place=True)
elementwise("Mul", "TTO", np.multiply, *_ARITHMETIC, in_place=True)
elementwise("Div", "TTO", np.divide, *_DIVISION, in_place=True)
elementwise("Adds", "TSSO", add, *_ARITHMETIC, in_place=True, round_inputs=_ROUNDS_TO_HALF)
elementwise("Subs", "TSSO", subtract, *_ARITHMETIC, in_place=True, round_inputs=_ROUNDS_TO_HALF)
# A bfloat16 tensor is multiplied and divided by the float32 scalar. An A2 or A3 also divides a
# float16 tensor by it.
elementwise("Muls", "TSO", np.multiply, *_ARITHMETIC, in_place=True,
            round_inputs=round_scalar("float16"))
elementwise("Divs", "TSO", np.divide, *_DIVISION, in_place=True, wraps=False,
            round_inputs=round_scalar("float16", chips=("910a", "310p")))
elementwise("DivMod", "TTtO", divide_with_mode, accepts(COMMON), division_mode)
elementwise("DivMods", "TStO", divide_with_mode, accepts(COMMON), division_mode)
elementwise("FloorDivide", "TTO", np.floor_divide, *_FLOOR_DIVISION, in_place=True)
elementwise("FloorDivides", "TSO", np.floor_divide, *_FLOOR_DIVISION, in_place=True)
elementwise("RemainderTensorTensor", "TTO", np.mod, *_REMAINDER, in_place=True)
elementwise("RemainderTensorScalar", "TSO", np.mod, *_REMAINDER, in_place=True)
elementwise("RemainderScalarTensor", "STO", np.mod, *_REMAINDER)
elementwise("FmodTensor", "TTO", np.fmod, *_FMOD)
elementwise("FmodScalar", "TSO", np.fmod, *_FMOD)
elementwise("PowTensorTensor", "TTO", np.power, *_POWER)
elementwise("PowTensorScalar", "TSO", np.power, *_POWER, integer_exponent)
elementwise("PowScalarTensor", "STO", np.power, *_POWER)
elementwise("Maximum", "TTO", np.maximum, *_EXTREMUM)
elementwise("Minimum", "TTO", np.minimum, *_EXTREMUM)
elementwise("Clamp", "TSSO", clamp, *_CLAMP)
elementwise("ClampMin", "TSO", clamp, *_CLAMP)
elementwise("ClampTensor", "TTTO", clamp, *_CLAMP)
elementwise("Addcmul", "TTTSO", lambda x, y, z, value: x + value * y * z,
            accepts(f"{FLOATS} i8 u8 i32 i64"), ai_core(_SINGLE_AND_I32))
elementwise("Addcdiv", "TTTSO", lambda x, y, z, value: x + value * y / z,
            accepts(f"{FLOATS} i64"), ai_core(HALF_AND_SINGLE))
elementwise("Lerp", "TTTO", lerp, accepts(HALF_AND_SINGLE), same_dtype(0, 1, 2, OUT))
elementwise("Lerps", "TTSO", lerp, accepts(HALF_AND_SINGLE), same_dtype())

# Comparisons. The last column has the dtypes of the AI Core kernel.
for _name, _function, _dtypes, _kernel in [
    ("Eq", np.equal, accepts(COMMON, on_910a="u32 u64", on_310p="u32 u64"), "bool u32 u64"),
    ("Ne", np.not_equal, accepts(COMMON), "bool"),
    ("Ge", np.greater_equal, accepts(ALL), "bool"),
    ("Gt", np.greater, accepts(ALL), "bool"),
    ("Le", np.less_equal, accepts(f"{COMMON} u16"), "bool"),
    ("Lt", np.less, accepts(ALL), "bool"),
]:
    _rules = (_dtypes, ai_core(f"{_BYTES_TO_I32} i64 {_kernel}"))
    elementwise(f"{_name}Tensor", "TTO", _function, *_rules)
    elementwise(f"{_name}Scalar", "TSO", _function, *_rules, wraps=False,
                round_inputs=_ROUNDS_TO_HALF if _name == "Eq" else None)

# These cast their inputs to bool, and so always reach the AI Core kernel.
elementwise("LogicalNot", "TO", np.logical_not, accepts(COMMON))
elementwise("LogicalAnd", "TTO", np.logical_and, accepts(COMMON))
elementwise("LogicalOr", "TTO", np.logical_or, accepts(COMMON))

# Bitwise operators hand bool to the logical kernels.
BITWISE_KERNEL = ai_core("i16 u16 i32 bool", on_a2="i64")
for _name, _function, _tensor_dtypes, _scalar_dtypes in [
    ("And", np.bitwise_and, "u16", "u16"),
    ("Or", np.bitwise_or, WIDE_UNSIGNED, "u16"),
    ("Xor", np.bitwise_xor, "", ""),
]:
    elementwise(f"Bitwise{_name}Tensor", "TTO", _function,
                accepts(f"{INTEGERS} bool {_tensor_dtypes}"), BITWISE_KERNEL)
    elementwise(f"Bitwise{_name}Scalar", "TSO", _function,
                accepts(f"{INTEGERS} bool {_scalar_dtypes}"), BITWISE_KERNEL)
elementwise("BitwiseNot", "TO", np.invert, accepts(f"{INTEGERS} bool"), ai_core("i16 bool"))

elementwise("SWhere", "TTTO", np.where, accepts("bool u8", 0), accepts(ALL, 1, 2),
            ai_core(f"{_BYTES_TO_I32} i64 bool", 1, 2))
_MASKED_FILL = (
    accepts(f"{_SINGLE_AND_I32} i8 i64 bool", 0),
    accepts("bool", 1),
    ai_core(f"{_SINGLE_AND_I32} i8 bool", 0),
)
elementwise("InplaceMaskedFillScalar", "MTS", lambda x, mask, value: np.where(mask, value, x),
            *_MASKED_FILL)
elementwise("InplaceMaskedFillTensor", "MTT", lambda x, mask, value: np.where(mask, value, x),
            *_MASKED_FILL, rank(0, 0, 2))
# fmt: on
