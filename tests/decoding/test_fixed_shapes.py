"""Decoding with the few fixed shapes that an NPU needs. The graphs run on the CPU here."""

import numpy as np
import pytest

from tests.helpers import random_pairs
from tests.kernels.cases import search_options, variant
from transformer import Translator
from transformer.data.sample_task import sample_pairs
from transformer.decoding.device_arrays import DeviceArrays
from transformer.decoding.engines.graph_engine import GraphEngine
from transformer.decoding.engines.model_engine import ModelEngine
from transformer.decoding.fixed_shapes import FixedShapes
from transformer.decoding.paged_graphs import NextTokenGraph, PagedDecoderGraph
from transformer.decoding.search.batching import search
from transformer.export.step_graphs import step_graph_cells
from transformer.model.transformer import Transformer
from transformer.runtime.backend import Backend, inference_backend
from transformer.runtime.device import assume_chip, to_device


@pytest.mark.slow
def test_an_export_gives_the_same_text_with_the_shapes_of_an_npu(export_folder, translator):
    sources = [source for source, _ in sample_pairs("test")[:45]]
    with assume_chip("ascend910b"), pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformer.runtime.chips.host_may_have_npu", lambda: True)
        assert Translator.load(export_folder).translate(sources) == translator.translate(sources)


@pytest.mark.parametrize("name", ["plain", "gpt"])
def test_warming_up_runs_every_shape_and_a_lone_sentence_has_few_rows(name, monkeypatch):
    spec, weights = variant(name, max_positions=300)
    rng = np.random.RandomState(0)
    shapes = set()

    def record_shapes(engine, graph, *inputs):
        """Stand in for a graph, which is not compiled here."""
        shapes.add((graph, *(tuple(value.shape) for value in inputs)))
        if isinstance(graph, NextTokenGraph):
            tokens = np.arange(4, 4 + graph.top_k) + np.zeros((len(inputs[0]), 1))
            summary = np.hstack([tokens[:, :1], -rng.rand(*tokens.shape), tokens])
            return None, to_device(summary.astype(np.float32))
        return inputs[0] if isinstance(graph, PagedDecoderGraph) else ()

    monkeypatch.setattr(ModelEngine, "_run", record_shapes)
    with assume_chip("ascend910b"):
        engine = ModelEngine(Transformer(spec, Backend(), weights=weights), 2)
    options = search_options(spec, beam=4, batch_size=32)
    search(engine, [[5, 6, 3]], options)
    assert max(shape[1][0] for shape in shapes if isinstance(shape[0], NextTokenGraph)) == 8
    shapes.clear()
    engine.warm_up(128)
    warm_shapes = set(shapes)
    assert sum(isinstance(shape[0], PagedDecoderGraph) for shape in shapes) == 15
    for count, longest in ((1, 5), (3, 70), (40, 20), (70, 290)):
        sources = [rng.randint(4, 99, rng.randint(1, longest)).tolist() for _ in range(count)]
        search(engine, sources, options)
    assert shapes == warm_shapes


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
    model = Transformer(spec, inference_backend("fp32"))
    graphs = step_graph_cells(model).values()
    engine = GraphEngine(*graphs, spec, 2, DeviceArrays(), FixedShapes())
    expected = ModelEngine(model, bos_id=2).score(sources, targets)
    assert engine.score(sources, targets) == pytest.approx(expected, rel=1e-5)
