"""Invariant 7: each C++ operator gives the portable kernel's values and gradients."""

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


class Probed(nn.Cell):
    """A kernel's output, and the gradients of its first `count` inputs under a fixed weighting."""

    def __init__(self, kernel, count):
        super().__init__()
        self.kernel = kernel
        self.gradients = ms.grad(self.probed, tuple(range(count)), has_aux=True)

    def probed(self, *inputs):
        output = self.kernel(*inputs).reshape(-1)
        return (output * ops.cos(ops.arange(output.size).astype(ms.float32))).sum(), output

    def construct(self, *inputs):
        gradients, output = self.gradients(*inputs)
        return output + (gradients if isinstance(gradients, tuple) else (gradients,))


class Calling(nn.Cell):
    def __init__(self, kernel, method):
        super().__init__()
        self.kernel, self.method = kernel, method

    def construct(self, *inputs):
        return self.method(self.kernel, *inputs)


def check(fast, portable, inputs, constants=()):
    graphs = [Probed(kernel, len(inputs)) for kernel in (fast, portable)]

    def run(graph, arrays):
        return [one.asnumpy().copy() for one in graph(*tensors([*arrays, *constants]))]

    found, expected = (run(graph, inputs) for graph in graphs)
    for this, that, again in zip(found, expected, run(graphs[0], inputs)):
        np.testing.assert_allclose(this, that, 0, 3e-5 * np.abs(that).max() + 3e-6)
        np.testing.assert_array_equal(this, again)
    for at in range(len(inputs)):
        for poison in (np.inf, np.nan):
            spoilt = [one.copy() for one in inputs]
            spoilt[at].flat[0] = poison
            assert not np.isfinite(run(graphs[0], spoilt)[0]).all(), (at, poison)


def dropout_seed(count):
    return np.random.RandomState(1).randint(-(2**31), 2**31, (count, 1)).astype(np.int32)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "inputs", "outputs"), SIZES)
def test_linear(rows, inputs, outputs):
    arrays = [random(rows, inputs), random(outputs, inputs) + 1, random(outputs)]

    def portable(x, weight, bias):
        return ops.matmul(x, weight.T) + bias

    for operator in (cpu_operators.linear(), cpu_operators.frozen_linear())[: 1 + (rows == 7)]:
        check(operator, portable, arrays)


@pytest.mark.parametrize("kind", ["layer", "rms"])
@pytest.mark.parametrize("shape", [(3, 5), (601, 70)])
def test_norm(kind, shape):
    x = random(*shape) + 3
    x[1] = 0
    kernels = [Norm(shape[1], kind, 1e-2, name).kernel for name in ("fused", "portable")]
    check(*kernels, [x, *random(2 if kind == "layer" else 1, shape[1])])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activation(kind):
    x = 3 * random(301, 61)
    x[1, :3] = 0, -9, 9
    check(FusedActivation(kind), PortableActivation(kind), [x])
    far = FusedActivation(kind)(Tensor([[-1e4, -100.0, 100.0, 1e4]], ms.float32)).asnumpy()
    np.testing.assert_allclose(
        far, [[0, 0, 1, 1] if kind == "sigmoid" else [0, 0, 100, 1e4]], atol=1e-6
    )


def test_dropout_with_and_without_a_residual():
    def both(kernel, x, residual, dropout_seed):
        return ops.concat(
            (kernel.add_to_residual(residual, x, dropout_seed), kernel(x, dropout_seed))
        )

    kernels = [Calling(kind(0.3, 1, 2), both) for kind in (FusedDropout, HashedDropout)]
    check(*kernels, list(random(2, 301, 61)), [dropout_seed(301)])


@pytest.mark.parametrize(("kind", "rate"), [("self", 0), ("causal", 0.3), ("cross", 0.3)])
def test_attention(kind, rate):
    causal, heads = kind == "causal", AttentionHeads(3, 5, group=3 if rate else 1)

    distances = Tensor((np.arange(37) - np.arange(37)[:, None]) % 73)

    def attend_self(kernel, qkv, by_distance, queries, keys, dropout_seed):
        bias = ops.gather(by_distance, distances, 2)
        return kernel.attend_self(qkv, kernel.mask(queries, queries, causal), bias, dropout_seed)

    def attend_cross(kernel, query, kv, queries, keys, dropout_seed):
        return kernel.attend_cross(query, kv, kernel.mask(queries, keys, False), dropout_seed)

    dropout = HashedDropout(rate, 1, 2) if rate else NoDropout()
    method, arrays = attend_self, [random(QUERIES.size, sum(heads.widths)), random(1, 3, 73)]
    if kind == "cross":
        method, arrays = (
            attend_cross,
            [random(QUERIES.size, 15), random(KEYS.size, 2 * heads.widths[1])],
        )
    arrays[0][0, 0] = arrays[1].flat[0] = 1  # so that an inf in the other gives +inf
    kernels = [Calling(one(heads, dropout), method) for one in (FusedAttention, PortableAttention)]
    check(*kernels, arrays, [QUERIES, KEYS, dropout_seed(QUERIES.size)])


def test_rotation():
    kernels = [kind(AttentionHeads(4, 6, group=2)) for kind in (FusedRotation, PortableRotation)]
    check(*kernels, [random(QUERIES.size, 48)], [random(37, 6)])


@pytest.mark.parametrize(("tokens", "pieces", "smoothing"), [(1, 2, 0.0), (301, 1003, 0.1)])
def test_loss(tokens, pieces, smoothing):
    labels = np.abs(dropout_seed(tokens)) % pieces
    labels[-1], weights = pieces - 1, np.float32(np.arange(tokens)[:, None] % 3 != 1)
    states = random(tokens, 7)
    states[0, 0] = 1
    backend = Backend(loss_chunk=128)
    kernels = [kind(Objective(pieces, smoothing), backend) for kind in (FusedLoss, PortableLoss)]
    check(*kernels, [states, random(pieces, 7)], [labels, weights])


def test_squared_norms_show_each_overflow_where_it_is():
    arrays = [random(1), random(301, 171), random(40000), random(9), random(17)]
    arrays[2][-1], arrays[3][4], arrays[4][0] = np.nan, -np.inf, 1e30
    operator = cpu_operators.squared_norms()

    @ms.jit
    def norms(*given):
        return operator(*given)

    found = norms(*tensors(arrays)).asnumpy()
    np.testing.assert_allclose(found, ms.jit(squared_norms)(*tensors(arrays)).asnumpy(), 1e-5)
    assert np.isfinite(found).tolist() == [True, True, False, False, False]
