"""Array operations that the engines and the KV cache share.

This module does not import MindSpore.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np


class HostArrays:
    """The tensor operations that run between two calls of a graph, implemented with NumPy.

    `DeviceArrays` and `LiteArrays` override them for tensors that stay on a device.
    """

    def from_numpy(self, array: np.ndarray) -> Any:
        return array

    def to_numpy(self, tensor: Any) -> np.ndarray:
        return np.asarray(tensor)

    def zeros(self, shape: Sequence[int], like: Any) -> Any:
        """Return zeros with the dtype of the tensor `like`."""
        return np.zeros(shape, like.dtype)

    def take_rows(self, tensor: Any, rows: np.ndarray) -> Any:
        return tensor[rows]

    def concatenate(self, first: Any, second: Any, axis: int) -> Any:
        return np.concatenate((first, second), axis)

    def pad_length(self, tensor: Any, length: int) -> Any:
        """Append zeros to keys and values [rows, heads, any length, head size], up to `length`."""
        rows, heads, old_length, head_size = tensor.shape
        padding = self.zeros((rows, heads, length - old_length, head_size), tensor)
        return self.concatenate(tensor, padding, 2)

    def top_k(self, log_probs: Any, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's `count` most likely tokens and their log-probabilities, unsorted."""
        values = self.to_numpy(log_probs)
        tokens = np.argpartition(values, -count, axis=1)[:, -count:]
        return tokens, np.take_along_axis(values, tokens, 1)
