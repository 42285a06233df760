"""From token ids and positions to the first hidden states."""

from __future__ import annotations

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from transformer.kernels.basic_ops import cast, matmul, transpose
from transformer.model.layer_factory import LayerFactory
from transformer.model.positions import (
    alibi_slopes,
    fixed_positions,
    relative_buckets,
    rotary_rates,
)

# The cells may be given rows that are longer than `data.max_length`, and sinusoids allow it.
_FEWEST_SINUSOIDS = 1024


class Embedding(nn.Cell):
    """The table is an input, since it may be shared with the other side and the output."""

    def __init__(self, parts: LayerFactory) -> None:
        super().__init__()
        spec = parts.spec
        self.scale = spec.hidden_size**0.5 if spec.scale_embeddings else 1.0
        self.dtype = parts.backend.dtype
        self.by_matmul = parts.one_hot_embeddings
        self.dropout = parts.dropout(spec.dropout)
        self.norm = parts.norm() if spec.embedding_norm else nn.Identity()
        self.adds_positions = spec.positions.startswith(("learned", "sinusoidal"))
        if spec.positions == "learned":
            self.positions: Parameter = parts.table("positions", spec.max_positions)
        elif self.adds_positions:
            self.positions = Tensor(
                fixed_positions(spec, max(spec.max_positions, _FEWEST_SINUSOIDS))
            )

    def construct(
        self, table: Tensor, ids: Tensor, positions: Tensor, dropout_seed: Tensor | None
    ) -> Tensor:
        # ids [N]; positions [N], or [1] for all
        if self.by_matmul:
            one_hot = ops.one_hot(
                ids, table.shape[0], Tensor(1.0, ms.float32), Tensor(0.0, ms.float32)
            )
            vectors = matmul(cast(one_hot, self.dtype), cast(table, self.dtype))
        else:
            vectors = ops.gather(table, ids, 0)
        states = cast(vectors, ms.float32) * self.scale
        if self.adds_positions:
            states = states + ops.gather(self.positions, positions, 0)
        return self.dropout(self.norm(states), dropout_seed)  # [N, C]


class RelativeBias(nn.Cell):
    """What each head adds to a score for the key's distance from the query, in every layer.

    A distance is the same in a packed row as in the sentence alone, so columns serve as positions.
    """

    def __init__(self, parts: LayerFactory, causal: bool) -> None:
        super().__init__()
        spec = parts.spec
        self.reach = spec.relative_distance
        self.weight = parts.table("weight", spec.relative_buckets, spec.heads)
        buckets = relative_buckets(spec.relative_buckets, self.reach, causal)
        self.buckets = Tensor(buckets.astype(np.int32))

    def construct(self, query_columns: Tensor, key_columns: Tensor) -> Tensor:
        offsets = key_columns - ops.expand_dims(query_columns, 1) + self.reach  # [T, S]
        offsets = ops.minimum(ops.maximum(offsets, 0), 2 * self.reach)
        bias = ops.gather(self.weight, ops.gather(self.buckets, offsets, 0), 0)
        return ops.expand_dims(transpose(bias, (2, 0, 1)), 0)  # [1, H, T, S]


class LinearBias(nn.Cell):
    """ALiBi: each head lowers a score in proportion to the distance, in either direction."""

    def __init__(self, parts: LayerFactory, causal: bool) -> None:
        super().__init__()
        self.slopes = Tensor(-alibi_slopes(parts.spec.heads).reshape(1, -1, 1, 1))

    def construct(self, query_columns: Tensor, key_columns: Tensor) -> Tensor:
        offsets = cast(key_columns - ops.expand_dims(query_columns, 1), ms.float32)
        return ops.abs(offsets) * self.slopes  # [1, H, T, S]


class RotaryCosSin(nn.Cell):
    """For rotary positions: the cosines and sines [T, D] of the queries' columns."""

    def __init__(self, parts: LayerFactory, causal: bool) -> None:
        super().__init__()
        self.rates = Tensor(rotary_rates(parts.spec))

    def construct(self, query_columns: Tensor, key_columns: Tensor) -> Tensor:
        angles = cast(ops.expand_dims(query_columns, 1), ms.float32) * self.rates
        return ops.concat((ops.cos(angles), ops.sin(angles)), 1)


# What self-attention is told of distances, for the kinds of position that act there.
DISTANCES: dict[str, type[nn.Cell]] = {
    "relative": RelativeBias,
    "alibi": LinearBias,
    "rotary": RotaryCosSin,
}
