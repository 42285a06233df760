"""The optimizer of a run, which combines a schedule, update rules and a moving average."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import mindspore as ms
from mindspore import Parameter, ParameterTuple, Tensor, nn

from transformer.config.registry import builder_of
from transformer.config.sections.optimizers import AdamConfig, MuonConfig, OptimizerConfig
from transformer.kernels.basic_ops import cast, reshape
from transformer.model.transformer import Transformer
from transformer.model.weight_slices import WeightSlice
from transformer.model.weight_table import WeightKind
from transformer.runtime.device import overwrite
from transformer.runtime.graph_ops import graph_ops
from transformer.training.optimizers.adam import Adam
from transformer.training.optimizers.groups import assign_groups
from transformer.training.optimizers.moving_average import MovingAverage
from transformer.training.optimizers.muon import Muon
from transformer.training.optimizers.split.divided_weights import divided_weights
from transformer.training.optimizers.split.muon import SplitMuon
from transformer.training.optimizers.split.rules import rules_for_slices, rules_for_two_sets
from transformer.training.optimizers.stacked_adam import StackedAdam
from transformer.training.optimizers.update_rule import UpdateRule
from transformer.training.optimizers.weight_copies import WeightCopies
from transformer.training.step.clipping import Gradients
from transformer.training.step.gradient_buffers import StackedGradients
from transformer.training.step.state_parameter import StackRow, state_parameter


class OptimizerTraits(NamedTuple):
    """What a training cell must know about the optimizer that it calls."""

    # The backward pass takes the gradients of these: the weights, or their copies.
    differentiated_weights: ParameterTuple
    # True if `optimizer(gradients, factors)` multiplies each gradient by its factor as it reads it.
    accepts_factors: bool
    # If this is set, the optimizer takes the stacks of this layout in place of single gradients.
    stacks: StackedGradients | None


class Optimizer(nn.Optimizer):
    """Update each weight with its update rule, its learning rate and its weight decay.

    The optimizer's weights are the weights of `rules`, in that order. `schedule` returns the
    current learning rate as a fraction of the peak rate.
    """

    def __init__(self, rules: list[UpdateRule], schedule: nn.Cell, config: OptimizerConfig) -> None:
        super().__init__(schedule, [weight for rule in rules for weight in rule.weights])
        self.rules = nn.CellList(rules, auto_prefix=False)
        self.names = [name for rule in rules for name in rule.names]
        self.has_average = False
        self.has_weight_copies = False
        self.takes_stacks = len(rules) == 1 and isinstance(rules[0], StackedAdam)
        self.graph_ops = graph_ops()
        self.ones = Tensor([1.0] * len(self.names), ms.float32)
        # These two scalars ignore the groups. They give the learning rate that the run logs.
        self.last_rate = state_parameter("last_rate", 0.0)
        self.peak = state_parameter("peak_rate", 0.0)
        # These three vectors have one entry for each weight.
        self.peaks = state_parameter("peaks", [0.0] * len(self.names))
        self.decays = state_parameter("decays", [0.0] * len(self.names))
        self.rates = state_parameter("rates", [0.0] * len(self.names))
        self._config = config
        self._groups = assign_groups(self.names, config)
        self.scale_rates(1.0, {})

    def add_moving_average(self, decay: float, kernel: str) -> None:
        """Add a moving average of the weights. Call this before the graph is compiled."""
        self.average = MovingAverage(dict(zip(self.names, self.parameters)), decay, kernel)
        self.has_average = True

    def add_weight_copies(self, model: Transformer) -> None:
        """Make `model` use half-precision copies of its weights. Each update refreshes them."""
        self.weight_copies = WeightCopies(model)
        self.has_weight_copies = True

    def refresh_weight_copies(self) -> None:
        """Call this after a weight has been changed outside the graph."""
        if self.has_weight_copies:
            self.weight_copies.refresh_from_host()

    def traits(self) -> OptimizerTraits:
        weights = self.parameters
        if self.has_weight_copies:
            weights = self.weight_copies.in_place_of(weights)
        return OptimizerTraits(weights, True, self.rules[0].stacks if self.takes_stacks else None)

    def scale_rates(self, global_factor: float, weight_factors: Mapping[str, float]) -> None:
        """Set the factors by which the configured learning rates are multiplied.

        `global_factor` applies to all weights, and `weight_factors` to the weights that it names.
        This method also works after the graph is compiled.
        """
        config = self._config
        peaks = []
        decays = []
        for name, weight in zip(self.names, self.parameters):
            peak = config.learning_rate
            decay = config.weight_decay if weight.ndim > 1 else 0.0
            group = self._groups.get(name)
            if group is not None and group.learning_rate is not None:
                peak = group.learning_rate
            if group is not None and group.weight_decay is not None:
                decay = group.weight_decay
            peak *= global_factor
            peaks.append(peak * weight_factors.get(name, 1.0))
            # The rules multiply the decay by the rate. Dividing by the peak leaves the schedule.
            decays.append(decay / peak if config.decay_by == "schedule" else decay)
        overwrite(self.peak, config.learning_rate * global_factor)
        overwrite(self.peaks, peaks)
        overwrite(self.decays, decays)

    def construct(self, gradients: Gradients, factors: Tensor | None = None) -> Tensor:
        """Apply one update. Each gradient is first multiplied by its entry in `factors`, if any.

        If `takes_stacks` is true, `gradients` holds the stacks of the layout in `traits`.
        """
        fraction_of_peak = self.get_lr()
        self.graph_ops.assign(self.last_rate, fraction_of_peak * self.peak)
        count = cast(reshape(self.global_step, ()), ms.float32) + 1
        rates = self.peaks * fraction_of_peak
        vectors = (self.ones if factors is None else factors, rates, self.decays * 1.0)
        self.graph_ops.assign(self.rates, rates)
        if self.takes_stacks:
            self.rules[0].step_stacks(gradients, *vectors, count)
        else:
            start = 0
            for rule in self.rules:
                size = len(rule.weights)
                rule_vectors = [self.graph_ops.narrow(vector, start, size) for vector in vectors]
                rule(gradients[start : start + size], *rule_vectors, count)
                start += size
        if self.has_weight_copies:
            self.weight_copies(count)
        if self.has_average:
            self.average()
        return self.graph_ops.increment(self.global_step, self.global_step_increase_tensor)

    def last_rates(self) -> dict[str, float]:
        """Return the learning rate of each weight in the last update that was not skipped."""
        return dict(zip(self.names, self.rates.asnumpy().tolist()))

    def named_state(self) -> dict[str, Parameter | StackRow]:
        """Return the optimizer's state, by the names that it has in a checkpoint."""
        state = {"applied_updates": self.global_step, "last_rate": self.last_rate}
        for rule in self.rules:
            state.update(rule.named_state())
        if self.has_average:
            state["average_age"] = self.average.age
        return state

    def state_slices(self, model: Transformer) -> dict[str, WeightSlice]:
        """Return this rank's slice of each tensor of `named_state` that the ranks divide.

        It is a slice of the tensor that a run on one rank stores under the same name. Every rank
        holds the whole of the other tensors.
        """
        weights = {name: weight.local for name, weight in divided_weights(model).items()}
        return {
            name: state_slice
            for rule in self.rules
            for name, state_slice in rule.state_slices(weights).items()
        }

    def named_averages(self) -> dict[str, Parameter]:
        """Return the moving average of each weight, or an empty dict if no average is kept."""
        return dict(zip(self.names, self.average.averages)) if self.has_average else {}


