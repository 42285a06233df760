"""The C++ operators of `cpu/` as MindSpore primitives, with their gradients. All are fp32.

Each operator's source lists its inputs. One that is left out is `ABSENT`, which has no axes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from transformer.kernels.basic_ops import column_sums, matmul_tn
from transformer.runtime import cpu_library

ABSENT = Tensor(cpu_library.ABSENT)

_zeros_like = ops.ZerosLike()


def _operator(name: str, shapes: Callable[..., Any], outputs: int = 1, bprop: Any = None) -> Any:
    dtypes = ms.float32 if outputs == 1 else (ms.float32,) * outputs
    primitive = ops.Custom(f"{cpu_library.library().path}:{name}", shapes, dtypes, "aot", bprop)
    # MindSpore takes primitives with the same attributes for one, gradient and all.
    return primitive.add_prim_attr("gradient", bprop.__qualname__ if bprop else "")


def _first(shape: Any, *others: Any) -> Any:
    return shape


def _first_three(*shapes: Any) -> Any:
    return shapes[:3]


def _product(x: Any, weight: Any, bias: Any) -> Any:
    return [x[0], weight[0]]


def _named(name: str, in_bf16: bool) -> str:
    return f"{name}InBf16" if in_bf16 else name


@functools.cache
def linear(in_bf16: bool = False) -> Any:
    gradients = _operator(_named("LinearGrad", in_bf16), _first_three, 3)

    def bprop(x: Tensor, weight: Tensor, bias: Tensor, out: Tensor, dout: Tensor) -> Any:
        return gradients(x, weight, bias, dout)

    return _operator(_named("Linear", in_bf16), _product, bprop=bprop)


@functools.cache
def frozen_linear(in_bf16: bool = False) -> Any:
    """Its gradients are separate nodes, so that those which are not asked for cost nothing."""
    of_input = _operator(
        _named("LinearInputGrad", in_bf16), lambda weight, dout: [dout[0], weight[1]]
    )

    def bprop(x: Tensor, weight: Tensor, bias: Tensor, out: Tensor, dout: Tensor) -> Any:
        return of_input(weight, dout), matmul_tn(dout, x), column_sums(dout) if bias.ndim else bias

    return _operator(_named("Linear", in_bf16), _product, bprop=bprop)


@functools.cache
def norm() -> Any:
    gradients = _operator("NormGrad", _first_three, 3)

    def bprop(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: Tensor, out: Any, dout: Any) -> Any:
        return gradients(x, gamma, beta, epsilon, dout) + (epsilon,)

    return _operator("Norm", _first, bprop=bprop)


@functools.cache
def activate(is_relu: bool) -> Any:
    gradient = _operator("ActivateGrad", _first)

    def bprop(x: Tensor, kind: Tensor, out: Tensor, dout: Tensor) -> Any:
        return gradient(x, kind, dout), kind

    def relu_bprop(x: Tensor, kind: Tensor, out: Tensor, dout: Tensor) -> Any:
        return gradient(out, kind, dout), kind  # the next matmul keeps `out` anyway

    return _operator("Activate", _first, bprop=relu_bprop if is_relu else bprop)


@functools.cache
def drop_and_add() -> Any:
    drop = _operator("DropAndAdd", _first)

    def bprop(
        x: Tensor, residual: Tensor, dropout_seed: Tensor, keys: Tensor, out: Any, dout: Any
    ) -> Any:
        of_residual = dout if residual.ndim else residual
        return drop(dout, ABSENT, dropout_seed, keys), of_residual, _zeros_like(dropout_seed), keys

    return _operator("DropAndAdd", _first, bprop=bprop)


@functools.cache
def attention(width: int) -> Any:
    gradients = _operator("AttentionGrad", _first_three, 3)

    def bprop(
        own: Tensor,
        memory: Tensor,
        bias: Tensor,
        segments: Tensor,
        dropout_seed: Tensor,
        keys: Tensor,
        options: Tensor,
        out: Tensor,
        dout: Tensor,
    ) -> Any:
        found = gradients(own, memory, bias, segments, dropout_seed, keys, options, dout)
        return found + (_zeros_like(segments), _zeros_like(dropout_seed), keys, options)

    primitive = _operator("Attention", lambda own, *others: [own[0], width], bprop=bprop)
    return primitive.add_prim_attr("width", width)


@functools.cache
def rotate() -> Any:
    turn, backwards = _operator("Rotate", _first), Tensor([1, -1], ms.float32)

    def bprop(x: Tensor, turns: Tensor, options: Tensor, out: Tensor, dout: Tensor) -> Any:
        return turn(dout, turns, options * backwards), _zeros_like(turns), options

    return _operator("Rotate", _first, bprop=bprop)


@functools.cache
def loss(in_bf16: bool = False) -> Any:
    """In fp32 no scale is needed, so the pass that finds the loss finds its gradients too."""

    def bprop(
        states: Any, table: Any, labels: Any, weights: Any, options: Any, out: Any, dout: Any
    ) -> Any:
        others = (_zeros_like(labels), _zeros_like(weights), options)
        return (out[1] * dout[0], out[2] * dout[0]) + others

    name = _named("Loss", in_bf16)
    return _operator(name, lambda states, table, *others: ([1], states, table), 3, bprop)


@functools.cache
def squared_norms() -> Any:
    return _operator("SquaredNorms", lambda *tensors: [len(tensors)])


@functools.cache
def optimizer_step(name: str) -> Any:
    return _operator(name, lambda *inputs: [1]).add_prim_attr("side_effect_mem", True)
