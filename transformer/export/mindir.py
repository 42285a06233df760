"""A model as MINDIR graphs: writing them, and running them with MindSpore."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mindspore as ms
from mindspore import nn
from mindspore.train import mind_ir_pb2

from transformer.decoding.engines.base import Engine
from transformer.decoding.engines.device_engine import DeviceArrays, DeviceEngine, placeholders
from transformer.decoding.engines.model_engine import ModelEngine
from transformer.decoding.fixed_shapes import FixedShapes
from transformer.decoding.graph_signatures import Signature, search_signature, signatures
from transformer.decoding.graphs import EncoderGraph, StepGraph
from transformer.decoding.options import search_options
from transformer.export import lite
from transformer.export.folder import Export, checked_graphs, engine_over, usage
from transformer.export.search_graph import SearchGraph
from transformer.model.saved_model import EXPORT_INDEX, ModelCard, StoredModel
from transformer.model.transformer import Transformer
from transformer.runtime.chips import parse_version
from transformer.runtime.device import current_chip
from transformer.utils.errors import UserError

logger = logging.getLogger(__name__)


def export_mindir(
    model: Transformer,
    card: ModelCard,
    folder: Path,
    form: str = "steps",
    sizes: FixedShapes | None = None,
    **details: Any,
) -> float:
    """Returns how far it is from `model` on a token. If too far, `folder` stays as it was."""
    precision = model.backend.precision
    cells, ports = graph_cells(model), signatures(card.spec, precision)
    gears = sizes or lite.usual_sizes(card)
    if form == "search":
        options = search_options(card)
        cells = {"search": SearchGraph(model, options, has_fixed_shapes=bool(sizes))}
        ports, details["search"] = (
            {"search": search_signature(options.max_length)},
            dataclasses.asdict(options),
        )
    is_for_lite = precision != "bf16" and (form == "steps" or sizes)  # whose shapes must be fixed
    with Export(folder, card) as export:
        graphs = {}
        for name, signature in ports.items():
            path = save_graph(cells[name], signature, export.staging, name)
            graphs[name] = {"file": path.name, **signature.describe()}
            if is_for_lite:
                graphs[name]["lite_config"] = f"{name}.cfg"
                path.with_name(f"{name}.cfg").write_text(
                    lite.converter_config(signature, gears, precision)
                )
        stored = export.describe(
            format="mindir",
            form=form,
            precision=precision,
            mindspore_version=ms.__version__,
            sizes=sizes and sizes._asdict(),
            lite_sizes=gears._asdict() if is_for_lite else None,
            **details,
            usage=usage(card.spec, form),
            graphs=graphs,
        )
        reference = ModelEngine(model, card.tokenizers.target.bos_id)
        return export.check(load_mindir(stored), reference, precision)


def load_mindir(stored: StoredModel) -> Engine:
    try:
        precision = current_chip().resolve_precision(stored.description["precision"])
        sizes = stored.description.get("sizes") and FixedShapes.read(stored.description["sizes"])
    except UserError as error:
        raise UserError(f"{stored.folder} must be exported again for this chip: {error}") from None
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{stored.folder / EXPORT_INDEX} lacks {error}. Export again.") from error
    paths = checked_graphs(stored)
    made_with = str(stored.description.get("mindspore_version"))
    if parse_version(made_with)[:2] > parse_version(ms.__version__)[:2]:
        logger.warning(
            "%s was exported with MindSpore %s, and this is %s. If an operator is missing, export "
            "again with this one.",
            stored.folder,
            made_with,
            ms.__version__,
        )
    graphs, card = [nn.GraphCell(ms.load(str(path))) for path in paths], stored.card
    if len(graphs) > 1:
        return DeviceEngine(
            graphs[0], graphs[1], card.spec, precision, card.tokenizers.target.bos_id, sizes
        )
    if current_chip().is_ascend:
        sizes = sizes or FixedShapes()
    else:
        graphs[0].set_inputs(*placeholders(search_signature(1)))
    return engine_over(graphs, stored, DeviceArrays(), sizes)


def graph_cells(model: Transformer) -> dict[str, nn.Cell]:
    return {"encoder": EncoderGraph(model), "decoder_step": StepGraph(model)}


def save_graph(cell: nn.Cell, signature: Signature, folder: Path, name: str) -> Path:
    with _working_in(folder):  # MindSpore refuses a name with a space or a non-ASCII letter in it
        ms.export(cell, *placeholders(signature), file_name=name, file_format="MINDIR")
    # Above 1 GiB it is <name>_graph.mindir, with the weights in a folder beside it.
    (path,) = folder.glob(f"{name}*.mindir")
    for written in folder.rglob("*"):  # MindSpore lets only their owner read them
        written.chmod(folder.stat().st_mode & (0o777 if written.is_dir() else 0o666))
    _name_inputs(path, signature)
    return path


def _name_inputs(path: Path, signature: Signature) -> None:
    """MindSpore's own names hold a colon, at which Lite's converter splits a name from a shape."""
    proto = mind_ir_pb2.ModelProto.FromString(path.read_bytes())
    names = {node.name: port.name for node, port in zip(proto.graph.input, signature.inputs)}
    for node in proto.graph.input:
        node.name = names[node.name]
    for graph in (proto.graph, *proto.functions):
        for node in graph.node:
            node.input[:] = [names.get(name, name) for name in node.input]
    path.write_bytes(proto.SerializeToString())


@contextlib.contextmanager
def _working_in(folder: Path) -> Iterator[None]:
    before = Path.cwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)
