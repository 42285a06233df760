"""A model's weights from a run's checkpoints: one, or the mean of the last. No MindSpore."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from transformer.config.loading import load_run_config
from transformer.config.model import FinetuneConfig
from transformer.errors import UserError
from transformer.model.adapting import merge_trained
from transformer.model.folder import open_model
from transformer.training.checkpoints import DamagedCheckpoint
from transformer.training.run_folder import RunFolder


def average_checkpoints(run: RunFolder, last: int) -> tuple[Mapping[str, np.ndarray], list[int]]:
    """The weights, and the updates that they are the mean of."""
    updates = run.checkpoints.updates()
    if not 1 <= last <= len(updates):
        raise UserError(
            f"--last should be from 1 to {len(updates)}, the checkpoints that {run.path} has, not "
            f"{last}. training.keep_checkpoints says how many a run keeps."
        )
    finetune = load_run_config(run.config).finetune
    sums: dict[str, np.ndarray] = {}
    for update in updates[-last:]:
        try:
            trained = run.checkpoints.load(update).parts["model"]
        except DamagedCheckpoint as error:
            raise UserError(f"{error}. Restore it from a copy, or remove it.") from error
        # Adapters are merged first, since the mean of their products is no product of means.
        for name, weight in whole_weights(run, finetune, trained).items():
            sums[name] = sums.get(name, 0.0) + weight.astype(np.float64)
    mean = {name: (total / last).astype(np.float32) for name, total in sums.items()}
    return mean, updates[-last:]


def whole_weights(
    run: RunFolder, finetune: FinetuneConfig, trained: Mapping[str, np.ndarray]
) -> Mapping[str, np.ndarray]:
    """In fine-tuning, a checkpoint holds only what is trained."""
    if not finetune.model:
        return trained
    return merge_trained(open_model(run.start).read_weights(), trained, finetune.lora.scale)
