"""The emulated int8 operators compute what PyTorch computes, and refuse what CANN refuses."""

import numpy as np
import pytest
import torch

from tests.npu_emulator.operator_tests.test_rules import outcome, tensor
from tests.npu_emulator.operators import ACLNN, CHIPS

rng = np.random.default_rng(0)
X = rng.normal(size=(24, 32)).astype(np.float32)
WEIGHT = rng.integers(-127, 128, (16, 32), np.int8)
SCALES = rng.uniform(0.01, 0.1, 16).astype(np.float32)


def test_the_w8a8_product_matches_pytorch():
    integers, token_scales = ACLNN["aclnnDynamicQuant"].compute(X, None)
    x = torch.from_numpy(X)
    expected_scales = x.abs().amax(1, keepdim=True) / 127
    expected_integers = (x / expected_scales).round().long()
    np.testing.assert_array_equal(integers, expected_integers)
    actual = ACLNN["aclnnQuantMatmulV4"].compute(
        integers, WEIGHT, SCALES, None, token_scales, None, False, True
    )
    sums = expected_integers @ torch.from_numpy(WEIGHT).long().T
    np.testing.assert_allclose(actual, sums * expected_scales * torch.from_numpy(SCALES), 1e-6)


def test_the_weight_only_product_matches_pytorch():
    actual = ACLNN["aclnnWeightQuantBatchMatmulV2"].compute(X, WEIGHT.T, SCALES, *[None] * 4, 0)
    expected = torch._weight_int8pack_mm(*map(torch.from_numpy, (X, WEIGHT, SCALES)))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def weight_only(dtype="f16", scale_dtype="f16", outputs=8, scales=8):
    weight = tensor("i8", 32, outputs)
    inputs = [tensor(dtype, 4, 32), weight, tensor(scale_dtype, scales), *[None] * 4, 0]
    return "aclnnWeightQuantBatchMatmulV2", inputs, [tensor(dtype, 4, outputs)]


def w8a8(dtype="f16", scale_dtype="f32", token_scales=4):
    operands = [tensor("i8", 4, 32), tensor("i8", 8, 32), tensor(scale_dtype, 8), None]
    inputs = [*operands, token_scales and tensor("f32", token_scales), None, False, True]
    return "aclnnQuantMatmulV4", inputs, [tensor(dtype, 4, 8)]


def dynamic_quant(dtype="f16", width=32):
    outputs = [tensor("i8", 4, width), tensor("f32", 4)]
    return "aclnnDynamicQuant", [tensor(dtype, 4, width), None], outputs


@pytest.mark.parametrize(
    ("call", "accepting_chips"),
    [
        (weight_only(), "a2 a3 310p"),
        (weight_only("bf16", "bf16"), "a2 a3"),
        (weight_only(scale_dtype="f32"), ""),
        (weight_only(scales=32), ""),
        (weight_only(outputs=65536, scales=65536), ""),
        (w8a8(), "a2 a3"),
        (w8a8("bf16", token_scales=None), "a2 a3"),
        (w8a8(token_scales=None), ""),
        (w8a8(token_scales=8), ""),
        (w8a8(scale_dtype="f16"), ""),
        (w8a8("f32"), ""),
        (dynamic_quant(), "910a a2 a3 310p"),
        (dynamic_quant(width=24), "a2 a3"),
        (dynamic_quant("f32"), ""),
    ],
)
def test_only_the_documented_calls_are_accepted(call, accepting_chips):
    name, inputs, outputs = call
    accepted = [chip for chip in CHIPS if outcome(name, chip, inputs, outputs) == "core"]
    assert accepted == accepting_chips.split()
