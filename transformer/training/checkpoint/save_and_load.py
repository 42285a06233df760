"""Save the state of a running job as a checkpoint, and restore a job from a checkpoint."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from transformer.config.schema import Config
from transformer.data.prepared import PreparedData
from transformer.distributed.group import ProcessGroup
from transformer.runtime.device import current_chip
from transformer.training.callbacks.base import Callback
from transformer.training.callbacks.dispatcher import CallbackDispatcher
from transformer.training.checkpoint.best_model import publish_best_model
from transformer.training.checkpoint.folder import Checkpoint
from transformer.training.checkpoint.split_writer import SplitCheckpointWriter
from transformer.training.divergence import DivergenceGuard
from transformer.training.run_folder import RunFolder
from transformer.training.run_progress import ResumePoint, RunProgress
from transformer.training.step.train_step import TrainStep
from transformer.utils.errors import RunError

logger = logging.getLogger(__name__)

_INITIAL_SCALE_KEY = "training.loss_scale.initial"


class CheckpointSaver:
    """Writes checkpoints and the best model, and removes old checkpoints.

    Every rank must call each method, except for `cancel`. If the model is split, each rank writes
    its slices. Otherwise only rank 0 writes.
    """

    def __init__(
        self,
        config: Config,
        run: RunFolder,
        data: PreparedData,
        group: ProcessGroup,
        train_step: TrainStep,
        callbacks: CallbackDispatcher,
        divergence: DivergenceGuard,
        identity: dict[str, Any],
        resumed: ResumePoint,
    ) -> None:
        self._config = config
        self._run = run
        self._data = data
        self._group = group
        self._train_step = train_step
        self._callbacks = callbacks
        self._divergence = divergence
        self._identity = identity
        self._progress = resumed.progress
        self.saved_at = resumed.update  # The update of the newest checkpoint, finished or not.
        self._previous_checkpoint = resumed.previous_checkpoint
        self._needs_pruning = resumed.update > 0
        self._split_writer = SplitCheckpointWriter(run.checkpoints, group, current_chip().is_ascend)

    def save(self, in_background: bool = False) -> None:
        """Write a checkpoint of the current update, unless it already has one.

        With `in_background`, the checkpoint of a split model may not count until a later `finish`.
        """
        self.finish(wait=True)
        if self.saved_at == self._progress.update:
            return
        self._previous_checkpoint = self.saved_at
        if self._train_step.model.backend.layout.is_split:
            self._start_split_checkpoint(in_background)
            self.finish(wait=not in_background)
        else:
            self._group.run_on_leader(self._write_checkpoint)
            self._needs_pruning = True
        self.saved_at = self._progress.update

    def finish(self, wait: bool) -> None:
        """Make a checkpoint that was started in the background count, if it is written by now."""
        if self._split_writer.finish(wait):
            self._needs_pruning = True

    def cancel(self) -> None:
        """Stop this rank's write in the background, if there is one."""
        self._split_writer.cancel()

    def save_after_validation(self) -> None:
        """Store the outcome of a validation, and write `model/` if it was the best so far."""
        self.finish(wait=True)
        progress = self._progress
        if self.saved_at == progress.update:  # The tensors of one update are written only once.
            checkpoints = self._run.checkpoints
            self._group.run_on_leader(lambda: checkpoints.amend(progress.update, self._state()))
        else:
            self.save()
        if progress.best and progress.best["update"] == progress.update:
            self._group.run_on_leader(
                lambda: publish_best_model(self._run, self._config, self._data, progress)
            )

    def prune(self) -> None:
        """Remove old checkpoints. Call this only once the newest one is known to work."""
        if not self._needs_pruning:
            return
        training, best = self._config.training, self._progress.best
        keep = max(training.keep_checkpoints, training.average_last or 0)
        best_update = best["update"] if best else None
        self._group.run_on_leader(lambda: self._run.checkpoints.prune(keep, best_update))
        self._needs_pruning = False

    def _write_checkpoint(self) -> None:
        self._prepare_checkpoint(self._has_finite_weights())
        checkpoint = Checkpoint(self._train_step.state_dict(), self._state())
        self._run.checkpoints.save(self._progress.update, checkpoint)

    def _start_split_checkpoint(self, in_background: bool) -> None:
        has_finite_weights = all(self._group.gather(self._has_finite_weights()))
        self._group.run_on_leader(lambda: self._prepare_checkpoint(has_finite_weights))
        state = self._state() if self._group.is_leader else {}
        self._split_writer.start(
            self._progress.update,
            Checkpoint(self._train_step.state_dict(), state),
            self._train_step.state_slices(),
            in_background,
        )

    def _has_finite_weights(self) -> bool:
        weights = self._train_step.state_dict()["model"]
        return all(np.isfinite(weight).all() for weight in weights.values())

    def _prepare_checkpoint(self, has_finite_weights: bool) -> None:
        if not has_finite_weights:
            raise RunError(self._divergence.describe("the weights are no longer finite"))
        # Callbacks write their files first, so that a resume after a crash misses none of them.
        self._callbacks.call("on_checkpoint")

    def _state(self) -> dict[str, Any]:
        return {
            "progress": self._progress.state_dict(),
            "identity": self._identity,
            "callbacks": self._callbacks.state_dict(),
            "run_length": self._train_step.schedule.run_length,
            "previous_checkpoint": self._previous_checkpoint,
        }


def restore_checkpoint(
    run: RunFolder,
    update: int,
    identity: dict[str, Any],
    train_step: TrainStep,
    callbacks: Mapping[str, Callback],
    planned_updates: int | None,
) -> ResumePoint:
    """Load the checkpoint of `update` into `train_step` and `callbacks`. Update 0 is a new run."""
    if not update:
        return ResumePoint()
    # Rank 0 verified the checkpoint when it chose it, so each rank reads only what it keeps.
    checkpoint = run.checkpoints.load(update, verify=False)
    state, counters = checkpoint.state, dict(checkpoint.parts["cell"])
    was_fp16 = "loss_scale" in counters  # Only a run in fp16 stores a loss scale.
    if state["identity"]["config"][_INITIAL_SCALE_KEY] != identity["config"][_INITIAL_SCALE_KEY]:
        counters.pop("loss_scale", None)  # The user has asked for another scale.
    train_step.load_state_dict({**checkpoint.parts, "cell": counters})
    logger.info("Resuming after update %d.", update)
    if planned_updates is None:  # The stored estimate holds until the speed is measured again.
        train_step.schedule.set_length(state["run_length"])
    for label, callback_state in state["callbacks"].items():
        if label in callbacks:
            callbacks[label].load_state_dict(callback_state)
    return ResumePoint(
        RunProgress.from_state_dict({**state["progress"], "stop_reason": None}),
        update,
        state.get("previous_checkpoint"),
        has_same_config=state["identity"]["config"] == identity["config"],
        has_changed_to_fp16=train_step.model.backend.precision == "fp16" and not was_fp16,
    )
