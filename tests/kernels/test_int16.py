"""Compare the int16 matmuls and the LoRA operators with products in float64."""

import numpy as np
import pytest

from tests.helpers import tiny_config
from tests.kernels.cases import SIZES, random
from transformer.runtime import cpu_library
from transformer.runtime.backend import training_backend
from transformer.utils.errors import UserError


def run(operator, inputs, *shapes):
    if "Int16" in operator and not cpu_library.has_instructions("avx2"):
        pytest.skip("this processor has no products in int16")
    library = cpu_library.library()
    outputs = [np.full(shape, np.nan, np.float32) for shape in shapes]
    library.run([(library.address(operator), *inputs, *outputs)])
    return outputs


@pytest.mark.parametrize(("suffix", "tolerance"), [("", 1e-5), ("InInt16", 1e-3)])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [*SIZES, (211, 1301, 650)])
def test_a_lora_layer_and_its_gradients(three_threads, suffix, tolerance, rows, inputs, outputs):
    x, weight, bias = random(rows, inputs), random(outputs, inputs), random(outputs)
    lora_a, lora_b, dy = random(3, inputs), random(outputs, 3), random(rows, outputs)
    scale = np.float32([0.25])
    y, low_rank = run(
        f"LoraLinear{suffix}", [x, weight, bias, lora_a, lora_b, scale], dy.shape, (rows, 3)
    )
    operands = [x, lora_a, lora_b, weight, scale, low_rank, dy]
    gradients = run(f"LoraLinearGrad{suffix}", operands, x.shape, lora_a.shape, lora_b.shape)
    merged = weight + 0.25 * np.float64(lora_b) @ lora_a
    dmerged = 0.25 * np.float64(dy.T) @ x
    expected = [x @ merged.T + bias, dy @ merged, lora_b.T @ dmerged, dmerged @ lora_a.T]
    for actual, exact in zip([y, *gradients], expected):
        np.testing.assert_allclose(actual, exact, 0, tolerance * np.abs(exact).max())


def test_no_sum_overflows_and_inf_and_nan_are_kept():
    x, weight = np.ones((70, 640), np.float32), np.ones((70, 640), np.float32)
    x[0], x[1], x[2], x[3, 5], x[4, 639], x[5, 0] = 0, 1e-12, 1e12, np.inf, np.nan, 1e6
    (y,) = run("LinearInInt16", [x, weight, cpu_library.ABSENT], (70, 70))
    assert not np.isfinite(y[3:5]).any()
    finite_rows = [0, 1, 2, 5, 6]
    np.testing.assert_allclose(y[finite_rows], x[finite_rows] @ weight.T, 2e-3)


@pytest.mark.parametrize(
    ("instructions", "expected"),
    [((), "fp32"), (("avx2",), "int16"), (("avx2", "avx512f"), "fp32")],
)
def test_auto_chooses_int16_only_where_it_is_faster(monkeypatch, instructions, expected):
    monkeypatch.setattr(cpu_library.library(), "has_bf16", False)
    monkeypatch.setattr(cpu_library, "has_instructions", instructions.__contains__)
    assert training_backend(tiny_config("runtime.cpu_products=auto")).cpu_products == expected
    named = tiny_config("runtime.cpu_products=int16")
    if instructions:
        assert training_backend(named).cpu_products == "int16"
    else:
        with pytest.raises(UserError, match="need AVX2"):
            training_backend(named)
