"""The activations of a feed-forward block."""

from __future__ import annotations

import mindspore as ms
from mindspore import Tensor, mint, nn, ops

from transformer.kernels import cpu_operators
from transformer.runtime.cpu_library import ACTIVATIONS


class PortableActivation(nn.Cell):
    """The activation function that `kind` names, built from standard MindSpore operators."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind
        self.gelu_tanh = ops.GeLU()

    def construct(self, x: Tensor) -> Tensor:
        if self.kind == "relu":
            return ops.relu(x)
        if self.kind == "gelu_tanh":
            return self.gelu_tanh(x)
        if self.kind == "sigmoid":
            # A sigmoid would hide an overflow. x - x is NaN after an overflow, and 0 otherwise.
            return ops.sigmoid(x) + ops.stop_gradient(x - x)
        if self.kind == "silu":
            return x * ops.sigmoid(x)
        # This is the exact GELU. With NumPy 2, MindSpore cannot add a Python number to bf16 values.
        half = x * 0.5
        return half * ops.erf(x * 0.5**0.5) + half

    def gated(self, gate: Tensor, up: Tensor) -> Tensor:
        return up * self.construct(gate)


class AscendActivation(PortableActivation):
    """The activation function that `kind` names, as one aclnn operator where CANN has one."""

    def construct(self, x: Tensor) -> Tensor:
        if self.kind == "gelu":
            return mint.nn.functional.gelu(x)
        if self.kind == "gelu_tanh":
            return mint.nn.functional.gelu(x, approximate="tanh")
        if self.kind == "silu":
            return mint.nn.functional.silu(x)
        return super().construct(x)


class FusedActivation(nn.Cell):
    """The activation function that `kind` names, computed by the C++ operator."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.activate = cpu_operators.activate(kind == "relu")
        self.gated_activate = cpu_operators.gated_activate()
        self.kind = Tensor([ACTIVATIONS.index(kind)], ms.int32)

    def construct(self, x: Tensor) -> Tensor:
        return self.activate(x, self.kind)

    def gated(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.gated_activate(gate, up, self.kind)
