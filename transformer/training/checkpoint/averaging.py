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
    """Return the mean weights of the `last` newest checkpoints, and their update numbers.

    Each mean tensor is computed only when it is read.
    """
    updates = recent_checkpoints(run)
    if not 1 <= last <= len(updates):
        older = run.checkpoints.updates()[: -len(updates)]
        note = ""
        if older:
            note = (
                f" The older checkpoint of update {older[-1]} was kept only as the best model, "
                "and does not count."
            )
        raise UserError(
            f"--last should be from 1 to {len(updates)}, not {last}, because {run.path} has "
            f"{len(updates)} recent checkpoint(s).{note} training.keep_checkpoints sets how many "
            "checkpoints a run keeps."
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
    """Return the update numbers of the recent checkpoints.

    An older checkpoint that was kept only for its best validation score is left out.
    """
    updates = run.checkpoints.updates()
    for index in range(len(updates) - 1, 0, -1):
        with contextlib.suppress(DamagedCheckpoint):  # It is reported if it is to be averaged.
            if _is_kept_only_as_best(run, updates[index - 1], updates[index:]):
                return updates[index:]
    return updates


def _is_kept_only_as_best(run: RunFolder, update: int, later_updates: list[int]) -> bool:
    """Return whether `update` has the best checkpoint, and the next checkpoint was removed."""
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
    """Add the frozen weights to each set of `trained` weights, and return the complete sets."""
    if not finetune.model:
        return list(trained)
    start = open_model(run.start).read_weights()
    return [merge_finetuned_weights(start, weights, finetune.lora.scale) for weights in trained]
