"""Run a suite of evaluation tasks, and combine their scores into category and overall scores.

This module does not import MindSpore.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

from transformer.config.registry import builder_of
from transformer.config.schema import Config
from transformer.config.sections.evaluation import (
    CodeEvaluationConfig,
    EvaluationConfig,
    InContextConfig,
    TaskConfig,
)
from transformer.evaluation.gauntlet import gauntlet_scores, runnable_gauntlet
from transformer.evaluation.task import Task, TaskResult, UnsupportedTask
from transformer.model.saved_model import ModelCard
from transformer.translation.translator import Translator
from transformer.utils.errors import UserError

logger = logging.getLogger(__name__)


class SuiteResult(NamedTuple):
    """The result of each task, and the combined scores of the model and the baseline model."""

    tasks: dict[str, TaskResult]  # The key is the label, or `label/3-shot` for an in-context task.
    gauntlet: dict[str, float]
    baseline_gauntlet: dict[str, float]

    def scores(self) -> dict[str, Any]:
        """Return the scores as `eval --json` prints them. Empty sections are left out."""
        tasks = {name: result.scores for name, result in self.tasks.items()}
        sections = {**self._asdict(), "tasks": tasks}
        return {key: section for key, section in sections.items() if section}

    def metrics(self) -> dict[str, float]:
        """Return the main scores as a flat dict, for the log of a training run."""
        task_metrics = {
            f"eval/{name}/{metric}": result.scores[metric]
            for name, result in self.tasks.items()
            for metric in ("bleu", "chrf", "ter", "accuracy")
            if metric in result.scores
        }
        return {
            **task_metrics,
            **{f"gauntlet/{name}": score for name, score in self.gauntlet.items()},
        }

    def examples(self) -> Iterator[dict[str, Any]]:
        """Yield the result of every example, with the name of its task."""
        for name, result in self.tasks.items():
            yield from ({"task": name, **example} for example in result.examples)


class Suite:
    """The tasks of a config. The constructor reads and checks the files of every task."""

    def __init__(self, config: Config, card: ModelCard, allow_code_execution: bool = False) -> None:
        suite = config.evaluation
        self._tasks: dict[str, Task] = {}
        unsupported = []
        for label, options in suite.tasks.items():
            if isinstance(options, CodeEvaluationConfig) and not allow_code_execution:
                raise UserError(
                    f"the task {label} runs code that the model writes. Only `mindseq eval "
                    "--allow-code-execution` runs such a task, and training never does. "
                    "docs/evaluation.md says how the code is contained."
                )
            if isinstance(options, InContextConfig) and not options.subset_batches:
                options = options.model_copy(update={"subset_batches": suite.subset_batches})
            try:
                self._tasks[label] = builder_of(options)(label, options, card, config.data)
            except UnsupportedTask as reason:
                unsupported.append(reason)
        if unsupported and not self._tasks:
            raise UserError(f"{unsupported[0]}. The suite has no task that can run.")
        for problem in unsupported:
            logger.warning("A task is left out: %s.", problem)
        self._options = {label: suite.tasks[label] for label in self._tasks}
        self._gauntlet = suite.gauntlet and runnable_gauntlet(suite.gauntlet, self._options)
        self.files = [file for task in self._tasks.values() for file in task.files]

    def run(self, model: Translator, baseline: Translator | None = None) -> SuiteResult:
        """Run every task on the model, and on `baseline` if it is given."""
        results: dict[str, dict[int, TaskResult]] = {label: {} for label in self._tasks}
        results_by_name = {}
        for label, options in self._options.items():
            for shots in options.shots:
                name = _result_name(label, options, shots)
                logger.info("Evaluating %s.", name)
                result = self._tasks[label].run(shots, model, baseline)
                results_by_name[name] = results[label][shots] = result
        gauntlet = self._gauntlet
        return SuiteResult(
            results_by_name,
            gauntlet_scores(gauntlet, results) if gauntlet else {},
            gauntlet_scores(gauntlet, results, model_index=1) if gauntlet and baseline else {},
        )


def metric_names(config: EvaluationConfig) -> list[str]:
    """Return the keys that `SuiteResult.metrics` will have for this config."""
    names = [
        f"eval/{_result_name(label, options, shots)}/{metric}"
        for label, options in config.tasks.items()
        for shots in options.shots
        for metric in getattr(options, "metrics", ["accuracy"])
    ]
    if gauntlet := config.gauntlet and runnable_gauntlet(config.gauntlet, config.tasks):
        score_names = (
            *(category.name for category in gauntlet.categories),
            *gauntlet.averages,
            "overall",
        )
        names += [f"gauntlet/{name}" for name in score_names]
    return names


def _result_name(label: str, options: TaskConfig, shots: int) -> str:
    return f"{label}/{shots}-shot" if isinstance(options, InContextConfig) else label
