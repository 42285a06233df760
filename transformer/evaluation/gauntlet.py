"""One score for each category of tasks, and one overall. No MindSpore."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from transformer.config.sections.evaluation import Benchmark, GauntletConfig
from transformer.evaluation.task import Outcome


def gauntlet_scores(
    config: GauntletConfig, outcomes: Mapping[str, Mapping[int, Outcome]], model: int = 0
) -> dict[str, float]:
    """`outcomes` are by label, then by the number of solved examples. Model 1 is the baseline."""

    def weighted(benchmark: Benchmark) -> tuple[float, float]:
        by_shots = outcomes[benchmark.name]
        outcome = by_shots[
            min(by_shots) if benchmark.num_fewshot is None else benchmark.num_fewshot
        ]
        chance = outcome.chance if benchmark.random_baseline is None else benchmark.random_baseline
        chance *= config.subtract_random_baseline
        size = len(outcome.examples)
        weight = {"equal": 1, "sample_sz": size, "log_sample_sz": max(math.log2(size), 1)}
        score = (outcome.merits[model] - chance) / (1 - chance * config.rescale_accuracy)
        return score, benchmark.weight * weight[config.weighting]

    categories = {
        one.name: (_mean(map(weighted, one.benchmarks)), one.weight) for one in config.categories
    }
    return {
        **{name: score for name, (score, _) in categories.items()},
        **{name: _mean(categories[one] for one in some) for name, some in config.averages.items()},
        "overall": _mean(categories.values()),
    }


def _mean(weighted: Iterable[tuple[float, float]]) -> float:
    scores, weights = zip(*weighted)
    return float(sum(score * weight for score, weight in zip(scores, weights)) / sum(weights))
