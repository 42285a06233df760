"""Each kernel that training would use here, against the portable one or against NumPy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from transformer.config.schema import Config
from transformer.doctor.report import Mismatch, Skipped
from transformer.kernels.attention import FlashAttention, PortableAttention
from transformer.kernels.dropout import DropoutSeedGenerator, DropoutSites, NoDropout
from transformer.kernels.heads import AttentionHeads
from transformer.kernels.losses import Objective, loss_kernel
from transformer.kernels.norm import Norm
from transformer.runtime.backend import optimizer_kernel, training_backend
from transformer.training.optimizers.adam import PortableAdamStep

TOLERANCE = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 5e-2}  # relative to the largest value
_KEPT_IN_KNOWN_MASK = 24957640  # the sum of the kept elements' indices, as a CPU finds it


class _ValueAndGradients(nn.Cell):
    """A kernel's output, and the gradients of its product with `probe`, all in fp32."""

    def __init__(self, kernel: nn.Cell, inputs: int) -> None:
        super().__init__()
        self.kernel = kernel
        self.gradients = ms.grad(self.probed, tuple(range(1, inputs + 1)), has_aux=True)

    def probed(self, probe: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        output = ops.cast(self.kernel(*inputs), ms.float32)
        return (output * probe).sum(), output

    def construct(self, probe: Tensor, *inputs: Tensor) -> Any:
        gradients, (output,) = self.gradients(probe, *inputs)
        return (output,) + (gradients if isinstance(gradients, tuple) else (gradients,))


class _PackedAttention(nn.Cell):
    def __init__(self, kernel: nn.Cell, dtype: Any) -> None:
        super().__init__()
        self.kernel, self.dtype = kernel, dtype

    def construct(self, qkv: Tensor, mask: Tensor) -> Tensor:
        prepared = self.kernel.mask(mask, mask, True)
        return self.kernel.attend_self(ops.cast(qkv, self.dtype), prepared, None, None)


class _Dropped(nn.Cell):
    def __init__(self, kernel: str) -> None:
        super().__init__()
        sites = DropoutSites(kernel, seed=1)
        self.clock, self.first, self.second = (
            DropoutSeedGenerator(seed=1),
            sites.new(0.25),
            sites.new(0.25),
        )
        self.set_train()

    def construct(self, x: Tensor) -> tuple[Tensor, Tensor]:
        dropout_seed = self.clock(4, 32, 32)[0]
        return self.first(x, dropout_seed), self.second(x, dropout_seed)


class _AdamSteps(nn.Cell):
    def __init__(self, step: Callable[..., Any], start: np.ndarray) -> None:
        super().__init__()
        self.step = step
        self.weight = Parameter(Tensor(start), name="weight")
        self.mean = Parameter(Tensor(np.zeros_like(start)), name="mean")
        self.square = Parameter(Tensor(np.zeros_like(start)), name="square")

    def construct(self, gradient: Tensor, *scalars: Tensor) -> Any:
        return self.step(self.weight, self.mean, self.square, *scalars, gradient)


def check_attention(config: Config) -> str:
    backend = training_backend(config)
    if backend.attention != "flash":
        raise Skipped(
            f"the {backend.attention} attention is in use, and the updates below check it"
        )
    qkv, probe, heads = _random(64, 96), _random(64, 32), AttentionHeads(2, 16)
    mask = np.array([[1] * 9 + [2] * 14 + [3] * 5 + [0] * 4, [1] * 32], np.int32)
    found, expected = (
        _run(_PackedAttention(kernel, backend.dtype), probe, [qkv], [mask])
        for kernel in (FlashAttention(heads), PortableAttention(heads, NoDropout()))
    )
    return compare(found, expected, TOLERANCE[backend.precision])


def check_norm(config: Config, kind: str) -> str:
    model = config.model.model_copy(update={"norm": kind})
    kernel = training_backend(config.model_copy(update={"model": model})).norm
    if kernel == "portable":
        raise Skipped("no fused kernel is in use")
    (x, probe), weights = _random(2, 48, 64), _random(2 if kind == "layer" else 1, 64)
    found, expected = (
        _run(Norm(64, kind, 1e-2, one).kernel, probe, [x + 0.5, *weights])
        for one in (kernel, "portable")
    )
    return compare(found, expected, 1e-3)


def check_loss(config: Config) -> str:
    backend = replace(training_backend(config), loss_chunk=32)
    (states,), (table,) = _random(1, 80, 32), 0.3 * _random(1, 43, 32)
    labels, weights = np.arange(80, dtype=np.int32)[:, None] % 43, np.ones((80, 1), np.float32)
    logits = states.astype(np.float64) @ table.T
    log_probs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    target = np.where(np.arange(43) == labels, 0.9, 0.1 / 42)
    dlogits = np.exp(log_probs) - target
    expected = [-(target * log_probs).sum(), dlogits @ table, dlogits.T @ states]
    kernel = loss_kernel(Objective(43, 0.1), backend)
    found = _run(kernel, np.ones((), np.float32), [states, table], [labels, weights])
    return compare(found, expected, TOLERANCE[backend.precision])


def check_dropout(config: Config) -> str:
    kernel = training_backend(config).dropout
    graph, ones = _Dropped(kernel), Tensor(np.ones((128, 64), np.float32))
    first, other_site = (output.asnumpy() for output in graph(ones))
    other_call = graph(ones)[0].asnumpy()
    dropped = float((first == 0).mean())
    if abs(dropped - 0.25) > 0.03 or not np.allclose(first[first != 0], 4 / 3):
        raise Mismatch(f"it dropped {dropped:.0%} where 25% was asked, or scaled the rest wrongly")
    if any((first == other).mean() > 0.7 for other in (other_site, other_call)):
        raise Mismatch("two sites or two calls share a mask")
    if kernel == "hashed" and np.flatnonzero(first).sum() != _KEPT_IN_KNOWN_MASK:
        raise Mismatch("the mask is not the one that a CPU makes")
    return f"{kernel}, {dropped:.1%} dropped of the 25% asked"


def check_optimizer(config: Config) -> str:
    if (kernel := optimizer_kernel(config)) != "stock":
        raise Skipped(f"the {kernel} step is in use, and the updates below check it")
    start, *gradients = _random(4, 16, 48)
    scalars = [Tensor(value, ms.float32) for value in (0.1, 0.9, 0.98, 1e-3, 0.2)]
    moved = []
    for step in (ops.AdamWeightDecay(), PortableAdamStep()):
        graph = _AdamSteps(step, start.copy())
        for gradient in gradients:
            graph(Tensor(gradient), *scalars)
        moved.append([graph.weight.asnumpy() - start, graph.square.asnumpy()])
    return compare(moved[0], moved[1], 1e-3)


def compare(found: Sequence[Any], expected: Sequence[Any], tolerance: float) -> str:
    errors = [np.abs(this - that).max() / np.abs(that).max() for this, that in zip(found, expected)]
    error = float(np.max(errors))
    if not error <= tolerance:
        raise Mismatch(f"off by {error:.1e}, where {tolerance:.0e} is allowed")
    return f"within {error:.1e}"


def _run(
    kernel: nn.Cell,
    probe: np.ndarray,
    inputs: list[np.ndarray],
    constants: Sequence[np.ndarray] = (),
) -> list[np.ndarray]:
    graph = _ValueAndGradients(kernel, len(inputs))
    return [one.asnumpy() for one in graph(*map(Tensor, (probe, *inputs, *constants)))]


def _random(*shape: int) -> np.ndarray:
    return np.random.RandomState(sum(shape)).randn(*shape).astype(np.float32)
