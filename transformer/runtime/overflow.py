"""Detects floating-point overflows, through the same interface on every chip."""

from __future__ import annotations

import mindspore as ms
from mindspore import Tensor, nn, ops
from mindspore.ops.operations.math_ops import NPUClearFloatStatusV2, NPUGetFloatStatusV2

from transformer.runtime.device import current_chip


class FinitenessMonitor(nn.Cell):
    """Detects overflows on devices where an overflow produces inf or NaN."""

    def begin(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Start monitoring. Only computations that use the returned tensors are always checked."""
        return inputs

    def overflowed(self, checked_value: Tensor, results: tuple[Tensor, ...]) -> Tensor:
        """Return 1.0 if there was an overflow, and 0.0 otherwise.

        The test covers the computation of the scalar `checked_value`. On a chip that saturates, it
        also covers the computation of `results`.
        """
        return 1.0 - ops.cast(ops.isfinite(checked_value), ms.float32)

    def end(self, result: Tensor) -> Tensor:
        """Stop monitoring after `result` has been computed, and return `result`."""
        return result


class FloatStatusMonitor(FinitenessMonitor):
    """Detects overflows on NPUs that saturate, by reading the float status register.

    On these chips an overflow gives a finite value and sets the register, which stays set until it
    is cleared. No data flows between the register and the network, so only the `ops.depend` calls
    put the operations in the right order.
    """

    def __init__(self) -> None:
        super().__init__()
        self.clear_status = NPUClearFloatStatusV2()
        self.get_status = NPUGetFloatStatusV2()
        self.dummy = Tensor([0] * 8, ms.int32)

    def begin(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        # Clear the register before the forward pass. A later clear would erase its overflows.
        cleared = self.clear_status(ops.depend(self.dummy, inputs))
        watched: tuple[Tensor, ...] = ()
        for tensor in inputs:
            watched += (ops.depend(tensor, cleared),)
        return watched

    def overflowed(self, checked_value: Tensor, results: tuple[Tensor, ...]) -> Tensor:
        status = self.get_status(ops.depend(ops.depend(self.dummy, results), checked_value))  # [8]
        is_set = ops.any(ops.not_equal(status, 0))
        return ops.cast(
            ops.logical_or(is_set, ops.logical_not(ops.isfinite(checked_value))), ms.float32
        )

    def end(self, result: Tensor) -> Tensor:
        return ops.depend(result, self.clear_status(ops.depend(self.dummy, result)))


def overflow_monitor() -> FinitenessMonitor:
    """Return the overflow monitor that suits the current chip."""
    return FloatStatusMonitor() if current_chip().saturates else FinitenessMonitor()
