"""Which kernels each chip gets, and that they give the portable ones' values and gradients."""

import mindspore as ms
import numpy as np
import pytest

from tests.ascend import standins
from tests.ascend.standins import Npu, pretend_to_be
from tests.helpers import (
    TINY_RUN,
    lay_out,
    packed_rows,
    random_pairs,
    read_metrics,
    tensors,
    tiny_config,
)
from tests.reference import ReferenceTransformer
from tests.training.step.test_loss import LossAndGradients
from transformer import TransformerNetworkWithLoss, Translator, UserError, load_config, train
from transformer.data.sample_task import sample_pairs
from transformer.decoding.graphs import StepGraph
from transformer.kernels import attention
from transformer.kernels.heads import AttentionHeads
from transformer.runtime.backend import optimizer_kernel, training_backend
from transformer.runtime.chips import ascend_chip
from transformer.runtime.device import assume_chip
from transformer.runtime.overflow import FloatStatusMonitor, overflow_monitor

PAIRS = random_pairs(7)
ALL_PORTABLE = "runtime={attention: portable, norm: portable, optimizer: portable, dropout: hashed}"


@pytest.mark.parametrize(
    ("chip", "overrides", "expected"),
    [
        ("cpu", [], "fp32 fused fused hashed"),
        ("cpu", ["runtime.cpu_kernels=portable"], "fp32 portable portable hashed"),
        ("cpu", ["training.precision=fp16"], "fp16 portable portable hashed"),
        ("cpu", ["runtime={cpu_kernels: portable, norm: fused}"], "fp32 portable portable hashed"),
        ("ascend910", [], "fp16 portable ascend native"),
        ("ascend910", ["model.norm=rms"], "fp16 portable portable native"),
        ("ascend910b", [], "bf16 flash ascend native"),
        ("ascend910_93", ["model.norm=rms"], "bf16 flash ascend native"),
        ("ascend910b", ["training.precision=fp32"], "fp32 portable ascend native"),
        ("ascend910b", ["model.heads=4"], "bf16 portable ascend native"),
        ("ascend910b", ["model.attention_dropout=0.1"], "bf16 portable ascend native"),
        ("ascend910b", ["runtime.deterministic=true"], "bf16 flash ascend hashed"),
        ("ascend910b", [ALL_PORTABLE], "bf16 portable portable hashed"),
    ],
)
def test_what_each_chip_gets(chip, overrides, expected):
    config = tiny_config(*overrides)
    with assume_chip(chip):
        backend = training_backend(config)
        assert [
            backend.precision,
            backend.attention,
            backend.norm,
            backend.dropout,
        ] == expected.split()
        fast = "fused" if backend.is_fused else "stock"
        assert optimizer_kernel(config) == ("portable" if ALL_PORTABLE in overrides else fast)
        assert isinstance(overflow_monitor(), FloatStatusMonitor) == (chip == "ascend910")


def test_an_unknown_npu_gets_no_fused_kernel():
    chip = ascend_chip("ascend999")
    assert chip.is_ascend and not (
        chip.has_flash_attention or chip.fused_norms or chip.has_fused_optimizer
    )


@pytest.mark.parametrize(
    ("chip", "override", "named"),
    [
        ("ascend910", "training.precision=bf16", "910A"),
        ("ascend910", "runtime.attention=flash", "no flash attention"),
        ("ascend910b", "runtime={dropout: native, deterministic: true}", "deterministic"),
        ("cpu", "runtime.dropout=native", "runtime.dropout"),
    ],
)
def test_a_setting_that_the_chip_cannot_honour_is_refused(chip, override, named):
    with assume_chip(chip), pytest.raises(UserError, match=named):
        training_backend(tiny_config(override))


@pytest.mark.parametrize(
    ("head_size", "dtype", "mask_shape", "mask_dtype", "named"),
    [
        (10, ms.float16, (2, 1, 8, 8), ms.uint8, "multiple of 16"),
        (16, ms.float32, (2, 1, 8, 8), ms.uint8, "fp16"),
        (16, ms.float16, (2, 1, 1, 8), ms.uint8, "mask of shape"),
        (16, ms.float16, (2, 1, 8, 8), ms.float16, "uint8"),
    ],
)
def test_our_code_and_the_stand_in_both_reject_what_flash_attention_does(
    head_size, dtype, mask_shape, mask_dtype, named
):
    query = ms.Tensor(np.zeros((2, 2, 8, head_size)), dtype)
    mask = ms.Tensor(np.zeros(mask_shape), mask_dtype)
    with pretend_to_be("ascend910b"), pytest.raises(ValueError, match=named):
        attention.FlashAttention(AttentionHeads(2, head_size))(query, query, query, mask, None)
    with pytest.raises(AssertionError):
        standins.flash_attention_score(query, query, query, 2, mask, input_layout="BNSD")


