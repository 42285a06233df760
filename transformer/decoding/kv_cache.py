"""The KV cache of the portable step graph, which exports contain.

A cache serves one batch. It holds the self-attention keys and values of the tokens so far, and the
cross-attention keys and values of the sources. This module does not import MindSpore.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from transformer.data.packing import round_up
from transformer.decoding.arrays import HostArrays
from transformer.decoding.fixed_shapes import FixedShapes

_GROWTH_STEP = 8  # A padded cache without fixed shapes grows by this many positions at a time.
_SHRINK_BELOW = 0.75  # It drops finished sentences once only this share of its rows is in use.


class PaddedKVCache:
    """A cache of padded tensors, which the step graph takes as inputs and returns as outputs.

    The step graph itself reorders the beams and writes the new keys and values. This class grows
    the tensors and tracks which rows are in use. Without `fixed_shapes`, it also drops the rows
    of finished sentences.

    `self_kv` and `cross_kv` are lists. Each holds one tensor with the heads of all layers, or, for
    an export of format version 1, a key tensor and a value tensor for each layer.

    Attributes:
        self_kv: The self-attention keys and values, [rows * beam, heads, length, head size].
        cross_kv: The keys and values of the sources, [rows, heads, source length, head size].
            The list is empty for a decoder-only model.
        source_mask: 1 for a source token and 0 for padding, [rows, source length].
        live_rows: The row of each unfinished sentence.
        position: The index on the length axis at which the next step writes.
    """

    def __init__(
        self,
        encoder_outputs: list[Any],
        source_mask: Any,
        sentence_count: int,
        beam: int,
        has_encoder: bool,
        arrays: HostArrays,
        fixed_shapes: FixedShapes | None,
    ) -> None:
        self._arrays = arrays
        self._fixed_shapes = fixed_shapes
        self.source_mask = source_mask
        self.live_rows = np.arange(sentence_count)
        rows, heads, source_length, head_size = encoder_outputs[0].shape
        if has_encoder:
            length = source_length if fixed_shapes else _GROWTH_STEP
            shape = (rows * beam, heads, length, head_size)
            self.cross_kv = encoder_outputs
            self.self_kv = [arrays.zeros(shape, tensor) for tensor in encoder_outputs]
            self.position = 0
        else:
            beam_rows = np.arange(rows).repeat(beam)
            self.cross_kv = []
            self.self_kv = [arrays.take_rows(tensor, beam_rows) for tensor in encoder_outputs]
            # All prompts end at the same position, and the first step reads that position again.
            self.position = source_length - 1

    def prepare_step(self, parents: np.ndarray, padded_beam: int) -> np.ndarray:
        """Make space for one more token, and return the row of `self_kv` for each of `parents`.

        `parents` is [sentences, beam]. The tensors have `padded_beam` rows for each sentence.
        """
        beam = parents.shape[1]
        self.live_rows = self.live_rows[parents[:, 0] // beam]
        parent_rows = self.live_rows[:, None] * padded_beam + parents % beam
        rows = self.source_mask.shape[0]
        if not self._fixed_shapes and len(self.live_rows) <= _SHRINK_BELOW * rows:
            self._drop_finished_sentences()
        if self.position == self.self_kv[0].shape[2]:
            self._grow()
        return np.asarray(parent_rows)

    def update(self, new_self_kv: list[Any]) -> None:
        """Keep the keys and values that the step graph returned, and move to the next position."""
        self.self_kv = new_self_kv
        self.position += 1

    def _drop_finished_sentences(self) -> None:
        # `self_kv` needs no work here: the step graph returns only the rows of the parents.
        self.source_mask = self._arrays.take_rows(self.source_mask, self.live_rows)
        self.cross_kv = [self._arrays.take_rows(tensor, self.live_rows) for tensor in self.cross_kv]
        self.live_rows = np.arange(len(self.live_rows))

    def _grow(self) -> None:
        if not self._fixed_shapes:
            length = round_up(self.position + 1, _GROWTH_STEP)
            self.self_kv = [self._arrays.pad_length(tensor, length) for tensor in self.self_kv]
            return
        # With fixed shapes, the sources and the cache always have the same length.
        length = self._fixed_shapes.padded_length(self.position + 1)
        self.self_kv = [self._arrays.pad_length(tensor, length) for tensor in self.self_kv]
        self.cross_kv = [self._arrays.pad_length(tensor, length) for tensor in self.cross_kv]
        # The step graph counts the zeros in a prompt's mask as left padding, so add ones there.
        rows, old_length = self.source_mask.shape
        extension = np.full((rows, length - old_length), 0 if self.cross_kv else 1, np.int32)
        self.source_mask = self._arrays.concatenate(
            self.source_mask, self._arrays.from_numpy(extension), 1
        )
