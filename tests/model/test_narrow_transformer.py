"""The model for inference holds narrow weights, and computes what the fp32 model computes."""

import weakref

import mindspore as ms
import numpy as np
import pytest

from tests.kernels.cases import sentences, variant
from transformer import UserError
from transformer.decoding.engines.cpu_engine import CpuEngine
from transformer.decoding.engines.model_engine import ModelEngine
from transformer.model.narrow_transformer import NarrowTransformer
from transformer.model.quantization import quantize_rows
from transformer.runtime.backend import inference_backend
from transformer.runtime.device import assume_chip
from transformer.utils.tensor_files import LazyTensors


def load(spec, weights, chip, precision):
    with assume_chip(chip):
        return NarrowTransformer(spec, inference_backend(precision), weights=weights)


def dequantized(spec, weights):
    """Return the fp32 weights that have exactly the values of the int8 model."""
    return {
        name: quantize_rows(weights[name]).dequantize() if info.is_matmul_weight else weights[name]
        for name, info in spec.weight_table().items()
    }


@pytest.mark.parametrize(
    ("chip", "precision", "share"),
    [("ascend910", "fp16", 0.52), ("ascend910b", "bf16", 0.52), ("ascend910b", "int8", 0.28)],
)
def test_each_fp32_matrix_is_released_before_the_next_is_read(chip, precision, share):
    spec = variant("plain")[0].model_copy(update={"hidden_size": 128, "ffn_size": 512})
    table = spec.weight_table()
    matrices = []

    def read(name):
        assert all(matrix() is None for matrix in matrices)
        array = np.ones(table[name].shape, np.float32)
        if table[name].is_matmul_weight:
            matrices.append(weakref.ref(array))
        return array

    model = load(spec, LazyTensors(table, read), chip, precision)
    fp32_bytes = sum(4 * np.prod(info.shape) for info in table.values())
    assert matrices
    assert sum(weight.nbytes for weight in model.get_parameters()) < share * fp32_bytes


@pytest.mark.parametrize(("chip", "dtype"), [("ascend910b", ms.float32), ("ascend910", ms.float16)])
def test_a_wide_layer_keeps_fp32_weights_only_where_fp32_matmuls_exist(chip, dtype):
    spec, weights = variant("t5")
    model = load(spec.model_copy(update={"wide_outputs": True}), weights, chip, "fp16")
    block = model.decoder.layers[0].feed_forward
    assert (block.up.weight.dtype, block.down.weight.dtype) == (ms.float16, dtype)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_weight_that_is_too_large_for_fp16_is_named(precision):
    spec, weights = variant("plain")
    weights["target_embedding"][5, 0] = 1e5
    with pytest.raises(UserError, match="target_embedding has the value 100000"):
        load(spec, weights, "ascend910", precision)


@pytest.mark.slow
def test_int8_graphs_score_a_vocabulary_of_several_blocks():
    spec, _ = variant("bart", vocab_size=70_000)
    spec = spec.model_copy(update={"encoder_layers": 1, "decoder_layers": 1})
    all_weights = variant("bart", vocab_size=70_000)[1]
    weights = {name: all_weights[name] for name in spec.weight_shapes()}
    sources = [*sentences(2), [65407, 65408, 69999, 3]]
    engine = ModelEngine(load(spec, weights, "cpu", "int8"), 2)
    expected = CpuEngine(spec, dequantized(spec, weights), 2).score(sources, sources[::-1])
    assert engine.score(sources, sources[::-1]) == pytest.approx(expected, abs=1e-3)
