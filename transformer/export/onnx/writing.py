"""Writing the two graphs as ONNX.

MindSpore's own exporter takes only static shapes. Its MINDIR has free ones, so that is translated,
and the Cells stay the one definition of what is exported.
"""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np

from transformer import __version__
from transformer.decoding.engines.model_engine import ModelEngine
from transformer.decoding.graph_signatures import Signature, TensorSpec, signatures
from transformer.export.folder import Export, usage
from transformer.export.mindir import graph_cells, save_graph
from transformer.export.onnx.builder import Builder, Value, onnx
from transformer.export.onnx.mindir_nodes import Graph, read_graph
from transformer.export.onnx.operators import RULES
from transformer.export.onnx.running import load_onnx
from transformer.model.saved_model import ModelCard
from transformer.model.transformer import Transformer
from transformer.utils.errors import RunError

_OPSET, _IR_VERSION = 18, 8
_LARGEST_FILE = 2**31 - 2**26  # that protobuf can hold, with room for the operators
_DTYPES = {"int32": np.dtype(np.int32), "fp32": np.dtype(np.float32)}


def export_onnx(
    model: Transformer, card: ModelCard, folder: Path, in_8_bits: bool, **details: Any
) -> float:
    """Returns how far it is from `model` on a token. If too far, `folder` stays as it was."""
    cells, graphs = graph_cells(model), {}
    with Export(folder, card) as export:
        for name, signature in signatures(card.spec, "fp32").items():
            with tempfile.TemporaryDirectory(dir=export.staging) as scratch:
                graph = read_graph(save_graph(cells[name], signature, Path(scratch), name))
                _write(graph, signature, export.staging / f"{name}.onnx", in_8_bits)
            graphs[name] = {"file": f"{name}.onnx", **signature.describe()}
        kinds = {
            "format": "onnx",
            "form": "steps",
            "precision": "fp32",
            "weights": "int8" if in_8_bits else "fp32",
        }
        stored = export.describe(**kinds, **details, usage=usage(card.spec), graphs=graphs)
        return export.check(
            load_onnx(stored), ModelEngine(model, card.tokenizers.target.bos_id), kinds["weights"]
        )


def _write(graph: Graph, signature: Signature, path: Path, in_8_bits: bool) -> None:
    builder, known = Builder(in_8_bits), dict(graph.constants)
    for name, port in zip(graph.inputs, signature.inputs):
        known[name] = Value(port.name, _DTYPES[port.dtype], len(port.shape))
    for node in graph.nodes:
        try:
            result = RULES[node.operator](builder, node, *(known[name] for name in node.inputs))
        except (KeyError, NotImplementedError, TypeError) as error:
            raise RunError(
                f"MindSpore {ms.__version__} gives the operator {node.operator} in a form that "
                f"has no translation to ONNX here ({error!r}). Export with --format mindir."
            ) from error
        known[node.name] = (
            Value(result, node.dtype, node.rank) if isinstance(result, str) else result
        )
    for value, port in zip(known[graph.output], signature.outputs):
        builder.nodes.append(onnx.helper.make_node("Identity", [value.name], [port.name]))

    ports = ([_describe(port) for port in side] for side in signature)
    model = onnx.helper.make_model(
        onnx.helper.make_graph(builder.nodes, path.stem, *ports, builder.initializers),
        opset_imports=[onnx.helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="mindseq",
        producer_version=__version__,
    )
    is_large = sum(len(one.raw_data) for one in builder.initializers) > _LARGEST_FILE
    onnx.save(model, path, save_as_external_data=is_large, location=f"{path.name}.data")


def _describe(port: TensorSpec) -> Any:
    dtype = onnx.helper.np_dtype_to_tensor_dtype(_DTYPES[port.dtype])
    return onnx.helper.make_tensor_value_info(port.name, dtype, port.shape)
