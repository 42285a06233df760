"""How far a run has come."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from transformer.config.schema import TrainingConfig
from transformer.data.sampler import Cursor


@dataclass
class RunProgress:
    update: int = 0  # skipped ones included
    cursor: Cursor = field(default_factory=Cursor)
    tokens: int = 0  # real target tokens
    seconds: float = 0.0  # validation left out
    elapsed: float = 0.0  # all wall clock, which `max_minutes` bounds
    validated_at: int = 0
    best: dict[str, Any] | None = None  # the validation row of the best model
    stop_reason: str | None = None  # for which a callback has ended the run

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> RunProgress:
        return cls(**{**state, "cursor": Cursor(*state["cursor"])})

    def is_out_of_data(self, training: TrainingConfig) -> bool:
        return bool(self.limits_reached(training).keys() - {"max_minutes"})

    def limits_reached(self, training: TrainingConfig) -> dict[str, float]:
        """The keys of the limits that end the run here, each with how far the run has come."""
        done = {
            "max_updates": self.update,
            "max_epochs": self.cursor.epoch,
            "max_minutes": self.elapsed / 60,
        }
        return {key: at for key, at in done.items() if at >= (getattr(training, key) or math.inf)}

    def record_validation(self, row: dict[str, Any]) -> bool:
        """Whether this is the best so far."""
        self.validated_at = self.update
        if has_finite_scores(row) and not (self.best and is_better_than(self.best, row)):
            self.best = row
        return self.best is row


def has_finite_scores(row: dict[str, Any]) -> bool:
    """A model that knows only ids has no BLEU. One that has overflowed has no loss either."""
    return row["bleu"] is not None or row["valid_loss"] is not None


def is_better_than(this: dict[str, Any], that: dict[str, Any]) -> bool:
    """By BLEU, then by loss. Scores on different validation sets do not compare."""
    this_rank, that_rank = (
        (row["bleu"] or 0.0, -(row["valid_loss"] or 0.0)) for row in (this, that)
    )
    return this["valid_set"] == that["valid_set"] and this_rank > that_rank
