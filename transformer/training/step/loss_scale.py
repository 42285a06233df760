"""The loss scale keeps small fp16 gradients from being rounded to zero.

The loss is multiplied by the scale before the backward pass, and the gradients are divided by the
scale before the optimizer step. A dynamic scale falls after an overflow, and rises after a number
of updates without an overflow.
"""

from __future__ import annotations

from typing import Any

import mindspore as ms
from mindspore import Parameter, Tensor, nn, ops

from transformer.config.schema import TrainingConfig
from transformer.kernels.basic_ops import cast, reshape
from transformer.training.step.state_parameter import state_parameter
from transformer.training.step.update import UpdateCell


def build_scale_update_cell(training: TrainingConfig, precision: str) -> nn.Cell | None:
    """Return the cell that adjusts the loss scale in fp16. Other precisions need none."""
    if precision != "fp16":
        return None
    options = training.loss_scale
    return nn.DynamicLossScaleUpdateCell(options.initial, options.factor, options.window)


class LossScalingCell(UpdateCell):
    """The base class of the training cells whose loss scale can change from update to update.

    A `scale_update_cell` adjusts the scale after each update. If the caller passes the input
    `sens`, that value is the scale for the call, and the stored scale does not change.
    """

    def init_loss_scale(self, scale_update_cell: nn.Cell | None) -> None:
        """Create the loss scale. Without a `scale_update_cell`, the scale stays 1."""
        self.scale_update_cell: Any = scale_update_cell
        self.has_scale_update_cell = scale_update_cell is not None
        initial_scale = 1.0 if scale_update_cell is None else scale_update_cell.get_loss_scale()
        self.loss_scale = state_parameter("loss_scale", float(initial_scale))

    def current_scale(self, sens: Tensor | None) -> Tensor:
        """Return the loss scale for this call, as an fp32 scalar."""
        if sens is None:
            # The product is a copy. The parameter itself may change before the cell returns.
            return self.loss_scale * 1.0
        return reshape(cast(sens, ms.float32), ())

    def adjust_scale(self, overflow: Tensor, sens: Tensor | None) -> Tensor:
        """Let `scale_update_cell` adjust the stored scale, and return `overflow` unchanged."""
        if sens is None and self.has_scale_update_cell:
            return ops.depend(overflow, self.scale_update_cell(self.loss_scale, overflow))
        return overflow

    def counters(self) -> dict[str, Parameter]:
        counters = super().counters()
        if self.has_scale_update_cell:
            counters["loss_scale"] = self.loss_scale
            for name, counter in self.scale_update_cell.parameters_and_names():
                counters[f"loss_scale.{name}"] = counter
        return counters
