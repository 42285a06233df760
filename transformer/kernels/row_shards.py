"""The kernels for a matrix whose rows are sharded over the data parallel ranks.

A whole matrix exists only between its gather and its last use. MindSpore would start all gathers
at once and keep their results, so each collective is tied to its neighbours with `ops.depend`.
"""

from __future__ import annotations

from typing import Any

import mindspore as ms
from mindspore import Tensor, mint, nn, ops

from transformer.distributed.collectives import Collectives
from transformer.kernels import cpu_operators
from transformer.kernels.basic_ops import (
    aclnn_slice,
    cast,
    matmul,
    matmul_nt,
    matmul_tn,
    zeros_like,
)
from transformer.runtime.backend import Backend


class RowShards(nn.Cell):
    """Gathers a matrix of `rows` rows in `dtype`, and reduce-scatters its gradient in fp32."""

    def __init__(self, rows: int, dtype: Any, backend: Backend) -> None:
        super().__init__()
        self.rows = rows
        self.dtype = dtype
        self.padding = -rows % backend.layout.data_ranks
        self.uses_aclnn = backend.uses_aclnn
        self.collectives = Collectives(backend.layout.data_group)

    def gather(self, shard: Tensor) -> Tensor:
        matrix = self.collectives.gather(cast(shard, self.dtype))
        if not self.padding:
            return matrix
        if self.uses_aclnn:
            return aclnn_slice(matrix, 0, 0, self.rows, 1)
        return ops.slice(matrix, (0, 0), (self.rows, matrix.shape[1]))

    def reduce_scatter(self, gradient: Tensor) -> Tensor:
        gradient = cast(gradient, ms.float32)
        if self.padding:
            parts = (gradient, ops.zeros((self.padding, gradient.shape[1]), ms.float32))
            gradient = mint.cat(parts) if self.uses_aclnn else ops.concat(parts)
        return self.collectives.reduce_scatter(gradient)


class _GatheredMatrix(RowShards):
    """Returns the whole matrix of a shard, as `result_dtype`, which its gradient has too."""

    def __init__(self, rows: int, dtype: Any, backend: Backend, result_dtype: Any) -> None:
        super().__init__(rows, dtype, backend)
        self.result_dtype = result_dtype

    def construct(self, shard: Tensor) -> Tensor:
        return cast(self.gather(shard), self.result_dtype)

    def bprop(self, shard: Tensor, out: Tensor, dout: Tensor) -> tuple[Tensor]:
        return (cast(self.reduce_scatter(dout), shard.dtype),)


class GatheredTable(nn.Cell):
    """Returns the whole token table of a shard. It is fp32, so that its gradient is fp32 too."""

    def __init__(self, rows: int, dtype: Any, backend: Backend) -> None:
        super().__init__()
        self.gathered_matrix = _GatheredMatrix(rows, dtype, backend, ms.float32)

    def construct(self, shard: Tensor) -> Tensor:
        return self.gathered_matrix(value_of(shard))


class GatheredMatmul(nn.Cell):
    """Computes `x @ weight.T` from a shard of the weight.

    The backward pass gathers the weight again. With recomputation, it uses the weight that the
    recomputed forward pass has just gathered, so one layer's weights are whole at a time.
    """

    def __init__(self, rows: int, dtype: Any, backend: Backend, is_frozen: bool) -> None:
        super().__init__()
        self.keeps_weight = backend.recomputes_layers
        self.is_fused = backend.is_fused
        if not self.keeps_weight:
            self.regathering_matmul = _RegatheringMatmul(rows, dtype, backend, is_frozen)
            return
        self.gathered_matrix = _GatheredMatrix(rows, dtype, backend, dtype)
        if self.is_fused:
            linear = cpu_operators.frozen_linear if is_frozen else cpu_operators.linear
            self.fused_linear = linear(backend.cpu_products)

    def construct(self, x: Tensor, shard: Tensor) -> Tensor:
        if not self.keeps_weight:
            return self.regathering_matmul(x, value_of(shard))
        weight = self.gathered_matrix(ops.depend(value_of(shard), ops.stop_gradient(x)))
        if self.is_fused:
            return self.fused_linear(x, weight, cpu_operators.ABSENT)
        return matmul_nt(x, weight)


class _RegatheringMatmul(RowShards):
    """Computes `x @ weight.T` from a shard of the weight, which each pass gathers for itself."""

    def __init__(self, rows: int, dtype: Any, backend: Backend, is_frozen: bool) -> None:
        super().__init__(rows, dtype, backend)
        self.is_frozen = is_frozen
        self.is_fused = backend.is_fused
        if self.is_fused:
            products = backend.cpu_products
            self.fused_linear = cpu_operators.linear(products)
            self.fused_gradients = cpu_operators.linear_gradients(products)
            self.fused_input_gradient = cpu_operators.linear_input_gradient(products)

    def construct(self, x: Tensor, shard: Tensor) -> Tensor:
        weight = self.gather(ops.depend(shard, x))
        if self.is_fused:
            return self.fused_linear(x, weight, cpu_operators.ABSENT)
        return matmul_nt(x, weight)

    def bprop(self, x: Tensor, shard: Tensor, out: Tensor, dout: Tensor) -> Any:
        weight = self.gather(ops.depend(shard, dout))
        if self.is_frozen:
            dx = self.fused_input_gradient(weight, dout) if self.is_fused else matmul(dout, weight)
            return dx, zeros_like(shard)
        if self.is_fused:
            dx, dweight, _ = self.fused_gradients(x, weight, cpu_operators.ABSENT, dout)
        else:
            dx = matmul(dout, weight)
            dweight = matmul_tn(dout, x)
        dshard = self.reduce_scatter(dweight)
        # The layer below waits until this layer's whole gradient has been freed.
        return ops.depend(dx, dshard), dshard


def value_of(shard: Tensor) -> Tensor:
    """Read a parameter. MindSpore copies one that reaches `ops.depend` or a `bprop` unread."""
    return cast(shard, shard.dtype)
