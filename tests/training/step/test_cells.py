"""The three training cells. SGD shows each gradient as it is, where Adam hides a wrong scale."""

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import Tensor, nn

from tests.helpers import (
    assert_same_weights,
    lay_out,
    packed_rows,
    random_pairs,
    tensors,
    tiny_config,
)
from tests.reference import ReferenceTransformer
from transformer import TransformerNetworkWithLoss
from transformer import (
    TransformerTrainAccumulationAllReducePostWithLossScaleCell as AccumulationCell,
)
from transformer import TransformerTrainOneStepCell as OneStepCell
from transformer import TransformerTrainOneStepWithLossScaleCell as LossScaleCell
from transformer.data.sampler import UpdateLayout
from transformer.training.step.clipping import GradientClipper, scaled, squared_norms
from transformer.training.step.train_step import TrainStep

PAIRS = random_pairs(18, seed=1, longest=9)
ROWS = packed_rows(PAIRS)


def with_sgd(cell_class, *overrides, **options):
    network = TransformerNetworkWithLoss(tiny_config(*overrides))
    return cell_class(network, nn.SGD(network.trainable_params(), learning_rate=1.0), **options)


def weights_of(cell):
    return cell.network.transformer.export_weights()


def sgd_in_pytorch(cell, pairs, each_norm=None):
    """The loss, the gradient's norm, and the weights after the update that `cell` should make."""
    reference = ReferenceTransformer(cell.network.transformer.spec, weights_of(cell))
    loss = reference.loss(pairs, 0.1)
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), float("inf")).item()
    for weight in reference.parameters() if each_norm else ():
        torch.nn.utils.clip_grad_norm_(weight, each_norm)
    after = {
        name: (one - one.grad).detach().numpy() for name, one in reference.named_weights().items()
    }
    return loss.item(), norm, after


def assert_update(cell, loss, expected):
    assert float(loss) == pytest.approx(expected[0], rel=1e-5)
    assert cell.report().grad_norm == pytest.approx(expected[1], rel=1e-4)
    assert_same_weights(weights_of(cell), expected[2], 2e-5)


def test_one_step_is_sgd_on_the_mean_loss_for_any_layout_and_any_sens():
    cell = with_sgd(OneStepCell, sens=128.0, clip_limit=0.1)
    for rows, sens in ((ROWS, 128.0), ([[pair] for pair in range(18)], 4.0)):
        expected = sgd_in_pytorch(cell, PAIRS, each_norm=0.1)
        cell.set_sens(sens)
        assert_update(cell, cell(*tensors(lay_out(PAIRS, rows, (18, 16)))), expected)
        assert cell.report().loss_scale == sens


def test_accumulation_gives_the_update_of_the_joined_batch():
    """Rows that three micro-batches do not divide; then very uneven ones, one of them empty."""
    assert len(ROWS) % 3
    cell = with_sgd(AccumulationCell, accumulation_steps=3, clip="none")
    for shares in ([ROWS[0::3], ROWS[1::3], ROWS[2::3]], [ROWS[:1], [], ROWS[1:]]):
        before, expected = weights_of(cell), sgd_in_pytorch(cell, PAIRS)
        for share, sens in zip(shares, (1.0, 1024.0, 32.0)):
            assert_same_weights(weights_of(cell), before)
            batch = tensors(lay_out(PAIRS, share, (len(ROWS), 16)))
            loss, overflow, scale = cell(*batch, Tensor(sens, ms.float32))
            assert (bool(overflow), float(scale)) == (False, sens)
        assert_update(cell, loss, expected)
        assert cell.report().tokens == sum(len(target) for _, target in PAIRS)


@pytest.mark.slow
def test_dropout_follows_a_row_wherever_it_is_dealt_and_changes_with_the_update():
    reports = []
    for most_rows in (len(ROWS), 3):
        layout = UpdateLayout.plan(len(ROWS), 1, most_rows)
        config = tiny_config("model={dropout: 0.3, attention_dropout: 0.1}")
        config.training.optimizer.learning_rate = 1e-12
        trainer = TrainStep(config, layout.micro_batches, 10)
        shape = (layout.rows_per_batch, 16)
        for _ in range(2):
            trainer.update(
                [tensors(lay_out(PAIRS, share, shape)) for share in layout.share(ROWS, 0)]
            )
            reports.append(trainer.cell.report()[:2])
    np.testing.assert_allclose(reports[2:], reports[:2], rtol=1e-5)
    assert abs(reports[0][0] - reports[1][0]) > 1e-3


def learnt_state(trainer):
    state = trainer.state_dict()
    return {name: array.copy() for name, array in {**state["model"], **state["optimizer"]}.items()}


