"""Strict CPU stand-ins for what only an NPU has, written from MindSpore's and CANN's contracts.

The status operators are Python callbacks with no declared side effect, as the real ones have
none: only the data flow of the graph under test puts them in order.
"""

import contextlib

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

from transformer.kernels import attention, dropout, norm
from transformer.model import linear
from transformer.runtime import device, overflow

FP16_MAX = 65504.0


class Npu:
    """What the stand-ins share: the float status, which remembers until it is cleared."""

    status = 0
    events = []  # noqa: RUF012
    copies = 0


def _callback(function):
    return ops.Custom(function, lambda shape: shape, lambda dtype: dtype, "pyfunc")


def _check_dummy(dummy):
    assert dummy.shape == (8,) and dummy.dtype == np.int32


def _clear(dummy):
    _check_dummy(dummy)
    Npu.events.append("clear")
    Npu.status = 0
    return np.zeros(8, np.int32)


def _get(dummy):
    _check_dummy(dummy)
    Npu.events.append("get")
    return np.array([0, 0, 0, Npu.status, 0, 0, 0, 0], np.int32)  # any element may be the one


def _saturate(values):
    Npu.events.append("matmul")
    if not (np.abs(values) <= FP16_MAX).all():
        Npu.status = -(2**31)  # non-zero is all that is promised
    return np.clip(np.nan_to_num(values), -FP16_MAX, FP16_MAX)


class SaturatingMatMul(nn.Cell):
    """a @ b.T in fp16 as a 910A does it: an overflow gives 65,504 and sets the status."""

    def __init__(self):
        super().__init__()
        self.saturate = _callback(_saturate)

    def product(self, a, b):
        return self.saturate(ops.matmul(a.astype(ms.float32), b.astype(ms.float32))).astype(
            ms.float16
        )

    def construct(self, a, b):
        return self.product(a, ops.transpose(b, (1, 0)))

    def bprop(self, a, b, out, dout):
        return self.product(dout, b), self.product(ops.transpose(dout, (1, 0)), a)


@ops.constexpr
def _check_flash(shapes, dtypes, head_num, layout, sparse_mode):
    query, key, value, mask = shapes
    assert layout == "BNSD", "this stand-in knows one layout, and it is not the default"
    rows, heads, queries, head_size = query
    assert dtypes[0] in (ms.float16, ms.bfloat16) and dtypes[0] == dtypes[1] == dtypes[2]
    assert dtypes[3] in (ms.bool_, ms.uint8)
    assert head_num == heads <= 256 and rows <= 2048
    assert head_size % 16 == 0 and head_size <= 512
    assert key == value and (key[0], key[3]) == (rows, head_size) and heads % key[1] == 0
    assert mask in ((rows, heads, queries, key[2]), (rows, 1, queries, key[2]), (queries, key[2]))
    assert sparse_mode in (0, 1), "the other modes need a fixed 2048 x 2048 mask"


def flash_attention_score(
    query, key, value, head_num, attn_mask=None, scalar_value=1.0, input_layout="BSH", sparse_mode=0
):
    _check_flash(
        (query.shape, key.shape, value.shape, attn_mask.shape),
        (query.dtype, key.dtype, value.dtype, attn_mask.dtype),
        head_num,
        input_layout,
        sparse_mode,
    )
    keep = 1.0 - attn_mask.astype(ms.float32)  # 1 means discard
    scores = (
        ops.matmul(query.astype(ms.float32), key.astype(ms.float32).swapaxes(2, 3)) * scalar_value
    )
    weights = ops.softmax(scores - 1e9 * (1.0 - keep)) * keep
    weights = weights / weights.sum(-1, keepdims=True)  # a fully masked row is undefined: NaN here
    return ops.matmul(weights, value.astype(ms.float32)).astype(query.dtype)


@ops.constexpr
def _check_norm(shape, dtype, weight_shape, weight_dtype):
    assert shape[-len(weight_shape) :] == weight_shape and dtype == weight_dtype


def layer_norm(x, normalized_shape, weight, bias, eps=1e-5):
    _check_norm(x.shape, x.dtype, normalized_shape, weight.dtype)
    centred = x - x.mean(-1, keep_dims=True)
    return centred / ops.sqrt((centred * centred).mean(-1, keep_dims=True) + eps) * weight + bias


def rms_norm(x, gamma, epsilon=1e-6):
    _check_norm(x.shape, x.dtype, gamma.shape, gamma.dtype)
    rstd = ops.rsqrt((x * x).mean(-1, keep_dims=True) + epsilon)
    return x * rstd * gamma, rstd


def _copy_to_npu(tensor):
    Npu.copies += 1
    return tensor


@contextlib.contextmanager
def pretend_to_be(chip_name):
    """Run the Ascend branches on this CPU. An operator that the chip lacks is left out."""
    with device.assume_chip(chip_name) as chip, pytest.MonkeyPatch.context() as patch:
        Npu.status, Npu.events, Npu.copies = 0, [], 0
        patch.setattr(norm, "ascend_layer_norm", layer_norm)
        patch.setattr(dropout, "ascend_dropout", nn.Dropout)
        patch.setattr(device, "_copy_to_npu", _copy_to_npu)
        patch.setattr(ms.runtime, "max_memory_allocated", lambda: 123 * 2**20)
        if chip_name != "ascend910":
            patch.setattr(attention, "ascend_flash_attention", flash_attention_score)
            patch.setattr(norm, "ascend_rms_norm", rms_norm)
        if chip.saturates:
            patch.setattr(overflow, "NPUClearFloatStatusV2", lambda: _callback(_clear))
            patch.setattr(overflow, "NPUGetFloatStatusV2", lambda: _callback(_get))
            patch.setattr(linear, "matmul_nt", SaturatingMatMul())
        patch.setattr("transformer.runtime.chips.host_may_have_npu", lambda: True)
        yield patch
