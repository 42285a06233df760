"""Creates MindSpore parameters of any type from arrays."""

from __future__ import annotations

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor
from mindspore.common.initializer import initializer

from transformer.model.quantization import to_fp16


def new_parameter(
    name: str, array: np.ndarray, dtype: Any, requires_grad: bool = False
) -> Parameter:
    """Return a parameter of `dtype`. If `array` already has that type, they share its memory."""
    if dtype == ms.float16:
        array = to_fp16(array, name)
    array = np.ascontiguousarray(array)
    if dtype != ms.bfloat16:
        return Parameter(Tensor.from_numpy(array), name, requires_grad)
    # With NumPy 2, a parameter cannot be created from a bf16 tensor, but it can be given one.
    parameter = Parameter(initializer("zeros", array.shape, ms.float32), name, requires_grad)
    parameter.assign_value(Tensor(array, dtype))
    return parameter
