"""Export the encoder graph and the step graph as ONNX.

MindSpore's ONNX exporter supports only static shapes, but its MINDIR exporter supports dynamic
shapes. So this module exports MINDIR and converts the result. Both formats therefore come from the
same cells.
"""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np

from transformer import __version__
from transformer.decoding.engines.model_engine import ModelEngine
from transformer.decoding.graph_signatures import Signature, TensorSpec, step_signatures
from transformer.export.folder import ExportWriter
from transformer.export.mindir import save_graph
from transformer.export.onnx.builder import Builder, Value, onnx
from transformer.export.onnx.mindir_nodes import Graph, read_graph
from transformer.export.onnx.operators import RULES
from transformer.export.onnx.running import load_onnx
from transformer.export.step_graphs import step_graph_cells
from transformer.export.usage import usage_text
from transformer.model.quantization import outlier_columns
from transformer.model.saved_model import ModelCard
from transformer.model.transformer import Transformer
from transformer.utils.errors import RunError

_OPSET = 18
_IR_VERSION = 8
_MAX_EMBEDDED_BYTES = 2**31 - 2**26  # Protobuf's limit of 2 GiB, less 64 MiB for the nodes.
_DTYPES = {"int32": np.dtype(np.int32), "fp32": np.dtype(np.float32)}


def export_onnx(
    model: Transformer, card: ModelCard, folder: Path, weights: str, precision: str, **details: Any
) -> float:
    """Write an ONNX export, and return its log-probability difference from `model` per token.

    `model` computes in fp32. The export stores its matrices in the type `weights`, and multiplies
    them in `precision`. If the difference is too large, raise a RunError and leave `folder`
    unchanged. `details` are added to `export.json`.
    """
    cells = step_graph_cells(model)
    graphs = {}
    with ExportWriter(folder, card) as export:
        for name, signature in step_signatures(card.spec, "fp32").items():
            with tempfile.TemporaryDirectory(dir=export.staging) as scratch:
                graph = read_graph(save_graph(cells[name], signature, Path(scratch), name))
                builder = _new_builder(model, weights, precision)
                _convert_and_save(graph, signature, builder, export.staging / f"{name}.onnx")
            graphs[name] = {"file": f"{name}.onnx", **signature.describe()}
        stored = export.write_description(
            format="onnx",
            form="steps",
            precision=precision,
            weights=weights,
            **details,
            usage=usage_text(card.spec),
            graphs=graphs,
        )
        exported = load_onnx(stored)
        reference = ModelEngine(model, card.tokenizers.target.bos_id)
        return export.verify(exported, reference, weights)


def _new_builder(model: Transformer, weights: str, precision: str) -> Builder:
    builder = Builder(weights, precision)
    if precision == "int8":
        gain = model.named_weights()[f"{model.spec.final_norm}.gamma"]
        builder.vocab_size = model.spec.vocab_size
        builder.outlier_columns = outlier_columns(gain.asnumpy())
    return builder


def _convert_and_save(graph: Graph, signature: Signature, builder: Builder, path: Path) -> None:
    """Convert a MINDIR graph to ONNX, and save it to `path`."""
    values = dict(graph.constants)
    for name, tensor_spec in zip(graph.inputs, signature.inputs):
        values[name] = Value(tensor_spec.name, _DTYPES[tensor_spec.dtype], len(tensor_spec.shape))
    for node in graph.nodes:
        try:
            result = RULES[node.operator](builder, node, *(values[name] for name in node.inputs))
        except (KeyError, NotImplementedError, TypeError) as error:
            raise RunError(
                f"the operator {node.operator}, as MindSpore {ms.__version__} writes it, cannot be "
                f"converted to ONNX ({error!r}). Export with --format mindir instead."
            ) from error
        values[node.name] = (
            Value(result, node.dtype, node.rank) if isinstance(result, str) else result
        )
    for value, tensor_spec in zip(values[graph.output], signature.outputs):
        builder.nodes.append(onnx.helper.make_node("Identity", [value.name], [tensor_spec.name]))

    inputs = list(map(_value_info, signature.inputs))
    outputs = list(map(_value_info, signature.outputs))
    model = onnx.helper.make_model(
        onnx.helper.make_graph(builder.nodes, path.stem, inputs, outputs, builder.initializers),
        opset_imports=[onnx.helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="mindseq",
        producer_version=__version__,
    )
    is_large = (
        sum(len(constant.raw_data) for constant in builder.initializers) > _MAX_EMBEDDED_BYTES
    )
    onnx.save(model, path, save_as_external_data=is_large, location=f"{path.name}.data")


def _value_info(tensor_spec: TensorSpec) -> Any:
    dtype = onnx.helper.np_dtype_to_tensor_dtype(_DTYPES[tensor_spec.dtype])
    return onnx.helper.make_tensor_value_info(tensor_spec.name, dtype, tensor_spec.shape)
