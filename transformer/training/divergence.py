"""Detect that training has diverged, and return to a checkpoint from before the divergence."""

from __future__ import annotations

import logging
import math

from transformer.config.schema import TrainingConfig
from transformer.distributed.group import ProcessGroup
from transformer.training.run_folder import RunFolder
from transformer.training.run_progress import ResumePoint
from transformer.training.step.train_step import TrainStep
from transformer.training.step.update import UpdateReport
from transformer.utils.errors import RunError

logger = logging.getLogger(__name__)


class DivergenceError(RunError):
    """Training cannot continue, because the model keeps overflowing."""


class DivergenceGuard:
    """Stops a run whose updates keep overflowing."""

    def __init__(
        self,
        training: TrainingConfig,
        run: RunFolder,
        group: ProcessGroup,
        train_step: TrainStep,
        resumed: ResumePoint,
    ) -> None:
        self._max_skips_in_a_row = training.max_skips_in_a_row
        self._run = run
        self._group = group
        self._cell = train_step.cell
        self._resumed = resumed
        self._progress = resumed.progress

    def check(self, report: UpdateReport) -> None:
        """Raise a DivergenceError if too many updates in a row have overflowed."""
        # While the loss scale can still fall, an overflow only means that it is too high.
        if report.skips_in_a_row >= self._max_skips_in_a_row and report.loss_scale <= 1:
            subject = "gradients" if math.isfinite(report.loss) else "loss"
            raise self.error(
                f"the {subject} overflowed in the last {report.skips_in_a_row} update(s), even at "
                f"a loss scale of {report.loss_scale:g}"
            )

    def error(self, cause: str) -> DivergenceError:
        return DivergenceError(self.describe(cause))

    def describe(self, cause: str) -> str:
        """Return a message that gives `cause`, the checkpoints that remain, and advice."""
        kept = "No checkpoint was written."
        if updates := self._run.checkpoints.updates():
            kept = (
                f"The checkpoints up to update {updates[-1]} are kept, and a resume uses the "
                "last one that works."
            )
        return (
            f"training stopped at update {self._progress.update}: {cause}. {kept} Lower "
            "training.optimizer.learning_rate, lengthen the warm-up, or use a precision other "
            "than fp16."
        )

    def set_aside_diverged_checkpoints(self) -> bool:
        """If no update could be applied to the resumed weights, rename their checkpoints.

        Every rank must call this. It returns whether any checkpoint was renamed.
        """
        report, resumed = self._cell.report(), self._resumed
        last_applied = self._progress.update - report.skips_in_a_row
        if not 0 < last_applied <= resumed.update or report.stop_requested:
            return False
        if resumed.has_changed_to_fp16:  # The precision is a likelier cause than the weights.
            return False
        if resumed.has_same_config and self._progress.update == resumed.update:
            return False  # Only the last validation failed, and the same settings would repeat it.
        return bool(self._group.run_on_leader(lambda: self._set_aside_from(last_applied)))

    def _set_aside_from(self, first_bad_update: int) -> bool:
        checkpoints = self._run.checkpoints
        earlier = [update for update in checkpoints.updates() if update < first_bad_update]
        if not earlier and self._run.model.exists():  # A new start would replace that model.
            return False
        checkpoints.set_aside_after(first_bad_update - 1, ".diverged")
        logger.warning(
            "The weights in the checkpoint of update %d have diverged and give only overflows, "
            "so its file now ends in .diverged. Training goes back to %s.",
            self._resumed.update,
            f"the checkpoint of update {earlier[-1]}" if earlier else "the start",
        )
        return True
