"""Common operations, in the forms that compile and run quickly on every device.

In a graph, write `x = x + y` for tensors, because `x += y` changes `x` in place.
"""

from __future__ import annotations

from typing import Any

from mindspore import Tensor, mint, nn, ops

# `ops.cast` and similar functions wrap these primitives in Python code, which compiles more slowly.
cast = ops.Cast()
reshape = ops.Reshape()
transpose = ops.Transpose()
# With `ops.zeros_like` in a `bprop`, the compiler can fail on a null pointer.
zeros_like = ops.ZerosLike()

matmul = ops.MatMul()  # a @ b
matmul_nt = ops.MatMul(transpose_b=True)  # a @ b.T
matmul_tn = ops.MatMul(transpose_a=True)  # a.T @ b
batch_matmul = ops.BatchMatMul()
batch_matmul_nt = ops.BatchMatMul(transpose_b=True)

# This takes (tensor, axis, start, stop, step), and runs only on an NPU. `mint.narrow` gives a view,
# and a `bprop` that has both views and branches fails to compile.
aclnn_slice = ops.auto_generate.SliceExt()

_sum_keeping_axis = ops.ReduceSum(keep_dims=True)
_sum = ops.ReduceSum()
_embedding = mint.nn.functional.embedding


def row_sums(matrix: Tensor) -> Tensor:
    """Sum each row of [N, C] to give [N, 1].

    This is the only reduction that MindSpore vectorizes on a CPU, so reshape other tensors to 2-D.
    """
    return _sum_keeping_axis(matrix, 1)


def column_sums(matrix: Tensor) -> Tensor:
    """Sum each column of [N, C] to give [C]."""
    return _sum(matrix, 0)


def total(values: Tensor) -> Tensor:
    """Return the sum of all elements. Summing rows first is more accurate, and faster on a CPU."""
    if values.ndim > 1:
        values = row_sums(reshape(values, (-1, values.shape[-1])))
    return _sum(values)


def take_rows(table: Tensor, indices: Tensor, uses_aclnn: bool) -> Tensor:
    """Return the rows of the floating-point matrix `table` that `indices` selects."""
    return _embedding(indices, table) if uses_aclnn else ops.gather(table, indices, 0)


class Copies(nn.Cell):
    """Returns its input `count` times, for as many users, and adds up their gradients.

    Without this cell, MindSpore adds the gradients with AddN, which is a legacy operator on an NPU.
    """

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def construct(self, x: Tensor) -> tuple[Tensor, ...]:
        return (x,) * self.count

    def bprop(self, x: Tensor, out: Any, dout: Any) -> tuple[Tensor]:
        gradient = dout[0]
        for index in range(1, self.count):
            gradient = gradient + dout[index]
        return (gradient,)
