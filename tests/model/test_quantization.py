"""Rounding weight matrices to narrow types."""

import numpy as np
import pytest
import torch

from transformer.model.quantization import quantize_rows, to_bf16_bits


def rows_of_every_size(rows=3000, columns=400):
    """Return more than one block of rows, whose sizes cover the whole range of fp32."""
    rng = np.random.default_rng(0)
    sizes = 10 ** rng.uniform(-44, 38.5, (rows, 1))
    return (rng.uniform(-1, 1, (rows, columns)) * sizes).astype(np.float32)


def test_int8_is_within_half_a_step_and_uses_the_whole_range():
    matrix = rows_of_every_size()
    matrix = matrix[np.abs(matrix).max(1) > 1e-35]
    values, scales = quantize_rows(matrix)
    assert (values.dtype, scales.dtype) == (np.int8, np.float32)
    assert (np.abs(values.astype(int)).max(1) == 127).all()
    np.testing.assert_allclose(scales, np.abs(matrix).max(1) / 127, rtol=2e-5)
    assert np.abs(matrix.astype(float) / scales[:, None] - values).max() <= 0.50001


def test_quantizing_again_changes_nothing():
    first = quantize_rows(rows_of_every_size())
    second = quantize_rows(first.dequantize())
    np.testing.assert_array_equal(second.values, first.values)
    np.testing.assert_array_equal(second.scales, first.scales)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_ends_up_in_the_scale(value):
    quantized = quantize_rows(np.array([[1, value], [0, 0], [127, -3]], np.float32))
    assert not np.isfinite(quantized.scales[0])
    np.testing.assert_array_equal(quantized.dequantize(), [[np.nan] * 2, [0, 0], [127, -3]])


def test_bf16_rounds_as_pytorch_does():
    matrix = rows_of_every_size()
    ties = [0x3F808000, 0x3F818000]
    nans = [0x7F800001, 0xFFFFFFFF]
    matrix.view(np.uint32)[0, :5] = [*ties, *nans, 0xFF800000]
    rounded = torch.from_numpy(to_bf16_bits(matrix).view(np.int16)).view(torch.bfloat16)
    expected = torch.from_numpy(matrix).bfloat16()
    np.testing.assert_array_equal(rounded.float().numpy(), expected.float().numpy())
