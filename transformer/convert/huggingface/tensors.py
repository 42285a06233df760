"""Their safetensors files, whole or sharded, as our weights; and our weights as their tensors."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from transformer.convert.huggingface.families import FAMILIES, Family, Fields, Source
from transformer.convert.huggingface.tokenizer_files import read_json
from transformer.model.positions import sinusoids
from transformer.model.spec import ModelSpec, Shapes
from transformer.model.weight_table import check_shapes, write_tensors
from transformer.utils.errors import UserError
from transformer.utils.tensor_files import LazyTensors, TensorFile

_WHOLE = "model.safetensors"
_OUTPUT, _BIAS = "lm_head.weight", "final_logits_bias"  # these have no prefix


class Tensors:
    def __init__(self, folder: Path, family: Family, origin: str) -> None:
        self._family, self._origin = family, origin
        self._places = {
            name.removeprefix(family.prefix): (file, name)
            for file in map(TensorFile, _find_files(folder, origin))
            for name in file.shapes
        }
        # A table that is tied may be stored under any or all of its names.
        self._source, self._target = (
            next(filter(self._places.__contains__, names), names[0])
            for names in (family.tables["source"], family.tables["target"])
        )

    def sharing(self, config: Fields) -> Fields:
        """Which tables are one. The tensors tell, as the keys differ between releases."""
        may_be_tied = config.get("tie_word_embeddings") is not False
        has_own_output = _OUTPUT in self._places and not self._are_equal(_OUTPUT, self._target)
        return {
            "share_embeddings": self._are_equal(self._source, self._target),
            "tie_output": may_be_tied and not has_own_output,
            "output_bias": _BIAS in self._places and bool(self._read(_BIAS).any()),
        }

    def as_weights(self, spec: ModelSpec) -> LazyTensors:
        shapes = spec.weight_shapes()
        tables = {
            "target_embedding": self._target,
            "source_embedding": self._source,
            "output_embedding": _OUTPUT,
            "output_bias": _BIAS,
        }
        sources = {ours: Source([theirs]) for ours, theirs in tables.items() if ours in shapes}
        sources.update(self._family.sources(spec))
        expected = _their_shapes(sources, shapes)
        copies = {_OUTPUT, _BIAS, *self._family.tables["source"]}
        found = {
            name: file.shapes[stored]
            for name, (file, stored) in self._places.items()
            if name in expected or not (name in copies or re.fullmatch(self._family.unread, name))
        }
        check_shapes(self._origin, found, expected, "Check its config.json, or fetch it again.")

        def read(ours: str) -> np.ndarray:
            source = sources[ours]
            parts = [self._read(name) for name in source.names]
            array = np.concatenate(parts) if len(parts) > 1 else parts[0]
            array = array.T if source.is_transposed else array[source.unused_rows :]
            return array.reshape(shapes[ours])

        return LazyTensors(shapes, read)

    def _read(self, name: str) -> np.ndarray:
        file, stored = self._places[name]
        return file.read(stored)

    def _are_equal(self, this: str, that: str) -> bool:
        if this == that or not {this, that} <= self._places.keys():
            return this == that
        return bool(np.array_equal(self._read(this), self._read(that)))


def write_their_tensors(
    folder: Path, family: Family, spec: ModelSpec, weights: Mapping[str, np.ndarray], is_tied: bool
) -> None:
    """`spec` has the family's preset. A bias that it adds to our model's is written as zeros."""
    shapes, sources = spec.weight_shapes(), family.sources(spec)
    makers: dict[str, Callable[[], np.ndarray]] = {}

    def add(name: str, ours: str, source: Source, index: int = 0) -> None:
        def make() -> np.ndarray:
            array = weights[ours] if ours in weights else np.zeros(shapes[ours], np.float32)
            array = np.split(array, len(source.names))[index]
            unused = np.zeros((source.unused_rows, *array.shape[1:]), np.float32)
            return array.T if source.is_transposed else np.concatenate([unused, array])

        makers[name] = make

    for ours, names in _table_names(family, spec, is_tied).items():
        sources.update({f"{ours}/{name}": Source([name]) for name in names})
        shapes.update({f"{ours}/{name}": shapes[ours] for name in names})
    for key, source in sources.items():
        for index, name in enumerate(source.names):
            add(name, key.partition("/")[0], source, index)
    theirs = _their_shapes(sources, shapes)
    if family.prefix == "model.":
        theirs[_BIAS] = (1, spec.vocab_size)
        makers[_BIAS] = lambda: weights.get("output_bias", np.zeros(spec.vocab_size, np.float32))
    if family is FAMILIES["pegasus"]:  # which expects its sinusoids in the file
        for name in ("encoder.embed_positions.weight", "decoder.embed_positions.weight"):
            theirs[name] = (spec.max_positions, spec.hidden_size)
            makers[name] = lambda: sinusoids(spec.max_positions, spec.hidden_size)
    full = {name: name if name in (_OUTPUT, _BIAS) else family.prefix + name for name in theirs}
    short = {whole: name for name, whole in full.items()}
    write_tensors(
        folder / _WHOLE,
        {full[name]: shape for name, shape in theirs.items()},
        LazyTensors(short, lambda whole: makers[short[whole]]()),
    )


def _table_names(family: Family, spec: ModelSpec, is_tied: bool) -> dict[str, list[str]]:
    """transformers ties all of a model's tables or none, so an untied one is written in full."""
    every = family.tables["target"]
    if not spec.share_embeddings:
        names = {"source_embedding": family.tables["source"][:1], "target_embedding": every[:1]}
    else:
        main = "shared.weight" if "shared.weight" in every else every[0]
        names = {"target_embedding": [main] if is_tied or family is FAMILIES["t5"] else [*every]}
    if not is_tied:
        names.setdefault("target_embedding" if spec.tie_output else "output_embedding", [])
        names["target_embedding" if spec.tie_output else "output_embedding"].append(_OUTPUT)
    return names


def _their_shapes(sources: dict[str, Source], shapes: Shapes) -> Shapes:
    theirs: Shapes = {}
    for ours, source in sources.items():
        rows, *rest = shapes[ours]
        shape = (rows // len(source.names) + source.unused_rows, *rest)
        for name in source.names:
            theirs[name] = (
                (1, *shape) if name == _BIAS else shape[:: -1 if source.is_transposed else 1]
            )
    return theirs


def _find_files(folder: Path, origin: str) -> list[Path]:
    index = folder / f"{_WHOLE}.index.json"
    if (folder / _WHOLE).exists():
        return [folder / _WHOLE]
    if index.exists():
        shards = read_json(index).get("weight_map")
        if not isinstance(shards, dict):
            raise UserError(f"{index} has no weight_map. Fetch the model again.")
        return [folder / name for name in sorted({Path(str(one)).name for one in shards.values()})]
    raise UserError(
        f"{origin} has no {_WHOLE}. Pickled weights such as pytorch_model.bin can run code, so "
        "they are not read. If you trust them, convert them where transformers and PyTorch are "
        "installed, and name the new folder: AutoModelForSeq2SeqLM.from_pretrained(MODEL)"
        ".save_pretrained(FOLDER), and the same with AutoTokenizer. GPT-2 takes "
        "AutoModelForCausalLM."
    )
