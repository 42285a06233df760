"""What a task of a suite is, and what it gives."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple, Protocol

from transformer.translation.translator import Translator


class Outcome(NamedTuple):
    scores: dict[str, Any]
    merits: list[float]  # from 0 to 1, for the gauntlet: the model's, and the baseline's if any
    chance: float  # the merit of guessing
    examples: list[dict[str, Any]]  # what the model made of each


class Task(Protocol):
    """Made from its label, its options, the model's card and `data`, which checks its files."""

    files: list[Path]

    def run(self, shots: int, model: Translator, baseline: Translator | None) -> Outcome: ...
