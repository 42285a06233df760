"""Checks the emulator's flash attention against PyTorch, and the rules of it and of dropout."""

import numpy as np
import pytest
import torch

from tests.npu_emulator.operators import ACLNN, TensorInfo

ROWS, HEADS, KEY_HEADS, QUERIES, KEYS, HEAD_SIZE = 2, 4, 2, 3, 8, 16
FROM_BNSD = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.transpose(1, 2),
    "BSH": lambda x: x.transpose(1, 2).flatten(2),
    "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
}


def options(layout="BSH", keep_rate=0.75):
    return 0.3, keep_rate, 2**31 - 1, 2**31 - 1, HEADS, layout, 0, 0


@pytest.mark.parametrize("layout", FROM_BNSD)
def test_flash_attention_and_its_gradient_match_pytorch(layout):
    torch.manual_seed(0)
    query = torch.randn(ROWS, HEADS, QUERIES, HEAD_SIZE, requires_grad=True)
    key, value = (torch.randn(ROWS, KEY_HEADS, KEYS, HEAD_SIZE, requires_grad=True) for _ in "kv")
    hidden = (torch.rand(ROWS, 1, QUERIES, KEYS) < 0.4) & (torch.arange(KEYS) > 0)
    is_kept = torch.rand(ROWS, HEADS, QUERIES, KEYS) < 0.75
    scores = query @ key.repeat_interleave(2, 1).transpose(2, 3) * 0.3
    weights = scores.masked_fill(hidden, -torch.inf).softmax(3) * is_kept / 0.75
    context = weights @ value.repeat_interleave(2, 1)
    context_grad = torch.randn_like(context)
    context.backward(context_grad)

    def arrays(*tensors):
        return [FROM_BNSD[layout](tensor.detach()).numpy() for tensor in tensors]

    drop_mask = (is_kept * 2 ** torch.arange(KEYS)).sum(3).to(torch.uint8).numpy()
    inputs, masks = arrays(query, key, value), (None, drop_mask, None, hidden.numpy())
    outputs = ACLNN["aclnnFlashAttentionScore"].compute(*inputs, *masks, None, *options(layout))
    grads = ACLNN["aclnnFlashAttentionScoreGrad"].compute(
        *inputs, *arrays(context_grad), *masks, *outputs, None, *options(layout)
    )
    expected = arrays(context, query.grad, key.grad, value.grad)
    for values, reference in zip((outputs[3], *grads[:3]), expected):
        np.testing.assert_allclose(values, reference, atol=1e-5)


def check_flash(chip="a2", key_heads=KEY_HEADS, mask_queries=QUERIES, mask_bytes=24, **settings):
    query = TensorInfo("bfloat16", (ROWS, QUERIES, HEADS * HEAD_SIZE))
    key = TensorInfo("bfloat16", (ROWS, KEYS, key_heads * HEAD_SIZE))
    mask = TensorInfo("bool", (ROWS, 1, mask_queries, KEYS))
    drop_mask = TensorInfo("uint8", (mask_bytes,))
    statistics = TensorInfo("float32", (ROWS, HEADS, QUERIES, 8))
    inputs = [query, key, key, None, drop_mask, None, mask, None, *options(**settings)]
    outputs = [statistics, statistics, None, query]
    return ACLNN["aclnnFlashAttentionScore"].check(chip, inputs, outputs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"chip": "910a"}, "Only Atlas A2 and A3"),
        ({"key_heads": 3}, "must divide"),
        ({"mask_queries": 1}, "one of the shapes"),
        ({"mask_bytes": 23}, "a bit for each score"),
        ({"layout": "BNSD"}, "axes of the layout"),
        ({"keep_rate": 0.0}, "keepProb must be above 0"),
    ],
)
def test_flash_attention_refuses_what_cann_refuses(change, message):
    assert check_flash() == "ai_core"
    with pytest.raises(ValueError, match=message):
        check_flash(**change)


def test_the_lowest_bit_of_a_dropout_mask_belongs_to_the_first_value():
    mask = np.array([0b101] + [0] * 15, np.uint8)
    output = ACLNN["aclnnDropoutDoMask"].compute(np.ones(4, np.float32), mask, 0.5)
    assert output.tolist() == [2, 0, 2, 0]


def test_a_910a_generates_dropout_masks_on_the_ai_cpu():
    check = ACLNN["aclnnDropoutGenMaskV2"].check
    inputs = [[3, 50], 0.1, 1, 0, 0]
    placements = [check(chip, inputs, [TensorInfo("uint8", (32,))]) for chip in ("910a", "a2")]
    assert placements == ["ai_cpu", "ai_core"]
    with pytest.raises(ValueError, match="32 elements"):
        check("a2", inputs, [TensorInfo("uint8", (19,))])
