"""The interface of a task in an evaluation suite, and the result of a task."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple, Protocol

from transformer.translation.translator import Translator


class UnsupportedTask(Exception):
    """A task is valid in LLM Foundry, but cannot run here. The suite goes on without it."""


class TaskResult(NamedTuple):
    """The result of running a task with one number of few-shot examples."""

    scores: dict[str, Any]
    # The gauntlet uses these scores from 0 to 1: the model's, then the baseline model's if any.
    main_scores: list[float]
    random_baseline: float  # Random guessing reaches this main score.
    examples: list[dict[str, Any]]  # Each entry holds the model's result for one example.


class Task(Protocol):
    """A task of an evaluation suite.

    The constructor takes the label of the task, its options, the model's description (`ModelCard`)
    and the `data` section of the config. It checks the files of the task.
    """

    files: list[Path]

    def run(self, shots: int, model: Translator, baseline: Translator | None) -> TaskResult:
        """Run the task with `shots` few-shot examples on the model, and on `baseline` if given."""
