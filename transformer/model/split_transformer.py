"""The Transformer for training on ranks that each keep a slice of its weights.

Its parameters are the slices, so an optimizer sees only what this rank must update. With
`parallel.sharding: optimizer`, the layers compute with copies in the compute type, which are
gathered after each update. With `full`, each layer gathers its weights as it runs.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import mindspore as ms
import numpy as np
from mindspore import Parameter, ParameterTuple, Tensor, nn, ops

from transformer.kernels.basic_ops import cast
from transformer.kernels.row_shards import GatheredMatmul, GatheredTable, RowShards
from transformer.model.linear import Linear
from transformer.model.parameters import new_parameter
from transformer.model.spec import ModelSpec
from transformer.model.transformer import Transformer
from transformer.model.weight_slices import WeightSlice, is_sharded, kept_slice, tensor_slice
from transformer.runtime.backend import Backend
from transformer.runtime.graph_ops import graph_ops


class ShardCopy(NamedTuple):
    """A shard of an fp32 weight, and the gathered copy with which the model computes."""

    shard: Parameter
    copy: Parameter
    row_shards: RowShards


class CopyGatherer(nn.Cell):
    """Gathers each shard into its copy. Every rank must call it after the shards have changed."""

    def __init__(self, copies: list[ShardCopy]) -> None:
        super().__init__(auto_prefix=False)
        self.shards = ParameterTuple(entry.shard for entry in copies)
        self.copies = ParameterTuple(entry.copy for entry in copies)
        self.row_shards = nn.CellList([entry.row_shards for entry in copies], auto_prefix=False)
        self.graph_ops = graph_ops()

    def construct(self, previous: Tensor) -> Tensor:
        """Gather once `previous` has been computed, and return `previous`."""
        done = previous
        for index in range(len(self.shards)):  # One at a time, each needs memory only briefly.
            whole = self.row_shards[index].gather(ops.depend(self.shards[index], done))
            done = self.graph_ops.assign(self.copies[index], whole)
        return ops.depend(previous, done)


class _TableCopy(nn.Cell):
    """Returns the gathered copy of a token table in place of its shard."""

    def __init__(self, copy: Parameter) -> None:
        super().__init__(auto_prefix=False)
        # This avoids `Cell.__setattr__`, which would list the copy among the model's weights.
        object.__setattr__(self, "table", copy)

    def construct(self, shard: Tensor) -> Tensor:
        return cast(self.table, ms.float32)


class _PlainTable(nn.Cell):
    """Returns a token table that is not sharded, in fp32."""

    def construct(self, table: Tensor) -> Tensor:
        return cast(table, ms.float32)


class SplitTransformer(Transformer):
    """A `Transformer` for a `backend.layout` that is split.

    The matmul weights in `frozen` are kept only in the compute type. `adapt` must then freeze them.
    """

    def __init__(
        self,
        spec: ModelSpec,
        backend: Backend,
        seed: int = 0,
        one_hot_embeddings: bool = False,
        weights: Mapping[str, np.ndarray] | None = None,
        frozen: Collection[str] = (),
    ) -> None:
        # The base class loads the weights, and `load_weights` needs this already.
        object.__setattr__(self, "_frozen", frozenset(frozen))
        super().__init__(spec, backend, seed, one_hot_embeddings, weights)

    def source_table(self) -> Tensor:
        if self.share_embeddings:
            return self.target_table()
        return self.source_embedding_reader(self.source_embedding)

    def target_table(self) -> Tensor:
        return self.target_embedding_reader(self.target_embedding)

    def output_table(self) -> Tensor:
        if self.tie_output:
            return self.target_table()
        return self.output_embedding_reader(self.output_embedding)

    def weight_slice(self, name: str) -> WeightSlice:
        return kept_slice(self.weight_table[name], self.backend.layout, name in self._frozen)

    def is_sharded(self, name: str) -> bool:
        return is_sharded(self.weight_table[name], self.backend.layout, name in self._frozen)

    def load_weights(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Create this rank's parameters from whole weights. Only the constructor may call this."""
        self.shard_copies: list[ShardCopy] = []
        cells = dict(self.cells_and_names())
        for name, info in self.weight_table.items():
            cell_name, _, attribute = name.rpartition(".")
            cell = cells[cell_name]
            is_frozen = name in self._frozen
            compute_type = cell.dtype if isinstance(cell, Linear) else self.backend.dtype
            dtype = compute_type if is_frozen and info.is_matmul_weight else ms.float32
            values = self.local_weight(arrays, name)
            weight = new_parameter(name, values, dtype, requires_grad=not is_frozen)
            setattr(cell, attribute, weight)
            if info.is_matmul_weight:
                self._connect(name, cell, weight, compute_type, arrays)

    def _connect(
        self, name: str, cell: Any, weight: Parameter, dtype: Any, arrays: Mapping[str, np.ndarray]
    ) -> None:
        """Tell a linear layer, or this model for a token table, how to get its whole matrix."""
        backend, is_linear = self.backend, isinstance(cell, Linear)
        whole = tensor_slice(self.weight_table[name], backend.layout)
        rows = whole.shape[0]
        if not self.is_sharded(name):
            if not is_linear:
                setattr(self, f"{name}_reader", _PlainTable())
        elif backend.layout.is_fully_sharded:
            if is_linear:
                cell.gather_weight_with(GatheredMatmul(rows, dtype, backend, name in self._frozen))
            else:
                setattr(self, f"{name}_reader", GatheredTable(rows, dtype, backend))
        else:
            values = whole.take_from(arrays, name)
            copy = new_parameter(f"copy.{name}", values, dtype, requires_grad=True)
            self.shard_copies.append(ShardCopy(weight, copy, RowShards(rows, dtype, backend)))
            if is_linear:
                cell.compute_with(copy)
            else:
                setattr(self, f"{name}_reader", _TableCopy(copy))
