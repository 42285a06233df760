"""CANN's dtypes: sets of them, their promotion, their casts and their rounding.

A set of dtypes is a string of short names, such as "f16 f32 i32". Complex dtypes are left out,
because the emulator has no complex tensors.
"""

import functools

import numpy as np

HALF_AND_SINGLE = "f16 bf16 f32"
FLOATS = f"{HALF_AND_SINGLE} f64"
INTEGERS = "i8 u8 i16 i32 i64"
WIDE_UNSIGNED = "u16 u32 u64"
INDICES = "i32 i64"
NUMBERS = f"{FLOATS} {INTEGERS}"
COMMON = f"{NUMBERS} bool"
ALL = f"{COMMON} {WIDE_UNSIGNED}"

A2_AND_A3 = ("a2", "a3")
_PREFIXES = {"f": "float", "bf": "bfloat", "i": "int", "u": "uint"}
_PROMOTION_ORDER = (
    "bool", "int8", "uint8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64",
)  # fmt: skip
# The numbers that stand for dtypes in ACL's arguments.
ACL_DTYPES = {
    0: "float32", 1: "float16", 2: "int8", 3: "int32", 4: "uint8", 6: "int16", 7: "uint16",
    8: "uint32", 9: "int64", 10: "uint64", 11: "float64", 12: "bool", 27: "bfloat16",
}  # fmt: skip


@functools.cache
def full_names(short_names):
    """Return the set that a string stands for: "f16 i8" gives "float16" and "int8"."""
    names = set()
    for name in short_names.split():
        prefix = name.rstrip("0123456789")
        names.add(name if name == "bool" else _PREFIXES[prefix] + name[len(prefix) :])
    return frozenset(names)


def is_float(dtype):
    return "float" in dtype


def promote(first, second):
    """Return the dtype in which two tensors are combined (ops-math, deduction_relationship.md)."""
    pair = {first, second}
    if first == second:
        return first
    if pair & full_names(WIDE_UNSIGNED):
        raise ValueError(f"The dtypes {first} and {second} have no common dtype.")
    if pair == {"float16", "bfloat16"}:
        return "float32"
    if pair == {"int8", "uint8"}:
        return "int16"
    return max(pair, key=_PROMOTION_ORDER.index)


# The casts that have an AI Core kernel, from each dtype (ops-math, op_api/cast.cpp).
_CASTS_910A = {
    "float16": "f32 i32 u8 i8 bool",
    "float32": "f16 i32 bool",
    "int8": "f16 f32 i32 bool",
    "uint8": "f16 f32 i32 i64",
    "int32": "f16 f32 i8 u8 i64 bool",
    "int64": "f16 u8 i32 bool",
    "bool": "f16 f32 i8 u8 i32 i64",
}
_CASTS_A2 = {
    "float16": f"bf16 f32 {INTEGERS} bool",
    "bfloat16": "f16 f32 i8 u8 i32 i64 bool",
    "float32": f"f16 bf16 {INTEGERS} bool",
    "int8": f"{HALF_AND_SINGLE} {INTEGERS} u16 u32 bool",
    "uint8": f"{HALF_AND_SINGLE} {INTEGERS} u16 u32",
    "int16": f"f16 f32 {INTEGERS} u16 u32",
    "uint16": f"{INTEGERS} u32",
    "int32": f"{HALF_AND_SINGLE} {INTEGERS} u16 u32 bool",
    "uint32": f"{INTEGERS} u16",
    "int64": f"{HALF_AND_SINGLE} {INTEGERS} u16 u32 bool",
    "bool": f"{HALF_AND_SINGLE} i8 u8 i32 i64",
}
_CASTS_310P = _CASTS_910A | {"float32": "f16 i8 i16 i32 bool", "int16": "f32"}
_CASTS = {"910a": _CASTS_910A, "a2": _CASTS_A2, "a3": _CASTS_A2, "310p": _CASTS_310P}


def casts_on_ai_core(chip, source, target):
    return source == target or target in full_names(_CASTS[chip].get(source, ""))


def round_to(dtype, values):
    """Return `values` as float32, rounded to the nearest float16 or bfloat16 with ties to even."""
    values = np.asarray(values, np.float32)
    if dtype == "float16":
        with np.errstate(over="ignore"):
            return values.astype(np.float16).astype(np.float32)
    return round_mantissa(values, 7) if dtype == "bfloat16" else values


def round_mantissa(values, bit_count):
    """Keep `bit_count` of the 23 mantissa bits of a float32 array, with ties to even."""
    fractions, exponents = np.frexp(values)
    scale = 2 ** (bit_count + 1)
    return np.asarray(np.ldexp(np.rint(fractions * scale) / scale, exponents), np.float32)


def converted(values, acl_dtype):
    """Return `values` in the dtype that an argument names, with half precision held as float32."""
    dtype = ACL_DTYPES[acl_dtype]
    if dtype in ("float16", "bfloat16"):
        return round_to(dtype, values)
    return values.astype(dtype, copy=False)


def scalar_like(array, scalar):
    """Return `scalar` as CANN gives it to a kernel on `array`: an integer wraps to that dtype."""
    if array.dtype.kind in "iu" and isinstance(scalar, int):
        return np.asarray(scalar).astype(array.dtype)
    return scalar
