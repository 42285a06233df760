"""The callback that freezes some weights during a part of the run."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from transformer.config.schema import Config
from transformer.model.lora import matching, trainable_names
from transformer.model.saved_model import ModelCard
from transformer.training.callbacks.base import Callback
from transformer.utils.errors import UserError

if TYPE_CHECKING:
    from transformer.training.callbacks.run_view import Run


class LayerFreezing(Callback):
    """Set the learning rate of some weights to 0 between `options.start` and `options.end`."""

    def check(self, config: Config, card: ModelCard) -> None:
        self._matching_names(trainable_names(card.spec, config.finetune))

    def on_start(self, run: Run) -> None:
        start, end = self.options.start, self.options.end
        if end and run.updates_in(end) <= run.updates_in(start):
            raise UserError(
                f"layer_freezing.end is {end}, which is not later than layer_freezing.start, "
                f"{start}. Set a later end or an earlier start."
            )
        self._weight_names = self._matching_names(list(run.learning_rates()))
        self._is_frozen = False
        self.on_update(run)

    def on_update(self, run: Run) -> None:
        start = run.updates_in(self.options.start)
        end = run.updates_in(self.options.end) if self.options.end else math.inf
        should_freeze = start <= run.update < end
        if should_freeze != self._is_frozen:
            run.scale_learning_rate(self, 0.0 if should_freeze else 1.0, self._weight_names)
            self._is_frozen = should_freeze

    def _matching_names(self, trainable: list[str]) -> list[str]:
        """Return the weight names that `options.match` selects.

        Raise a UserError if a pattern matches no weight.
        """
        return matching(trainable, self.options.match, "layer_freezing.match")
