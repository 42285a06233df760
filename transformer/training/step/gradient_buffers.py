"""The form in which an update holds its gradients: one tensor for each weight, or a few stacks.

On an NPU, each launch costs the host more time than a small operator costs the device. So the
gradients of all weights with the same shape are stacked, and each later operation is launched once
for a stack instead of once for each weight. A stack is also the bucket of one all-reduce.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, mint, nn, ops

from transformer.distributed.all_reduce import AllReduceSum, GradientReducer
from transformer.kernels import cpu_operators
from transformer.kernels.basic_ops import cast
from transformer.runtime.graph_ops import graph_ops
from transformer.runtime.rank_layout import RankGroup
from transformer.training.step.clipping import Gradients, apply_factors, squared_norms


class SeparateGradients(nn.Cell):
    """Keeps one buffer for each weight. This suits a CPU, where stacking would only add copies."""

    def __init__(
        self,
        weights: Sequence[Parameter],
        bucket_megabytes: float,
        uses_cpu_operators: bool,
        group: RankGroup | None = None,
    ) -> None:
        super().__init__(auto_prefix=False)
        self.shapes = tuple(weight.shape for weight in weights)
        self.reducer = GradientReducer(weights, bucket_megabytes, group)
        is_fp32 = all(weight.dtype == ms.float32 for weight in weights)
        use_fused = uses_cpu_operators and is_fp32
        self.norm_kernel = cpu_operators.squared_norms() if use_fused else squared_norms

    def pack(self, gradients: Gradients) -> Gradients:
        """Return the buffers that hold `gradients`."""
        return gradients

    def unpack(self, buffers: Gradients) -> Gradients:
        """Return one gradient for each weight."""
        return buffers

    def all_reduce(self, buffers: Gradients) -> Gradients:
        return self.reducer(buffers)

    def squared_norms(self, buffers: Gradients) -> Tensor:
        """Return a vector with the squared L2 norm of each weight's gradient."""
        return self.norm_kernel(*buffers)

    def scale(self, buffers: Gradients, factors: Tensor) -> Gradients:
        """Multiply each weight's gradient by its entry in the vector `factors`."""
        return apply_factors(buffers, factors)


class StackedGradients(nn.Cell):
    """Keeps the gradients of equal shape in fp32 stacks [weights, *shape].

    It has the methods of `SeparateGradients`. A stack holds at most `bucket_megabytes`, unless a
    single weight is larger. The stacks are in the order in which the backward pass completes them.
    """

    def __init__(
        self, weights: Sequence[Parameter], bucket_megabytes: float, group: RankGroup | None = None
    ) -> None:
        super().__init__(auto_prefix=False)
        shapes = [tuple(weight.shape) for weight in weights]
        self.members = plan_stacks(shapes, bucket_megabytes)  # The weight indices of each stack.
        self.shapes = tuple((len(indices), *shapes[indices[0]]) for indices in self.members)
        stack_order = [index for indices in self.members for index in indices]
        self.to_stack_order = Tensor(stack_order, ms.int32)
        self.to_weight_order = Tensor(np.argsort(stack_order), ms.int32)
        locations = {
            index: (stack, row)
            for stack, indices in enumerate(self.members)
            for row, index in enumerate(indices)
        }
        self.locations = tuple(locations[index] for index in range(len(shapes)))
        self.sum_over_ranks = AllReduceSum(group)

    def pack(self, gradients: Gradients) -> Gradients:
        return tuple(
            [_stack_in_fp32([gradients[index] for index in indices]) for indices in self.members]
        )

    def unpack(self, buffers: Gradients) -> Gradients:
        return tuple([mint.select(buffers[stack], 0, row) for stack, row in self.locations])

    def all_reduce(self, buffers: Gradients) -> Gradients:
        # MindSpore launches each all-reduce as soon as its stack is complete, in the same order on
        # every rank. Ordering them with `ops.depend` would delay them until the backward pass ends.
        return tuple([self.sum_over_ranks(buffer) for buffer in buffers])

    def squared_norms(self, buffers: Gradients) -> Tensor:
        norms = ops.concat(
            [
                mint.linalg.vector_norm(buffer, dim=tuple(range(1, buffer.ndim)))
                if buffer.ndim > 1
                else buffer  # These are the gradients of scalars, and squaring removes their signs.
                for buffer in buffers
            ]
        )
        return mint.index_select(norms * norms, 0, self.to_weight_order)

    def scale(self, buffers: Gradients, factors: Tensor) -> Gradients:
        parts = self.per_stack(factors)
        return tuple([buffers[stack] * parts[stack] for stack in range(len(buffers))])

    def per_stack(self, values: Tensor) -> Gradients:
        """Cut a vector with one entry for each weight into parts that broadcast over the stacks."""
        ordered = mint.index_select(values, 0, self.to_stack_order)
        parts: Gradients = ()
        start = 0
        for shape in self.shapes:
            part = mint.narrow(ordered, 0, start, shape[0])
            for axis in range(1, len(shape)):  # These are views, but a reshape would copy.
                part = mint.unsqueeze(part, axis)
            parts += (part,)
            start += shape[0]
        return parts


def new_gradient_buffers(
    weights: Sequence[Parameter],
    bucket_megabytes: float,
    uses_cpu_operators: bool,
    group: RankGroup | None = None,
) -> SeparateGradients | StackedGradients:
    """Return the buffers that suit the current chip. The default `group` is all ranks."""
    if graph_ops().uses_aclnn:
        return StackedGradients(weights, bucket_megabytes, group)
    return SeparateGradients(weights, bucket_megabytes, uses_cpu_operators, group)


def plan_stacks(shapes: Sequence[tuple[int, ...]], megabytes: float) -> tuple[tuple[int, ...], ...]:
    """Group the indices of equal shapes into stacks of at most `megabytes` of fp32 values.

    The backward pass computes the last weights first, so it completes a stack when it reaches the
    stack's first weight. The stacks are sorted by that moment.
    """
    stacks: list[list[int]] = []
    unfilled: dict[tuple[int, ...], list[int]] = {}
    for index in reversed(range(len(shapes))):
        shape = shapes[index]
        capacity = max(int(megabytes * 2**20) // (4 * math.prod(shape)), 1)
        if shape not in unfilled or len(unfilled[shape]) == capacity:
            unfilled[shape] = []
            stacks.append(unfilled[shape])
        unfilled[shape].insert(0, index)
    return tuple(sorted(map(tuple, stacks), reverse=True))


def _stack_in_fp32(tensors: Any) -> Tensor:
    if len(tensors) == 1:
        return mint.unsqueeze(cast(tensors[0], ms.float32), 0)
    if _are_equal(tuple([tensor.dtype for tensor in tensors])):
        return cast(mint.stack(tensors), ms.float32)
    return mint.stack([cast(tensor, ms.float32) for tensor in tensors])


@ops.constexpr
def _are_equal(dtypes: tuple[Any, ...]) -> bool:
    return all(dtype == dtypes[0] for dtype in dtypes)
