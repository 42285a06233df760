"""Overflow on a chip that saturates, where nothing but the register shows it."""

import itertools

import numpy as np
import pytest
from mindspore import nn, ops

from tests.ascend.standins import Npu, pretend_to_be
from tests.helpers import (
    assert_same_weights,
    lay_out,
    packed_rows,
    random_pairs,
    tensors,
    tiny_config,
)
from transformer import TransformerNetworkWithLoss
from transformer import (
    TransformerTrainAccumulationAllReducePostWithLossScaleCell as AccumulationCell,
)
from transformer import TransformerTrainOneStepCell as OneStepCell
from transformer import TransformerTrainOneStepWithLossScaleCell as LossScaleCell
from transformer.runtime import overflow

PAIRS = random_pairs(6)
BATCH = lay_out(PAIRS, packed_rows(PAIRS), (3, 16))
WEIGHT = "decoder.layers.0.feed_forward.down.weight"


def build(cell_class, wrap=lambda network: network):
    network = TransformerNetworkWithLoss(tiny_config("training.precision=fp16"))
    optimizer = nn.SGD(network.trainable_params(), 0.1)
    scaler = nn.DynamicLossScaleUpdateCell(64.0, 2, 1000)
    arguments = {OneStepCell: (64.0,), LossScaleCell: (scaler,), AccumulationCell: (scaler, 3)}
    return cell_class(wrap(network), optimizer, *arguments[cell_class]), network.transformer


def call(cell):
    """The order in which the call used the matmul unit and the register."""
    Npu.events.clear()
    cell(*tensors(BATCH))
    cell.report()
    return [event for event, _ in itertools.groupby(Npu.events)]


def call_with_a_saturated_forward_pass(cell, model):
    sound = model.named_weights()[WEIGHT].asnumpy().copy()
    model.load_weights({**model.export_weights(), WEIGHT: np.sign(sound) * 6e4})
    call(cell)
    model.load_weights({**model.export_weights(), WEIGHT: sound})


@pytest.mark.parametrize(
    ("cell_class", "chip"),
    [
        pytest.param(AccumulationCell, "ascend910", marks=pytest.mark.slow),
        pytest.param(LossScaleCell, "ascend910", marks=pytest.mark.exhaustive),
        pytest.param(OneStepCell, "ascend910", marks=pytest.mark.exhaustive),
        pytest.param(LossScaleCell, "ascend910b", marks=pytest.mark.slow),
    ],
)
def test_a_saturated_forward_pass_skips_the_update(cell_class, chip, monkeypatch):
    if chip != "ascend910":
        monkeypatch.setenv("MS_ASCEND_CHECK_OVERFLOW_MODE", "SATURATION_MODE")
    others = 1 if cell_class is AccumulationCell else 0  # micro-batches before it, and after
    with pretend_to_be(chip):
        cell, model = build(cell_class)
        before = model.export_weights()
        for _ in range(others):
            assert call(cell) == ["clear", "matmul", "get"]
        call_with_a_saturated_forward_pass(cell, model)
        for _ in range(others):
            call(cell)
        assert np.isfinite(cell.report()[:2]).all()
        assert cell.report().skipped == 1
        assert_same_weights(model.export_weights(), before)
        assert cell_class is OneStepCell or cell.loss_scale.asnumpy() == 32

        for _ in range(1 + 2 * others):
            Npu.status = 1  # left by other work, such as validation
            order = call(cell)
        assert order == ["clear", "matmul", "get", "clear"]
        assert cell.report().skipped == 1
        assert not np.array_equal(model.export_weights()[WEIGHT], before[WEIGHT])


@pytest.mark.exhaustive
def test_a_clear_after_the_forward_pass_would_lose_that_overflow():
    """So the test above does tell the two orders apart."""

    class ClearsLate(nn.Cell):
        def __init__(self, network):
            super().__init__(auto_prefix=False)
            self.network, self.monitor = network, overflow.FloatStatusMonitor()

        def construct(self, *batch):
            loss = self.network(*batch)
            unit_factor = ops.stop_gradient(self.monitor.end(ops.stop_gradient(loss * 0 + 1)))
            return loss * unit_factor

    with pretend_to_be("ascend910"):
        cell, model = build(LossScaleCell, ClearsLate)
        call_with_a_saturated_forward_pass(cell, model)
        assert cell.report().skipped == 0
