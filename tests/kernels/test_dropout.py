"""Checks the statistics and the reproducibility of hashed dropout."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, nn

from transformer.kernels.dropout import DropoutSeedGenerator, DropoutSites

ROWS, LENGTH, WIDTH = 16, 32, 128


class TwoSites(nn.Cell):
    def __init__(self, seed):
        super().__init__()
        sites = DropoutSites("hashed", seed)
        self.seed_generator = DropoutSeedGenerator(seed)
        self.first = sites.new(0.25)
        self.second = sites.new(0.25)

    def construct(self, x):
        dropout_seed, _ = self.seed_generator(ROWS, LENGTH, LENGTH)
        return self.first(x, dropout_seed), self.second(x, dropout_seed)

    def outputs_at(self, update, micro_batch_index=0, micro_batch_count=1):
        self.seed_generator.state.set_data(
            Tensor([update, micro_batch_index, micro_batch_count], ms.int32)
        )
        outputs = self(Tensor(np.ones((ROWS * LENGTH, WIDTH), np.float32)))
        return [output.asnumpy().reshape(ROWS, LENGTH, WIDTH) for output in outputs]


@pytest.fixture(scope="module")
def sites():
    return TwoSites(seed=1)


def test_dropout_has_the_requested_rate_and_keeps_the_mean(sites):
    output, _ = sites.outputs_at(0)
    assert np.unique(output) == pytest.approx([0, 4 / 3])
    dropped = output == 0
    assert dropped.mean() == pytest.approx(0.25, abs=0.006)
    # The numbers of drops per token and per channel have the variance of a binomial distribution.
    assert dropped.sum(2).var() == pytest.approx(WIDTH * 0.1875, rel=0.2)
    assert dropped.sum((0, 1)).var() == pytest.approx(ROWS * LENGTH * 0.1875, rel=0.4)


def test_masks_are_independent_across_sites_updates_seeds_and_positions(sites):
    mask, other_site = sites.outputs_at(7)
    others = [other_site, sites.outputs_at(8)[0], TwoSites(seed=2).outputs_at(7)[0]]
    others += [np.roll(mask, 1, axis) for axis in range(3)]
    for other in others:
        assert abs(np.corrcoef(mask.ravel(), other.ravel())[0, 1]) < 0.02


def test_a_row_gets_the_same_mask_however_the_update_is_split_into_micro_batches(sites):
    whole = sites.outputs_at(3)[0]
    for micro_batch_index in range(2):
        np.testing.assert_array_equal(
            sites.outputs_at(3, micro_batch_index, 2)[0][: ROWS // 2], whole[micro_batch_index::2]
        )
