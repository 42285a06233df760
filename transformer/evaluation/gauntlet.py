"""Combine task scores into a score per category and an overall score.

LLM Foundry calls this summary the gauntlet. This module does not import MindSpore.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Mapping

from transformer.config.sections.evaluation import Benchmark, GauntletConfig, Tasks
from transformer.evaluation.task import TaskResult

logger = logging.getLogger(__name__)


def runnable_gauntlet(config: GauntletConfig, tasks: Tasks) -> GauntletConfig | None:
    """Return the gauntlet without the categories that need a result which `tasks` do not give.

    As in LLM Foundry, an average then covers the categories that are left.
    """
    categories = []
    for category in config.categories:
        if missing := [entry.name for entry in category.benchmarks if not entry.is_among(tasks)]:
            logger.warning(
                "The gauntlet leaves out the category %s, because the suite does not run these "
                "benchmarks with the num_fewshot that it needs: %s.",
                category.name,
                ", ".join(missing),
            )
        else:
            categories.append(category)
    names = {category.name for category in categories}
    averages = {}
    for name, members in config.averages.items():
        if missing := [member for member in members if member not in names]:
            logger.warning("The average %s lacks the categories %s.", name, ", ".join(missing))
        if present := [member for member in members if member in names]:
            averages[name] = present
    remaining = config.model_copy(update={"categories": categories, "averages": averages})
    return remaining if categories else None


def gauntlet_scores(
    config: GauntletConfig, results: Mapping[str, Mapping[int, TaskResult]], model_index: int = 0
) -> dict[str, float]:
    """Return the score of each category, of each entry of `config.averages`, and `overall`.

    `results[label][shots]` is the result of a task with that number of few-shot examples.
    `model_index` is 0 for the model and 1 for the baseline model.
    """

    def score_and_weight(benchmark: Benchmark) -> tuple[float, float]:
        results_by_shots = results[benchmark.name]
        shots = min(results_by_shots) if benchmark.num_fewshot is None else benchmark.num_fewshot
        result = results_by_shots[shots]
        score = result.main_scores[model_index]
        if config.subtract_random_baseline:
            random_baseline = benchmark.random_baseline
            if random_baseline is None:
                random_baseline = result.random_baseline
            score -= random_baseline
            if config.rescale_accuracy:
                score /= 1 - random_baseline
        size = len(result.examples)
        size_weights = {"equal": 1, "sample_sz": size, "log_sample_sz": max(math.log2(size), 1)}
        return score, benchmark.weight * size_weights[config.weighting]

    categories = {
        category.name: (_weighted_mean(map(score_and_weight, category.benchmarks)), category.weight)
        for category in config.categories
    }
    scores = {name: score for name, (score, _) in categories.items()}
    for name, members in config.averages.items():
        scores[name] = _weighted_mean(categories[member] for member in members)
    scores["overall"] = _weighted_mean(categories.values())
    return scores


def _weighted_mean(scores_and_weights: Iterable[tuple[float, float]]) -> float:
    scores, weights = zip(*scores_and_weights)
    return float(sum(score * weight for score, weight in zip(scores, weights)) / sum(weights))
