"""Keeping a run's `model/` equal to its best checkpoint. No MindSpore."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping

import numpy as np

from transformer.config.model import FinetuneConfig
from transformer.config.schema import Config
from transformer.data.prepared import PreparedData
from transformer.errors import UserError
from transformer.model.adapting import merge_trained
from transformer.model.folder import ModelCard, open_model, save_model
from transformer.model.spec import ModelSpec
from transformer.training.checkpoints import DamagedCheckpoint
from transformer.training.run_folder import RunFolder
from transformer.training.state import Progress, outranks

logger = logging.getLogger(__name__)


def resolved(config: Config, data: PreparedData) -> Config:
    """`config` with the values that the data decides."""
    config = config.model_copy(deep=True)
    config.tokenizer.vocab_size = data.tokenizers.target.vocab_size
    if not config.tokenizer.joint:
        config.tokenizer.source_vocab_size = data.tokenizers.source.vocab_size
    config.data.row_length = row_length = data.row_length
    training = config.training
    if pairs := training.pairs_per_batch or training.pairs_per_update:
        # In whole rows a batch, so that an update is a whole number of batches.
        mean = max(float(side.mean()) for side in data.packed_lengths())
        tokens = max(round(pairs * mean / row_length), 1) * row_length
        if training.pairs_per_batch:
            training.tokens_per_batch = tokens
        if training.pairs_per_update:
            training.tokens_per_update = tokens * training.pairs_per_update // pairs
        training.pairs_per_batch = training.pairs_per_update = None
    return config


def model_card(run: RunFolder, config: Config, data: PreparedData) -> ModelCard:
    start_tags = open_model(run.start).card.tags if config.finetune.model else ()
    spec = ModelSpec.from_config(resolved(config, data))
    return ModelCard(
        spec,
        data.tokenizers,
        config.decoding,
        config.data.target_language,
        tuple(sorted({*config.data.tags, *start_tags})),
        config.data.bleu_tokenizer,
    )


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


def whole_weights(
    run: RunFolder, finetune: FinetuneConfig, trained: Mapping[str, np.ndarray]
) -> Mapping[str, np.ndarray]:
    """In fine-tuning, a checkpoint holds only what is trained."""
    if not finetune.model:
        return trained
    return merge_trained(open_model(run.start).read_weights(), trained, finetune.lora.scale)