@pytest.mark.parametrize("micro_batches", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_a_real_fp16_overflow_skips_one_update_and_lowers_the_scale_once(micro_batches):
    config = tiny_config("training={precision: fp16, loss_scale: {initial: 4096}}")
    trainer = TrainStep(config, micro_batches, 100)
    cell = trainer.cell
    # Lengths 1 and 8, and a row that is all padding.
    pairs = [([3], [3]), ([*range(4, 11), 3],) * 2]
    batch = tensors(lay_out(pairs, [[0], [1]], (3, 16)))
    trainer.update([batch] * micro_batches)  # so that the optimizer has state to lose

    # Only in the middle micro-batch: the feed-forward's output passes 65,504.
    before, weights = learnt_state(trainer), trainer.model.export_weights()
    name = "decoder.layers.0.feed_forward.down.weight"
    flags = []
    for step in range(micro_batches):
        if step == micro_batches // 2:
            trainer.model.load_weights({**weights, name: np.sign(weights[name]) * 6e4})
        flags.append(bool(cell(*batch)[1]))
        if step == micro_batches // 2:
            trainer.model.load_weights(weights)
    assert flags == [False, True, True][-micro_batches:]
    assert_same_weights(learnt_state(trainer), before)
    assert float(cell.loss_scale.asnumpy()) == 2048

    # In the backward pass alone, from too large a scale.
    cell.loss_scale.set_data(Tensor(2.0**30, ms.float32))
    trainer.update([batch] * micro_batches)
    assert np.isfinite(cell.report().loss)
    assert (cell.report().skipped, cell.report().skips_in_a_row) == (2, 2)
    assert_same_weights(learnt_state(trainer), before)
    assert float(cell.loss_scale.asnumpy()) == 2.0**29

    # Nothing is left over, and fp16 is close to PyTorch's fp32.
    cell.loss_scale.set_data(Tensor(4096.0, ms.float32))
    expected = sgd_in_pytorch(cell, pairs)
    trainer.update([batch] * micro_batches)
    assert cell.report()[:2] == pytest.approx(expected[:2], rel=5e-3)
    assert (cell.report().skipped, cell.report().skips_in_a_row) == (2, 0)
    assert int(cell.updates.asnumpy()) == 4
    assert learnt_state(trainer)["applied_updates"] == [2]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", pytest.param("fp16", marks=pytest.mark.exhaustive)])
def test_the_plain_cell_skips_an_overflow_too(precision):
    cell = with_sgd(OneStepCell, f"training.precision={precision}", sens=3e38)
    before = weights_of(cell)
    cell(*tensors(lay_out(PAIRS, ROWS, (len(ROWS), 16))))
    assert cell.report().skipped == 1
    assert_same_weights(weights_of(cell), before)


@pytest.mark.parametrize("kind", ["global_norm", "norm", "value", "none"])
def test_clipping_matches_pytorch(kind):
    rng = np.random.RandomState(0)
    arrays = [rng.randn(4, 3).astype(np.float32), 0.01 * rng.randn(5).astype(np.float32)]
    expected = [torch.nn.Parameter(torch.tensor(array)) for array in arrays]
    for one in expected:
        one.grad = one.detach() * 2
    if kind == "value":
        torch.nn.utils.clip_grad_value_(expected, 0.5)
    for together in {"global_norm": [expected], "norm": expected}.get(kind, []):
        torch.nn.utils.clip_grad_norm_(together, 0.5)
    clipper = GradientClipper(kind, 0.5)

    @ms.jit
    def clip(*gradients):
        return scaled(*clipper(gradients, squared_norms(*gradients), Tensor(2.0, ms.float32)))

    for found, wanted in zip(clip(*tensors(arrays)), expected):
        np.testing.assert_allclose(found.asnumpy(), wanted.grad, rtol=1e-5)


def test_the_default_clipping_is_modelzoos():
    cells = [with_sgd(one) for one in (OneStepCell, LossScaleCell, AccumulationCell)]
    cells.append(with_sgd(AccumulationCell, enable_global_norm=True))
    found = [(cell.clipper.kind, cell.clipper.limit) for cell in cells]
    assert found == [("norm", 5)] * 3 + [("global_norm", 1)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cell_class", "mode"),
    [
        (OneStepCell, "graph"),
        (LossScaleCell, "graph"),
        (AccumulationCell, "graph"),
        (AccumulationCell, "default"),
    ],
)
def test_cells_train_under_model_train_with_stock_sgd_and_plain_masks(cell_class, mode, request):
    if mode == "default":
        ms.set_context(mode=ms.PYNATIVE_MODE)
        request.addfinalizer(lambda: ms.set_context(mode=ms.GRAPH_MODE))
    network = TransformerNetworkWithLoss(tiny_config("model.dropout=0.1"))
    optimizer = nn.SGD(network.trainable_params(), learning_rate=0.3, momentum=0.5)
    scaler = nn.DynamicLossScaleUpdateCell(1024.0, 2, 10)
    arguments = {OneStepCell: (), LossScaleCell: (scaler,), AccumulationCell: (scaler, 2)}
    cell = cell_class(network, optimizer, *arguments[cell_class])
    batch = lay_out(PAIRS, [[pair] for pair in range(6)], (6, 16))
    dataset = ms.dataset.NumpySlicesDataset(batch._asdict(), shuffle=False).batch(3)
    losses = []

    class Record(ms.Callback):
        def on_train_step_end(self, context):
            outputs = context.original_args().net_outputs
            losses.append(float(outputs if cell_class is OneStepCell else outputs[0]))

    ms.Model(cell).train(30, dataset, callbacks=[Record()], dataset_sink_mode=False)
    assert losses[-1] < 0.4 * losses[0]
    if cell_class is not OneStepCell:
        updates = 60 if cell_class is LossScaleCell else 30
        assert float(cell.loss_scale.asnumpy()) == 1024 * 2 ** (updates // 10)
