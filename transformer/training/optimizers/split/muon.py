"""Muon for matrices that the ranks divide."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping

import mindspore as ms
from mindspore import Parameter, Tensor, nn, ops

from transformer.config.sections.optimizers import MuonConfig
from transformer.kernels.basic_ops import reshape
from transformer.runtime.backend import widest_matmul_dtype
from transformer.training.optimizers.muon import adam_scale, orthogonalise
from transformer.training.optimizers.split.divided_weights import DividedWeight, SliceExchange
from transformer.training.optimizers.update_rule import UpdateRule
from transformer.training.step.clipping import Gradients


class _Round(nn.Cell):
    """Orthogonalises `count` matrices that are divided alike, each on another rank of the group."""

    def __init__(
        self, weight: DividedWeight, block_rows: tuple[int, ...], count: int, iterations: int
    ) -> None:
        super().__init__()
        self.exchange = SliceExchange(weight)
        self.blocks = tuple(zip(itertools.accumulate(block_rows, initial=0), block_rows))
        self.iterations = iterations
        self.matmul_dtype = widest_matmul_dtype()
        # A rank with no matrix of its own repeats another rank's work, and its result is not used.
        position = weight.group.position
        self.own_place = position % count
        self.is_owner = tuple(
            Tensor(float(place == position), ms.float32) for place in range(count)
        )

    def construct(self, momenta: Gradients) -> Gradients:
        """Return this rank's slice of the direction for each of its slices `momenta`."""
        # The collectives run one after another, so that only a few whole matrices exist at once.
        gathered: Gradients = ()
        for place in range(len(momenta)):
            momentum = ops.depend(momenta[place], gathered[-1]) if place else momenta[place]
            gathered += (self.exchange.gather(momentum),)
        direction = self._orthogonalise_blocks(ops.depend(gathered[self.own_place], gathered[-1]))
        slices: Gradients = ()
        for place in range(len(momenta)):
            ready = ops.depend(direction, slices[-1]) if place else direction
            slices += (self.exchange.reduce_scatter(ready * self.is_owner[place]),)
        return slices

    def _orthogonalise_blocks(self, matrix: Tensor) -> Tensor:
        columns = matrix.shape[1]
        results: Gradients = ()
        for first_row, rows in self.blocks:
            block = reshape(ops.slice(matrix, (first_row, 0), (rows, columns)), (1, rows, columns))
            block = orthogonalise(block, self.iterations, self.matmul_dtype)
            results += (reshape(block * adam_scale((rows, columns)), (rows, columns)),)
        return results[0] if len(results) == 1 else ops.concat(results)


class SplitMuon(UpdateRule):
    """Computes the step of `Muon`, while each rank keeps only its slice of the momentum.

    The matrices are processed in rounds. In a round, each rank gathers and orthogonalises one whole
    matrix, and then sends every other rank its slice of the result.
    """

    def __init__(
        self,
        weights: dict[str, Parameter],
        config: MuonConfig,
        block_rows: Mapping[str, tuple[int, ...]],
        divided: Mapping[str, DividedWeight],
    ) -> None:
        super().__init__(weights, config)
        self.momentum = config.momentum
        self.velocities = self.new_state("velocity")
        alike = defaultdict(list)
        for index, name in enumerate(self.names):
            alike[divided[name], block_rows[name]].append(index)
        rounds = []
        members = []
        for (weight, rows), indices in alike.items():
            for first in range(0, len(indices), weight.group.size):
                members.append(tuple(indices[first : first + weight.group.size]))
                rounds.append(_Round(weight, rows, len(members[-1]), config.newton_schulz_steps))
        self.rounds = nn.CellList(rounds, auto_prefix=False)
        self.members = tuple(members)  # the indices of the weights of each round

    def construct(
        self, gradients: Gradients, factors: Tensor, rates: Tensor, decays: Tensor, count: Tensor
    ) -> Tensor:
        weight_factors = self._graph_ops.unstack(factors)
        weight_rates = self._graph_ops.unstack(rates)
        decay_factors = self._graph_ops.unstack(1.0 - rates * decays)
        previous = count
        for number, members in enumerate(self.members):
            momenta: Gradients = ()
            for index in members:
                gradient = gradients[index] * ops.depend(weight_factors[index], previous)
                velocity = self.velocities[index] * self.momentum + gradient
                self._graph_ops.assign(self.velocities[index], velocity)
                momenta += (velocity * self.momentum + gradient,)
            directions = self.rounds[number](momenta)
            for place, index in enumerate(members):
                step = directions[place] * weight_rates[index]
                previous = self.weights[index] * decay_factors[index] - step
                self._graph_ops.assign(self.weights[index], previous)
        return count
