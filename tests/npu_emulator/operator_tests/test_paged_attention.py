"""The emulated paged attention gives what PyTorch gives, and refuses what CANN refuses."""

import numpy as np
import pytest
import torch

from tests.npu_emulator.operators import ACLNN, TensorInfo

OPERATOR = ACLNN["aclnnFusedInferAttentionScoreV2"]
LENGTHS = [20, 32]


def arguments(query, keys, values, mask, tables, block_size=16):
    """Return the operator's inputs for four query heads and two key heads."""
    tensors = [query, [keys], [values], None, mask, None, LENGTHS, *[None] * 7, tables, *[None] * 9]
    return [*tensors, 4, 0.3, 2**31 - 1, 2**31 - 1, "BSH", 2, 0, 0, block_size, 0, False, 0, 0]


def test_the_context_matches_pytorch():
    rng = np.random.RandomState(0)
    query = rng.randn(2, 1, 32).astype(np.float32)
    keys, values = rng.randn(2, 5, 16, 16).astype(np.float32)
    tables, hidden = np.array([[3, 1], [3, 4]]), rng.rand(2, 1, 1, 32) < 0.3
    context, _ = OPERATOR.compute(*arguments(query, keys, values, hidden, tables))
    heads = [
        torch.tensor(array).reshape(2, length, -1, 8).transpose(1, 2)
        for array, length in ((query, 1), (keys[tables], 32), (values[tables], 32))
    ]
    visible = torch.tensor(~hidden & (np.arange(32) < np.reshape(LENGTHS, (2, 1, 1, 1))))
    expected = torch.nn.functional.scaled_dot_product_attention(
        *heads, visible, scale=0.3, enable_gqa=True
    )
    np.testing.assert_allclose(context, expected.reshape(2, 1, 32), atol=1e-5)


def check(chip="a2", dtype="float16", blocks=4, size=16, table="int32", width=2, mask_length=32):
    query, pool = TensorInfo(dtype, (2, 1, 64)), TensorInfo(dtype, (blocks, size, 32))
    mask, tables = TensorInfo("bool", (2, 1, 1, mask_length)), TensorInfo(table, (2, width))
    return OPERATOR.check(chip, arguments(query, pool, pool, mask, tables, size), [query, None])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"chip": "310p"}, "Only these chips"),
        ({"dtype": "float32"}, "both be float16"),
        ({"blocks": 3}, "as many blocks"),
        ({"size": 20}, "multiple of 16"),
        ({"table": "int64"}, "must be int32"),
        ({"width": 1}, "too narrow"),
        ({"mask_length": 16}, "covers the longest"),
    ],
)
def test_a_call_that_breaks_the_contract_is_refused(change, message):
    assert check() == "ai_core"
    with pytest.raises(ValueError, match=message):
        check(**change)
