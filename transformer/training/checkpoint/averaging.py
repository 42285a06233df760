"""Make a model's weights from a run's checkpoints, by averaging them or by taking one."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

import numpy as np

from transformer.config.loading import load_run_config
from transformer.config.sections.model import FinetuneConfig
from transformer.model.lora import merge_finetuned_weights
from transformer.model.saved_model import open_model
from transformer.training.checkpoint.folder import DamagedCheckpoint
from transformer.training.run_folder import RunFolder
from transformer.utils.errors import UserError
from transformer.utils.tensor_files import LazyTensors


def average_checkpoints(run: RunFolder, last: int) -> tuple[Mapping[str, np.ndarray], list[int]]:
    """Return the mean weights, computed one at a time, and the updates that they cover."""
    updates = recent_checkpoints(run)
    if not 1 <= last <= len(updates):
        older = run.checkpoints.updates()[: -len(updates)]
        note = f" The older one, of update {older[-1]}, was kept only as the best." if older else ""
        raise UserError(
            f"--last should be from 1 to {len(updates)}, the recent checkpoints that {run.path} "
            f"has, not {last}.{note} training.keep_checkpoints says how many a run keeps."
        )
    try:
        trained = [run.checkpoints.load(update).parts["model"] for update in updates[-last:]]
    except DamagedCheckpoint as error:
        raise UserError(f"{error}. Restore it from a copy, or remove it.") from error
    # LoRA adapters are merged first: the mean of their products is not the product of their means.
    models = whole_weights(run, load_run_config(run.config).finetune, *trained)

    def mean(name: str) -> np.ndarray:
        total = models[0][name].astype(np.float64)
        for model in models[1:]:
            total += model[name]
        total /= last
        return total.astype(np.float32)

    return LazyTensors(models[0], mean), updates[-last:]


def recent_checkpoints(run: RunFolder) -> list[int]:
    """Return the updates that have a checkpoint, without an old one that was kept as the best."""
    updates = run.checkpoints.updates()
    for index in range(len(updates) - 1, 0, -1):
        with contextlib.suppress(DamagedCheckpoint):  # It is reported if it is to be averaged.
            if _is_kept_only_as_best(run, updates[index - 1], updates[index:]):
                return updates[index:]
    return updates


def _is_kept_only_as_best(run: RunFolder, update: int, later_updates: list[int]) -> bool:
    """Return whether this is a best checkpoint whose direct successor has been removed."""
    state = run.checkpoints.read_state(later_updates[0])
    if (state["progress"]["best"] or {}).get("update") != update:
        return False
    if state.get("previous_checkpoint") is not None:
        return bool(state["previous_checkpoint"] != update)
    # The first release did not record the previous checkpoint, so the run's settings must tell.
    settings = state["identity"]["config"]
    kept = max(settings["training.keep_checkpoints"], settings.get("training.average_last") or 0)
    period = settings["training.checkpoint_every"]
    is_adjacent = isinstance(period, int) and later_updates[0] - update <= period
    return len(later_updates) >= kept and not is_adjacent


def whole_weights(
    run: RunFolder, finetune: FinetuneConfig, *trained: Mapping[str, np.ndarray]
) -> list[Mapping[str, np.ndarray]]:
    """Return a whole model for each of `trained`, by adding the weights that were frozen."""
    if not finetune.model:
        return list(trained)
    start = open_model(run.start).read_weights()
    return [merge_finetuned_weights(start, weights, finetune.lora.scale) for weights in trained]
