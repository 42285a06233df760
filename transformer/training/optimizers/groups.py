"""Which of the optimizer's groups each weight is in. No MindSpore."""

from __future__ import annotations

from transformer.config.sections.optimizers import OptimizerConfig, WeightGroup
from transformer.model.lora import matching
from transformer.utils.errors import UserError


def groups_of(names: list[str], config: OptimizerConfig) -> dict[str, WeightGroup]:
    """For the weights that are in one."""
    found: dict[str, WeightGroup] = {}
    for at, group in enumerate(config.groups):
        key = f"training.optimizer.groups.{at}.match"
        own = [name for name in matching(names, group.match, key) if name not in found]
        if not own:
            raise UserError(f"{key}: all its weights are in earlier groups. Put it before them.")
        found.update(dict.fromkeys(own, group))
    return found
