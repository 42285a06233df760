"""The engine for a `Transformer` in memory, which may be loaded from a folder or be in training."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from mindspore import Tensor

from transformer.data.packing import build_batch, pack, packed_lengths
from transformer.decoding.engines.device_engine import DeviceEngine
from transformer.decoding.fixed_shapes import fixed_length
from transformer.decoding.graphs import EncoderGraph, ScoreGraph, StepGraph
from transformer.decoding.search.requests import Ids
from transformer.model.narrow_transformer import NarrowTransformer
from transformer.model.saved_model import StoredModel
from transformer.model.transformer import Transformer
from transformer.runtime.backend import Backend


class ModelEngine(DeviceEngine):
    """Builds the decoding graphs from a `Transformer`, and shares that model's weights."""

    def __init__(self, model: Transformer, bos_id: int) -> None:
        precision = model.backend.precision
        super().__init__(EncoderGraph(model), StepGraph(model), model.spec, precision, bos_id)
        self._score_graph = ScoreGraph(model)
        self._tokens_per_score_batch = model.backend.loss_chunk

    def token_log_probs(self, sources: Sequence[Ids], targets: Sequence[Ids]) -> list[np.ndarray]:
        """Score whole targets in one pass, packed into rows of one length as in training."""
        source_lengths = np.array([len(source) for source in sources], np.int32)
        target_lengths = np.array([len(target) for target in targets], np.int32)
        is_decoder_only = not self._spec.has_encoder
        sizes = packed_lengths(source_lengths, target_lengths, is_decoder_only)
        row_length = fixed_length(int(np.max(sizes, initial=1)))
        shape = (max(1, self._tokens_per_score_batch // row_length), row_length)
        rows = pack(*sizes, row_length)
        results = [np.zeros(0)] * len(sources)
        for start in range(0, len(rows), shape[0]):
            batch_rows = rows[start : start + shape[0]]
            batch = build_batch(batch_rows, sources, targets, shape, self.bos_id, is_decoder_only)
            losses = self._score_graph(*map(Tensor, batch[:5])).asnumpy().astype(np.float64)
            for row, row_losses, segments in zip(batch_rows, losses, batch.target_eos_mask):
                for segment, pair in enumerate(row, start=1):
                    results[pair] = -row_losses[segments == segment]
        return results


def load_transformer(stored: StoredModel, backend: Backend) -> Transformer:
    """Build the `Transformer` of a stored model for inference, with its weights cast once."""
    return NarrowTransformer(stored.card.spec, backend, weights=stored.read_weights())
