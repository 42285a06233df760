"""Checks of the collectives that sharding and tensor parallelism use.

Each check returns a description of its result, or raises Skipped or Mismatch.
"""

from __future__ import annotations

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn

from transformer.config.schema import Config
from transformer.distributed.collectives import Collectives
from transformer.distributed.group import ProcessGroup
from transformer.doctor.kernel_checks import compare
from transformer.doctor.report import Skipped
from transformer.kernels.basic_ops import cast
from transformer.runtime.backend import training_backend
from transformer.runtime.jit import jit
from transformer.runtime.rank_layout import RankGroup, RankLayout


class _EachCollective(nn.Cell):
    """Gathers and sums in the compute type, and reduce-scatters in fp32, as training does."""

    def __init__(self, group: RankGroup, dtype: Any) -> None:
        super().__init__()
        self.collectives = Collectives(group)
        self.dtype = dtype

    @jit
    def construct(self, values: Tensor, signs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        gathered = self.collectives.gather(cast(values, self.dtype))
        summed = self.collectives.sum(cast(signs, self.dtype))
        scattered = self.collectives.reduce_scatter(values)
        return cast(gathered, ms.float32), cast(summed, ms.float32), scattered


def check_split_collectives(config: Config, group: ProcessGroup) -> str:
    """Check the collectives of a split model among all ranks."""
    if group.size == 1:
        raise Skipped("the job has only one rank")
    detail = _check_groups(config, [RankLayout(group.rank, group.size).job_group])
    return f"on {group.size} ranks, {detail}"


def check_sub_groups(config: Config, group: ProcessGroup) -> str:
    """Check the collectives in the groups that `parallel.tensor: 2` forms."""
    if group.size < 4 or group.size % 2:
        raise Skipped("this check needs an even number of ranks, and at least four")
    layout = RankLayout(group.rank, group.size, tensor=2)
    detail = _check_groups(config, [layout.tensor_group, layout.data_group])
    return f"in groups of 2 and of {layout.data_ranks} ranks, {detail}"


def _check_groups(config: Config, groups: list[RankGroup]) -> str:
    """Compare only after the last collective, so that a mismatch leaves no other rank waiting."""
    dtype = training_backend(config).dtype
    actual, expected = [], []
    for group in groups:
        values = [_values_of(rank, 16 * group.size) for rank in group.members]
        signs = [np.sign(part) for part in values]  # Their sums are exact in bf16.
        inputs = Tensor(values[group.position]), Tensor(signs[group.position])
        actual += [result.asnumpy() for result in _EachCollective(group, dtype)(*inputs)]
        scattered = np.split(np.sum(values, 0), group.size)[group.position]
        expected += [np.concatenate(values), np.sum(signs, 0), scattered]
    return compare(actual, expected, 1e-6)


def _values_of(rank: int, rows: int) -> np.ndarray:
    """Return the input of a rank, in whole numbers that bf16 holds exactly."""
    return np.random.RandomState(rank).randint(-100, 100, (rows, 64)).astype(np.float32)
