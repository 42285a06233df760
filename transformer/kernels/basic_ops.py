"""Common operations, in the forms that compile and run fast on every device.

In a graph, write `x = x + y` for tensors: `x += y` changes `x` in place.
"""

from __future__ import annotations

from mindspore import Tensor, ops

# The functions of the same names wrap these in Python, which makes a compile slower.
cast = ops.Cast()
reshape = ops.Reshape()
transpose = ops.Transpose()

matmul = ops.MatMul()  # a @ b
matmul_nt = ops.MatMul(transpose_b=True)  # a @ b.T
matmul_tn = ops.MatMul(transpose_a=True)  # a.T @ b
batch_matmul = ops.BatchMatMul()
batch_matmul_nt = ops.BatchMatMul(transpose_b=True)

_sum_keeping_axis = ops.ReduceSum(keep_dims=True)
_sum = ops.ReduceSum()


def row_sums(matrix: Tensor) -> Tensor:
    """[N, C] to [N, 1]. On a CPU this is the only vectorised reduction: reshape to two axes."""
    return _sum_keeping_axis(matrix, 1)


def column_sums(matrix: Tensor) -> Tensor:
    """[N, C] to [C]."""
    return _sum(matrix, 0)


def total(values: Tensor) -> Tensor:
    """The sum of everything, row by row: faster on a CPU, and with less rounding."""
    if values.ndim > 1:
        values = row_sums(reshape(values, (-1, values.shape[-1])))
    return _sum(values)
