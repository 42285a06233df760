"""Find the settings with which a run fits a device, by estimating each of them.

This module does not import MindSpore.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from transformer.config.schema import Config
from transformer.runtime.chips import Chip
from transformer.runtime.rank_layout import tensor_sizes
from transformer.training.memory.estimate import estimate_memory, update_layout

if TYPE_CHECKING:
    from transformer.runtime.backend import Backend

_SHARDINGS = ("none", "optimizer", "full")
_MAX_RANKS = 1024

Changes = dict[str, Any]  # The keys are config keys, such as "parallel.sharding".


class Remedy(NamedTuple):
    """Changes to a job, and the bytes that a device needs after them."""

    changes: Changes
    ranks: int
    needed: int


def find_remedy(
    config: Config, chip: Chip, backend: Backend, ranks: int, capacity: float
) -> Remedy | None:
    """Return the fewest changes with which a device needs at most `capacity` bytes, or None.

    More ranks are tried only if no setting is enough on the present ones.
    """
    while ranks <= _MAX_RANKS:
        for changes in sorted(_possible_changes(config, backend, ranks), key=len):
            needed = estimate_memory(_changed(config, changes), chip, backend, ranks).total
            if needed <= capacity:
                return Remedy(changes, ranks, needed)
        ranks *= 2
    return None


def _possible_changes(config: Config, backend: Backend, ranks: int) -> Iterator[Changes]:
    """Yield every combination of settings that can save memory. The slower ones come later."""
    parallel, training = config.parallel, config.training
    is_hashed = backend.dropout == "hashed"  # Native dropout allows neither of the next two.
    tensors = [
        size
        for size in tensor_sizes(config.model)
        if is_hashed and size > parallel.tensor and ranks % size == 0
    ]
    recomputes = [True] if is_hashed and not training.recompute else []
    shardings = _SHARDINGS[_SHARDINGS.index(parallel.sharding) + 1 :]
    rows = update_layout(config, ranks // parallel.tensor).rows_per_batch
    row_length = config.data.row_length or 0
    options: dict[str, list[Any]] = {
        "parallel.tensor": tensors,
        "training.recompute": recomputes,
        "parallel.sharding": list(shardings),
        "training.tokens_per_batch": [
            (rows >> halvings) * row_length for halvings in range(1, rows.bit_length())
        ],
    }
    for values in itertools.product(*([None, *choices] for choices in options.values())):
        yield {key: value for key, value in zip(options, values) if value is not None}


def _changed(config: Config, changes: Changes) -> Config:
    for key, value in changes.items():
        name, field = key.split(".")
        section = getattr(config, name).model_copy(update={field: value})
        config = config.model_copy(update={name: section})
    return config
