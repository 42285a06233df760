"""Tell a training cell what its network and its optimizer can do.

The public training cells accept any network and any optimizer. Our classes declare what they can
do, and every other class gets the defaults of this module.
"""

from __future__ import annotations

from mindspore import nn

from transformer.model.transformer import Transformer
from transformer.training.optimizers.optimizer import Optimizer, OptimizerTraits
from transformer.training.optimizers.split.divided_weights import divided_weights
from transformer.training.optimizers.split.rules import declares_elementwise
from transformer.training.step.loss import NetworkTraits, TransformerNetworkWithLoss
from transformer.utils.errors import UserError

_DEFAULT_TRAITS = NetworkTraits(
    tokens_per_update=4096, recomputes=False, uses_cpu_operators=False, dropout_states=()
)

# These optimizers of MindSpore update each value independently of all others.
_ELEMENTWISE_OPTIMIZERS = (
    nn.ASGD,
    nn.AdaMax,
    nn.Adadelta,
    nn.Adagrad,
    nn.Adam,
    nn.AdamWeightDecay,
    nn.FTRL,
    nn.LazyAdam,
    nn.Momentum,
    nn.ProximalAdagrad,
    nn.RMSProp,
    nn.Rprop,
    nn.SGD,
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


def check_optimizer_fits_slices(optimizer: nn.Optimizer, model: Transformer) -> None:
    """Raise a UserError if `optimizer` needs whole weights, and `model` has only slices of them."""
    if isinstance(optimizer, Optimizer):  # `build_optimizer` has checked its rules.
        return
    weights = model.named_weights()
    sliced = {id(weights[name]) for name in divided_weights(model)}
    if not any(id(weight) in sliced for weight in optimizer.parameters):
        return
    problem = (
        f"the optimizer {type(optimizer).__name__} cannot train a model that the parallel section "
        "splits"
    )
    if type(optimizer) not in _ELEMENTWISE_OPTIMIZERS and not declares_elementwise(optimizer):
        names = ", ".join(f"nn.{known.__name__}" for known in _ELEMENTWISE_OPTIMIZERS)
        raise UserError(
            f"{problem}, because each rank would give it only a slice of each weight. If it "
            "updates each value independently of all others, set `is_elementwise = True` in its "
            f"class. Otherwise, remove the parallel section or use one of {names}."
        )
    if any(getattr(optimizer, "grad_centralization_flags", ())):
        raise UserError(
            f"{problem}, because grad_centralization needs whole rows. Turn that option off, or "
            "remove the parallel section."
        )
    if getattr(optimizer, "use_parallel", False):
        raise UserError(
            f"{problem}, because enable_parallel_optimizer would copy one rank's slices to the "
            "others. Turn that option off. parallel.sharding divides the optimizer's state."
        )
