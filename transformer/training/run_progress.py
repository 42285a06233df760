"""The progress of a run: its updates, tokens and time, and its best validation so far."""

from __future__ import annotations

import math
import time
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from transformer.config.schema import TrainingConfig
from transformer.data.sampler import Cursor


@dataclass
class RunProgress:
    """The counters of a run. A checkpoint stores these fields by their names."""

    update: int = 0  # Skipped updates count too.
    cursor: Cursor = field(default_factory=Cursor)  # The position in the training data.
    tokens: int = 0  # The target tokens so far, without padding.
    seconds: float = 0.0  # The time spent on training, without validation.
    elapsed: float = 0.0  # All wall-clock seconds, which `max_minutes` limits.
    validated_at: int = 0  # The update of the last validation.
    best: dict[str, Any] | None = None  # The validation row of the best model.
    stop_reason: str | None = None  # Why a callback has ended the run.

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> RunProgress:
        return cls(**{**state, "cursor": Cursor(*state["cursor"])})

    def limits_reached(self, training: TrainingConfig) -> dict[str, float]:
        """Map the config key of each reached limit to the run's updates, epochs or minutes."""
        counts = {
            "max_updates": self.update,
            "max_epochs": self.cursor.epoch,
            "max_minutes": self.elapsed / 60,
        }
        return {
            key: count
            for key, count in counts.items()
            if count >= (getattr(training, key) or math.inf)
        }

    def record_validation(self, row: dict[str, Any]) -> bool:
        """Record a validation of the current update, and return whether it is the best so far."""
        self.validated_at = self.update
        if has_finite_scores(row) and not (self.best and is_better_than(self.best, row)):
            self.best = row
        return self.best is row


@dataclass(frozen=True)
class ResumePoint:
    """Where this process starts: after a checkpoint, or at the start of the run."""

    progress: RunProgress = field(default_factory=RunProgress)  # The loop goes on changing it.
    update: int = 0
    previous_checkpoint: int | None = None  # The update of the checkpoint before the resumed one.
    has_same_config: bool = False  # Whether the config is unchanged since the checkpoint.
    has_changed_to_fp16: bool = False  # Whether the checkpoint was trained in another precision.


class Pace(NamedTuple):
    """The speed of training in this process."""

    seconds_per_update: float
    tokens_per_second: float


class Stopwatch:
    """Adds the time that passes to a run's progress, and measures the speed of training."""

    def __init__(self, progress: RunProgress) -> None:
        self.progress = progress
        self._counted_until = time.monotonic()
        self._after_first_update: RunProgress | None = None

    def count_training_time(self) -> None:
        """Count the time since the last call as training."""
        self.progress.seconds += self._lap()

    def count_other_time(self) -> None:
        """Count the time since the last call as elapsed, but not as training."""
        self._lap()

    def pace(self) -> Pace | None:
        """Return the training speed since the first call, which excludes the compile time.

        Return None if no update has been timed since that call.
        """
        now = self.progress
        start = self._after_first_update = self._after_first_update or replace(now)
        seconds = now.seconds - start.seconds
        if now.update == start.update or not seconds:
            return None
        return Pace(seconds / (now.update - start.update), (now.tokens - start.tokens) / seconds)

    def _lap(self) -> float:
        now = time.monotonic()
        seconds = now - self._counted_until
        self._counted_until = now
        self.progress.elapsed += seconds
        return seconds


def has_finite_scores(row: dict[str, Any]) -> bool:
    """Return whether a validation row has a BLEU or a loss. After an overflow it has neither."""
    return row["bleu"] is not None or row["valid_loss"] is not None


def is_better_than(row: dict[str, Any], other: dict[str, Any]) -> bool:
    """Return whether `row` has a higher BLEU than `other`, or the same BLEU and a lower loss.

    Return False if the two rows come from different validation sets.
    """

    def merit(scores: dict[str, Any]) -> tuple[float, float]:
        return scores["bleu"] or 0.0, -(scores["valid_loss"] or 0.0)

    return row["valid_set"] == other["valid_set"] and merit(row) > merit(other)


def describe_validation(row: dict[str, Any]) -> str:
    """Return the loss and the BLEU of a validation row, as text for the log."""
    loss = math.nan if row["valid_loss"] is None else row["valid_loss"]
    bleu = "" if row["bleu"] is None else f", BLEU {row['bleu']:.1f}"
    return f"validation loss {loss:.3f}{bleu}"
