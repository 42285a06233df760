"""Keeping a run's `model/` equal to its best checkpoint, or to their mean. No MindSpore."""

from __future__ import annotations

import contextlib
import logging

from transformer.config.schema import Config
from transformer.data.prepared import PreparedData
from transformer.errors import UserError
from transformer.model.folder import open_model, save_model
from transformer.training.averaging import average_checkpoints, whole_weights
from transformer.training.checkpoints import DamagedCheckpoint
from transformer.training.resolving import model_card
from transformer.training.run_folder import RunFolder
from transformer.training.state import Progress, outranks

logger = logging.getLogger(__name__)


def publish_best_model(
    run: RunFolder, config: Config, data: PreparedData, progress: Progress
) -> None:
    """The checkpoint is written first, so this also mends a run that was killed in between."""
    if progress.best is None:
        return
    card = model_card(run, config, data)
    with contextlib.suppress(UserError, KeyError):
        stored = open_model(run.model)
        validation = stored.description["validation"]
        # A better one stays: its checkpoint was lost, so it is the only copy of those weights.
        is_same = validation == progress.best and stored.card.describe() == card.describe()
        if is_same or outranks(validation, progress.best):
            return
    try:
        parts = run.checkpoints.load(progress.best["update"]).parts
    except DamagedCheckpoint as error:
        logger.warning("%s, so %s stays as it is.", error, run.model)
        return
    weights = whole_weights(run, config.finetune, parts.get("average", parts["model"]))
    save_model(run.model, card, weights, validation=progress.best)


def publish_final_model(
    run: RunFolder, config: Config, data: PreparedData, progress: Progress, average_last: int | None
) -> None:
    """What a finished run leaves in `model/`. This also mends one that was killed at its end."""
    if not average_last:
        publish_best_model(run, config, data, progress)
        return
    updates = run.checkpoints.updates()[-average_last:]
    with contextlib.suppress(UserError):
        # Checkpoints may have been removed since, to save room.
        if set(updates) <= set(open_model(run.model).description.get("averaged", ())):
            return
    weights, _ = average_checkpoints(run, len(updates))
    save_model(run.model, model_card(run, config, data), weights, averaged=updates)
