"""The callback that multiplies all learning rates by a factor."""

from __future__ import annotations

from typing import TYPE_CHECKING

from transformer.training.callbacks.base import Callback

if TYPE_CHECKING:
    from transformer.training.callbacks.run_view import Run


class LearningRateScaling(Callback):
    """Multiply the learning rate of every weight by `options.lr_scale`."""

    def on_start(self, run: Run) -> None:
        run.scale_learning_rate(self, self.options.lr_scale)
