"""The small operations of an update, each in the form that is fastest on the current chip.

On an NPU, MindSpore's portable `Assign`, `ReduceSum`, `Stack`, `Unstack` and `Slice` use CANN's
legacy interface. Their `mint` forms use aclnn, or return views and launch nothing. Several
`mint` operators have no CPU kernel, so other devices keep the portable forms.
"""

from __future__ import annotations

from typing import Any

import mindspore as ms
from mindspore import Parameter, Tensor, mint, ops

from transformer.runtime.chips import CHIPS
from transformer.runtime.device import current_chip

_sum = ops.ReduceSum()


@ms.jit_class
class PortableOps:
    """The forms that run on every device."""

    uses_aclnn = False

    def assign(self, parameter: Parameter, value: Tensor) -> Tensor:
        return ops.assign(parameter, value)

    def increment(self, parameter: Parameter, amount: Tensor) -> Tensor:
        return ops.assign_add(parameter, amount)

    def sum(self, values: Tensor) -> Tensor:
        """Return the sum of all elements."""
        return _sum(values)

    def stack(self, values: Any) -> Tensor:
        return ops.stack(values)

    def unstack(self, values: Tensor) -> Any:
        """Return a tuple of the slices along the first axis."""
        return ops.unstack(values)

    def narrow(self, vector: Tensor, start: int, length: int) -> Tensor:
        return ops.slice(vector, (start,), (length,))


@ms.jit_class
class AclnnOps:
    """The same operations as `PortableOps`, for an NPU. `unstack` and `narrow` return views."""

    uses_aclnn = True

    def assign(self, parameter: Parameter, value: Tensor) -> Tensor:
        return parameter.copy_(value)

    def increment(self, parameter: Parameter, amount: Tensor) -> Tensor:
        return parameter.add_(amount)

    def sum(self, values: Tensor) -> Tensor:
        return mint.sum(values)

    def stack(self, values: Any) -> Tensor:
        return mint.stack(values)

    def unstack(self, values: Tensor) -> Any:
        return tuple([mint.select(values, 0, index) for index in range(values.shape[0])])

    def narrow(self, vector: Tensor, start: int, length: int) -> Tensor:
        return mint.narrow(vector, 0, start, length)


def graph_ops() -> PortableOps | AclnnOps:
    """Return the forms for the current chip. An unknown NPU gets the portable forms."""
    chip = current_chip()
    return AclnnOps() if chip.is_ascend and chip.name in CHIPS else PortableOps()
