"""Recover the LoRA matrices of a run's model from the checkpoints that the model was made of."""

from __future__ import annotations

import numpy as np

from transformer.config.loading import RUN_INDEX, load_run_config
from transformer.convert.huggingface.adapters.writing import TrainedAdapter
from transformer.model.saved_model import StoredModel, open_model
from transformer.training.checkpoint.folder import DamagedCheckpoint
from transformer.training.run_folder import RunFolder
from transformer.utils.errors import UserError
from transformer.utils.tensor_files import LazyTensors

_ADVICE = "To export the whole model, pass --format hf."


def read_trained_adapter(stored: StoredModel) -> TrainedAdapter:
    """Return the adapter that turns the starting model of a run into `stored`, the run's model."""
    run = RunFolder(stored.folder.resolve().parent)
    if not (run.path / RUN_INDEX).is_file() or not {"averaged", "validation"} & {
        *stored.description
    }:
        raise UserError(
            f"{stored.folder} is not the model of a run, so it has no separate adapter. Name the "
            f"folder of a LoRA run. {_ADVICE}"
        )
    finetune = load_run_config(run.config).finetune
    if not finetune.lora.rank:
        raise UserError(f"the run {run.path} did not set finetune.lora.rank. {_ADVICE}")
    try:
        if updates := stored.description.get("averaged"):
            trained = [run.checkpoints.load(update).parts["model"] for update in updates]
        else:
            parts = run.checkpoints.load(stored.description["validation"]["update"]).parts
            trained = [parts.get("average", parts["model"])]
    except DamagedCheckpoint as error:
        raise UserError(f"{error}, and only the checkpoints hold the adapter. {_ADVICE}") from error
    # The mean of several products of rank r is one product of their matrices side by side.
    matrices = {
        f"{layer}.weight": (
            np.concatenate([weights[f"{layer}.lora_a"] for weights in trained], axis=0),
            np.concatenate([weights[f"{layer}.lora_b"] for weights in trained], axis=1),
        )
        for layer in (name.removesuffix(".lora_a") for name in trained[0] if ".lora_a" in name)
    }
    scale = finetune.lora.scale / len(trained)
    start = open_model(run.start).read_weights()
    merged = stored.read_weights()
    for name, (lora_a, lora_b) in matrices.items():
        if not np.allclose(start[name] + scale * (lora_b @ lora_a), merged[name], 1e-2, 1e-4):
            raise UserError(f"the checkpoints of {run.path} do not give its model. {_ADVICE}")
    # Any further key, such as one that adds tokens, changes the starting model.
    is_start_unchanged = finetune.model_dump(exclude_defaults=True).keys() <= {
        "model",
        "freeze",
        "lora",
    }
    base_weights = LazyTensors(merged, lambda name: (start if name in matrices else merged)[name])
    return TrainedAdapter(
        matrices, scale, base_weights, finetune.model if is_start_unchanged else None
    )
