"""Compares the loss kernels with PyTorch."""

import itertools

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import Tensor
from torch.nn import functional as F

from tests.helpers import tensors
from tests.reference import scale_and_cap
from transformer.kernels.losses import Objective, loss_kernel
from transformer.runtime.backend import Backend


@pytest.mark.parametrize(
    ("backend", "tolerance"),
    [
        (Backend(loss="fused", loss_chunk=8), 1e-5),
        (Backend(loss_chunk=8, vocabulary_multiple=16), 1e-5),
        (Backend("fp16", loss_chunk=64, vocabulary_multiple=16), 1e-2),
    ],
    ids=["fused", "portable and padded", "fp16"],
)
def test_chunks_give_the_loss_and_gradients_of_all_logits_at_once(backend, tolerance):
    rng = np.random.RandomState(0)
    states, table = (rng.randn(rows, 12).astype(np.float32) for rows in (21, 43))
    labels, weights = rng.randint(0, 43, (21, 1)), rng.rand(21, 1).astype(np.float32)
    inputs = [torch.tensor(array, requires_grad=True) for array in (states, table)]
    losses = torch.nn.functional.cross_entropy(
        inputs[0] @ inputs[1].T,
        torch.tensor(labels[:, 0]),
        reduction="none",
        label_smoothing=0.1 * 43 / 42,
    )
    expected = 3 * losses @ torch.tensor(weights[:, 0])
    expected.backward()

    kernel = loss_kernel(Objective(43, 0.1), backend)

    def tripled(states, table, labels, weights):
        return 3 * kernel(states, table, labels, weights)

    arguments = Tensor(states), Tensor(table), Tensor(labels, ms.int32), Tensor(weights)
    loss, gradients = ms.value_and_grad(tripled, (0, 1))(*arguments)
    assert float(loss) == pytest.approx(expected.item(), rel=tolerance)
    for actual, reference in zip(gradients, inputs):
        np.testing.assert_allclose(actual.asnumpy(), reference.grad, tolerance, 5 * tolerance)


@pytest.mark.parametrize("kernel", ["fused", "portable"])
@pytest.mark.parametrize(
    "options",
    [
        {"logit_scale": 0.5, "z_loss": 0.05},
        {"logit_scale": 3, "soft_cap": 5, "z_loss": 0.01, "r_drop": 4},
    ],
)
def test_the_options_match_pytorch_in_value_and_gradient(kernel, options, three_threads):
    objective = Objective(1003, 0.1, **options)
    rng = np.random.RandomState(0)
    passes = 2 if objective.r_drop else 1
    arrays = [
        (0.5 * rng.randn(*shape)).astype(np.float32) for shape in ((passes * 101, 9), (1003, 9))
    ]
    labels, weights = rng.randint(1003, size=(101, 1)), np.float32(rng.rand(101, 1) > 0.2)

    states, table = (
        torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays
    )
    logits = scale_and_cap(states @ table.T, objective.logit_scale, objective.soft_cap).chunk(
        passes
    )
    targets = torch.tensor(labels[:, 0])
    smoothing = 0.1 * 1003 / 1002
    losses = sum(
        F.cross_entropy(pass_logits, targets, reduction="none", label_smoothing=smoothing)
        + objective.z_loss * pass_logits.logsumexp(1) ** 2
        for pass_logits in logits
    )
    losses = losses / passes
    if passes > 1:
        log_probs = [pass_logits.log_softmax(1) for pass_logits in logits]
        for first, second in itertools.permutations(log_probs):
            divergence = F.kl_div(first, second, reduction="none", log_target=True).sum(1)
            losses = losses + objective.r_drop / 4 * divergence
    expected = losses @ torch.tensor(weights[:, 0]).double()
    expected.backward()

    graph = ms.jit(
        ms.value_and_grad(loss_kernel(objective, Backend(loss=kernel, loss_chunk=64)), (0, 1))
    )
    loss, gradients = graph(*tensors([*arrays, labels.astype(np.int32), weights]))
    assert loss.asnumpy() == pytest.approx(expected.item(), rel=1e-5)
    for actual, reference in zip(gradients, (states.grad, table.grad)):
        np.testing.assert_allclose(
            actual.asnumpy(), reference, 0, 1e-4 * reference.abs().max().item()
        )
    arrays[0][weights.argmax(), 0] = np.inf  # The fused loss skips the rows that have no weight.
    assert not np.isfinite(
        graph(*tensors([*arrays, labels.astype(np.int32), weights]))[0].asnumpy()
    )
