"""Checks the positions and masks that are computed from segment numbers."""

import mindspore as ms
from mindspore import Tensor

from transformer.kernels import segments

MASK = Tensor([[1, 1, 2, 0], [0, 1, 1, 1], [0, 0, 0, 0]], ms.int32)


def test_positions_restart_with_each_sentence():
    assert ms.jit(segments.positions)(MASK).asnumpy().tolist() == [
        [0, 1, 0, 0],
        [0, 0, 1, 2],
        [0] * 4,
    ]


def test_a_query_sees_only_its_sentence_and_padding_sees_key_zero():
    visible = ms.jit(segments.visible_keys)(MASK, MASK, True).asnumpy()
    assert visible[0].tolist() == [[1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [1, 0, 0, 0]]
    assert visible[2].tolist() == [[1, 0, 0, 0]] * 4
