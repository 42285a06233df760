"""The check of an NPU's int8 matmuls."""

from __future__ import annotations

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn

from transformer.doctor.kernel_checks import TOLERANCE, compare
from transformer.doctor.report import Skipped
from transformer.kernels.basic_ops import cast
from transformer.kernels.int8.matrix import Int8Matmul
from transformer.model.narrow_transformer import int8_matrix
from transformer.runtime.backend import Backend, inference_backend
from transformer.runtime.device import current_chip


class _KernelAndPortable(nn.Cell):
    """Multiplies by one int8 matrix with the Ascend kernel, and with the portable kernel."""

    def __init__(self, quantization: str, backend: Backend, weight: np.ndarray) -> None:
        super().__init__()
        self.dtype = backend.dtype
        self.kernel = Int8Matmul(quantization, "ascend", self.dtype)
        self.portable = Int8Matmul(quantization, "portable", self.dtype)
        self.matrix = int8_matrix("weight", weight, self.kernel.scale_dtype)

    def construct(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = cast(x, self.dtype)
        actual, expected = self.kernel(x, self.matrix), self.portable(x, self.matrix)
        return cast(actual, ms.float32), cast(expected, ms.float32)


def check_int8_matmul(quantization: str) -> str:
    """Compare the chip's "weight_only" or "w8a8" matmul with the portable one."""
    chip = current_chip()
    if quantization not in chip.int8_matmuls:
        raise Skipped(f"{chip.title} has no such operator in MindSpore")
    backend = inference_backend("int8")
    rng = np.random.RandomState(0)
    # The rows differ in size, so a scale that is applied to the wrong row changes the result.
    x, weight = (rng.randn(rows, 96) * rng.uniform(0.2, 2, (rows, 1)) for rows in (5, 80))
    x[-1] = 0  # A row of zeros has the scale 0, and must not give NaN.
    graph = _KernelAndPortable(quantization, backend, weight.astype(np.float32))
    actual, expected = graph(Tensor(x, ms.float32))
    return compare([actual.asnumpy()], [expected.asnumpy()], TOLERANCE[backend.precision])
