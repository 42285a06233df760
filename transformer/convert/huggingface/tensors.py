"""Reads a Hugging Face folder's tensors as mindseq weights, and writes weights in that form."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from transformer.convert.huggingface.adapters.merging import Adapter
from transformer.convert.huggingface.families.base import (
    OUTPUT_BIAS_TENSOR,
    OUTPUT_EMBEDDING_TENSOR,
    Family,
    WeightLayout,
)
from transformer.convert.huggingface.json_files import CONFIG_FILE, Settings, read_json
from transformer.convert.huggingface.tensor_sources import MODEL_FILES, locate_tensors
from transformer.model.spec import ModelSpec
from transformer.model.weight_files import SAFETENSORS_TYPES, WeightType, to_16_bits
from transformer.model.weight_table import STORED_DTYPE, check_shapes
from transformer.utils.tensor_files import LazyTensors, Shapes, write_tensor_file

TORCH_16_BIT_TYPES: dict[WeightType, str] = {"bf16": "bfloat16", "fp16": "float16"}

_OUTPUT_TENSORS = (OUTPUT_EMBEDDING_TENSOR, OUTPUT_BIAS_TENSOR)


class TensorReader:
    """Reads the tensors of a Hugging Face folder, which may be sharded, one tensor at a time."""

    def __init__(
        self, folder: Path, family: Family, origin: str, adapter: Path | None = None
    ) -> None:
        self._family = family
        self._origin = origin
        # This maps each name without the family's prefix to the file and the name in that file.
        self._locations = {
            name.removeprefix(family.tensor_prefix): location
            for name, location in locate_tensors(folder, MODEL_FILES, origin).items()
        }
        self._find_table_stored_as_output(folder)
        if adapter:
            self._locations = Adapter(adapter, family).apply(self._locations)
        # A tied embedding may be stored under any or all of its names.
        self._source_embedding = self._first_stored(family.source_embedding_names)
        self._target_embedding = self._first_stored(family.target_embedding_names)

    def embedding_fields(self, config: Settings) -> Settings:
        """Return the `ModelSpec` fields for tied embeddings and for the output bias.

        The tensors are compared, because the config keys differ between releases of transformers.
        """
        may_be_tied = config.get("tie_word_embeddings") is not False
        has_separate_output = OUTPUT_EMBEDDING_TENSOR in self._locations and not self._are_equal(
            OUTPUT_EMBEDDING_TENSOR, self._target_embedding
        )
        stores_bias = OUTPUT_BIAS_TENSOR in self._locations
        return {
            "share_embeddings": self._are_equal(self._source_embedding, self._target_embedding),
            "tie_output": may_be_tied and not has_separate_output,
            "output_bias": stores_bias and bool(self._read(OUTPUT_BIAS_TENSOR).any()),
        }

    def weight_type(self) -> WeightType:
        """Return the 16-bit type of all matrices if the family keeps that type, or else fp32."""
        stored_types = {
            file.stored_type(name)
            for file, name in self._locations.values()
            if len(file.shapes[name]) > 1
        }
        for weight_type in TORCH_16_BIT_TYPES:
            if self._family.keeps_stored_type and stored_types == {SAFETENSORS_TYPES[weight_type]}:
                return weight_type
        return "fp32"

    def as_weights(self, spec: ModelSpec) -> LazyTensors:
        """Check the names and shapes of the tensors, and return weights that are read on demand."""
        weight_shapes = spec.weight_shapes()
        top_level_tensors = {
            "target_embedding": self._target_embedding,
            "source_embedding": self._source_embedding,
            "output_embedding": OUTPUT_EMBEDDING_TENSOR,
            "output_bias": OUTPUT_BIAS_TENSOR,
        }
        layouts = {
            weight_name: WeightLayout([tensor_name])
            for weight_name, tensor_name in top_level_tensors.items()
            if weight_name in weight_shapes
        }
        layouts.update(self._family.weight_layouts(spec))
        expected_shapes: Shapes = {}
        for weight_name, layout in layouts.items():
            expected_shapes.update(_tensor_shapes(layout, weight_shapes[weight_name]))
        stored_shapes = {
            name: file.shapes[stored_name]
            for name, (file, stored_name) in self._locations.items()
            if name in expected_shapes or not self._may_be_unused(name)
        }
        advice = "Check its config.json, or download the model again."
        check_shapes(self._origin, stored_shapes, expected_shapes, advice)

        def read_weight(weight_name: str) -> np.ndarray:
            layout = layouts[weight_name]
            tensors = [self._read(name) for name in layout.tensor_names]
            weight = np.concatenate(tensors) if len(tensors) > 1 else tensors[0]
            weight = weight.T if layout.is_transposed else weight[layout.unused_rows :]
            return weight.reshape(weight_shapes[weight_name])

        return LazyTensors(weight_shapes, read_weight)

    @property
    def vocab_size(self) -> int | None:
        """The number of rows of the target embedding, if it is stored."""
        if self._target_embedding not in self._locations:
            return None
        file, stored_name = self._locations[self._target_embedding]
        return next(iter(file.shapes[stored_name]), None)

    def _find_table_stored_as_output(self, folder: Path) -> None:
        """Give a tied embedding its usual name, if it is stored only as the output layer."""
        config = read_json(folder / CONFIG_FILE)
        names = self._family.target_embedding_names
        # Separate tables for the two sides leave only the decoder's table tied to the output.
        tied_names = names[:1] if config.get("share_encoder_decoder_embeddings") is False else names
        is_missing = self._locations.keys().isdisjoint(tied_names)
        may_be_tied = config.get("tie_word_embeddings") is not False
        if is_missing and may_be_tied and OUTPUT_EMBEDDING_TENSOR in self._locations:
            self._locations[names[0]] = self._locations[OUTPUT_EMBEDDING_TENSOR]

    def _first_stored(self, names: list[str]) -> str:
        """Return the first of the names that is in the files, or else the first name."""
        return next((name for name in names if name in self._locations), names[0])

    def _may_be_unused(self, name: str) -> bool:
        """Return whether the model may not need the tensor `name`.

        Such a tensor is a copy of a tied embedding, a bias of zeros, or a buffer that is not a
        weight.
        """
        return (
            name in _OUTPUT_TENSORS
            or name in self._family.source_embedding_names
            or re.fullmatch(self._family.ignored_tensors, name) is not None
        )

    def _read(self, name: str) -> np.ndarray:
        file, stored_name = self._locations[name]
        return file.read(stored_name)

    def _are_equal(self, name: str, other_name: str) -> bool:
        if name == other_name:
            return True
        if name not in self._locations or other_name not in self._locations:
            return False
        if self._locations[name] == self._locations[other_name]:
            return True
        return bool(np.array_equal(self._read(name), self._read(other_name)))


def write_weights(
    folder: Path,
    family: Family,
    spec: ModelSpec,
    weights: Mapping[str, np.ndarray],
    weight_type: WeightType,
) -> None:
    """Write model.safetensors with the family's tensor names, and matrices in `weight_type`.

    `spec` may have biases that the family needs and `weights` lacks. They are written as zeros.
    """
    weight_shapes = spec.weight_shapes()

    def make_tensor(weight_name: str, layout: WeightLayout, index: int) -> np.ndarray:
        if weight_name in weights:
            weight = weights[weight_name]
        else:
            weight = np.zeros(weight_shapes[weight_name], np.float32)
        tensor = np.split(weight, np.cumsum(layout.block_rows(len(weight))))[index]
        if layout.is_transposed:
            return tensor.T
        unused_rows = np.zeros((layout.unused_rows, *tensor.shape[1:]), np.float32)
        return np.concatenate([unused_rows, tensor])

    shapes: Shapes = {}
    makers: dict[str, Callable[[], np.ndarray]] = {}

    def add(name: str, shape: tuple[int, ...], make: Callable[[], np.ndarray]) -> None:
        stored_name = name if name in _OUTPUT_TENSORS else family.tensor_prefix + name
        shapes[stored_name] = shape
        makers[stored_name] = make

    layouts = [*family.weight_layouts(spec).items(), *_embedding_layouts(family, spec)]
    for weight_name, layout in layouts:
        tensor_shapes = _tensor_shapes(layout, weight_shapes[weight_name])
        for index, (name, shape) in enumerate(tensor_shapes.items()):
            add(name, shape, functools.partial(make_tensor, weight_name, layout, index))
    for name, tensor in family.extra_tensors(spec, weights).items():
        add(name, tensor.shape, tensor.make)
    narrow_names = {name for name in shapes if weight_type != "fp32" and len(shapes[name]) > 1}

    def stored_tensor(name: str) -> np.ndarray:
        tensor = np.asarray(makers[name](), STORED_DTYPE).reshape(shapes[name])
        return to_16_bits(tensor, name, weight_type) if name in narrow_names else tensor

    write_tensor_file(
        folder / MODEL_FILES[0],
        LazyTensors(shapes, stored_tensor),
        {"format": "pt"},  # transformers refuses a file whose metadata does not name this format.
        bf16_names=narrow_names if weight_type == "bf16" else (),
    )


def _embedding_layouts(family: Family, spec: ModelSpec) -> list[tuple[str, WeightLayout]]:
    """Return a weight name and a layout for each copy of an embedding that an export stores."""
    is_tied = family.ties_word_embeddings(spec)
    if spec.share_embeddings:
        copies = [("target_embedding", name) for name in family.shared_embedding_names(is_tied)]
    else:
        copies = [
            ("source_embedding", family.source_embedding_names[0]),
            ("target_embedding", family.target_embedding_names[0]),
        ]
    if not is_tied:
        output_weight = spec.output_table_name
        copies.append((output_weight, OUTPUT_EMBEDDING_TENSOR))
    return [(weight_name, WeightLayout([tensor_name])) for weight_name, tensor_name in copies]


def _tensor_shapes(layout: WeightLayout, weight_shape: tuple[int, ...]) -> Shapes:
    """Return the name and the shape of each tensor in which a weight is stored."""
    rows, *other_axes = weight_shape
    shapes = {}
    for name, block_rows in zip(layout.tensor_names, layout.block_rows(rows)):
        shape = (block_rows + layout.unused_rows, *other_axes)
        if layout.is_transposed:
            shape = shape[::-1]
        shapes[name] = (1, *shape) if name == OUTPUT_BIAS_TENSOR else shape
    return shapes
