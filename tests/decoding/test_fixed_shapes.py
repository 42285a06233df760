"""Decoding with the few fixed shapes that an NPU needs. The graphs run on the CPU here."""

import mindspore as ms
import pytest

from tests.helpers import random_pairs
from transformer import Translator
from transformer.data.sample_task import sample_pairs
from transformer.decoding.engines.graph_engine import GraphEngine
from transformer.decoding.engines.model_engine import ModelEngine
from transformer.decoding.graphs import StepGraph
from transformer.model.transformer import Transformer
from transformer.runtime.backend import inference_backend
from transformer.runtime.device import assume_chip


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

    with assume_chip("ascend910b"), pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformer.runtime.chips.host_may_have_npu", lambda: True)
        patch.setattr(StepGraph, "__call__", record_shapes)
        on_npu = Translator.load(trained_run, precision="fp32")
        assert on_npu.translate(sources) == expected
        assert on_npu.translate(sources[:1]) == expected[:1]
        assert len(shapes) == 1
        assert Translator.load(export_folder).translate(sources) == expected


@pytest.mark.slow
@pytest.mark.parametrize("encoder_layers", [1, 0])
def test_a_cache_of_fixed_length_grows_into_the_next(translator, encoder_layers):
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
    with assume_chip("ascend910b"):
        engine = ModelEngine(Transformer(spec, inference_backend("fp32")), bos_id=2)
        step_by_step = [
            values.sum() for values in GraphEngine.token_log_probs(engine, sources, targets)
        ]
        assert step_by_step == pytest.approx(engine.score(sources, targets), rel=1e-5)
