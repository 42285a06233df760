"""The training loop. Every rank runs it and takes the same turns; only rank 0 writes."""

from __future__ import annotations

import contextlib
import logging
import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from transformer.config.schema import Config
from transformer.data.prepared import PreparedData
from transformer.distributed.group import ProcessGroup
from transformer.model.saved_model import open_model
from transformer.runtime import device
from transformer.runtime.backend import max_rows_per_batch
from transformer.training.batches import BatchSource, UpdateBatches
from transformer.training.callbacks.building import build_callbacks
from transformer.training.callbacks.run_view import Run
from transformer.training.checkpoint.best_model import (
    check_model_is_whole,
    publish_best_model,
    publish_final_model,
)
from transformer.training.checkpoint.folder import Checkpoint
from transformer.training.checkpoint.resume_checks import run_identity
from transformer.training.logging.metrics_writer import MetricsWriter
from transformer.training.logging.progress_bar import TrainingProgressBar
from transformer.training.resolved_config import model_card, resolved
from transformer.training.run_folder import RunFolder
from transformer.training.run_progress import RunProgress, has_finite_scores
from transformer.training.step.train_step import TrainStep
from transformer.training.step.update import UpdateReport
from transformer.training.stop_signal import StopSignal
from transformer.training.validation import Validator
from transformer.utils.errors import Interrupted, RunError, UserError

logger = logging.getLogger(__name__)

_UNKNOWN_LENGTH = 2**30
_NPU_READ_EVERY = 10  # a read drains the NPU's queue, but a stop must not wait for the next log


class _Divergence(RunError):
    """Training cannot go on, because the model gives only overflows."""


class CheckpointDiverged(Exception):
    """A resumed checkpoint gave only overflows. It has been set aside, so resume once more."""


def run_training(
    config: Config,
    run: RunFolder,
    group: ProcessGroup,
    update: int,
    started: float,
    may_go_back: bool,
) -> None:
    """Go on from the checkpoint of `update`, or from the start if that is 0."""
    job = TrainingJob(config, run, group, update, started)
    with StopSignal() as stop, job.watched():
        try:
            if signal_number := job.train(stop):
                raise Interrupted(
                    f"Stopped after update {job.progress.update}, which is saved. Run the same "
                    "command to go on.",
                    signal_number,
                )
            job.finish()
        except _Divergence:
            if may_go_back and job.set_aside_diverged_checkpoints():
                raise CheckpointDiverged from None
            raise


