"""How the ranks of a job divide a model among themselves. This module does not import MindSpore."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from transformer.config.sections.model import ModelConfig
from transformer.utils.errors import UserError


class RankGroup(NamedTuple):
    """Some ranks of a job that run collectives together."""

    members: tuple[int, ...]
    position: int  # the place of this rank in `members`
    is_whole_job: bool

    @property
    def size(self) -> int:
        return len(self.members)


@dataclass(frozen=True)
class RankLayout:
    """The place of one rank in a grid of data parallel ranks and tensor parallel ranks.

    `tensor` neighbouring ranks split each layer, and read the same batches. They are neighbours
    because they communicate the most, so they should be on one machine. The ranks that hold the
    same part of each layer are data parallel, and `sharding` says what they divide further.
    """

    rank: int = 0
    ranks: int = 1
    tensor: int = 1
    sharding: str = "none"  # none | optimizer | full

    @property
    def tensor_rank(self) -> int:
        return self.rank % self.tensor

    @property
    def data_rank(self) -> int:
        return self.rank // self.tensor

    @property
    def data_ranks(self) -> int:
        return self.ranks // self.tensor

    @property
    def is_sharded(self) -> bool:
        """True if the data parallel ranks keep different rows of the large fp32 weights."""
        return self.sharding != "none" and self.data_ranks > 1

    @property
    def is_fully_sharded(self) -> bool:
        """True if a large weight exists whole only while its layer runs."""
        return self.is_sharded and self.sharding == "full"

    @property
    def is_split(self) -> bool:
        """True if this rank lacks a part of the fp32 weights."""
        return self.is_sharded or self.tensor > 1

    @property
    def tensor_group(self) -> RankGroup:
        first = self.rank - self.tensor_rank
        members = tuple(range(first, first + self.tensor))
        return RankGroup(members, self.tensor_rank, self.data_ranks == 1)

    @property
    def data_group(self) -> RankGroup:
        members = tuple(range(self.tensor_rank, self.ranks, self.tensor))
        return RankGroup(members, self.data_rank, self.tensor == 1)

    @property
    def job_group(self) -> RankGroup:
        return RankGroup(tuple(range(self.ranks)), self.rank, True)

    def tensor_share(self, size: int) -> int:
        """Return how many of `size` rows each tensor parallel rank holds, including padding."""
        return -(-size // self.tensor)


def check_tensor_divides_ranks(tensor: int, ranks: int) -> None:
    """Raise a UserError unless the ranks form whole groups of `tensor` ranks."""
    if ranks % tensor:
        raise UserError(
            f"parallel.tensor is {tensor}, which does not divide the {ranks} rank(s) of this job. "
            f"Start a multiple of {tensor} ranks with `mindseq launch`, or change parallel.tensor."
        )


def check_tensor_divides_model(tensor: int, model: ModelConfig, setting: str) -> None:
    """Raise a UserError that names `setting` unless `tensor` ranks can split each layer evenly."""
    for what, size in _split_sizes(model).items():
        if size % tensor:
            raise UserError(
                f"{setting} is {tensor}, which does not divide the model's {size} {what}. "
                f"Choose from {', '.join(map(str, tensor_sizes(model)))}."
            )


def tensor_sizes(model: ModelConfig) -> list[int]:
    """Return each number of tensor parallel ranks that can split the layers of `model` evenly."""
    common = math.gcd(*_split_sizes(model).values())
    return [count for count in range(1, common + 1) if common % count == 0]


def _split_sizes(model: ModelConfig) -> dict[str, int]:
    return {
        "attention heads": model.heads,
        "key and value heads": model.kv_heads or model.heads,
        "feed-forward channels": model.ffn_size,
    }
