"""Run an ONNX export with ONNX Runtime. This module does not import MindSpore."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from transformer.decoding.arrays import HostArrays
from transformer.decoding.engines.base import Searcher
from transformer.export.loading import searcher_from_graphs, verified_graph_files
from transformer.model.saved_model import StoredModel
from transformer.runtime.chips import cpu_threads
from transformer.utils.extras import import_extra


class _OnnxGraph:
    """An ONNX graph that can be called with NumPy arrays."""

    def __init__(self, path: Path) -> None:
        runtime = import_extra("onnxruntime", "onnx", "running ONNX")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = cpu_threads()
        # Otherwise a graph's threads would spin while the other graph runs or a server is idle.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = runtime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
        self._input_names = [graph_input.name for graph_input in self._session.get_inputs()]

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        return list(self._session.run(None, dict(zip(self._input_names, inputs))))


def load_onnx(stored: StoredModel) -> Searcher:
    """Load the graphs of an ONNX export, which run on the CPU."""
    graphs = [_OnnxGraph(path) for path in verified_graph_files(stored)]
    return searcher_from_graphs(graphs, stored, HostArrays())
