"""Which weights fine-tuning leaves alone or gives an adapter, and merging those. No MindSpore."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from transformer.config.sections.model import FinetuneConfig
from transformer.model.spec import ModelSpec
from transformer.utils.errors import UserError
from transformer.utils.tensor_files import LazyTensors


class Adaptation(NamedTuple):
    frozen: list[str]  # weights
    adapted: list[str]  # matmuls, such as decoder.layers.0.self_attention.qkv


def plan_finetuning(spec: ModelSpec, finetune: FinetuneConfig) -> Adaptation:
    names = list(spec.weight_shapes())
    frozen = matching(names, finetune.freeze, "finetune.freeze")
    adapted = []
    if finetune.lora.rank:
        matrices = [name for name in names if ".layers." in name and name.endswith(".weight")]
        targets = matching(matrices, finetune.lora.targets, "finetune.lora.targets")
        adapted = [name.removesuffix(".weight") for name in targets if name not in frozen]
        frozen = names
    if len(frozen) == len(names) and not adapted:
        raise UserError("finetune.freeze leaves nothing to train. Remove one of its patterns.")
    return Adaptation(frozen, adapted)


def trainable_names(spec: ModelSpec, finetune: FinetuneConfig) -> list[str]:
    plan = plan_finetuning(spec, finetune)
    adapters = [f"{name}.lora_{half}" for name in plan.adapted for half in "ab"]
    return [name for name in spec.weight_shapes() if name not in plan.frozen] + adapters


def merge_trained(
    start: Mapping[str, np.ndarray], trained: Mapping[str, np.ndarray], scale: float
) -> LazyTensors:
    """The whole model: `start`, with what was trained in its place and the adapters added in."""

    def read(name: str) -> np.ndarray:
        stem = name.removesuffix(".weight")
        if f"{stem}.lora_a" in trained:
            return start[name] + scale * (trained[f"{stem}.lora_b"] @ trained[f"{stem}.lora_a"])
        return trained[name] if name in trained else start[name]

    return LazyTensors(start, read)


def matching(names: list[str], patterns: Iterable[str], key: str) -> list[str]:
    """A pattern may match a whole name, or any run of the parts between its dots."""
    found: set[str] = set()
    for pattern in patterns:
        own = [name for name in names if fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")]
        if not own:
            raise UserError(
                f"{key}: {pattern!r} matches no weight. They have names such as {names[0]} and "
                f"{names[len(names) // 2]}."
            )
        found.update(own)
    return [name for name in names if name in found]
