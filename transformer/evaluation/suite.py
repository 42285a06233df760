"""A list of tasks with their gauntlet. No MindSpore."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

from transformer.config.registry import builder_of
from transformer.config.schema import Config
from transformer.config.sections.evaluation import EvaluationConfig, InContextConfig, TaskConfig
from transformer.evaluation.gauntlet import gauntlet_scores
from transformer.evaluation.task import Outcome, Task
from transformer.model.saved_model import ModelCard
from transformer.translation.translator import Translator

logger = logging.getLogger(__name__)


class SuiteResult(NamedTuple):
    tasks: dict[str, Outcome]  # by label, and for an in-context task as `label/3-shot`
    gauntlet: dict[str, float]
    baseline_gauntlet: dict[str, float]

    def scores(self) -> dict[str, Any]:
        tasks = {name: outcome.scores for name, outcome in self.tasks.items()}
        return {key: one for key, one in {**self._asdict(), "tasks": tasks}.items() if one}

    def metrics(self) -> dict[str, float]:
        """The scores that are worth a curve, each under one key."""
        of_tasks = {
            f"eval/{name}/{metric}": outcome.scores[metric]
            for name, outcome in self.tasks.items()
            for metric in ("bleu", "chrf", "ter", "accuracy")
            if metric in outcome.scores
        }
        return {**of_tasks, **{f"gauntlet/{name}": one for name, one in self.gauntlet.items()}}

    def examples(self) -> Iterator[dict[str, Any]]:
        for name, outcome in self.tasks.items():
            yield from ({"task": name, **example} for example in outcome.examples)


class Suite:
    """Making one reads and checks every task's files."""

    def __init__(self, config: Config, card: ModelCard) -> None:
        self._config = config.evaluation
        self._tasks: dict[str, Task] = {
            label: builder_of(options)(label, options, card, config.data)
            for label, options in self._config.tasks.items()
        }
        self.files = [file for task in self._tasks.values() for file in task.files]

    def run(self, model: Translator, baseline: Translator | None = None) -> SuiteResult:
        outcomes: dict[str, dict[int, Outcome]] = {label: {} for label in self._tasks}
        named = {}
        for label, options in self._config.tasks.items():
            for shots in options.shots:
                name = _result_name(label, options, shots)
                logger.info("Evaluating %s.", name)
                named[name] = outcomes[label][shots] = self._tasks[label].run(
                    shots, model, baseline
                )
        gauntlet = self._config.gauntlet
        of_each = (
            gauntlet_scores(gauntlet, outcomes, at) if gauntlet and one else {}
            for at, one in enumerate((model, baseline))
        )
        return SuiteResult(named, *of_each)


def metric_names(config: EvaluationConfig) -> list[str]:
    """The keys that `SuiteResult.metrics` will have."""
    names = [
        f"eval/{_result_name(label, options, shots)}/{metric}"
        for label, options in config.tasks.items()
        for shots in options.shots
        for metric in getattr(options, "metrics", ["accuracy"])
    ]
    if gauntlet := config.gauntlet:
        scores = (*(one.name for one in gauntlet.categories), *gauntlet.averages, "overall")
        names += [f"gauntlet/{name}" for name in scores]
    return names


def _result_name(label: str, options: TaskConfig, shots: int) -> str:
    return f"{label}/{shots}-shot" if isinstance(options, InContextConfig) else label
