"""Scores as lines of text."""

from __future__ import annotations

import textwrap
from typing import Any

from transformer.evaluation.metrics import signature_key

_TITLES = {"bleu": "BLEU", "chrf": "chrF", "ter": "TER"}


def describe_translation(name: str, scores: dict[str, Any]) -> str:
    metrics = [metric for metric in _TITLES if scores.get(metric) is not None]
    parts = [_with_interval(metric, scores) for metric in metrics]
    parts += [] if scores.get("loss") is None else [f"loss {scores['loss']:.3f}"]
    lines = [f"{name and name + ': '}{'  '.join([*parts, ''])}({scores['sentences']} sentences)"]
    if baseline := scores.get("baseline"):
        tests = (
            f"{_with_interval(one, baseline)} (p = {scores['p_value'][one]:.3f})" for one in metrics
        )
        lines.append(f"  baseline: {'  '.join(tests)}")
    for metric in metrics:
        lines.append(f"  {_TITLES[metric]} {scores[signature_key(metric)]}")
    if "references" in scores:
        lines.append(f"  References are {scores['references']}.")
    for direction, part in scores.get("directions", {}).items():
        lines.append(textwrap.indent(describe_translation(direction, part), "  "))
    return "\n".join(lines)


def describe_suite(results: dict[str, Any]) -> str:
    lines = []
    for name, scores in results["tasks"].items():
        if "accuracy" not in scores:
            lines.append(describe_translation(name, scores))
            continue
        beside = f"  baseline {scores['baseline']['accuracy']:.3f}" if "baseline" in scores else ""
        lines.append(
            f"{name}: accuracy {scores['accuracy']:.3f}{beside}  ({scores['examples']} examples)"
        )
        lines += [f"  {one!r}: {value:.3f}" for one, value in scores.get("categories", {}).items()]
    for name, score in results.get("gauntlet", {}).items():
        other = results.get("baseline_gauntlet", {}).get(name)
        lines.append(
            f"gauntlet, {name}: {score:.3f}" + ("" if other is None else f"  baseline {other:.3f}")
        )
    return "\n".join(lines)


def _with_interval(metric: str, scores: dict[str, Any]) -> str:
    half_width = scores.get("confidence", {}).get(metric)
    return f"{_TITLES[metric]} {scores[metric]:.2f}" + (
        "" if half_width is None else f" ± {half_width:.2f}"
    )
