"""Layer and RMS normalisation of fp32 rows, [N, C]."""

from __future__ import annotations

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, mint, nn, ops

from transformer.kernels import cpu_operators
from transformer.kernels.basic_ops import cast, column_sums, matmul, row_sums

ascend_layer_norm = mint.nn.functional.layer_norm
ascend_rms_norm = ops.rms_norm


class _Kernel(nn.Cell):
    def __init__(self, width: int, epsilon: float) -> None:
        super().__init__()
        self.width, self.epsilon = width, epsilon
        self.inverse_width = 1.0 / width


class PortableRmsNorm(_Kernel):
    def construct(self, x: Tensor, gamma: Tensor) -> Tensor:
        return x * ops.rsqrt(row_sums(x * x) * self.inverse_width + self.epsilon) * gamma


class PortableLayerNorm(_Kernel):
    def construct(self, x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
        centred = x - row_sums(x) * self.inverse_width
        variance = row_sums(centred * centred) * self.inverse_width
        return centred * ops.rsqrt(variance + self.epsilon) * gamma + beta


class CpuLayerNorm(_Kernel):
    """MindSpore's forward kernel with our backward: its own is slow and drops the epsilon.

    Nothing here broadcasts. Each broadcasting operator on a CPU keeps 16 bytes of indices for
    every element, for good, and that would be most of a small model's memory.
    """

    def __init__(self, width: int, epsilon: float) -> None:
        super().__init__(width, epsilon)
        self.layer_norm = ops.LayerNorm(1, 1, epsilon)
        self.ones = Tensor(np.ones((1, width), np.float32))
        self.averaging = Tensor(np.full((1, width), self.inverse_width, np.float32))

    def construct(self, x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
        return self.layer_norm(x, gamma, beta)[0]

    def bprop(self, x: Tensor, gamma: Tensor, beta: Tensor, out: Tensor, dout: Tensor) -> Any:
        centred = ops.depend(x, dout)  # not before it is needed, or it is held all the while
        centred = centred - self._row_means(centred)
        variance = row_sums(centred * centred) * self.inverse_width
        scale = matmul(ops.rsqrt(variance + self.epsilon), self.ones)
        normal = centred * scale
        dnormal = dout * ops.broadcast_to(gamma, x.shape)
        dx = dnormal - self._row_means(dnormal) - normal * self._row_means(dnormal * normal)
        return dx * scale, column_sums(dout * normal), column_sums(dout)

    def _row_means(self, x: Tensor) -> Tensor:
        return matmul(row_sums(x), self.averaging)  # [N, C]


class FusedNorm(_Kernel):
    def __init__(self, width: int, epsilon: float) -> None:
        super().__init__(width, epsilon)
        self.norm, self.options = cpu_operators.norm(), Tensor(np.array([epsilon], np.float32))

    def construct(self, x: Tensor, gamma: Tensor, beta: Tensor | None = None) -> Tensor:
        return self.norm(x, gamma, cpu_operators.ABSENT if beta is None else beta, self.options)


class AscendLayerNorm(_Kernel):
    def construct(self, x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
        return ascend_layer_norm(x, (self.width,), gamma, beta, self.epsilon)


class AscendRmsNorm(_Kernel):
    def construct(self, x: Tensor, gamma: Tensor) -> Tensor:
        return ascend_rms_norm(x, gamma, self.epsilon)[0]


_KERNELS = {
    ("layer", "portable"): PortableLayerNorm,
    ("layer", "cpu"): CpuLayerNorm,
    ("layer", "fused"): FusedNorm,
    ("layer", "ascend"): AscendLayerNorm,
    ("rms", "portable"): PortableRmsNorm,
    ("rms", "fused"): FusedNorm,
    ("rms", "ascend"): AscendRmsNorm,
}


class Norm(nn.Cell):
    """The weights of a norm. They are named gamma and beta, which stock optimizers do not decay."""

    def __init__(
        self, width: int, kind: str, epsilon: float, kernel: str, dtype: Any = ms.float32
    ) -> None:
        super().__init__()
        # An NPU's kernels take the narrow type and sum in fp32. The others get its values.
        self.dtype, self.kernel_dtype = dtype, dtype if kernel == "ascend" else ms.float32
        self.kernel = _KERNELS[kind, kernel](width, epsilon)
        self.gamma = Parameter(Tensor(np.ones(width, np.float32)), name="gamma")
        self.has_beta = kind == "layer"
        if self.has_beta:
            self.beta = Parameter(Tensor(np.zeros(width, np.float32)), name="beta")

    def construct(self, x: Tensor) -> Tensor:
        inputs = (x, self.gamma, self.beta) if self.has_beta else (x, self.gamma)
        if self.dtype == ms.float32:
            return self.kernel(*inputs)
        narrow = [cast(cast(one, self.dtype), self.kernel_dtype) for one in inputs]
        return cast(cast(self.kernel(*narrow), self.dtype), ms.float32)
