"""Operators that work on each element alone."""

import math

import numpy as np

from .registry import aclnn

erf = np.vectorize(math.erf, otypes=[np.float64])
UNARY = {
    "Abs": np.abs, "Cos": np.cos, "Exp": np.exp, "Expm1": np.expm1, "Floor": np.floor,
    "IsFinite": np.isfinite, "Log": np.log, "Log1p": np.log1p, "LogicalNot": np.logical_not,
    "Neg": np.negative, "Reciprocal": lambda x: 1 / x, "Relu": lambda x: np.maximum(x, 0),
    "Rsqrt": lambda x: 1 / np.sqrt(x), "Sigmoid": lambda x: 1 / (1 + np.exp(-x)), "Sign": np.sign,
    "Sin": np.sin, "Sqrt": np.sqrt, "Tanh": np.tanh,
    "Erf": erf, "Round": np.round, "Square": np.square,
}  # fmt: skip
BINARY = {
    "Mul": np.multiply, "Div": np.divide, "Maximum": np.maximum, "Minimum": np.minimum,
    "LogicalAnd": np.logical_and, "LogicalOr": np.logical_or, "PowTensorTensor": np.power,
    "FloorDivide": np.floor_divide, "RemainderTensorTensor": np.mod,
}  # fmt: skip
COMPARISONS = {
    "Eq": np.equal, "Ne": np.not_equal, "Ge": np.greater_equal, "Gt": np.greater,
    "Le": np.less_equal, "Lt": np.less,
}  # fmt: skip

for name, function in UNARY.items():
    aclnn(name, "TO", function)
for name, function in BINARY.items():
    aclnn(name, "TTO", function)
for name, function in COMPARISONS.items():
    aclnn(f"{name}Tensor", "TTO", function)
    aclnn(f"{name}Scalar", "TSO", function)
aclnn("Add", "TTSO", lambda x, y, alpha: x + y * alpha)
aclnn("Sub", "TTSO", lambda x, y, alpha: x - y * alpha)
aclnn("Adds", "TSSO", lambda x, y, alpha: x + y * alpha)
aclnn("Subs", "TSSO", lambda x, y, alpha: x - y * alpha)
aclnn("Muls", "TSO", np.multiply)
aclnn("Divs", "TSO", np.divide)
aclnn("PowTensorScalar", "TSO", np.power)
aclnn("Cast", "TtO", lambda x, dtype: x)
aclnn("SWhere", "TTTO", np.where)
aclnn("RoundDecimals", "TiO", np.round)
aclnn("Clamp", "TSSO", np.clip)
aclnn("ClampTensor", "TTTO", np.clip)
