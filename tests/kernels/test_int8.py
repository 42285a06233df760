"""The portable int8 matmuls against integer arithmetic, and the contracts of the Ascend ones."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor

from transformer.kernels.int8.ascend import AscendW8A8Matmul, AscendWeightOnlyMatmul
from transformer.kernels.int8.portable import PortableW8A8Matmul, PortableWeightOnlyMatmul

rng = np.random.default_rng(0)
VALUES = rng.integers(-127, 128, (40, 96), np.int8)
SCALES = rng.uniform(1e-4, 1e-3, 40).astype(np.float32)
INTEGERS = rng.integers(-126, 127, (5, 96))
INTEGERS[:, 0] = 127
TOKEN_SCALES = np.array([[1], [0.01], [8], [0.3], [0]])
EXPECTED = INTEGERS @ VALUES.T.astype(np.int64) * TOKEN_SCALES * SCALES


def assert_gives_integer_product(kernel, x, tolerance):
    scales = Tensor(SCALES, kernel.scale_dtype)
    actual = kernel(Tensor(x, kernel.dtype), Tensor(VALUES), scales).asnumpy()
    assert (np.abs(actual - EXPECTED) <= tolerance * np.abs(EXPECTED).max(1, keepdims=True)).all()


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(ms.float32, 1e-6), (ms.float16, 3e-3)])
def test_the_weight_only_matmul_is_right_where_the_unscaled_sums_overflow_fp16(dtype, tolerance):
    kernel = PortableWeightOnlyMatmul(dtype)
    assert_gives_integer_product(kernel, INTEGERS * TOKEN_SCALES, tolerance)


@pytest.mark.slow
def test_the_w8a8_matmul_rounds_each_row_with_its_own_scale():
    noise = np.random.default_rng(1).uniform(-0.45, 0.45, INTEGERS.shape)
    noise[:, 0] = 0
    kernel = PortableW8A8Matmul(ms.float32)
    assert_gives_integer_product(kernel, (INTEGERS + noise) * TOKEN_SCALES, 1e-6)


@pytest.mark.parametrize("kernel_class", [AscendWeightOnlyMatmul, AscendW8A8Matmul])
def test_an_ascend_kernel_refuses_what_cann_would_refuse(kernel_class):
    with pytest.raises(ValueError, match="needs fp16 or bf16"):
        kernel_class(ms.float32)
    kernel = kernel_class(ms.float16)

    def check(rows=8, scale_count=8, x_shape=(2, 4), x_dtype=np.float16):
        scales = Tensor(np.ones(scale_count), kernel.scale_dtype)
        values = Tensor(np.ones((rows, 4), np.int8))
        kernel.check_inputs(Tensor(np.ones(x_shape, x_dtype)), values, scales)

    check()
    for changes, message in (
        ({"x_dtype": np.float32}, "wrong type"),
        ({"x_shape": (1, 2, 4)}, "two matrices"),
        ({"scale_count": 4}, "a scale for each weight row"),
        ({"rows": 65536, "scale_count": 65536}, "too many rows"),
    ):
        with pytest.raises(ValueError, match=message):
            check(**changes)
