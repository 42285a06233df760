"""Warn about config keys that have no effect in training because of another key.

The schema accepts such keys, because `eval`, `export` and `average` must be able to read the config
of any run.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator

from pydantic import BaseModel

from transformer.config.lengths import parse_length
from transformer.config.schema import Config
from transformer.config.sections.evaluation import InContextConfig, TranslationTaskConfig
from transformer.config.sections.optimizers import AdamConfig
from transformer.utils.errors import UserError

logger = logging.getLogger(__name__)


def check_ignored_keys(config: Config) -> None:
    """Warn about each key that has no effect, and check the optimizer kernel."""
    check_optimizer_kernel(config)
    for key, reason in _ignored_keys(config):
        logger.warning("%s has no effect, because %s. Remove it.", key, reason)


def check_optimizer_kernel(config: Config) -> None:
    """Raise a UserError if `runtime.optimizer` is fused, but the optimizer has no fused kernel."""
    optimizer = config.training.optimizer
    if config.runtime.optimizer == "fused" and not isinstance(optimizer, AdamConfig):
        raise UserError(
            f"runtime.optimizer is fused, but {optimizer.name} has no fused step. Only Adam, AdamW "
            "and Muon have one. Set runtime.optimizer to auto."
        )


def _ignored_keys(config: Config) -> Iterator[tuple[str, str]]:
    """Yield each key that has no effect, together with the reason."""
    training = config.training
    optimizer = training.optimizer
    schedule = training.schedule
    profile = config.runtime.profile
    if training.clip.name == "none" and _is_changed(training.clip, "limit"):
        yield "training.clip.limit", "training.clip.name is none"
    changes_loss_scale = training.loss_scale.model_dump(exclude_defaults=True)
    if training.precision in ("fp32", "bf16") and changes_loss_scale:
        yield "training.loss_scale", f"training.precision is {training.precision}, and not fp16"
    decays = [optimizer.weight_decay, *(group.weight_decay for group in optimizer.groups)]
    if _is_changed(optimizer, "decay_by") and not any(decays):
        yield "training.optimizer.decay_by", "training.optimizer.weight_decay is 0"
    if _is_changed(schedule, "starts_at_zero") and not parse_length(schedule.warmup)[0]:
        yield "training.schedule.starts_at_zero", "training.schedule.warmup is 0"
    if config.data.clean.length_ratio is False and _is_changed(config.data.clean, "max_ratio"):
        yield "data.clean.max_ratio", "data.clean.length_ratio is false"
    if profile and training.max_updates and profile.first_update > training.max_updates:
        yield "runtime.profile", "its first_update is after training.max_updates"
    if config.evaluation.every and not config.evaluation.tasks:
        yield "evaluation.every", "evaluation.tasks is empty"
    for label, task in config.evaluation.tasks.items():
        prefix = f"evaluation.tasks.{label}."
        has_only_chrf = isinstance(task, TranslationTaskConfig) and set(task.metrics) == {"chrf"}
        if has_only_chrf and _is_changed(task, "bleu_tokenizer"):
            yield f"{prefix}bleu_tokenizer", "chrF is the only metric of that task"
        has_no_shots = isinstance(task, InContextConfig) and not any(task.shots)
        if has_no_shots and _is_changed(task, "fewshot_random_seed"):
            yield f"{prefix}fewshot_random_seed", "num_fewshot is 0"


def _is_changed(section: BaseModel, key: str) -> bool:
    """Return whether `key` has a value other than its default."""
    return bool(getattr(section, key) != type(section).model_fields[key].default)