def largest_error_against_pytorch(*overrides):
    network = TransformerNetworkWithLoss(tiny_config("training.precision=fp16", *overrides))
    assert network.transformer.backend.attention == "flash"
    reference = ReferenceTransformer(network.transformer.spec, network.transformer.export_weights())
    expected = reference.loss(PAIRS, 0.1)
    expected.backward()
    loss, gradients = LossAndGradients(network)(
        *tensors(lay_out(PAIRS, packed_rows(PAIRS), (4, 16)))
    )
    wanted = [
        reference.named_weights()[name].grad.numpy() for name in network.transformer.named_weights()
    ]
    errors = [
        np.linalg.norm(gradient.asnumpy() - target) / np.linalg.norm(target)
        for gradient, target in zip(gradients, wanted)
    ]
    return np.max([abs(float(loss) - expected.item()), *errors])


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_the_fused_kernels_give_pytorchs_loss_and_gradients_on_packed_rows(norm):
    with pretend_to_be("ascend910b"):
        assert largest_error_against_pytorch(f"model.norm={norm}", "model.activation=gelu") < 0.01


@pytest.mark.slow
def test_an_inverted_mask_would_be_noticed():
    class Inverted(attention.FlashAttention):
        def prepare(self, visible):
            return ms.ops.expand_dims(visible.astype(ms.uint8), 1)

    with pretend_to_be("ascend910b") as patch:
        patch.setattr("transformer.model.layer_factory.FlashAttention", Inverted)
        assert not largest_error_against_pytorch() < 0.1


@pytest.mark.slow
def test_translation_on_an_npu_uses_few_shapes_and_gives_the_same_text(
    trained_run, export_folder, translator
):
    sources = [source for source, _ in sample_pairs("test")[:45]]
    expected = translator.translate(sources)
    shapes = set()

    def record_shapes(graph, *inputs):
        shapes.add(tuple(tensor.shape for tensor in inputs))
        return ms.nn.Cell.__call__(graph, *inputs)

    with pretend_to_be("ascend910b") as patch:
        patch.setattr(StepGraph, "__call__", record_shapes)
        on_npu = Translator.load(trained_run, precision="fp32")
        assert on_npu.translate(sources) == expected
        assert on_npu.translate(sources[:1]) == expected[:1]
        assert len(shapes) == 1
        assert Translator.load(export_folder).translate(sources) == expected


@pytest.mark.slow
@pytest.mark.parametrize("encoder_layers", [1, 0])
def test_a_cache_of_fixed_length_grows_into_the_next(translator, encoder_layers):
    from transformer.decoding.engines.graph_engine import GraphEngine
    from transformer.decoding.engines.model_engine import ModelEngine
    from transformer.model.transformer import Transformer
    from transformer.runtime.backend import inference_backend

    pairs = random_pairs(5, longest=20)
    sources, targets = [source for source, _ in pairs], [target * 5 for _, target in pairs]
    assert max(map(len, targets)) > 64
    spec = translator.card.spec.model_copy(
        update={
            "decoder_layers": 1,
            "vocab_size": 43,
            "encoder_layers": encoder_layers,
            "max_positions": 128,
        }
    )
    with pretend_to_be("ascend910b"):
        engine = ModelEngine(Transformer(spec, inference_backend("fp32")), bos_id=2)
        step_by_step = GraphEngine.score(engine, sources, targets)
        assert step_by_step == pytest.approx(engine.score(sources, targets), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "chip", [pytest.param("ascend910", marks=pytest.mark.exhaustive), "ascend910b"]
)
def test_a_whole_run(chip, tmp_path):
    overrides = [
        *TINY_RUN,
        "model.dropout=0.1",
        f"run_dir={tmp_path}",
        "training.optimizer.name=muon",
    ]
    overrides += [
        "training={precision: fp16, max_updates: 24, log_every: 4, schedule: {warmup: 2}}"
    ]
    with pretend_to_be(chip):
        train(load_config("base.yaml", overrides))
    rows = read_metrics(tmp_path)
    assert rows[-1]["loss"] < rows[0]["loss"] - 0.5
    assert rows[-1]["device_memory_mb"] == 123
    assert Npu.copies == 6 * (24 + 2)  # two updates ahead
    assert read_metrics(tmp_path, "bleu")[0]["valid_loss"] < rows[0]["loss"]
