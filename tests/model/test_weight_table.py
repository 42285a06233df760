"""Checks the weight table against the model that is built from the same spec."""

import hashlib

import mindspore as ms
import pytest

from tests.kernels.cases import VARIANTS, variant
from transformer.config.sections.model import FinetuneConfig, LoraConfig
from transformer.model.linear import Linear
from transformer.model.transformer import Transformer
from transformer.model.weight_table import WeightKind
from transformer.runtime.backend import Backend

LORA = FinetuneConfig(model="start", lora=LoraConfig(rank=2))


@pytest.mark.parametrize("name", VARIANTS)
def test_the_table_describes_every_weight_of_the_built_model(name):
    spec, _ = variant(name)
    model = Transformer(spec, Backend())
    assert model.weight_table == spec.weight_table()
    model.adapt(LORA, seed=0)
    table = model.weight_table
    assert {name: (info.shape, info.dtype) for name, info in table.items()} == {
        name: (array.shape, array.dtype) for name, array in model.export_weights().items()
    }
    assert {
        name: info.blocks for name, info in table.items() if info.kind is WeightKind.LAYER_MATRIX
    } == {
        f"{name}.weight": cell.blocks
        for name, cell in model.cells_and_names()
        if isinstance(cell, Linear)
    }


def test_shard_axes_split_the_heads_and_the_inner_width_but_never_the_hidden_size():
    spec, _ = variant("bart")
    spec = spec.model_copy(update={"attention_size": 48})
    for name, info in spec.weight_table().items():
        if info.kind is WeightKind.POSITION_TABLE:
            assert info.shard_axis is None
        else:
            axes = [axis for axis, size in enumerate(info.shape) if size != spec.hidden_size]
            assert axes == ([] if info.shard_axis is None else [info.shard_axis]), name


def test_only_layer_matrices_and_token_tables_are_stored_in_fp16():
    model = Transformer(variant("bart")[0], Backend())
    model.store_in_fp16()
    for name, weight in model.named_weights().items():
        is_large = weight.ndim == 2 and not name.endswith(".positions")
        assert weight.dtype == (ms.float16 if is_large else ms.float32), name


@pytest.mark.parametrize(
    ("name", "expected"), [("t5", "eda5a04f6287dd9b"), ("bart", "ccc64b775e5f2a56")]
)
def test_a_seed_always_gives_the_same_initial_weights_and_adapters(name, expected):
    model = Transformer(variant(name)[0], Backend(), seed=7)
    model.adapt(LORA, seed=7)
    weights = model.export_weights()
    content = b"".join(weights[name].tobytes() for name in sorted(weights))
    assert hashlib.sha256(content).hexdigest()[:16] == expected
