"""An ONNX export as an engine. No MindSpore."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from transformer.decoding.engines.base import Engine
from transformer.decoding.engines.graph_engine import HostArrays
from transformer.export.folder import checked_graphs, engine_over
from transformer.model.saved_model import StoredModel
from transformer.runtime.chips import cpu_threads
from transformer.utils.extras import import_extra


class _Session:
    def __init__(self, path: Path) -> None:
        runtime = import_extra("onnxruntime", "onnx", "running ONNX")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = cpu_threads()
        # Or else one graph's threads spin while the other runs, and while a server is idle.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = runtime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
        self._names = [one.name for one in self._session.get_inputs()]

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        return list(self._session.run(None, dict(zip(self._names, inputs))))


def load_onnx(stored: StoredModel) -> Engine:
    return engine_over(list(map(_Session, checked_graphs(stored))), stored, HostArrays())
