"""Format scores as the text that `mindseq eval` prints."""

from __future__ import annotations

import textwrap
from typing import Any

from transformer.evaluation.metrics import signature_key

_METRIC_TITLES = {"bleu": "BLEU", "chrf": "chrF", "ter": "TER"}


def describe_translation(name: str, scores: dict[str, Any]) -> str:
    """Format the scores of a test set, with their signatures and the scores of each direction."""
    metrics = [metric for metric in _METRIC_TITLES if scores.get(metric) is not None]
    parts = [_format_score(metric, scores) for metric in metrics]
    if scores.get("loss") is not None:
        parts.append(f"loss {scores['loss']:.3f}")
    parts.append(f"({scores['sentences']} sentences)")
    heading = f"{name}: " if name else ""
    lines = [heading + "  ".join(parts)]
    if baseline := scores.get("baseline"):
        comparisons = (
            f"{_format_score(metric, baseline)} (p = {scores['p_value'][metric]:.3f})"
            for metric in metrics
        )
        lines.append(f"  baseline: {'  '.join(comparisons)}")
    for metric in metrics:
        lines.append(f"  {_METRIC_TITLES[metric]} {scores[signature_key(metric)]}")
    if "references" in scores:
        lines.append(f"  References are {scores['references']}.")
    for direction, direction_scores in scores.get("directions", {}).items():
        lines.append(textwrap.indent(describe_translation(direction, direction_scores), "  "))
    return "\n".join(lines)


def describe_suite(results: dict[str, Any]) -> str:
    """Format the scores of each task of a suite, followed by the category and overall scores."""
    lines = []
    for name, scores in results["tasks"].items():
        if "examples" not in scores:
            lines.append(describe_translation(name, scores))
            continue
        line = f"{name}:"
        for metric in (key for key in scores if key == "accuracy" or key.startswith("pass@")):
            line += f" {metric} {scores[metric]:.3f} "
            if "baseline" in scores:
                line += f" baseline {scores['baseline'][metric]:.3f} "
        lines.append(f"{line} ({scores['examples']} examples)")
        for category, accuracy in scores.get("categories", {}).items():
            lines.append(f"  {category!r}: {accuracy:.3f}")
    for name, score in results.get("gauntlet", {}).items():
        line = f"gauntlet, {name}: {score:.3f}"
        baseline_score = results.get("baseline_gauntlet", {}).get(name)
        if baseline_score is not None:
            line += f"  baseline {baseline_score:.3f}"
        lines.append(line)
    return "\n".join(lines)


def _format_score(metric: str, scores: dict[str, Any]) -> str:
    """Format one score, with its confidence interval if it has one."""
    text = f"{_METRIC_TITLES[metric]} {scores[metric]:.2f}"
    half_width = scores.get("confidence", {}).get(metric)
    return text if half_width is None else f"{text} ± {half_width:.2f}"
