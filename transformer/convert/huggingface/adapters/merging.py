"""Merges a PEFT adapter into the tensors of its base model, one tensor at a time."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from transformer.convert.huggingface.adapters import TENSOR_PREFIX
from transformer.convert.huggingface.adapters.config import MERGE_ADVICE, read_adapter_config
from transformer.convert.huggingface.families.base import OUTPUT_EMBEDDING_TENSOR, Family
from transformer.convert.huggingface.tensor_sources import (
    ADAPTER_FILES,
    TensorLocation,
    locate_tensors,
)
from transformer.utils.errors import UserError
from transformer.utils.tensor_files import TensorSource

Locations = dict[str, TensorLocation]

_LORA_TENSOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.default)?(?:\.weight)?")
# PEFT keeps a module that it adapts, or that it trains whole, under these names.
_INNER_MODULE = re.compile(r"\.(base_layer|modules_to_save(\.default)?)(?=\.)")
# An encoder-decoder model has this table besides those of its two stacks, and ties them to it.
_SHARED_EMBEDDING = "shared.weight"


class _Update(NamedTuple):
    """The matrices of `weight + scale * lora_b @ lora_a`."""

    weight: TensorLocation
    lora_a: TensorLocation  # [rank, inputs]
    lora_b: TensorLocation  # [outputs, rank]
    scale: float
    is_transposed: bool  # This says that the weight is stored as [inputs, outputs].


class _MergedTensors(TensorSource):
    """The adapted matrices. They are in fp32, because a narrow type would lose small updates."""

    def __init__(self, path: Path, updates: dict[str, _Update]) -> None:
        self.path = path
        self.shapes = {name: _shape(update.weight) for name, update in updates.items()}
        self._updates = updates

    def stored_type(self, name: str) -> str:
        return "F32"

    def read_as_stored(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        weight, lora_a, lora_b, scale, is_transposed = self._updates[name]
        left, right = (source.read(stored_name) for source, stored_name in (lora_b, lora_a))
        if is_transposed:
            left, right = right.T, left.T
        merged: np.ndarray = left[start:stop] @ right
        merged *= scale
        merged += weight.source.read(weight.stored_name, start, stop)
        return merged


class Adapter:
    """The tensors of an adapter: pairs of LoRA matrices, and tensors that replace the model's."""

    def __init__(self, folder: Path, family: Family) -> None:
        self._folder = folder
        self._family = family
        self._config = read_adapter_config(folder)
        self._replacements: Locations = {}
        # This maps a module, and whether it is an embedding, to its matrices "A" and "B".
        self._matrices: dict[tuple[str, bool], Locations] = {}
        for stored_name, location in locate_tensors(folder, ADAPTER_FILES, str(folder)).items():
            name = stored_name.removeprefix(TENSOR_PREFIX)
            if match := _LORA_TENSOR.fullmatch(name):
                self._matrices.setdefault((match[1], bool(match[2])), {})[match[3]] = location
            elif ".original_module." not in name:  # This is a copy of the base model's tensor.
                self._replacements[self._without_prefix(_INNER_MODULE.sub("", name))] = location
        if not self._matrices:
            raise UserError(f"the adapter in {folder} has no LoRA matrices. Save it again.")

    def apply(self, base: Locations) -> Locations:
        """Return the tensors of the adapted model. The names have no `tensor_prefix`."""
        tensors = self._with_separate_embeddings(base)
        for name in self._replacements.keys() - tensors.keys() - {_SHARED_EMBEDDING}:
            raise self._mismatch(f"the model has no tensor {name}")
        tensors.update({name: new for name, new in self._replacements.items() if name in tensors})
        updates = {
            self._weight_name(module): self._plan_update(module, is_embedding, tensors)
            for module, is_embedding in self._matrices
        }
        merged = _MergedTensors(self._folder, updates)
        return {**tensors, **{name: TensorLocation(merged, name) for name in updates}}

    def _with_separate_embeddings(self, base: Locations) -> Locations:
        """Give each use of a tied table its own name, if the adapter changes any of them.

        PEFT changes only the module that it adapts, so the others keep the original table.
        """
        sides = (self._family.source_embedding_names, self._family.target_embedding_names)
        table_names = {*sides[0], *sides[1]}
        adapted = {self._weight_name(module) for module, _ in self._matrices}
        if not (adapted | set(self._replacements)) & {*table_names, OUTPUT_EMBEDDING_TENSOR}:
            return dict(base)
        is_shared_trained = _SHARED_EMBEDDING in adapted or any(
            module.endswith("shared") for module in self._config.modules_to_save or []
        )
        if is_shared_trained or self._config.ensure_weight_tying:
            setting = "the module shared" if is_shared_trained else "ensure_weight_tying"
            raise UserError(
                f"the adapter in {self._folder} trains a tied embedding through {setting}, which "
                f"mindseq does not implement. {MERGE_ADVICE}"
            )
        tensors = {name: location for name, location in base.items() if name not in table_names}
        for names in sides:
            stored = [base[name] for name in names if name in base]
            if not stored:
                raise self._mismatch(f"the model has no tensor {names[0]}")
            table = self._replacements.get(_SHARED_EMBEDDING, stored[0])
            tensors[next(name for name in names if name != _SHARED_EMBEDDING)] = table
        tensors.setdefault(OUTPUT_EMBEDDING_TENSOR, table)  # This is the target's table.
        return tensors

    def _plan_update(self, module: str, is_embedding: bool, tensors: Locations) -> _Update:
        name = self._weight_name(module)
        matrices = self._matrices[module, is_embedding]
        if name not in tensors or len(_shape(tensors[name])) != 2:
            raise self._mismatch(f"the model has no matrix {name}")
        is_transposed = is_embedding or (
            name != OUTPUT_EMBEDDING_TENSOR and stores_matrices_transposed(self._family)
        )
        outputs, inputs = _shape(tensors[name])[:: -1 if is_transposed else 1]
        rank = self._config.rank(module)
        for letter, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
            if letter not in matrices or _shape(matrices[letter]) != shape:
                raise self._mismatch(f"{module} needs a lora_{letter} of the shape {list(shape)}")
        scale = self._config.scale(module)
        return _Update(tensors[name], matrices["A"], matrices["B"], scale, is_transposed)

    def _weight_name(self, module: str) -> str:
        return self._without_prefix(f"{module}.weight")

    def _without_prefix(self, name: str) -> str:
        return name.removeprefix(self._family.tensor_prefix)

    def _mismatch(self, reason: str) -> UserError:
        return UserError(
            f"the adapter in {self._folder} does not fit its base model: {reason}. Check that it "
            "was trained on this model."
        )


def stores_matrices_transposed(family: Family) -> bool:
    """Return whether a family stores the matrices of its layers as [inputs, outputs]."""
    return family.weight_layout("decoder.layers.0.self_attention.qkv.weight").is_transposed


def _shape(location: TensorLocation) -> tuple[int, ...]:
    return location.source.shapes[location.stored_name]
