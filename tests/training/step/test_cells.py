"""Test the three training cells.

Most tests use SGD, because Adam normalises the gradients and would hide a wrong scale.
"""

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
from transformer.training.step.clipping import GradientClipper, apply_factors, squared_norms
from transformer.training.step.train_step import TrainStep

PAIRS = random_pairs(18, seed=1, longest=9)
ROWS = packed_rows(PAIRS)


def build_sgd_cell(cell_class, *overrides, **options):
    network = TransformerNetworkWithLoss(tiny_config(*overrides))
    return cell_class(network, nn.SGD(network.trainable_params(), learning_rate=1.0), **options)


def weights_of(cell):
    return cell.network.transformer.export_weights()


def sgd_in_pytorch(cell, pairs, max_tensor_norm=None):
    """Return the loss, the gradient norm and the new weights that `cell` should produce."""
    reference = ReferenceTransformer(cell.network.transformer.spec, weights_of(cell))
    loss = reference.loss(pairs, 0.1)
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), float("inf")).item()
    if max_tensor_norm:
        for weight in reference.parameters():
            torch.nn.utils.clip_grad_norm_(weight, max_tensor_norm)
    after = {
        name: (weight - weight.grad).detach().numpy()
        for name, weight in reference.named_weights().items()
    }
    return loss.item(), norm, after


def assert_update(cell, loss, expected):
    assert float(loss) == pytest.approx(expected[0], rel=1e-5)
    assert cell.report().grad_norm == pytest.approx(expected[1], rel=1e-4)
    assert_same_weights(weights_of(cell), expected[2], 2e-5)


def test_one_step_is_sgd_on_the_mean_loss_for_any_layout_and_any_sens():
    cell = build_sgd_cell(OneStepCell, sens=128.0, clip_limit=0.1)
    for rows, sens in ((ROWS, 128.0), ([[pair] for pair in range(18)], 4.0)):
        expected = sgd_in_pytorch(cell, PAIRS, max_tensor_norm=0.1)
        cell.set_sens(sens)
        assert_update(cell, cell(*tensors(lay_out(PAIRS, rows, (18, 16)))), expected)
        assert cell.report().loss_scale == sens


class Wrapper(nn.Cell):
    """A user's cell around our network."""

    def __init__(self, network):
        super().__init__(auto_prefix=False)
        self.network = network

    def construct(self, *batch):
        return self.network(*batch)


class Quadratic(nn.Cell):
    """A user's network that contains none of our cells."""

    def __init__(self):
        super().__init__()
        self.weight = ms.Parameter(Tensor([1.0, -2.0], ms.float32), name="weight")

    def construct(self, *batch):
        return (self.weight * self.weight).sum()


def test_a_cell_trains_a_users_network():
    network = Quadratic()
    cell = OneStepCell(network, nn.SGD(network.trainable_params(), 0.25), clip="none")
    assert float(cell(*tensors(lay_out(PAIRS, ROWS, (len(ROWS), 16))))) == pytest.approx(5.0)
    np.testing.assert_allclose(network.weight.asnumpy(), [0.5, -1.0], rtol=1e-5)


@pytest.mark.slow
def test_a_wrapped_network_gets_the_same_updates_and_dropout_as_the_plain_network():
    config = tiny_config("model.dropout=0.3")
    batch = tensors(lay_out(PAIRS, ROWS, (len(ROWS), 16)))
    results = []
    for is_wrapped in (False, True):
        network = TransformerNetworkWithLoss(config)
        optimizer = nn.SGD(network.trainable_params(), 0.1)
        cell = AccumulationCell(Wrapper(network) if is_wrapped else network, optimizer, None, 2)
        assert cell.nominal_tokens == config.training.tokens_per_update
        for _ in range(4):
            cell(*batch)
        results.append(network.transformer.export_weights())
    assert_same_weights(*results, 1e-6)


def test_recomputation_is_refused_for_a_wrapped_network():
    network = TransformerNetworkWithLoss(tiny_config("training.recompute=true"))
    with pytest.raises(ValueError, match="with no wrapper"):
        OneStepCell(Wrapper(network), nn.SGD(network.trainable_params(), 0.1))


def test_accumulation_gives_the_update_of_the_joined_batch():
    """The rows are split almost evenly first, and then unevenly with an empty micro-batch."""
    assert len(ROWS) % 3
    cell = build_sgd_cell(AccumulationCell, accumulation_steps=3, clip="none")
    for split in ([ROWS[0::3], ROWS[1::3], ROWS[2::3]], [ROWS[:1], [], ROWS[1:]]):
        before = weights_of(cell)
        expected = sgd_in_pytorch(cell, PAIRS)
        for rows, sens in zip(split, (1.0, 1024.0, 32.0)):
            assert_same_weights(weights_of(cell), before)
            batch = tensors(lay_out(PAIRS, rows, (len(ROWS), 16)))
            loss, overflow, scale = cell(*batch, Tensor(sens, ms.float32))
            assert (bool(overflow), float(scale)) == (False, sens)
        assert_update(cell, loss, expected)
        assert cell.report().tokens == sum(len(target) for _, target in PAIRS)