def build_optimizer(
    model: Transformer,
    schedule: Any,
    config: OptimizerConfig,
    kernel: str,
    bucket_megabytes: float = 64.0,
) -> Optimizer:
    """Return the optimizer that `config` describes, for the trainable weights of `model`.

    `kernel` is "fused", "stock" or "portable". It chooses the implementation of Adam and Muon.
    On an NPU, `StackedAdam` replaces the stock operator, with stacks of `bucket_megabytes`.
    """
    weights = model.trainable_weights()
    divided = divided_weights(model)
    rule_class = builder_of(config)
    rules: list[UpdateRule] = []
    if isinstance(config, MuonConfig):
        # Muon updates the matrices of the layers, and Adam updates all other weights.
        block_rows = _block_rows_of_layer_matrices(model)
        rules += rules_for_two_sets(
            {name: weights.pop(name) for name in block_rows},
            divided,
            lambda whole: Muon(whole, config, kernel, [block_rows[name] for name in whole]),
            lambda sliced: SplitMuon(sliced, config, block_rows, divided),
        )
        rule_class = Adam
    if weights and rule_class is Adam and kernel == "stock" and graph_ops().uses_aclnn:
        assert isinstance(config, AdamConfig)
        rules.append(StackedAdam(weights, config, bucket_megabytes))
    elif divided and rule_class is not Adam:
        rules += rules_for_slices(rule_class, model, config, divided)
    elif weights:
        kernel_arguments = (kernel,) if rule_class is Adam else ()
        rules.append(rule_class(weights, config, *kernel_arguments))
    return Optimizer(rules, schedule, config)


def _block_rows_of_layer_matrices(model: Transformer) -> dict[str, tuple[int, ...]]:
    """Map the name of each trainable matrix of a `Linear` to the row counts of its blocks.

    A matrix that stacks Q, K and V has three blocks. A LoRA matrix is always one block.
    """
    kinds = (WeightKind.LAYER_MATRIX, WeightKind.LORA_A, WeightKind.LORA_B)
    table = model.weight_table
    return {
        name: table[name].blocks if table[name].kind is kinds[0] else table[name].shape[:1]
        for name in model.trainable_weights()
        if table[name].kind in kinds
    }
