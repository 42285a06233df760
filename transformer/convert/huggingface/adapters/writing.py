"""Exports the LoRA matrices of a fine-tuned model as an adapter that PEFT can load."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from transformer.config.paths import is_hub_name
from transformer.convert.huggingface.adapters import ADAPTER_CONFIG, MINDSEQ_FILE, TENSOR_PREFIX
from transformer.convert.huggingface.adapters.merging import stores_matrices_transposed
from transformer.convert.huggingface.families.base import Family
from transformer.convert.huggingface.json_files import CONFIG_FILE, MINDSEQ_KEY, read_json
from transformer.convert.huggingface.tensor_sources import ADAPTER_FILES
from transformer.convert.huggingface.writing import (
    choose_family,
    export_huggingface,
    staged_export,
    write_settings,
)
from transformer.model.saved_model import ModelCard
from transformer.utils import hub
from transformer.utils.files import write_json
from transformer.utils.tensor_files import write_tensor_file

_BASE_FOLDER = "base"


class TrainedAdapter(NamedTuple):
    """The result of LoRA training, before its matrices are merged into the weights."""

    # This maps a weight's name to its lora_a [rank, inputs] and its lora_b [outputs, rank].
    matrices: dict[str, tuple[np.ndarray, np.ndarray]]
    scale: float
    base_weights: Mapping[str, np.ndarray]
    # This is the name or path of the starting model, or None if the run changed that model.
    base_name: str | None


def export_adapter(card: ModelCard, adapter: TrainedAdapter, folder: Path) -> str:
    """Write a PEFT folder, and return the name or path of its base model.

    If transformers cannot load the starting model, that model is exported into a subfolder.
    """
    family = choose_family(card, "PEFT can load an adapter only for such an architecture")
    tensors = _as_peft_tensors(family, card, adapter)
    modules = {name.removeprefix(TENSOR_PREFIX).rpartition(".lora_")[0] for name in tensors}
    rank = len(next(iter(adapter.matrices.values()))[0])
    alpha = adapter.scale * rank
    with staged_export(folder, ADAPTER_CONFIG) as staging:
        if adapter.base_name and _is_plain_huggingface_model(adapter.base_name):
            base_name = adapter.base_name
        else:
            export_huggingface(card, adapter.base_weights, staging / _BASE_FOLDER)
            base_name = str(folder.resolve() / _BASE_FOLDER)
        write_tensor_file(staging / ADAPTER_FILES[0], tensors, {"format": "pt"})
        write_settings(staging, family, card)
        # transformers takes a folder with this file for a whole model.
        write_json(staging / MINDSEQ_FILE, read_json(staging / CONFIG_FILE)[MINDSEQ_KEY])
        (staging / CONFIG_FILE).unlink()
        repository, _, revision = base_name.partition("@")
        is_local = Path(base_name).is_absolute()
        config = {
            "peft_type": "LORA",
            "task_type": "SEQ_2_SEQ_LM" if card.spec.has_encoder else "CAUSAL_LM",
            "base_model_name_or_path": base_name if is_local else repository,
            "revision": None if is_local else revision or None,
            "r": rank,
            "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
            "target_modules": sorted(modules),
            "fan_in_fan_out": stores_matrices_transposed(family),
            "inference_mode": True,
        }
        write_json(staging / ADAPTER_CONFIG, config)
    return base_name


def holds_adapter_export(folder: Path) -> bool:
    """Return whether mindseq wrote this adapter, so that an export may replace it."""
    # If the user saves the adapter again with PEFT, its config gets `peft_version`.
    return (folder / MINDSEQ_FILE).is_file() and "peft_version" not in read_json(
        folder / ADAPTER_CONFIG, required=False
    )


def _as_peft_tensors(
    family: Family, card: ModelCard, adapter: TrainedAdapter
) -> dict[str, np.ndarray]:
    """Name the matrices as PEFT does.

    Where a weight stacks Q, K and V, each of them gets the whole lora_a and its rows of lora_b.
    """
    layouts = family.weight_layouts(card.spec)
    tensors = {}
    for weight_name, (lora_a, lora_b) in adapter.matrices.items():
        layout = layouts[weight_name]
        blocks = np.split(lora_b, np.cumsum(layout.block_rows(len(lora_b))))
        for tensor_name, block in zip(layout.tensor_names, blocks):
            module = TENSOR_PREFIX + family.tensor_prefix + tensor_name.removesuffix(".weight")
            tensors[f"{module}.lora_A.weight"] = lora_a
            tensors[f"{module}.lora_B.weight"] = block
    return tensors


def _is_plain_huggingface_model(name: str) -> bool:
    """Return whether `name` is a Hugging Face model that has no adapter of its own."""
    folder = hub.download(name, hub.SETTINGS) if is_hub_name(name, Path.cwd()) else Path(name)
    return (folder / CONFIG_FILE).is_file() and not (folder / ADAPTER_CONFIG).exists()