class TrainingJob:
    def __init__(
        self, config: Config, run: RunFolder, group: ProcessGroup, update: int, started: float
    ) -> None:
        self.chip = device.start_device(config.device, config.runtime.deterministic)
        if not self.chip.can_train:
            raise UserError(f"{self.chip.title} is for inference. Train with --device cpu.")
        self.run, self.group, self.data = run, group, PreparedData.open(run.data)
        self.identity = run_identity(config, self.data)
        self.config, self.training = resolved(config, self.data), config.training
        self.batches = BatchSource(
            self.config, self.data, group.rank, group.size, max_rows_per_batch(config)
        )
        self.planned_updates = self.batches.planned_updates()
        own = self.config.model_copy(deep=True)
        if own.finetune.model:  # the run's copy, which has its vocabulary, and which all ranks see
            own.finetune.model = str(run.start.absolute())
            own.tokenizer.vocab = own.tokenizer.codes = None
        self.trainer = TrainStep(
            own,
            self.batches.layout.micro_batches,
            self.planned_updates or _UNKNOWN_LENGTH,
            self.batches.units(),
        )
        if self.trainer.model.backend.dropout == "native":
            device.seed_native_dropout(config.seed, group.rank, update)
        self.validator = Validator(
            self.trainer,
            model_card(run, config, self.data),
            # Through rank 0, since the other machines need not have the corpus.
            group.run_on_leader(lambda: self.data.validation_examples(config.data)),
            group,
        )
        self.callbacks, self.journal = build_callbacks(self.config), MetricsWriter(run)
        self._resumed_at, self._has_moved_to_fp16 = update, False
        self._previous_checkpoint: int | None = None
        self.progress = self._restore(update) if update else RunProgress()
        self.progress.elapsed += time.monotonic() - started
        self._saved_at, self._is_prune_due = update, bool(update)
        self._profile = contextlib.ExitStack()
        self.view = Run(
            self.config, self.data, self.trainer, self.validator, self.progress, self.journal, group
        )
        self._has_finished = False
        group.run_on_leader(self._begin_writing)
        self.display = TrainingProgressBar(
            self.progress, self.planned_updates, self.training.max_minutes
        )
        self._ticked_at = time.monotonic()

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: self.journal.close(self._has_finished))
            stack.callback(self.journal.write_report)
            stack.callback(self.display.close)
            for callback in self.callbacks.values():
                callback.on_start(self.view)
                stack.callback(callback.on_end, self.view)
            yield

    def train(self, stop: StopSignal) -> int:
        """Train to the run's limit and return 0, or until a signal and return its number."""
        progress, training, cell = self.progress, self.training, self.trainer.cell
        updates = self.batches.updates_from(progress.cursor)
        report = cell.report()
        with contextlib.closing(updates), self._profile:
            while not progress.is_out_of_data(training):
                if not report.skips_in_a_row:  # or else it is put off: the weights may be bad
                    self._save_and_validate_when_due()
                if progress.stop_reason:
                    break
                is_late = "max_minutes" in progress.limits_reached(training)
                if stop.received or is_late or self.view.stop_reason:
                    cell.request_stop()
                self._update(next(updates))
                while not self._is_time_to_read():
                    self._update(next(updates))
                report = cell.report()
                self._tick()
                signal_number = (
                    max(self.group.gather(stop.received)) if report.stop_requested else 0
                )
                is_ended = report.stop_requested and not signal_number
                self._log(report, is_last=is_ended or progress.is_out_of_data(training))
                self._check_for_divergence(report)
                if self._is_prune_due and not report.skips_in_a_row:
                    self._prune()
                if signal_number:
                    self._save()
                if is_ended:
                    self._agree_on_stop()
                if report.stop_requested:
                    return signal_number
                self._fit_schedule_to_minutes(report)
        return 0

    def finish(self) -> None:
        progress, report = self.progress, self.trainer.cell.report()
        self.view.is_ending = True
        if report.skipped == progress.update:
            raise self._divergence(
                f"every update overflowed, down to a scale of {report.loss_scale:g}"
            )
        if not report.skips_in_a_row:
            self._save()
        if progress.validated_at != progress.update and not has_finite_scores(self._validate()):
            raise self._divergence("the model's output has overflowed")
        self._save_after_validation()
        self._prune()
        self.group.run_on_leader(self._end_writing)
        self._has_finished = True

    def set_aside_diverged_checkpoints(self) -> bool:
        """If no update could be applied to the resumed weights, rename their checkpoints."""
        last_applied = self.progress.update - self.trainer.cell.report().skips_in_a_row
        if not 0 < last_applied <= self._resumed_at or self._has_moved_to_fp16:
            return False

        def set_aside() -> bool:
            earlier = [update for update in self.run.checkpoints.updates() if update < last_applied]
            if not earlier and self.run.model.exists():  # A new start would replace that model.
                return False
            self.run.checkpoints.set_aside_after(last_applied - 1, ".diverged")
            logger.warning(
                "The weights in the checkpoint of update %d have diverged and give only overflows, "
                "so its file now ends in .diverged. Training goes back to %s.",
                self._resumed_at,
                f"the checkpoint of update {earlier[-1]}" if earlier else "the start",
            )
            return True

        return bool(self.group.run_on_leader(set_aside))

    def _restore(self, update: int) -> RunProgress:
        checkpoint = self.run.checkpoints.load(update)
        before, now = checkpoint.state["identity"]["config"], self.identity["config"]
        counters = dict(checkpoint.parts["cell"])
        # Only a run in fp16 stores a loss scale.
        is_fp16 = self.trainer.model.backend.precision == "fp16"
        self._has_moved_to_fp16 = is_fp16 and "loss_scale" not in counters
        if before["training.loss_scale.initial"] != now["training.loss_scale.initial"]:
            counters.pop("loss_scale", None)
        self.trainer.load_state_dict({**checkpoint.parts, "cell": counters})
        self._previous_checkpoint = checkpoint.state.get("previous_checkpoint")
        logger.info("Resuming after update %d.", update)
        if self.planned_updates is None:  # until the pace is known again
            self.trainer.schedule.set_length(checkpoint.state["run_length"])
        for key, state in checkpoint.state["callbacks"].items():
            if key in self.callbacks:
                self.callbacks[key].load_state_dict(state)
        return RunProgress.from_state_dict({**checkpoint.state["progress"], "stop_reason": None})

    def _tell(self, hook: str, *arguments: Any) -> None:
        for callback in self.callbacks.values():
            getattr(callback, hook)(self.view, *arguments)

    def _agree_on_stop(self) -> None:
        reasons = self.group.gather(self.view.stop_reason) if self.callbacks else []
        if reason := next(filter(None, reasons), None):
            self.progress.stop_reason = reason
            logger.info("Stopping after update %d: %s.", self.progress.update, reason)

    def _begin_writing(self) -> None:
        self.run.mark(finished=False)
        self.run.write_config(self.config)
        self.journal.open(self.config, self.progress)
        layout, backend = self.batches.layout, self.trainer.model.backend
        weights = sum(weight.size for weight in self.trainer.model.trainable_weights().values())
        logger.info(
            "Training %s weights on %s in %s. An update is %d rows of %d tokens: %d rank(s) x %d "
            "micro-batch(es) x %d rows. The first one waits for the compile.",
            f"{weights:,}",
            self.chip.title,
            backend.precision + " with products in bf16" * backend.has_bf16_products,
            layout.rows,
            self.batches.row_length,
            layout.ranks,
            layout.micro_batches,
            layout.rows_per_batch,
        )

    def _end_writing(self) -> None:
        publish_final_model(
            self.run, self.config, self.data, self.progress, self.training.average_last
        )
        check_model_is_whole(self.run)
        self.run.mark(finished=True)
        description = open_model(self.run.model).description
        if updates := description.get("averaged"):
            what = f"The mean of {len(updates)} checkpoints from update {updates[0]} on"
        else:
            best = description["validation"]
            what = f"The best model, of update {best['update']} with {_describe_validation(best)},"
        logger.info(
            "Finished after %d updates and %s target tokens. %s is in %s",
            self.progress.update,
            f"{self.progress.tokens:,}",
            what,
            self.run.model,
        )

    def _update(self, batches: UpdateBatches) -> None:
        progress, window = self.progress, self.config.runtime.profile
        progress.update += 1
        if window and progress.update == window.first_update and self.group.is_leader:
            self._profile.enter_context(device.profiling(self.run.path / "profile"))
        self.trainer.update(batches.micro_batches)
        if window and progress.update == window.first_update + window.updates - 1:
            self._profile.close()
        progress.tokens += batches.tokens
        progress.cursor = batches.cursor
        self._tell("on_update")

    def _period(self, length: int | str) -> int:
        return max(round(self.view.updates_in(length)), 1)

    def _is_time_to_read(self) -> bool:
        training = self.training
        if not self.chip.queues_launches or self.progress.is_out_of_data(training):
            return True
        lengths = (training.log_every, training.validate_every, training.checkpoint_every)
        periods = (*map(self._period, lengths), _NPU_READ_EVERY)
        return any(self.progress.update % period == 0 for period in periods)

    def _tick(self, is_training: bool = True) -> None:
        now = time.monotonic()
        self.progress.elapsed += now - self._ticked_at
        self.progress.seconds += now - self._ticked_at if is_training else 0.0
        self._ticked_at = now

    def _log(self, report: UpdateReport, is_last: bool) -> None:
        progress, row = self.progress, None
        if is_last or progress.update % self.training.log_every == 0:
            row = {
                "update": progress.update,
                "epoch": progress.cursor.epoch,
                "loss": report.loss,
                "learning_rate": self.trainer.learning_rate(),
                "grad_norm": report.grad_norm,
                "loss_scale": report.loss_scale,
                "micro_batches": self.batches.layout.micro_batches,
                "tokens": progress.tokens,
                "seconds": round(progress.seconds, 3),
                "skipped": report.skipped,
            }
            if (memory := device.peak_memory_megabytes()) is not None:
                row["device_memory_mb"] = round(memory)
            self._tell("on_log", row)
            self.journal.add_row(row)
        self.display.show(report.loss, row)

    def _check_for_divergence(self, report: UpdateReport) -> None:
        # While the scale can still fall, an overflow is only the search for the right one.
        if report.skips_in_a_row >= self.training.max_skips_in_a_row and report.loss_scale <= 1:
            what = "gradients" if math.isfinite(report.loss) else "loss"
            raise self._divergence(
                f"the {what} overflowed in the last {report.skips_in_a_row} update(s), down to a "
                f"loss scale of {report.loss_scale:g}"
            )

    def _divergence(self, cause: str) -> RunError:
        kept = "No checkpoint was written."
        if self._saved_at:
            kept = (
                f"The checkpoints up to update {self._saved_at} are kept, and a resume takes the "
                "last one that works."
            )
        return _Divergence(
            f"training stopped at update {self.progress.update}: {cause}. {kept} Lower "
            "training.optimizer.learning_rate, lengthen the warm-up, or leave fp16."
        )

    def _save_and_validate_when_due(self) -> None:
        progress = self.progress

        def is_due(length: int | str, done_at: int) -> bool:
            period = self._period(length)
            if self.planned_updates is None and self.trainer.units.split(length)[1]:
                return progress.update - done_at >= period  # a share of a length that moves
            return progress.update // period > done_at // period

        if is_due(self.training.checkpoint_every, self._saved_at):
            self._save()  # first, so that a failure in validation loses nothing
        if is_due(self.training.validate_every, progress.validated_at):
            row = self._validate()
            if row is progress.best or self._saved_at == progress.update:
                self._save_after_validation()

    def _validate(self) -> dict[str, Any]:
        self._tick()
        row = self.validator.validate(self.progress.update)
        is_best = self.progress.record_validation(row)
        if has_finite_scores(row):
            logger.info(
                "update %d, %s%s", row["update"], _describe_validation(row), ", the best" * is_best
            )
        self._tick(is_training=False)
        extended = dict(row)
        self._tell("on_validation", extended)
        self.journal.add_row(extended)
        self.journal.add_samples(self.progress.update, "validation", *self.validator.samples)
        if not self.view.is_ending:
            self._agree_on_stop()
            self.journal.write_report()
        self._tick(is_training=False)
        return row

    def _save(self) -> None:
        update = self.progress.update
        if self._saved_at == update:
            return

        self._previous_checkpoint = self._saved_at

        def write() -> None:
            parts = self.trainer.state_dict()
            if not all(np.isfinite(weight).all() for weight in parts["model"].values()):
                raise RunError(str(self._divergence("the weights are no longer finite")))
            self._tell("on_checkpoint")  # This comes first, so that a resume leaves no gap.
            self.run.checkpoints.save(update, Checkpoint(parts, self._state()))

        self.group.run_on_leader(write)
        self._saved_at, self._is_prune_due = update, True

    def _save_after_validation(self) -> None:
        """Store the validation's outcome. The tensors of one update are written only once."""
        update, best = self.progress.update, self.progress.best
        if self._saved_at == update:
            self.group.run_on_leader(lambda: self.run.checkpoints.amend(update, self._state()))
        else:
            self._save()
        if best and best["update"] == update:
            self.group.run_on_leader(
                lambda: publish_best_model(self.run, self.config, self.data, self.progress)
            )

    def _state(self) -> dict[str, Any]:
        return {
            "progress": self.progress.state_dict(),
            "identity": self.identity,
            "callbacks": {key: callback.state_dict() for key, callback in self.callbacks.items()},
            "run_length": self.trainer.schedule.run_length,
            "previous_checkpoint": self._previous_checkpoint,
        }

    def _prune(self) -> None:
        """Old checkpoints go only once the newest is known to work, as a resume may need them."""
        best = self.progress.best["update"] if self.progress.best else None
        kept = max(self.training.keep_checkpoints, self.training.average_last or 0)
        self.group.run_on_leader(lambda: self.run.checkpoints.prune(kept, best))
        self._is_prune_due = False

    def _fit_schedule_to_minutes(self, report: UpdateReport) -> None:
        """With no other limit, the schedule ends where the minutes are expected to."""
        schedule, minutes = self.trainer.schedule, self.training.max_minutes
        if self.planned_updates is None and minutes:
            each = self.display.seconds_per_update()
            each = each or self.progress.seconds / self.progress.update
            left = max(60 * minutes - self.progress.elapsed, 0) / each
            # Rank 0's clock counts, since all ranks must use one rate.
            schedule.set_length(self.progress.update - report.skipped + self.group.gather(left)[0])


def _describe_validation(row: dict[str, Any]) -> str:
    loss = math.nan if row["valid_loss"] is None else row["valid_loss"]
    return f"validation loss {loss:.3f}" + (
        "" if row["bleu"] is None else f", BLEU {row['bleu']:.1f}"
    )
