"""The emulated operators refuse what CANN refuses, and name the calls that reach the AI CPU."""

import itertools

import pytest
import torch

from tests.npu_emulator.operators import ACLNN, ACLOP, CHIPS, TensorInfo
from tests.npu_emulator.operators.dtypes import COMMON, full_names, promote
from tests.npu_emulator.operators.registry import aclnn


def tensor(dtype, *shape):
    (name,) = full_names(dtype)
    return TensorInfo(name, shape or (4, 16))


F16, BF16, F32, F64, I32, I64, U32, BOOL = map(
    tensor, ["f16", "bf16", "f32", "f64", "i32", "i64", "u32", "bool"]
)
SQUARE, ROW, STEP, RSTD = (
    tensor("f32", 16, 16),
    tensor("f32", 16),
    tensor("i64", 1),
    tensor("f32", 4, 1),
)
ADAMW = [F32, F32, F32, None, F32, STEP, 0.1, 0.9, 0.99, 0.0, 1e-8, False, False]
LOGITS = tensor("f32", 4, 32000)


def check(name, chip, inputs, outputs):
    return {**ACLNN, **ACLOP}[name].check(chip, inputs, outputs, {})


def outcome(*call):
    try:
        return check(*call).removeprefix("ai_")
    except ValueError:
        return "refused"


# The last column has the outcomes on a 910A, an A2, an A3 and a 310P.
# fmt: off
@pytest.mark.parametrize(("name", "inputs", "outputs", "expected"), [
    ("aclnnAdd", [F16, F32, 1], [F32], "core core core core"),
    ("aclnnAdd", [BF16, BF16, 1], [BF16], "refused core core refused"),
    ("aclnnAdd", [F64, F32, 1], [F64], "cpu cpu cpu cpu"),
    ("aclnnMul", [I64, F32], [F32], "cpu core core cpu"),
    ("aclnnCast", [F32, 9], [I64], "cpu core core cpu"),
    ("aclnnCast", [F32, 2], [tensor("i8")], "cpu core core core"),
    ("aclnnCast", [F32, 27], [BF16], "refused core core refused"),
    ("aclnnBitwiseXorTensor", [I64, I64], [I64], "cpu core core cpu"),
    ("aclnnMm", [F32, SQUARE, 0], [F32], "refused core core refused"),
    ("aclnnMm", [F32, SQUARE, 1], [F32], "core core core core"),
    ("aclnnMm", [F32, SQUARE, 3], [F32], "refused core core refused"),
    ("aclnnReduceSum", [I32, [1], False, 3], [tensor("i32", 4)], "core core core cpu"),
    ("aclnnCummax", [F32, 1], [F32, I64], "cpu cpu cpu cpu"),
    ("aclnnCat", [[F32] * 100, 0], [tensor("f32", 400, 16)], "core core core core"),
    ("aclnnSplitTensor", [I32, 2, 0], [[tensor("i32", 2, 16)] * 2], "cpu cpu cpu cpu"),
    ("aclnnTopk", [LOGITS, 4, 1, True, True], [F32, I64], "cpu core core core"),
    ("aclnnTopk", [LOGITS, 16, 1, True, True], [F32, I64], "core core core core"),
    ("aclnnScatter", [I64, 1, I32, I64, 0], [I64], "cpu cpu cpu cpu"),
    ("aclnnScatter", [F32, 0, I32, F32, 0], [F32], "core core core cpu"),
    ("aclnnRmsNorm", [F32, ROW, 1e-6], [F32, RSTD], "refused core core core"),
    ("aclnnRmsNorm", [F16, ROW, 1e-6], [F16, RSTD], "refused core core refused"),
    ("aclnnApplyAdamWV2", ADAMW, ADAMW[:4], "refused core core refused"),
    ("aclnnAllFinite", [F32], [tensor("bool", 1)], "refused core core core"),
    ("RightShift", [I32, I32], [I32], "cpu cpu cpu cpu"),
    ("NPUGetFloatStatusV2", [], [tensor("i32", 8)], "core core core refused"),
])
def test_the_outcome_depends_on_the_chip(name, inputs, outputs, expected):
    assert [outcome(name, chip, inputs, outputs) for chip in CHIPS] == expected.split()


@pytest.mark.parametrize(("name", "inputs", "outputs", "message"), [
    ("aclnnAbs", [tensor("f32", *[1] * 9)], [tensor("f32", *[1] * 9)], "more than 8 axes"),
    ("aclnnMul", [F32, SQUARE], [F32], "do not broadcast"),
    ("aclnnInplaceMul", [ROW, F32], [ROW], "The output has the shape"),
    ("aclnnGtTensor", [U32, I32], [BOOL], "no common dtype"),
    ("aclnnSqrt", [I32], [I32], "floating-point"),
    ("aclnnLerp", [F32, F32, F16], [F32], "one dtype"),
    ("aclnnPowTensorScalar", [I32, -1], [I32], "negative power"),
    ("aclnnInplaceMaskedFillScalar", [F32, I32, 0], [F32], "is int32"),
    ("aclnnMm", [F32, F32, 0], [F32], "cannot be multiplied"),
    ("aclnnMm", [BF16, tensor("bf16", 16, 16), 2], [BF16], "cubeMathType 2"),
    ("aclnnBatchMatMul", [F32, SQUARE, 0], [F32], "3 to 3 axes"),
    ("aclnnAmax", [F32, [1, -1], True], [RSTD], "named twice"),
    ("aclnnSoftmax", [F32, 2], [F32], "has no axis 2"),
    ("aclnnMaxDim", [I32, 1, True], [I32, I64], "is int32"),
    ("aclnnCat", [[F32, SQUARE], 1], [F32], "differ only along"),
    ("aclnnStack", [[F32, SQUARE], 0], [F32], "one shape"),
    ("aclnnRepeat", [F32, [1, 2, 2, 2, 2]], [F32], "at most 3 axes"),
    ("aclnnGather", [F32, 1, F32], [F32], "is float32"),
    ("aclnnGather", [F32, 1, tensor("i32", 5, 1)], [tensor("f32", 5, 1)], "larger than the input"),
    ("aclnnOneHot", [I32, 5, BF16, BF16, -1], [BF16], "is bfloat16"),
    ("aclnnTopk", [F32, 2, 1, True, True], [F32, I32], "is int32"),
    ("aclnnLayerNorm", [F32, [16], tensor("f16", 16), None, 1e-5], [F32, RSTD, RSTD], "A weight"),
    ("aclnnApplyAdamWV2", [*ADAMW[:-2], True, False], ADAMW[:4], "AMSGrad"),
    ("BiasAdd", [F16, ROW], [F16], "one dtype"),
    ("GatherV2", [F32, F32, STEP], [F32], "is float32"),
])
def test_a_refusal_names_the_operator_and_the_reason(name, inputs, outputs, message):
    with pytest.raises(ValueError, match=f"{name} refuses this call on the a2.*{message}"):
        check(name, "a2", inputs, outputs)
# fmt: on


def test_dtypes_promote_as_in_pytorch():
    for first, second in itertools.product(full_names(COMMON), repeat=2):
        expected = torch.promote_types(getattr(torch, first), getattr(torch, second))
        assert f"torch.{promote(first, second)}" == str(expected)


def test_an_operator_cannot_be_declared_twice():
    with pytest.raises(ValueError, match="aclnnAbs is declared twice"):
        aclnn("Abs", "TO", abs)
