"""Choose the rules for a model that the ranks divide, and refuse those that would be wrong."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

from mindspore import Parameter

from transformer.model.transformer import Transformer
from transformer.training.optimizers.adafactor import Adafactor
from transformer.training.optimizers.lion import AdaptiveRateLion, ClipLion, Lion8Bit
from transformer.training.optimizers.split.adafactor import SplitAdafactor
from transformer.training.optimizers.split.divided_weights import DividedWeight, SumOverSlices
from transformer.training.optimizers.split.lion import SplitLion8Bit, has_whole_blocks
from transformer.training.optimizers.update_rule import UpdateRule
from transformer.utils.errors import UserError

Weights = dict[str, Parameter]


def rules_for_slices(
    rule_class: Any, model: Transformer, config: Any, divided: Mapping[str, DividedWeight]
) -> list[UpdateRule]:
    """Return rules that update this rank's slices as `rule_class` would update the whole weights.

    Classes are compared exactly, because a subclass may compute anything.
    """
    weights = model.trainable_weights()
    if rule_class in (ClipLion, AdaptiveRateLion):
        slices = [model.weight_slice(name) for name in weights]
        return [rule_class(weights, config, SumOverSlices(slices))]
    if rule_class is Adafactor:
        return rules_for_two_sets(
            weights,
            divided,
            lambda whole: Adafactor(whole, config),
            lambda sliced: SplitAdafactor(sliced, config, divided),
        )
    if rule_class is Lion8Bit:
        return rules_for_two_sets(
            weights,
            [name for name, weight in divided.items() if not has_whole_blocks(weight)],
            lambda aligned: Lion8Bit(aligned, config),
            lambda unaligned: SplitLion8Bit(unaligned, config, divided),
        )
    rule = rule_class(weights, config)
    _check_elementwise(rule, config.name, divided)
    return [rule]


def rules_for_two_sets(
    weights: Weights,
    split_names: Collection[str],
    plain_rule: Callable[[Weights], UpdateRule],
    split_rule: Callable[[Weights], UpdateRule],
) -> list[UpdateRule]:
    """Build `split_rule` for the weights in `split_names`, and `plain_rule` for the others."""
    plain = {name: weight for name, weight in weights.items() if name not in split_names}
    split = {name: weight for name, weight in weights.items() if name in split_names}
    return [build(part) for build, part in ((plain_rule, plain), (split_rule, split)) if part]


def declares_elementwise(optimizer: object) -> bool:
    """Return whether the object's own class sets `is_elementwise`. A base class does not count."""
    return vars(type(optimizer)).get("is_elementwise") is True


def _check_elementwise(rule: UpdateRule, name: str, divided: Mapping[str, DividedWeight]) -> None:
    title = f"the optimizer {name} (class {type(rule).__name__})"
    if not declares_elementwise(rule):
        raise UserError(
            f"{title} cannot train a model that the parallel section splits, because each rank "
            "would give it only a slice of each weight. If it updates each value independently of "
            "all others, set `is_elementwise = True` in that class. Otherwise, choose another "
            "optimizer or remove the parallel section."
        )
    shapes = {name: weight.shape for name, weight in zip(rule.names, rule.weights)}
    owners = rule.state_owners()
    for state_name, state in rule.named_state().items():
        owner = owners.get(state_name)
        is_whole = state.size == 1 or (owner is not None and owner not in divided)
        if not is_whole and (owner is None or state.shape != shapes[owner]):
            raise UserError(
                f"{title} has the state {state_name}, which is not shaped like its weight, so a "
                "checkpoint cannot join the ranks' slices of it. Create the state with "
                "`new_state(prefix)` and no other shape, or remove the parallel section."
            )
