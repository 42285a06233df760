"""Turn the result of an update into a row of metrics, and show it on the progress bar."""

from __future__ import annotations

from typing import Any

from transformer.runtime.device import peak_memory_megabytes
from transformer.training.callbacks.dispatcher import CallbackDispatcher
from transformer.training.logging.metrics_writer import MetricsWriter
from transformer.training.logging.progress_bar import TrainingProgressBar
from transformer.training.run_progress import RunProgress
from transformer.training.step.train_step import TrainStep
from transformer.training.step.update import UpdateReport


class UpdateLogger:
    """Writes a row every `log_every` updates, and a row for the last update of the run."""

    def __init__(
        self,
        log_every: int,
        micro_batches: int,
        train_step: TrainStep,
        progress: RunProgress,
        callbacks: CallbackDispatcher,
        metrics: MetricsWriter,
        progress_bar: TrainingProgressBar,
    ) -> None:
        self._log_every = log_every
        self._micro_batches = micro_batches
        self._train_step = train_step
        self._progress = progress
        self._callbacks = callbacks
        self._metrics = metrics
        self._progress_bar = progress_bar

    def log(self, report: UpdateReport, is_last: bool) -> None:
        row = None
        if is_last or self._progress.update % self._log_every == 0:
            row = self._make_row(report)
            self._callbacks.call("on_log", row)
            self._metrics.add_row(row)
        self._progress_bar.show(report.loss, row)

    def _make_row(self, report: UpdateReport) -> dict[str, Any]:
        progress = self._progress
        row = {
            "update": progress.update,
            "epoch": progress.cursor.epoch,
            "loss": report.loss,
            "learning_rate": self._train_step.learning_rate(),
            "grad_norm": report.grad_norm,
            "loss_scale": report.loss_scale,
            "micro_batches": self._micro_batches,
            "tokens": progress.tokens,
            "seconds": round(progress.seconds, 3),
            "skipped": report.skipped,
        }
        if (megabytes := peak_memory_megabytes()) is not None:
            row["device_memory_mb"] = round(megabytes)
        return row
