"""Compares the C++ operators' bf16 matmuls with PyTorch on inputs that are rounded to bf16."""

import numpy as np
import pytest
import torch

from tests.helpers import tiny_config
from tests.kernels.cases import SIZES, random
from transformer.runtime import cpu_library
from transformer.runtime.backend import training_backend
from transformer.utils.errors import UserError


@pytest.fixture
def run(three_threads):
    library = cpu_library.library()
    if not library.has_bf16:
        pytest.skip("this processor has no products in bf16")

    def outputs_of(operator, inputs, *shapes):
        outputs = [np.full(shape, np.nan, np.float32) for shape in shapes]
        library.run([(library.address(operator), *inputs, *outputs)])
        return outputs

    return outputs_of


def rounded(array):
    return torch.from_numpy(array).bfloat16().double().numpy()


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [*SIZES, (1700, 1100, 530)])
def test_a_linear_layer_rounds_only_the_matmul_inputs(run, rows, inputs, outputs):
    x, weight, bias = random(rows, inputs), random(outputs, inputs), random(outputs)
    dy = random(rows, outputs)
    results = [
        *run("LinearInBf16", [x, weight, bias], dy.shape),
        *run("LinearGradInBf16", [x, weight, bias, dy], x.shape, weight.shape, bias.shape),
        *run("LinearInputGradInBf16", [weight, dy], x.shape),
    ]
    y = rounded(x) @ rounded(weight).T + bias
    dx = rounded(dy) @ rounded(weight)
    for actual, expected in zip(results, [y, dx, rounded(dy).T @ rounded(x), dy.sum(0), dx]):
        np.testing.assert_allclose(actual, expected, 0, 1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("column", [0, 39])  # inside a SIMD vector, and in the remainder
@pytest.mark.parametrize("bits", [0x7F800000, 0x7FFFFFFF, 0x7F800001])
def test_rounding_keeps_inf_and_nan(run, column, bits):
    x = random(2, 40)
    x.view(np.uint32)[0, column] = bits
    (y,) = run("LinearInBf16", [x, random(3, 40), cpu_library.ABSENT], (2, 3))
    assert np.isfinite(y).tolist() == [[False] * 3, [True] * 3]


def test_the_loss_matches_pytorch_on_rounded_inputs(run):
    states, table = random(700, 40), random(2100, 40) / 4
    labels = np.arange(700, dtype=np.int32) * 3
    others = [labels, np.ones(700, np.float32), np.float32([0.9, 0.1 / 2100, 1, 0, 0, 0, 512])]
    results = run("LossInBf16", [states, table, *others], (1,), states.shape, table.shape)
    leaves = [torch.tensor(rounded(array), requires_grad=True) for array in (states, table)]
    loss = torch.nn.functional.cross_entropy(
        leaves[0] @ leaves[1].T, torch.tensor(labels).long(), reduction="sum", label_smoothing=0.1
    )
    loss.backward()
    assert results[0][0] == pytest.approx(loss.item(), 1e-6)
    for actual, leaf in zip(results[1:], leaves):
        np.testing.assert_allclose(actual, leaf.grad, 0, 2**-7 * leaf.grad.abs().max().item())


@pytest.mark.parametrize("has_bf16", [False, True])
def test_bf16_products_are_used_only_if_requested_and_supported(monkeypatch, has_bf16):
    monkeypatch.setattr(cpu_library.library(), "has_bf16", has_bf16)
    assert training_backend(tiny_config()).cpu_products == "fp32"
    fastest = ["runtime.cpu_products=auto"]
    assert (training_backend(tiny_config(*fastest)).cpu_products == "bf16") == has_bf16
    portable = ["runtime.cpu_kernels=portable"]
    assert training_backend(tiny_config(*fastest, *portable)).cpu_products == "fp32"
    obstacle = portable if has_bf16 else []
    with pytest.raises(UserError, match=r"C\+\+ operators" if has_bf16 else "AVX-512 BF16"):
        training_backend(tiny_config("runtime.cpu_products=bf16", *obstacle))
