"""Create the parameters that hold training state on the device, such as counters and momenta."""

from __future__ import annotations

from typing import Any, NamedTuple

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, mint


def state_parameter(name: str, value: Any, dtype: Any = ms.float32) -> Parameter:
    """Return a parameter that a graph can assign to, and that gets no gradient."""
    return Parameter(Tensor(np.asarray(value), dtype), name=name, requires_grad=False)


class StackRow(NamedTuple):
    """The state of one weight, which is a row of a parameter that stacks several on an NPU."""

    stack: Parameter
    row: int

    @property
    def size(self) -> int:
        return int(self.stack.size // self.stack.shape[0])

    def asnumpy(self) -> np.ndarray:
        return np.asarray(mint.select(self.stack, 0, self.row).asnumpy())

    def overwrite(self, value: np.ndarray) -> None:
        row = mint.select(self.stack, 0, self.row)
        row.copy_(Tensor(value.reshape(row.shape), self.stack.dtype))
