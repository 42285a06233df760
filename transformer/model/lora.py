"""LoRA (low-rank adaptation) and frozen weights for fine-tuning.

LoRA freezes a matrix `weight` and trains two small matrices, called an adapter. The layer then
computes with `weight + scale * lora_b @ lora_a`. This module chooses the matrices to adapt,
describes the adapters and merges trained adapters into the model. It does not import MindSpore.
`Transformer.adapt` adds the adapters to a model, and `Linear` in linear.py has their forward pass.
"""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from transformer.config.sections.model import FinetuneConfig
from transformer.model.spec import ModelSpec
from transformer.model.weight_table import WeightInfo, WeightKind
from transformer.utils.errors import UserError
from transformer.utils.tensor_files import LazyTensors


class FinetunePlan(NamedTuple):
    """The weights that fine-tuning freezes, and the layers that get a LoRA adapter."""

    frozen: list[str]  # names of weights
    adapted: list[str]  # names of `Linear` cells, such as decoder.layers.0.self_attention.qkv


def plan_finetuning(spec: ModelSpec, finetune: FinetuneConfig) -> FinetunePlan:
    """Decide what to freeze and to adapt.

    With LoRA, all of the original weights are frozen, except for those of a vocabulary that grew.
    """
    table = spec.weight_table()
    names = list(table)
    frozen = matching(names, finetune.freeze, "finetune.freeze")
    grown = spec.token_weight_names if finetune.add_tokens else []
    if frozen_tables := [name for name in grown if name in frozen]:
        raise UserError(
            f"finetune.freeze matches {frozen_tables[0]}, so the tokens of finetune.add_tokens "
            "could not be learned. Remove that pattern."
        )
    adapted = []
    if finetune.lora.rank:
        matrices = [name for name in names if table[name].kind is WeightKind.LAYER_MATRIX]
        targets = matching(matrices, finetune.lora.targets, "finetune.lora.targets")
        adapted = [name.removesuffix(".weight") for name in targets if name not in frozen]
        frozen = [name for name in names if name not in grown]
    if len(frozen) == len(names) and not adapted:
        raise UserError("finetune.freeze leaves nothing to train. Remove one of its patterns.")
    return FinetunePlan(frozen, adapted)


def describe_adapter(matrix: WeightInfo, rank: int) -> tuple[WeightInfo, WeightInfo]:
    """Return the weight table entries of `lora_a` and `lora_b` for a layer matrix.

    `lora_b` starts as zeros, so a new adapter does not change the model's output. Tensor
    parallelism cuts the one of the two that has the matrix's shard axis.
    """
    outputs, inputs = matrix.shape
    a_axis, b_axis = (None, 0) if matrix.shard_axis == 0 else (1, None)
    return (
        WeightInfo(WeightKind.LORA_A, (rank, inputs), (rank,), a_axis),
        WeightInfo(WeightKind.LORA_B, (outputs, rank), matrix.blocks, b_axis),
    )


def trainable_names(spec: ModelSpec, finetune: FinetuneConfig) -> list[str]:
    """Return the names of the weights that training updates, including the LoRA adapters."""
    plan = plan_finetuning(spec, finetune)
    adapters = [f"{layer}.{matrix}" for layer in plan.adapted for matrix in ("lora_a", "lora_b")]
    return [name for name in spec.weight_table() if name not in plan.frozen] + adapters


def merge_finetuned_weights(
    start: Mapping[str, np.ndarray], trained: Mapping[str, np.ndarray], scale: float
) -> LazyTensors:
    """Return all weights of a fine-tuned model, with the LoRA adapters merged into the matrices.

    A weight that is not in `trained` keeps its value from `start`.
    """

    def read(name: str) -> np.ndarray:
        layer = name.removesuffix(".weight")
        if f"{layer}.lora_a" in trained:
            return start[name] + scale * (trained[f"{layer}.lora_b"] @ trained[f"{layer}.lora_a"])
        return trained[name] if name in trained else start[name]

    return LazyTensors(start, read)


def matching(names: list[str], patterns: Iterable[str], key: str) -> list[str]:
    """Return the weight names that match any of the patterns, in the order of `names`.

    A pattern matches a whole name or consecutive dot-separated parts of it: `layers.1` matches
    `decoder.layers.1.feed_forward.up.weight`, but nothing in layer 10. Raise a UserError that
    names the config key `key` if a pattern matches no name.
    """
    selected: set[str] = set()
    for pattern in patterns:
        matches = [name for name in names if fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")]
        if not matches:
            raise UserError(
                f"{key}: {pattern!r} matches no weight. The weights have names such as "
                f"{names[0]} and {names[len(names) // 2]}."
            )
        selected.update(matches)
    return [name for name in names if name in selected]
