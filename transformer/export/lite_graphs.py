"""Run converted graphs with MindSpore Lite, and keep the KV cache and the memory on the NPU.

Lite copies an input from the host and an output to the host, unless the caller passes a tensor that
was allocated on the device. This module does not import MindSpore.
"""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from transformer.decoding.arrays import HostArrays
from transformer.utils.errors import RunError, UserError


class LiteArrays(HostArrays):
    """The operations of `HostArrays`, for keys and values that are Lite tensors on one NPU.

    Token ids and masks stay NumPy arrays. Lite has no operators outside a graph, so changing the
    shape of a tensor needs a copy on the host. That happens only when a batch starts, and when it
    moves to a longer fixed length.
    """

    def __init__(self, device_id: int) -> None:
        self.lite = importlib.import_module("mindspore_lite")
        self.device_id = device_id

    def empty(self, shape: Sequence[int], dtype: Any) -> Any:
        """Allocate a tensor on the NPU. `dtype` is a `DataType` of Lite."""
        device = f"ascend:{self.device_id}"
        return self.lite.Tensor(shape=[int(size) for size in shape], dtype=dtype, device=device)

    def to_numpy(self, tensor: Any) -> np.ndarray:
        if isinstance(tensor, np.ndarray):
            return tensor
        return np.array(tensor.get_data_to_numpy())  # Lite returns a buffer that it uses again.

    def zeros(self, shape: Sequence[int], like: Any) -> Any:
        return self._to_device(np.zeros(shape, like.dtype.name.lower()), like.dtype)

    def take_rows(self, tensor: Any, rows: np.ndarray) -> Any:
        return self._to_device(self.to_numpy(tensor)[rows], tensor.dtype)

    def pad_length(self, tensor: Any, length: int) -> Any:
        return self._to_device(HostArrays().pad_length(self.to_numpy(tensor), length), tensor.dtype)

    def _to_device(self, array: np.ndarray, dtype: Any) -> Any:
        tensor = self.empty(array.shape, dtype)
        tensor.set_data_from_numpy(np.ascontiguousarray(array))
        return tensor


class LiteGraph:
    """A converted graph whose outputs are NumPy arrays.

    Each input is a NumPy array or a tensor on the NPU.
    """

    def __init__(self, path: Path, arrays: LiteArrays) -> None:
        lite = arrays.lite
        context = lite.Context()
        context.target = ["ascend"]
        context.ascend.device_id = arrays.device_id
        self._model = lite.Model()
        self._path = path
        self._arrays = arrays
        try:
            self._model.build_from_file(str(path), lite.ModelType.MINDIR, context)
        except RuntimeError as error:
            raise UserError(
                f"MindSpore Lite cannot load {path} ({error}). Convert the graph again, or remove "
                "this file."
            ) from error
        self._input_shapes = [list(tensor.shape) for tensor in self._model.get_inputs()]

    def __call__(self, *inputs: Any) -> list[Any]:
        try:
            return self._predict(self._prepare_inputs(inputs))
        except RuntimeError as error:
            self._input_shapes = []  # The gear is now unknown, so the next call sets it again.
            raise RunError(f"MindSpore Lite failed on {self._path}: {error}") from error

    def _predict(self, inputs: list[Any]) -> list[Any]:
        return [self._arrays.to_numpy(output) for output in self._model.predict(inputs)]

    def _prepare_inputs(self, inputs: Sequence[Any]) -> list[Any]:
        """Switch the graph to the gear of these inputs, and return them as Lite tensors."""
        shapes = [list(value.shape) for value in inputs]
        if shapes != self._input_shapes:
            self._model.resize(self._model.get_inputs(), shapes)
            self._input_shapes = shapes
        tensors = []
        for host_tensor, value in zip(self._model.get_inputs(), inputs):
            if isinstance(value, np.ndarray):
                host_tensor.set_data_from_numpy(np.ascontiguousarray(value))
                tensors.append(host_tensor)
            else:
                tensors.append(value)
        return tensors

    def _allocate_outputs(self) -> list[Any]:
        """Return a tensor on the NPU for each output of the current gear."""
        outputs = self._model.get_outputs()
        return [self._arrays.empty(output.shape, output.dtype) for output in outputs]


class LiteEncoderGraph(LiteGraph):
    """The encoder graph of a step export. Its outputs are new tensors on the NPU."""

    def _predict(self, inputs: list[Any]) -> list[Any]:
        outputs = self._allocate_outputs()
        self._model.predict(inputs, outputs)
        return outputs


class LiteStepGraph(LiteGraph):
    """The step graph of a step export. The new cache stays on the NPU.

    A call takes over the cache that it receives, and a later call writes its new cache into that
    memory. So two caches take turns, and a step allocates nothing while the gear stays the same.
    """

    def __init__(self, path: Path, arrays: LiteArrays) -> None:
        super().__init__(path, arrays)
        self._free_outputs: list[Any] = []

    def _predict(self, inputs: list[Any]) -> list[Any]:
        shapes = [list(output.shape) for output in self._model.get_outputs()]
        if shapes != [list(tensor.shape) for tensor in self._free_outputs]:
            self._free_outputs = []  # This frees the old tensors before the new ones are allocated.
            self._free_outputs = self._allocate_outputs()
        self._model.predict(inputs, self._free_outputs)
        log_probs, *new_cache, logsumexp = self._free_outputs
        self._free_outputs = [log_probs, *inputs[-len(new_cache) :], logsumexp]
        return [self._arrays.to_numpy(log_probs), *new_cache, self._arrays.to_numpy(logsumexp)]
