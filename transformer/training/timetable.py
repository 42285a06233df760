"""Decide when the training loop reads results, saves, validates and ends."""

from __future__ import annotations

from transformer.config.schema import TrainingConfig
from transformer.distributed.group import ProcessGroup
from transformer.runtime.chips import Chip
from transformer.training.run_progress import Stopwatch
from transformer.training.step.train_step import TrainStep

# A read makes the host wait for the device's queue, so reads should be rare. But a request to stop
# is noticed only at a read, and it must not wait for the next log.
_MAX_UPDATES_BETWEEN_READS = 10


class Timetable:
    """Compares a run's progress with its limits and its intervals, such as `validate_every`.

    `planned_updates` is None if only `max_minutes` limits the run.
    """

    def __init__(
        self,
        training: TrainingConfig,
        planned_updates: int | None,
        chip: Chip,
        train_step: TrainStep,
        stopwatch: Stopwatch,
        group: ProcessGroup,
    ) -> None:
        self._training = training
        self._planned_updates = planned_updates
        self._reads_every_update = not chip.queues_launches
        self._units = train_step.units
        self._schedule = train_step.schedule
        self._stopwatch = stopwatch
        self._progress = stopwatch.progress
        self._group = group

    def is_out_of_data(self) -> bool:
        """Return whether the run has reached `max_updates` or `max_epochs`."""
        return bool(self._progress.limits_reached(self._training).keys() - {"max_minutes"})

    def is_out_of_time(self) -> bool:
        """Return whether this rank's clock has reached `max_minutes`."""
        return "max_minutes" in self._progress.limits_reached(self._training)

    def is_report_due(self) -> bool:
        """Return whether the host must now read the result of the last update."""
        if self._reads_every_update or self.is_out_of_data():
            return True
        training = self._training
        lengths = (training.log_every, training.validate_every, training.checkpoint_every)
        periods = (*map(self._in_updates, lengths), _MAX_UPDATES_BETWEEN_READS)
        return any(self._progress.update % period == 0 for period in periods)

    def is_checkpoint_due(self, saved_at: int) -> bool:
        return self._is_due(self._training.checkpoint_every, saved_at)

    def is_validation_due(self) -> bool:
        return self._is_due(self._training.validate_every, self._progress.validated_at)

    def fit_schedule_to_minutes(self, skipped_updates: int) -> None:
        """Fit the learning-rate schedule to the time limit, if `max_minutes` is the only limit.

        The schedule then ends at the update at which the time limit is expected to be reached.
        """
        minutes, progress = self._training.max_minutes, self._progress
        if self._planned_updates is not None or not minutes:
            return
        pace = self._stopwatch.pace()
        seconds_per_update = pace.seconds_per_update if pace else progress.seconds / progress.update
        updates_left = max(60 * minutes - progress.elapsed, 0) / seconds_per_update
        # All ranks must use the same learning rate, so they all take the estimate of rank 0.
        updates_left = self._group.gather(updates_left)[0]
        self._schedule.set_length(progress.update - skipped_updates + updates_left)

    def _is_due(self, length: int | str, done_at: int) -> bool:
        period = self._in_updates(length)
        _, share_of_run = self._units.split(length)
        if self._planned_updates is None and share_of_run:
            # The period changes with the estimated length of the run, so multiples of it move.
            return self._progress.update - done_at >= period
        return self._progress.update // period > done_at // period

    def _in_updates(self, length: int | str) -> int:
        updates, share_of_run = self._units.split(length)
        return max(round(updates + share_of_run * self._schedule.run_length), 1)
