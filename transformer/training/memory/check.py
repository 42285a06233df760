"""Log the memory that a device will need, and compare it with the memory that the device has."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from transformer.config.schema import Config
from transformer.runtime.chips import Chip
from transformer.training.memory.advice import find_remedy
from transformer.training.memory.capacity import Capacity
from transformer.training.memory.estimate import estimate_memory
from transformer.utils.errors import UserError

if TYPE_CHECKING:
    from transformer.runtime.backend import Backend

logger = logging.getLogger(__name__)

GENERAL_ADVICE = (
    "Lower training.tokens_per_batch, which changes the speed but not the result. If a batch is "
    "already one row, set training.recompute: true, lower data.max_length, or use a smaller model."
)
# The rest of a device's memory goes to CANN and its workspaces, or to Python and the system.
_USABLE_SHARE = 0.9
# If memory ran out although the estimate fitted, the advice aims at this share of the estimate.
_SHARE_AFTER_FAILURE = 0.75


class MemoryCheck:
    """The estimate for a run on `ranks` devices that each have `capacity`."""

    def __init__(
        self, config: Config, chip: Chip, backend: Backend, ranks: int, capacity: Capacity | None
    ) -> None:
        self._job = (config, chip, backend, ranks)
        self._ranks = ranks
        self._capacity = capacity
        self._holder = "each rank" if ranks > 1 else "training"
        self.estimate = estimate_memory(*self._job)

    def report(self) -> None:
        """Log the estimate, and warn if it does not fit.

        Raise a UserError only if the tensors whose sizes are known exactly do not fit.
        """
        estimate, capacity = self.estimate, self._capacity
        logger.info(
            "%s will need about %s of memory: %s for weights, %s for optimizer state, %s for "
            "gradients, %s for activations and %s for buffers.",
            self._holder.capitalize(),
            *map(_size, (estimate.total, *estimate[:5])),
        )
        if capacity is None or estimate.total <= _USABLE_SHARE * capacity.memory:
            return
        advice = self._advice(_USABLE_SHARE * capacity.memory)
        if estimate.certain > capacity.with_swap:
            raise UserError(
                f"the model does not fit: {self._holder} needs {_size(estimate.certain)} for the "
                f"weights and their training state alone, and has {_size(capacity.memory)}. "
                f"{advice}"
            )
        logger.warning(
            "The memory may run out, because %s needs about %s and has %s. %s",
            self._holder,
            _size(estimate.total),
            _size(capacity.memory),
            advice,
        )

    def advice_after_failure(self) -> str:
        """Return what to change after the memory has run out."""
        total = self.estimate.total
        usable = _USABLE_SHARE * self._capacity.memory if self._capacity else total
        target = usable if total > usable else _SHARE_AFTER_FAILURE * total
        needed = f"The estimate for {self._holder} was {_size(total)}."
        return f"{GENERAL_ADVICE} {needed} {self._advice(target)}"

    def _advice(self, target: float) -> str:
        remedy = find_remedy(*self._job, target)
        if remedy is None:
            return "No layout saves enough. Use a smaller model, or a device with more memory."
        steps = []
        if remedy.ranks > self._ranks:
            steps.append(f"on {remedy.ranks} ranks that each have as much memory as now")
        if remedy.changes:
            settings = (f"{key}={str(value).lower()}" for key, value in remedy.changes.items())
            steps.append(f"with --set {' '.join(settings)}")
        return f"It would need about {_size(remedy.needed)} {', '.join(steps)}."


def _size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"