@pytest.mark.slow
def test_dropout_does_not_depend_on_the_micro_batches_and_changes_with_the_update():
    reports = []
    for max_rows in (len(ROWS), 3):
        layout = UpdateLayout.plan(len(ROWS), 1, max_rows)
        config = tiny_config("model={dropout: 0.3, attention_dropout: 0.1}")
        config.training.optimizer.learning_rate = 1e-12
        train_step = TrainStep(config, layout.micro_batches, 10)
        shape = (layout.rows_per_batch, 16)
        for _ in range(2):
            train_step.update(
                [tensors(lay_out(PAIRS, rows, shape)) for rows in layout.share(ROWS, 0)]
            )
            reports.append(train_step.cell.report()[:2])
    np.testing.assert_allclose(reports[2:], reports[:2], rtol=1e-5)
    assert abs(reports[0][0] - reports[1][0]) > 1e-3


def weights_and_optimizer_state(train_step):
    state = train_step.state_dict()
    return {name: array.copy() for name, array in {**state["model"], **state["optimizer"]}.items()}


@pytest.mark.parametrize("micro_batches", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_a_real_fp16_overflow_skips_one_update_and_lowers_the_scale_once(micro_batches):
    config = tiny_config("training={precision: fp16, loss_scale: {initial: 4096}}")
    train_step = TrainStep(config, micro_batches, 100)
    cell = train_step.cell
    # The batch has pairs of lengths 1 and 8, and a row that is all padding.
    pairs = [([3], [3]), ([*range(4, 11), 3],) * 2]
    batch = tensors(lay_out(pairs, [[0], [1]], (3, 16)))
    train_step.update([batch] * micro_batches)  # After this, the optimizer's state is not zero.

    # Only the middle micro-batch overflows: the feed-forward output exceeds 65,504.
    before = weights_and_optimizer_state(train_step)
    weights = train_step.model.export_weights()
    name = "decoder.layers.0.feed_forward.down.weight"
    overflows = []
    for step in range(micro_batches):
        if step == micro_batches // 2:
            train_step.model.load_weights({**weights, name: np.sign(weights[name]) * 6e4})
        overflows.append(bool(cell(*batch)[1]))
        if step == micro_batches // 2:
            train_step.model.load_weights(weights)
    assert overflows == [False, True, True][-micro_batches:]
    assert_same_weights(weights_and_optimizer_state(train_step), before)
    assert float(cell.loss_scale.asnumpy()) == 2048

    # Only the backward pass overflows, because the loss scale is too large.
    cell.loss_scale.set_data(Tensor(2.0**30, ms.float32))
    train_step.update([batch] * micro_batches)
    assert np.isfinite(cell.report().loss)
    assert (cell.report().skipped, cell.report().skips_in_a_row) == (2, 2)
    assert_same_weights(weights_and_optimizer_state(train_step), before)
    assert float(cell.loss_scale.asnumpy()) == 2.0**29

    # The overflows do not affect the next update, which is close to PyTorch's result in fp32.
    cell.loss_scale.set_data(Tensor(4096.0, ms.float32))
    expected = sgd_in_pytorch(cell, pairs)
    train_step.update([batch] * micro_batches)
    assert cell.report()[:2] == pytest.approx(expected[:2], rel=5e-3)
    assert (cell.report().skipped, cell.report().skips_in_a_row) == (2, 0)
    assert int(cell.updates.asnumpy()) == 4
    assert weights_and_optimizer_state(train_step)["applied_updates"] == [2]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", pytest.param("fp16", marks=pytest.mark.exhaustive)])
def test_the_cell_with_a_fixed_scale_skips_an_overflow_too(precision):
    cell = build_sgd_cell(OneStepCell, f"training.precision={precision}", sens=3e38)
    before = weights_of(cell)
    cell(*tensors(lay_out(PAIRS, ROWS, (len(ROWS), 16))))
    assert cell.report().skipped == 1
    assert_same_weights(weights_of(cell), before)


@pytest.mark.parametrize("kind", ["global_norm", "norm", "value", "none"])
def test_clipping_matches_pytorch(kind):
    rng = np.random.RandomState(0)
    arrays = [rng.randn(4, 3).astype(np.float32), 0.01 * rng.randn(5).astype(np.float32)]
    expected = [torch.nn.Parameter(torch.tensor(array)) for array in arrays]
    for weight in expected:
        weight.grad = weight.detach() * 2
    if kind == "value":
        torch.nn.utils.clip_grad_value_(expected, 0.5)
    elif kind == "global_norm":
        torch.nn.utils.clip_grad_norm_(expected, 0.5)
    elif kind == "norm":
        for weight in expected:
            torch.nn.utils.clip_grad_norm_(weight, 0.5)
    clipper = GradientClipper(kind, 0.5)

    @ms.jit
    def clip(*gradients):
        return apply_factors(
            *clipper(gradients, squared_norms(*gradients), Tensor(2.0, ms.float32))
        )

    for clipped, weight in zip(clip(*tensors(arrays)), expected):
        np.testing.assert_allclose(clipped.asnumpy(), weight.grad, rtol=1e-5)


def test_the_default_clipping_is_the_same_as_in_modelzoo():
    cells = [
        build_sgd_cell(cell_class) for cell_class in (OneStepCell, LossScaleCell, AccumulationCell)
    ]
    cells.append(build_sgd_cell(AccumulationCell, enable_global_norm=True))
    settings = [(cell.clipper.kind, cell.clipper.limit) for cell in cells]
    assert settings == [("norm", 5)] * 3 + [("global_norm", 1)]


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
