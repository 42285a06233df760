"""The int8 matmuls of an NPU. They take the same inputs as those in portable.py."""

from __future__ import annotations

from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops

MAX_AXIS_SIZE = 65535  # CANN accepts no weight matrix with more rows or more columns.


class _AscendMatmul(nn.Cell):
    """The base class of the kernels. It checks what MindSpore would pass to CANN unchecked."""

    def __init__(self, dtype: Any, scale_dtype: Any) -> None:
        super().__init__()
        if dtype not in (ms.float16, ms.bfloat16):
            raise ValueError(f"an NPU's int8 matmul needs fp16 or bf16 activations, not {dtype}")
        self.dtype = dtype
        self.scale_dtype = scale_dtype

    def check_inputs(self, x: Tensor, values: Tensor, scales: Tensor) -> None:
        """Raise a ValueError while the graph is compiled if CANN would refuse these inputs."""
        if x.dtype != self.dtype or values.dtype != ms.int8 or scales.dtype != self.scale_dtype:
            raise ValueError("an input of an int8 matmul has the wrong type")
        if x.ndim != 2 or values.ndim != 2 or scales.shape != values.shape[:1]:
            raise ValueError("an int8 matmul needs two matrices, and a scale for each weight row")
        if values.shape[0] > MAX_AXIS_SIZE or values.shape[1] > MAX_AXIS_SIZE:
            raise ValueError("the weight of an int8 matmul has too many rows or columns")


class AscendWeightOnlyMatmul(_AscendMatmul):
    """Calls aclnnWeightQuantBatchMatmulV2, which converts the weights while it multiplies."""

    def __init__(self, dtype: Any) -> None:
        super().__init__(dtype, scale_dtype=dtype)
        self.matmul = ops.auto_generate.WeightQuantBatchMatmul(False, True)  # x @ values.T

    def construct(self, x: Tensor, values: Tensor, scales: Tensor) -> Tensor:
        self.check_inputs(x, values, scales)
        return self.matmul(x, values, scales)


class AscendW8A8Matmul(_AscendMatmul):
    """Calls aclnnDynamicQuant, and then aclnnQuantMatmulV4, which sums the products in int32."""

    def __init__(self, dtype: Any) -> None:
        super().__init__(dtype, scale_dtype=ms.float32)
        self.quantize = ops.auto_generate.DynamicQuantExt()
        self.matmul = ops.auto_generate.QuantBatchMatmul(False, True, dtype)  # x @ values.T

    def construct(self, x: Tensor, values: Tensor, scales: Tensor) -> Tensor:
        self.check_inputs(x, values, scales)
        integers, token_scales = self.quantize(x, None)  # int8 [N, K] and fp32 [N]
        return self.matmul(integers, values, scales, None, None, token_scales)
