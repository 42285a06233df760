"""Check the `parallel` section against the ranks and the model. This needs no device."""

from __future__ import annotations

import contextlib
import logging
from pathlib import Path

from transformer.config.paths import is_hub_name
from transformer.config.schema import Config
from transformer.config.sections.model import ModelConfig
from transformer.convert.huggingface.reading import read_hub_architecture
from transformer.convert.starting_model import open_starting_model
from transformer.runtime.rank_layout import check_tensor_divides_model, check_tensor_divides_ranks
from transformer.training.run_folder import RunFolder
from transformer.utils.errors import UserError

logger = logging.getLogger(__name__)


def check_layout(config: Config, ranks: int) -> None:
    """Raise a UserError unless `parallel.tensor` divides the ranks of the job and the model."""
    tensor = config.parallel.tensor
    check_tensor_divides_ranks(tensor, ranks)
    if tensor > 1 and (model := _model_to_train(config)):
        check_tensor_divides_model(tensor, model, "parallel.tensor")


def warn_of_idle_sharding(config: Config, ranks: int) -> None:
    """Warn if there are no ranks to shard over. It is no error, so one config suits any job."""
    if config.parallel.sharding != "none" and ranks == config.parallel.tensor:
        logger.warning(
            "parallel.sharding has no effect, because this job has only one data parallel rank. "
            "To shard the model, start at least %d ranks with `mindseq launch`.",
            2 * ranks,
        )


def _model_to_train(config: Config) -> ModelConfig | None:
    """Return the architecture, or None if this machine cannot open `finetune.model`.

    Only the first machine of a job needs that model, and its rank 0 reports why it does not open.
    """
    if not config.finetune.model:
        return config.model
    run = RunFolder(config.run_dir)
    with contextlib.suppress(UserError):
        if run.checkpoints.updates():  # A resume reads the run's own copy.
            return open_starting_model(config, run.start).card.spec
        if is_hub_name(config.finetune.model, Path.cwd()):
            return read_hub_architecture(config.finetune.model)
        return open_starting_model(config, config.finetune.model).card.spec
    return None
