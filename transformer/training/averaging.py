"""The mean of a run's last checkpoints, as a model. No MindSpore."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

import numpy as np

from transformer.config.loading import load_run_config
from transformer.config.schema import Config
from transformer.data.prepared import PreparedData
from transformer.errors import UserError
from transformer.model.folder import open_model, save_model
from transformer.training.best_model import model_card, publish_best_model, whole_weights
from transformer.training.checkpoints import DamagedCheckpoint
from transformer.training.run_folder import RunFolder
from transformer.training.state import Progress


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


def publish_final_model(
    run: RunFolder, config: Config, data: PreparedData, progress: Progress
) -> None:
    """What a finished run leaves in `model/`. This also mends one that was killed at its end."""
    if not config.training.average_last:
        publish_best_model(run, config, data, progress)
        return
    updates = run.checkpoints.updates()[-config.training.average_last :]
    with contextlib.suppress(UserError):
        # Checkpoints may have been removed since, to save room.
        if set(updates) <= set(open_model(run.model).description.get("averaged", ())):
            return
    weights, _ = average_checkpoints(run, len(updates))
    save_model(run.model, model_card(run, config, data), weights, averaged=updates)
