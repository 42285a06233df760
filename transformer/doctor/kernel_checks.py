"""Checks that compare each training kernel with the portable kernel or with NumPy.

Each check returns a description of its result, or raises Skipped or Mismatch.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from transformer.config.schema import Config
from transformer.config.sections.optimizers import AdamWConfig
from transformer.doctor.report import Mismatch, Skipped
from transformer.kernels.losses import Objective, loss_kernel
from transformer.kernels.norm import Norm
from transformer.model.layer_factory import LayerFactory
from transformer.model.spec import ModelSpec
from transformer.runtime.backend import Backend, optimizer_kernel, training_backend
from transformer.training.optimizers.adam import Adam
from transformer.training.optimizers.stacked_adam import StackedAdam

# The allowed error for each precision, relative to the largest expected value.
TOLERANCE = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 5e-2}


class _ValueAndGradients(nn.Cell):
    """Compute a kernel's output in fp32, and the gradients of `sum(output * probe)`.

    The gradients are with respect to the kernel's first `input_count` inputs.
    """

    def __init__(self, kernel: nn.Cell, input_count: int) -> None:
        super().__init__()
        self.kernel = kernel
        self.gradients = ms.grad(self.probed_output, tuple(range(1, input_count + 1)), has_aux=True)

    def probed_output(self, probe: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        output = ops.cast(self.kernel(*inputs), ms.float32)
        return (output * probe).sum(), output

    def construct(self, probe: Tensor, *inputs: Tensor) -> Any:
        gradients, (output,) = self.gradients(probe, *inputs)
        return (output,) + (gradients if isinstance(gradients, tuple) else (gradients,))


class _PackedAttention(nn.Cell):
    """Run an attention kernel as causal self-attention over packed rows."""

    def __init__(self, kernel: nn.Cell, dtype: Any) -> None:
        super().__init__()
        self.kernel = kernel
        self.dtype = dtype

    def construct(self, qkv: Tensor, mask: Tensor, dropout_seed: Tensor) -> Tensor:
        prepared = self.kernel.mask(mask, mask, True)
        return self.kernel.attend_self(ops.cast(qkv, self.dtype), prepared, None, dropout_seed)


def check_attention(config: Config, **model_changes: Any) -> str:
    """Compare the output and gradients of flash attention with those of portable attention.

    With attention dropout, both kernels must apply the same mask.
    """
    config = config.model_copy(update={"model": config.model.model_copy(update=model_changes)})
    backend = training_backend(config)
    if backend.attention != "flash":
        raise Skipped(
            f"the {backend.attention} attention is in use, and the check named 'updates' covers it"
        )
    spec = ModelSpec.from_config(config)
    widths = spec.attention_heads.widths
    qkv = _random(64, sum(widths))
    probe = _random(64, widths[0])
    # The first row packs three sentences and padding. The second row holds one sentence.
    mask = np.array([[1] * 9 + [2] * 14 + [3] * 5 + [0] * 4, [1] * 32], np.int32)
    seeds = np.random.RandomState(0).randint(-(2**31), 2**31, (64, 1)).astype(np.int32)
    kernels = (
        LayerFactory(spec, kernel_backend, config.seed, False).attention()
        for kernel_backend in (backend, Backend(backend.precision))
    )
    actual, expected = (
        _output_and_gradients(_PackedAttention(kernel, backend.dtype), probe, [qkv], [mask, seeds])
        for kernel in kernels
    )
    return compare(actual, expected, TOLERANCE[backend.precision])


def check_norm(config: Config, kind: str) -> str:
    """Compare the fused norm of `kind` ("layer" or "rms") with the portable norm."""
    model = config.model.model_copy(update={"norm": kind})
    kernel = training_backend(config.model_copy(update={"model": model})).norm
    if kernel == "portable":
        raise Skipped("no fused kernel is in use")
    x, probe = _random(2, 48, 64)
    weights = _random(2 if kind == "layer" else 1, 64)
    actual, expected = (
        _output_and_gradients(Norm(64, kind, 1e-2, name).kernel, probe, [x + 0.5, *weights])
        for name in (kernel, "portable")
    )
    return compare(actual, expected, 1e-3)


def check_loss(config: Config) -> str:
    """Compare the label-smoothed loss and its gradients with a NumPy reference."""
    backend = replace(training_backend(config), loss_chunk=32)
    states = _random(1, 80, 32)[0]
    table = 0.3 * _random(1, 43, 32)[0]
    labels = np.arange(80, dtype=np.int32)[:, None] % 43
    weights = np.ones((80, 1), np.float32)
    logits = states.astype(np.float64) @ table.T
    log_probs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    target = np.where(np.arange(43) == labels, 0.9, 0.1 / 42)
    dlogits = np.exp(log_probs) - target
    expected = [-(target * log_probs).sum(), dlogits @ table, dlogits.T @ states]
    kernel = loss_kernel(Objective(43, 0.1), backend)
    actual = _output_and_gradients(
        kernel, np.ones((), np.float32), [states, table], [labels, weights]
    )
    return compare(actual, expected, TOLERANCE[backend.precision])


def check_optimizer(config: Config) -> str:
    """Compare three steps of the device's fast Adam with three steps of the portable Adam."""
    if (kernel := optimizer_kernel(config)) != "stock":
        raise Skipped(
            f"the {kernel} optimizer step is in use, and the check named 'updates' covers it"
        )
    options = AdamWConfig(betas=(0.9, 0.98), epsilon=1e-3, weight_decay=0.2)
    initial_weights, *steps = _random(4, 2, 16, 48)
    # These are the gradient factors, the learning rates and the weight decays of the two weights.
    vectors = [Tensor(pair, ms.float32) for pair in ([1.0, 0.5], [0.1, 0.05], [0.2, 0.0])]
    results = []
    for name in ("stock", "portable"):
        weights = {
            f"weight{index}": Parameter(Tensor(values.copy()), name=f"weight{index}")
            for index, values in enumerate(initial_weights)
        }
        rule: nn.Cell
        if name == "stock" and training_backend(config).uses_aclnn:
            rule = StackedAdam(weights, options, config.runtime.bucket_megabytes)
        else:
            rule = Adam(weights, options, name)
        for count, gradients in enumerate(steps, 1):
            rule(ms.mutable(tuple(map(Tensor, gradients))), *vectors, Tensor(count, ms.float32))
        results.append([weight.asnumpy() for weight in weights.values()] - initial_weights)
    return compare(results[0], results[1], 1e-3)


def compare(actual: Sequence[Any], expected: Sequence[Any], tolerance: float) -> str:
    """Return a description of the largest relative error between two lists of arrays.

    Raise a Mismatch if the error is above `tolerance`.
    """
    errors = [
        np.abs(array - reference).max() / np.abs(reference).max()
        for array, reference in zip(actual, expected)
    ]
    error = float(np.max(errors))
    if not error <= tolerance:  # This form also catches NaN.
        raise Mismatch(f"the relative error is {error:.1e}, but at most {tolerance:.0e} is allowed")
    return f"the relative error is {error:.1e}"


def _output_and_gradients(
    kernel: nn.Cell,
    probe: np.ndarray,
    inputs: list[np.ndarray],
    constants: Sequence[np.ndarray] = (),
) -> list[np.ndarray]:
    """Return the kernel's output, followed by its gradient for each of `inputs`."""
    graph = _ValueAndGradients(kernel, len(inputs))
    return [output.asnumpy() for output in graph(*map(Tensor, (probe, *inputs, *constants)))]


def _random(*shape: int) -> np.ndarray:
    """Return normally distributed values. The same shape always gives the same values."""
    return np.random.RandomState(sum(shape)).randn(*shape).astype(np.float32)
