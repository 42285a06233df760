"""Tell a training cell what its network and its optimizer can do.

The public training cells accept any network and any optimizer. Our classes declare what they can
do, and every other class gets the defaults of this module.
"""

from __future__ import annotations

from mindspore import nn

from transformer.training.optimizers.optimizer import Optimizer, OptimizerTraits
from transformer.training.step.loss import NetworkTraits, TransformerNetworkWithLoss
from transformer.utils.errors import UserError

_DEFAULT_TRAITS = NetworkTraits(
    tokens_per_update=4096, recomputes=False, uses_cpu_operators=False, dropout_states=()
)


def network_traits(network: nn.Cell) -> NetworkTraits:
    """Return the `NetworkTraits` of `network`: what a training cell must know to update it.

    `network` may be a `TransformerNetworkWithLoss`, a user's cell that wraps one or more of them,
    or a user's cell that contains none.
    """
    declared = [
        cell.update_requirements()
        for _, cell in network.cells_and_names()
        if isinstance(cell, TransformerNetworkWithLoss)
    ]
    if not declared:
        return _DEFAULT_TRAITS
    if len(declared) > 1 and any(traits.layout for traits in declared):
        raise UserError(
            "the parallel section cannot split a network that holds several "
            "TransformerNetworkWithLoss cells. Remove that section, or train one of them."
        )
    return NetworkTraits(
        tokens_per_update=declared[0].tokens_per_update,
        recomputes=any(traits.recomputes for traits in declared),
        uses_cpu_operators=any(traits.uses_cpu_operators for traits in declared),
        dropout_states=tuple(state for traits in declared for state in traits.dropout_states),
        layout=declared[0].layout,
        split_model=declared[0].split_model,
    )


def optimizer_traits(optimizer: nn.Optimizer) -> OptimizerTraits:
    """Return the traits of our optimizer, or those of any other, which takes only gradients."""
    if isinstance(optimizer, Optimizer):
        return optimizer.traits()
    return OptimizerTraits(optimizer.parameters, accepts_factors=False, stacks=None)
