"""The slices of all ranks cover each weight exactly once, and need only their own rows."""

import numpy as np
import pytest

from tests.helpers import tiny_config
from transformer.model.spec import ModelSpec
from transformer.model.weight_slices import kept_slice, tensor_slice
from transformer.model.weight_table import initial_weights
from transformer.runtime.rank_layout import RankLayout
from transformer.utils.tensor_files import LazyTensors

MODEL = "model={heads: 4, kv_heads: 2, positions: relative, attention_bias: true}"
TABLE = ModelSpec.from_config(
    tiny_config(MODEL, "model.output_bias=true", "tokenizer.vocab_size=601")
).weight_table()
WEIGHTS = initial_weights(TABLE, seed=3)


@pytest.mark.parametrize(
    ("ranks", "tensor", "sharding"),
    [(2, 1, "full"), (3, 1, "optimizer"), (4, 2, "none"), (6, 2, "full"), (50, 1, "full")],
)
def test_the_first_copies_cover_each_value_once_and_all_ranks_have_one_shape(
    ranks, tensor, sharding
):
    for name, info in TABLE.items():
        slices = [
            kept_slice(info, RankLayout(rank, ranks, tensor, sharding)) for rank in range(ranks)
        ]
        assert len({part.shape for part in slices}) == 1
        numbered = np.arange(1.0, np.prod(info.shape) + 1).reshape(info.shape)
        rebuilt = np.zeros(info.shape)
        for part in slices:
            part.put(part.take(numbered), rebuilt)
            np.testing.assert_array_equal(part.take_from(WEIGHTS, name), part.take(WEIGHTS[name]))
        np.testing.assert_array_equal(rebuilt, numbered)
        held = np.concatenate([part.take(numbered) for part in slices if part.is_first_copy], None)
        np.testing.assert_array_equal(np.sort(held[held > 0]), numbered.ravel())


def test_queries_keys_and_values_are_each_cut_by_head():
    info = TABLE["decoder.layers.0.self_attention.qkv.weight"]  # 32 + 16 + 16 rows
    assert tensor_slice(info, RankLayout(1, 2, 2)).row_ranges == ((16, 32), (40, 48), (56, 64))


def test_a_rank_reads_only_its_rows():
    rows_read = []

    def read_rows(name, start, stop):
        rows_read.extend(range(start, stop))
        return WEIGHTS[name][start:stop]

    part = kept_slice(TABLE["target_embedding"], RankLayout(3, 4, 1, "full"))
    values = part.take_from(LazyTensors(TABLE, pytest.fail, read_rows), "target_embedding")
    assert rows_read == list(range(453, 601))
    assert values.shape == (151, 32) and not values[-3:].any()
