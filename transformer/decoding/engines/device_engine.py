"""The graph engine on MindSpore's device, where the cache stays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from transformer.decoding.engines.graph_engine import GraphEngine, HostArrays
from transformer.decoding.fixed_shapes import FixedShapes
from transformer.decoding.graph_signatures import Signature, TensorSpec, signatures
from transformer.model.spec import ModelSpec
from transformer.runtime.device import current_chip, zeros

_DTYPES = {"int32": ms.int32, "fp32": ms.float32, "fp16": ms.float16, "bf16": ms.bfloat16}


def placeholders(signature: Signature) -> list[Tensor]:
    return list(map(placeholder, signature.inputs))


def placeholder(port: TensorSpec) -> Tensor:
    shape = [None if isinstance(size, str) else size for size in port.shape]
    dtype = _DTYPES[port.dtype]
    return Tensor(shape=shape, dtype=dtype) if None in shape else zeros(shape, dtype)


class DeviceArrays(HostArrays):
    def __init__(self) -> None:
        self._is_far = current_chip().is_ascend

    def put(self, array: np.ndarray) -> Tensor:
        return Tensor(array)

    def get(self, tensor: Tensor) -> np.ndarray:
        return np.asarray(tensor.asnumpy())

    def zeros(self, shape: Sequence[int], like: Tensor) -> Tensor:
        return zeros(shape, like.dtype)

    def take(self, tensor: Tensor, rows: np.ndarray) -> Tensor:
        return ops.gather(tensor, Tensor(rows.astype(np.int32)), 0)

    def join(self, first: Tensor, second: Tensor, axis: int) -> Tensor:
        return ops.concat((first, second), axis)

    def best(self, log_probs: Any, count: int) -> tuple[np.ndarray, np.ndarray]:
        if not self._is_far:
            return super().best(log_probs, count)
        values, tokens = ops.topk(log_probs, count)  # so that only these few cross to the host
        return tokens.asnumpy(), values.asnumpy()


class DeviceEngine(GraphEngine):
    """On a CPU each graph is compiled once, for any shape. On an NPU each shape compiles anew."""

    def __init__(
        self,
        encoder: nn.Cell,
        step: nn.Cell,
        spec: ModelSpec,
        precision: str,
        bos_id: int,
        sizes: FixedShapes | None = None,
    ) -> None:
        if is_ascend := current_chip().is_ascend:
            sizes = sizes or FixedShapes()
        for graph, signature in (
            () if is_ascend else zip((encoder, step), signatures(spec, precision).values())
        ):
            graph.set_inputs(*placeholders(signature))
        super().__init__(encoder, step, spec, bos_id, DeviceArrays(), sizes)
