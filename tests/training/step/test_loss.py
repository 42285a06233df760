"""Compares the training loss and every gradient with PyTorch."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor

from tests.helpers import lay_out, packed_rows, random_pairs, tensors, tiny_config
from tests.kernels import cases
from tests.reference import ReferenceTransformer
from transformer import TransformerNetworkWithLoss, TransformerTrainingLoss

PAIRS = random_pairs(7)
SHAPE = (8, 16)

VARIANTS = {
    "usual": (["runtime.loss_chunk=48"], False),
    "everything else": (
        [
            "model={norm_position: post, positions: learned, activation: gelu, decoder_layers: 2}",
            "model={share_embeddings: false, tie_output: false, attention_bias: true}",
            "runtime.norm=portable",
            "training.label_smoothing=0",
        ],
        True,
    ),
    **{
        name: ([f"model.{key}={value}" for key, value in cases.VARIANTS[name].items()], False)
        for name in ("rotary", "alibi")
    },
}


class LossAndGradients(ms.nn.Cell):
    def __init__(self, network):
        super().__init__(auto_prefix=False)
        self.network = network
        weights = ms.ParameterTuple(network.transformer.trainable_weights().values())
        self.value_and_grad = ms.value_and_grad(network, None, weights)

    def construct(self, *batch):
        return self.value_and_grad(*batch)


@pytest.mark.parametrize("variant", ["usual", "everything else", "rotary", "alibi"])
def test_loss_and_gradients_match_pytorch_packed_and_unpacked(variant):
    overrides, one_hot = VARIANTS[variant]
    config = tiny_config(*overrides)
    network = TransformerNetworkWithLoss(config, use_one_hot_embeddings=one_hot)
    rng = np.random.RandomState(0)  # Perturb the weights, so that no gamma is 1 and no bias is 0.
    weights = {
        name: (weight + 0.1 * rng.randn(*weight.shape)).astype(np.float32)
        for name, weight in network.transformer.export_weights().items()
    }
    network.transformer.load_weights(weights)
    reference = ReferenceTransformer(network.transformer.spec, weights)
    expected = reference.loss(PAIRS, config.training.label_smoothing)
    expected.backward()

    graph = LossAndGradients(network)
    unpacked = lay_out(PAIRS, [[pair] for pair in range(len(PAIRS))], SHAPE)
    packed = lay_out(PAIRS, packed_rows(PAIRS), SHAPE)
    junk_in_padding = [
        np.where(packed[index | 1] > 0, array, 0 if index % 2 else -7)
        for index, array in enumerate(packed)
    ]
    assert packed.target_eos_mask.max() > 1
    for batch in (unpacked, packed, junk_in_padding):
        loss, gradients = graph(*tensors(batch))
        assert loss.asnumpy() == pytest.approx(expected.item(), abs=1e-5)
        for name, gradient in zip(weights, gradients):
            reference_gradient = reference.named_weights()[name].grad
            np.testing.assert_allclose(
                gradient.asnumpy(), reference_gradient, 1e-4, 1e-5, err_msg=name
            )


def test_smoothing_puts_epsilon_over_v_minus_one_on_each_wrong_piece():
    rng = np.random.RandomState(0)
    states, table = rng.randn(1, 3, 32).astype(np.float32), rng.randn(43, 32).astype(np.float32)
    logits = (states[0] @ table.T).astype(np.float64)
    log_probs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    target = np.where(np.arange(43) == np.array([[5], [0]]), 0.9, 0.1 / 42)
    loss = TransformerTrainingLoss(tiny_config())
    labels = Tensor([[5, 0, 9]], ms.int32)
    for mask, expected in (([1, 2, 0], -(target * log_probs[:2]).sum() / 2), ([0, 0, 0], 0.0)):
        actual = loss(Tensor(states), Tensor(table), labels, Tensor([mask], ms.int32))
        assert actual.asnumpy() == pytest.approx(expected, rel=1e-5)
    inputs_64_bit = [
        Tensor(array)
        for array in (states, table.astype(float), np.int64([[5, 0, 9]]), np.int64([[1, 2, 0]]))
    ]
    assert loss(*inputs_64_bit).asnumpy() == pytest.approx(
        -(target * log_probs[:2]).sum() / 2, rel=1e-5
    )
    with pytest.raises(ValueError, match="table has 42 rows"):
        loss(inputs_64_bit[0], Tensor(table[1:]), *inputs_64_bit[2:])


@pytest.mark.slow
def test_dropout_differs_for_each_call_and_off_outside_training():
    config = tiny_config("model={dropout: 0.3, attention_dropout: 0.2}")
    batch = tensors(lay_out(PAIRS, packed_rows(PAIRS), SHAPE))
    network = TransformerNetworkWithLoss(config)
    first, second = (float(network(*batch)) for _ in range(2))
    assert first != second
    network.dropout_seeds.state.set_data(Tensor([0, 0, 1], ms.int32))
    assert float(network(*batch)) == first

    weights = network.transformer.export_weights()
    plain = ReferenceTransformer(network.transformer.spec, weights).eval().loss(PAIRS, 0.1).item()
    assert float(network.set_train(False)(*batch)) == pytest.approx(plain, abs=1e-5)
    for_evaluation = TransformerNetworkWithLoss(config, is_training=False).set_train(True)
    assert float(for_evaluation(*batch)) == pytest.approx(plain, abs=1e-5)
