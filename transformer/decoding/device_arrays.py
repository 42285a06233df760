"""The tensors with which MindSpore exports a graph, and runs an export on its device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from transformer.decoding.arrays import HostArrays
from transformer.decoding.graph_signatures import Signature, TensorSpec
from transformer.runtime.device import current_chip, zeros

_DTYPES = {"int32": ms.int32, "fp32": ms.float32, "fp16": ms.float16, "bf16": ms.bfloat16}


def placeholders(signature: Signature) -> list[Tensor]:
    """Return the example inputs with which MindSpore compiles or exports a graph."""
    return list(map(placeholder, signature.inputs))


def placeholder(tensor_spec: TensorSpec) -> Tensor:
    """Return a tensor with a dynamic shape if an axis is named, and otherwise a tensor of zeros."""
    shape = [None if isinstance(size, str) else size for size in tensor_spec.shape]
    dtype = _DTYPES[tensor_spec.dtype]
    return Tensor(shape=shape, dtype=dtype) if None in shape else zeros(shape, dtype)


class DeviceArrays(HostArrays):
    """The operations of `HostArrays`, for MindSpore tensors."""

    def __init__(self) -> None:
        self._runs_top_k_on_device = current_chip().queues_launches

    def from_numpy(self, array: np.ndarray) -> Tensor:
        return Tensor(array)

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        return np.asarray(tensor.asnumpy())

    def zeros(self, shape: Sequence[int], like: Tensor) -> Tensor:
        return zeros(shape, like.dtype)

    def take_rows(self, tensor: Tensor, rows: np.ndarray) -> Tensor:
        return ops.gather(tensor, Tensor(rows.astype(np.int32)), 0)

    def concatenate(self, first: Tensor, second: Tensor, axis: int) -> Tensor:
        return ops.concat((first, second), axis)

    def top_k(self, log_probs: Any, count: int) -> tuple[np.ndarray, np.ndarray]:
        if not self._runs_top_k_on_device:
            return super().top_k(log_probs, count)
        values, tokens = ops.topk(log_probs, count)  # Only these few values are copied to the host.
        return tokens.asnumpy(), values.asnumpy()
