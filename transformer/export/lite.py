"""MindSpore Lite on Ascend: what its converter needs, and running what that makes. No MindSpore."""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import itertools
import shlex
from pathlib import Path
from typing import Any

import numpy as np

from transformer.config.schema import parse_device
from transformer.decoding.engines.base import Engine
from transformer.decoding.engines.graph_engine import HostArrays
from transformer.decoding.fixed_shapes import FixedShapes, fixed_length
from transformer.decoding.graph_signatures import Signature
from transformer.decoding.options import search_options
from transformer.export.folder import checked_graphs, engine_over, graph_names
from transformer.model.saved_model import ModelCard, StoredModel
from transformer.utils.errors import RunError, UserError

MOST_GEARS, MOST_ROWS = 100, 2048

# Its own default is fp16 throughout, which would narrow the norms and the softmax too.
_PRECISION_MODES = {"fp32": "preferred_fp32", "fp16": "enforce_origin"}


def usual_sizes(card: ModelCard) -> FixedShapes:
    """Enough for all that the model takes."""
    longest = fixed_length(card.spec.max_positions) * (1 if card.spec.has_encoder else 2)
    lengths = sorted({min(fixed_length(1) << power, longest) for power in range(16)})
    batches = sorted(
        {1, min(8, card.decoding.batch_size), min(card.decoding.batch_size, MOST_ROWS)}
    )
    return FixedShapes(tuple(batches), tuple(lengths), search_options(card).beam)


def converter_config(signature: Signature, sizes: FixedShapes, precision: str) -> str:
    """Lite compiles one *gear* for each batch and length, and takes no other shape."""
    gears = []
    for rows, length in itertools.product(sizes.batches, sizes.lengths):
        axes = dict.fromkeys(("hypotheses", "cache_rows"), rows * sizes.beam)
        axes.update(sentences=rows, source_length=length, cache_length=length)
        gears.append([[axes.get(size, size) for size in port.shape] for port in signature.inputs])
    lines = [
        "[ascend_context]",
        f"precision_mode={_PRECISION_MODES[precision]}",
        "[acl_build_options]",
    ]
    free = [
        [isinstance(size, str) and len(gears) > 1 for size in port.shape]
        for port in signature.inputs
    ]
    shapes = (
        f"{port.name}:"
        + ",".join("-1" if is_free else str(size) for size, is_free in zip(shape, own))
        for port, shape, own in zip(signature.inputs, gears[0], free)
    )
    lines += ['input_format="ND"', f'input_shape="{";".join(shapes)}"']
    if len(gears) > 1:
        listed = (
            itertools.compress(itertools.chain(*gear), itertools.chain(*free)) for gear in gears
        )
        lines.append(f'ge.dynamicDims="{";".join(",".join(map(str, gear)) for gear in listed)}"')
    return "\n".join(lines) + "\n"


def converter_commands(stored: StoredModel) -> list[str]:
    """To be run on the Ascend host."""
    folder = stored.folder
    return [
        shlex.join(
            [
                "converter_lite",
                "--fmk=MINDIR",
                "--optimize=ascend_oriented",
                f"--modelFile={folder / graph['file']}",
                f"--configFile={folder / graph['lite_config']}",
                f"--outputFile={folder / _converted_name(stored, name)}",
            ]
        )
        for name, graph in stored.description["graphs"].items()
        if "lite_config" in graph
    ]


def converted_files(stored: StoredModel) -> list[Path]:
    """Empty unless every graph is converted and Lite is installed."""
    found = [
        # A large one is split, as MindSpore's are.
        next(iter(sorted(stored.folder.glob(f"{_converted_name(stored, name)}*.mindir"))), None)
        for name in graph_names(stored)
    ]
    is_usable = (
        all(found)
        and stored.description.get("lite_sizes")
        and importlib.util.find_spec("mindspore_lite")
    )
    return list(filter(None, found)) if is_usable else []


def load_lite(stored: StoredModel, device: str) -> Engine:
    checked_graphs(stored)
    card = parse_device(device)[1] or 0
    graphs = [_Converted(path, card) for path in converted_files(stored)]
    return engine_over(
        graphs, stored, HostArrays(), FixedShapes.read(stored.description["lite_sizes"])
    )


def _converted_name(stored: StoredModel, graph: str) -> str:
    """With a digest, so that what was converted from an earlier export is never run."""
    digest = hashlib.sha256(repr(stored.description.get("sha256")).encode()).hexdigest()
    return f"{graph}_lite_{digest[:8]}"


class _Converted:
    def __init__(self, path: Path, card: int) -> None:
        lite = importlib.import_module("mindspore_lite")
        context = lite.Context()
        context.target = ["ascend"]
        context.ascend.device_id = card
        self._model, self._path = lite.Model(), path
        try:
            self._model.build_from_file(str(path), lite.ModelType.MINDIR, context)
        except RuntimeError as error:
            raise UserError(
                f"MindSpore Lite cannot load {path} ({error}). Convert it again, or remove it."
            ) from error
        self._shapes: list[list[int]] = []

    def __call__(self, *arrays: np.ndarray) -> list[Any]:
        model, shapes = self._model, [list(array.shape) for array in arrays]
        try:
            if shapes != (self._shapes or [list(one.shape) for one in model.get_inputs()]):
                model.resize(model.get_inputs(), shapes)
            self._shapes, inputs = shapes, model.get_inputs()
            for tensor, array in zip(inputs, arrays):
                tensor.set_data_from_numpy(np.ascontiguousarray(array))
            # Copies, as it uses the same memory for the next call.
            return [np.array(one.get_data_to_numpy()) for one in model.predict(inputs)]
        except RuntimeError as error:
            self._shapes = []
            raise RunError(f"MindSpore Lite failed on {self._path}: {error}") from error
