"""The base classes of all callbacks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from transformer.config.schema import Config
from transformer.model.saved_model import ModelCard

if TYPE_CHECKING:
    from transformer.training.callbacks.run_view import Run

Row = dict[str, Any]  # A row is one line of `metrics.jsonl`.


class Callback:
    """The base class of callbacks. A subclass overrides the hooks that it needs.

    Every rank has an instance of each callback, and all ranks call the hooks in the same order.
    """

    def __init__(self, options: Any) -> None:
        self.options = options

    def check(self, config: Config, card: ModelCard) -> None:
        """Raise a UserError if the callback cannot work. This runs before device setup."""

    def on_start(self, run: Run) -> None:
        """Run before the first update of this process, both in a new run and after a resume."""

    def on_update(self, run: Run) -> None:
        """Run after each update has been started.

        On an NPU, reading a weight in this hook makes the host wait until the update has finished.
        """

    def on_log(self, run: Run, row: Row) -> None:
        """Run before a training row is written. Fields that you add to `row` are written too."""

    def on_validation(self, run: Run, row: Row) -> None:
        """Run before a validation row is written. Fields that you add to `row` are written too."""

    def on_checkpoint(self, run: Run) -> None:
        """Run just before a checkpoint is written. Only rank 0 calls this hook."""

    def on_end(self, run: Run) -> None:
        """Run when this process stops training, for any reason."""

    def state_dict(self) -> dict[str, Any]:
        """Return JSON-serializable state for a checkpoint. Only the state of rank 0 is stored."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict` when a run resumes. This runs before `on_start`."""


class PeriodicCallback(Callback):
    """The base class of the callbacks that act once in each interval of `options.every`.

    Such a callback acts in the first call of its hook after a new interval has begun.
    """

    _last_action_update = 0

    def on_start(self, run: Run) -> None:
        # If no checkpoint has restored the attribute, the callback is new to this run.
        if "_last_action_update" not in vars(self):
            self._last_action_update = run.update

    def is_due(self, run: Run, update: int) -> bool:
        """Return whether `update` is in a later interval than the callback's last action."""
        period = max(run.updates_in(self.options.every), 1)
        return update // period > self._last_action_update // period

    def claim_if_due(self, run: Run) -> bool:
        """Return whether the callback should act now. If so, record that it has acted."""
        if not self.is_due(run, run.update):
            return False
        self._last_action_update = run.update
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"acted_at": self._last_action_update}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._last_action_update = state["acted_at"]
