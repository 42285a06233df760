"""The two graphs of a step export, in which one tensor holds the keys and values of all layers.

MindSpore Lite refuses a graph whose inputs have more than 128 axes in total. With separate keys and
values, every decoder layer would add 16 axes.

The tensors are joined on the axis of the heads, in the order: the keys of layer 0, its values, the
keys of layer 1, and so on. The result has four axes, like the tensors that attention uses, so no
operator of an NPU has to accept a higher rank.
"""

from __future__ import annotations

from mindspore import Tensor, nn, ops

from transformer.decoding.graphs import EncoderGraph, StepGraph
from transformer.model.transformer import Transformer

_HEADS_AXIS = 1


class StackedEncoderGraph(nn.Cell):
    """Runs `EncoderGraph`, and joins its outputs to [sentences, 2 * layers * heads, length, D]."""

    def __init__(self, model: Transformer) -> None:
        super().__init__(auto_prefix=False)
        self.encoder = EncoderGraph(model)

    def construct(self, source_ids: Tensor, source_mask: Tensor) -> tuple[Tensor]:
        return (ops.concat(self.encoder(source_ids, source_mask), _HEADS_AXIS),)


class StackedStepGraph(nn.Cell):
    """Runs `StepGraph` on the stacked memory, if the model has an encoder, and the stacked cache.

    The outputs are the log-probabilities, the new stacked cache and the log-sum-exp of the logits.
    """

    def __init__(self, model: Transformer) -> None:
        super().__init__(auto_prefix=False)
        self.step = StepGraph(model)
        self.unstack = ops.Split(_HEADS_AXIS, 2 * model.spec.decoder_layers)

    def construct(
        self,
        tokens: Tensor,
        parents: Tensor,
        position: Tensor,
        source_mask: Tensor,
        *stacks: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        tensors: tuple[Tensor, ...] = ()
        for stack in stacks:
            tensors += self.unstack(stack)
        outputs = self.step(tokens, parents, position, source_mask, *tensors)
        return outputs[0], ops.concat(outputs[1:-1], _HEADS_AXIS), outputs[-1]


def step_graph_cells(model: Transformer) -> dict[str, nn.Cell]:
    """Return the two cells of an export of the form "steps", by graph name."""
    return {"encoder": StackedEncoderGraph(model), "decoder_step": StackedStepGraph(model)}
