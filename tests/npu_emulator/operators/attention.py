"""Flash attention and its gradient."""

import numpy as np

from .registry import aclnn


def attention_scores(q, k, unused, mask, scale, keep, before, after, heads, layout, precise, mode):
    assert all(item is None or not len(item) for item in unused), "no shift, drop mask or prefix"
    assert (layout, heads, keep, mode) == ("BNSD", q.shape[1], 1, 0)
    assert before >= q.shape[2] and after >= k.shape[2], "the window would hide keys"
    scores = q @ k.swapaxes(-1, -2) * scale
    return scores if mask is None else np.where(mask, np.finfo(np.float32).min, scores)


def flash_attention(q, k, v, shift, drop, padding, mask, prefix, *options):
    scores = attention_scores(q, k, (shift, drop, padding, prefix), mask, *options)
    top = scores.max(-1, keepdims=True)
    total = (weights := np.exp(scores - top)).sum(-1, keepdims=True)
    return top.repeat(8, -1), total.repeat(8, -1), None, weights / total @ v


def flash_attention_grad(
    q, k, v, dy, shift, drop, padding, mask, top, total, _, y, prefix, *options
):
    scores = attention_scores(q, k, (shift, drop, padding, prefix), mask, *options)
    weights = np.exp(scores - top[..., :1]) / total[..., :1]
    ds = weights * (dy @ v.swapaxes(-1, -2) - (dy * y).sum(-1, keepdims=True)) * options[0]
    return ds @ k, ds.swapaxes(-1, -2) @ q, weights.swapaxes(-1, -2) @ dy, None


aclnn("FlashAttentionScore", "TTTTTTTAddiiisiiOOOO", flash_attention)
aclnn("FlashAttentionScoreGrad", "TTTTTTTTTTTTAddiiisiiOOOO", flash_attention_grad)
