"""Checks that each C++ operator gives the same values and gradients as the portable kernel."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, nn, ops

from tests.helpers import tensors
from tests.kernels.cases import KEYS, QUERIES, SIZES, random
from transformer.kernels import cpu_operators
from transformer.kernels.activation import FusedActivation, PortableActivation
from transformer.kernels.attention import FusedAttention, PortableAttention
from transformer.kernels.dropout import FusedDropout, HashedDropout, NoDropout
from transformer.kernels.heads import AttentionHeads
from transformer.kernels.losses import FusedLoss, Objective, PortableLoss
from transformer.kernels.norm import Norm
from transformer.kernels.rotary import FusedRotation, PortableRotation
from transformer.runtime.backend import Backend
from transformer.runtime.cpu_library import ACTIVATIONS
from transformer.training.step.clipping import squared_norms

pytestmark = pytest.mark.usefixtures("three_threads")


class OutputAndGradients(nn.Cell):
    """Returns a kernel's output, and the gradients of a fixed weighted sum of that output.

    The gradients are those of the first `count` inputs.
    """

    def __init__(self, kernel, count):
        super().__init__()
        self.kernel = kernel
        self.gradients = ms.grad(self.weighted_sum, tuple(range(count)), has_aux=True)

    def weighted_sum(self, *inputs):
        output = self.kernel(*inputs).reshape(-1)
        return (output * ops.cos(ops.arange(output.size).astype(ms.float32))).sum(), output

    def construct(self, *inputs):
        gradients, output = self.gradients(*inputs)
        return output + (gradients if isinstance(gradients, tuple) else (gradients,))


class MethodCall(nn.Cell):
    def __init__(self, kernel, method):
        super().__init__()
        self.kernel, self.method = kernel, method

    def construct(self, *inputs):
        return self.method(self.kernel, *inputs)


def check(fast, portable, inputs, constants=()):
    """Assert that `fast` matches `portable`, is deterministic, and passes on inf and NaN."""
    graphs = [OutputAndGradients(kernel, len(inputs)) for kernel in (fast, portable)]

    def run(graph, arrays):
        return [output.asnumpy().copy() for output in graph(*tensors([*arrays, *constants]))]

    fast_outputs, portable_outputs = (run(graph, inputs) for graph in graphs)
    for actual, expected, repeated in zip(fast_outputs, portable_outputs, run(graphs[0], inputs)):
        np.testing.assert_allclose(actual, expected, 0, 3e-5 * np.abs(expected).max() + 3e-6)
        np.testing.assert_array_equal(actual, repeated)
    for index in range(len(inputs)):
        for bad_value in (np.inf, np.nan):
            damaged = [array.copy() for array in inputs]
            damaged[index].flat[0] = bad_value
            assert not np.isfinite(run(graphs[0], damaged)[0]).all(), (index, bad_value)


def dropout_seed(count):
    return np.random.RandomState(1).randint(-(2**31), 2**31, (count, 1)).astype(np.int32)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "inputs", "outputs"), SIZES)
def test_fused_linear_matches_portable(rows, inputs, outputs):
    arrays = [random(rows, inputs), random(outputs, inputs) + 1, random(outputs)]

    def portable(x, weight, bias):
        return ops.matmul(x, weight.T) + bias

    check(cpu_operators.linear(), portable, arrays)
    if rows == 7:
        check(cpu_operators.frozen_linear(), portable, arrays)


@pytest.mark.parametrize("kind", ["layer", "rms"])
@pytest.mark.parametrize("shape", [(3, 5), (601, 70)])
def test_fused_norm_matches_portable(kind, shape):
    x = random(*shape) + 3
    x[1] = 0
    kernels = [Norm(shape[1], kind, 1e-2, name).kernel for name in ("fused", "portable")]
    check(*kernels, [x, *random(2 if kind == "layer" else 1, shape[1])])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_fused_activation_matches_portable(kind):
    x = 3 * random(301, 61)
    x[1, :3] = 0, -9, 9
    check(FusedActivation(kind), PortableActivation(kind), [x])
    extremes = FusedActivation(kind)(Tensor([[-1e4, -100.0, 100.0, 1e4]], ms.float32)).asnumpy()
    np.testing.assert_allclose(
        extremes, [[0, 0, 1, 1] if kind == "sigmoid" else [0, 0, 100, 1e4]], atol=1e-6
    )


def test_dropout_with_and_without_a_residual():
    def both(kernel, x, residual, dropout_seed):
        return ops.concat(
            (kernel.add_to_residual(residual, x, dropout_seed), kernel(x, dropout_seed))
        )

    kernels = [MethodCall(kind(0.3, 1, (2, 0, 1)), both) for kind in (FusedDropout, HashedDropout)]
    check(*kernels, list(random(2, 301, 61)), [dropout_seed(301)])


@pytest.mark.parametrize(("kind", "rate"), [("self", 0), ("causal", 0.3), ("cross", 0.3)])
def test_fused_attention_matches_portable(kind, rate):
    causal = kind == "causal"
    heads = AttentionHeads(3, 5, group=3 if rate else 1)
    offset_buckets = Tensor((np.arange(37) - np.arange(37)[:, None]) % 73)

    def attend_self(kernel, qkv, bias_table, queries, keys, dropout_seed):
        bias = ops.gather(bias_table, offset_buckets, 2)
        return kernel.attend_self(qkv, kernel.mask(queries, queries, causal), bias, dropout_seed)

    def attend_cross(kernel, query, kv, queries, keys, dropout_seed):
        return kernel.attend_cross(query, kv, kernel.mask(queries, keys, False), dropout_seed)

    dropout = HashedDropout(rate, 1, (2, 0, 1)) if rate else NoDropout()
    if kind == "cross":
        method = attend_cross
        arrays = [random(QUERIES.size, 15), random(KEYS.size, 2 * heads.widths[1])]
    else:
        method = attend_self
        arrays = [random(QUERIES.size, sum(heads.widths)), random(1, 3, 73)]
    arrays[0][0, 0] = arrays[1].flat[0] = 1  # An inf in either input then gives a score of +inf.
    kernels = [
        MethodCall(kernel(heads, dropout), method) for kernel in (FusedAttention, PortableAttention)
    ]
    check(*kernels, arrays, [QUERIES, KEYS, dropout_seed(QUERIES.size)])


def test_fused_rotation_matches_portable():
    kernels = [kind(AttentionHeads(4, 6, group=2)) for kind in (FusedRotation, PortableRotation)]
    check(*kernels, [random(QUERIES.size, 48)], [random(37, 6)])


@pytest.mark.parametrize(("tokens", "vocab_size", "smoothing"), [(1, 2, 0.0), (301, 1003, 0.1)])
def test_fused_loss_matches_portable(tokens, vocab_size, smoothing):
    labels = np.abs(dropout_seed(tokens)) % vocab_size
    labels[-1] = vocab_size - 1
    weights = np.float32(np.arange(tokens)[:, None] % 3 != 1)
    states = random(tokens, 7)
    states[0, 0] = 1
    backend = Backend(loss_chunk=128)
    kernels = [
        kind(Objective(vocab_size, smoothing), backend) for kind in (FusedLoss, PortableLoss)
    ]
    check(*kernels, [states, random(vocab_size, 7)], [labels, weights])


def test_squared_norms_are_not_finite_exactly_for_the_tensors_that_overflow():
    arrays = [random(1), random(301, 171), random(40000), random(9), random(17)]
    arrays[2][-1], arrays[3][4], arrays[4][0] = np.nan, -np.inf, 1e30
    operator = cpu_operators.squared_norms()

    @ms.jit
    def norms(*inputs):
        return operator(*inputs)

    actual = norms(*tensors(arrays)).asnumpy()
    np.testing.assert_allclose(actual, ms.jit(squared_norms)(*tensors(arrays)).asnumpy(), 1e-5)
    assert np.isfinite(actual).tolist() == [True, True, False, False, False]
