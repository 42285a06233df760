"""Assign weights to the optimizer's parameter groups. This module does not import MindSpore."""

from __future__ import annotations

from transformer.config.sections.optimizers import OptimizerConfig, WeightGroup
from transformer.model.lora import matching
from transformer.utils.errors import UserError


def assign_groups(names: list[str], config: OptimizerConfig) -> dict[str, WeightGroup]:
    """Map each weight name to the first group that matches it. Unmatched names are left out."""
    group_by_name: dict[str, WeightGroup] = {}
    for index, group in enumerate(config.groups):
        key = f"training.optimizer.groups.{index}.match"
        members = [name for name in matching(names, group.match, key) if name not in group_by_name]
        if not members:
            raise UserError(
                f"{key} matches only weights that already belong to earlier groups. Move this "
                "group before those groups."
            )
        group_by_name.update(dict.fromkeys(members, group))
    return group_by_name
