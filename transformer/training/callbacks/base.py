"""What a callback is made from."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from transformer.config.schema import Config
from transformer.model.saved_model import ModelCard

if TYPE_CHECKING:
    from transformer.training.callbacks.run_view import Run

Row = dict[str, Any]


class Callback:
    """Every rank has one, and calls its hooks in the same order. Override those that you need."""

    def __init__(self, options: Any) -> None:
        self.options = options

    def check(self, config: Config, card: ModelCard) -> None:
        """Raise `UserError` if it cannot work. This comes before the device is started."""

    def on_start(self, run: Run) -> None:
        """Before this process's first update, so after a resume too."""

    def on_update(self, run: Run) -> None:
        """After each update is started. On an NPU, reading a weight here makes the host wait."""

    def on_log(self, run: Run, row: Row) -> None:
        """Before a training row is written. What is added to `row` is written with it."""

    def on_validation(self, run: Run, row: Row) -> None:
        """The same for a validation row."""

    def on_checkpoint(self, run: Run) -> None:
        """As a checkpoint is written, and on rank 0 alone."""

    def on_end(self, run: Run) -> None:
        """When this process stops training, for whatever reason."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps of rank 0's callback. JSON must be able to hold it."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """At a resume, before `on_start`."""


class Periodic(Callback):
    """One that acts at its first chance after each `options.every`."""

    _acted_at = 0

    def on_start(self, run: Run) -> None:
        if "_acted_at" not in vars(self):  # then it is new to this run
            self._acted_at = run.update

    def is_due(self, run: Run, update: int) -> bool:
        period = max(run.updates_in(self.options.every), 1)
        return update // period > self._acted_at // period

    def takes_turn(self, run: Run) -> bool:
        if is_due := self.is_due(run, run.update):
            self._acted_at = run.update
        return is_due

    def state_dict(self) -> dict[str, Any]:
        return {"acted_at": self._acted_at}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._acted_at = state["acted_at"]
