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
        self.clock, self.first, self.second = (
            DropoutSeedGenerator(seed),
            sites.new(0.25),
            sites.new(0.25),
        )

    def construct(self, x):
        dropout_seed, _ = self.clock(ROWS, LENGTH, LENGTH)
        return self.first(x, dropout_seed), self.second(x, dropout_seed)

    def at(self, update, hand=0, hands=1):
        self.clock.state.set_data(Tensor([update, hand, hands], ms.int32))
        outputs = self(Tensor(np.ones((ROWS * LENGTH, WIDTH), np.float32)))
        return [output.asnumpy().reshape(ROWS, LENGTH, WIDTH) for output in outputs]


@pytest.fixture(scope="module")
def sites():
    return TwoSites(seed=1)


def test_a_mask_drops_its_share_and_keeps_the_mean(sites):
    output, _ = sites.at(0)
    assert np.unique(output) == pytest.approx([0, 4 / 3])
    dropped = output == 0
    assert dropped.mean() == pytest.approx(0.25, abs=0.006)
    # The counts for a token and for a channel spread as binomials do.
    assert dropped.sum(2).var() == pytest.approx(WIDTH * 0.1875, rel=0.2)
    assert dropped.sum((0, 1)).var() == pytest.approx(ROWS * LENGTH * 0.1875, rel=0.4)


def test_masks_are_independent_across_everything(sites):
    mask, other_site = sites.at(7)
    others = [other_site, sites.at(8)[0], TwoSites(seed=2).at(7)[0]]
    others += [np.roll(mask, 1, axis) for axis in range(3)]
    for other in others:
        assert abs(np.corrcoef(mask.ravel(), other.ravel())[0, 1]) < 0.02


def test_a_mask_replays_and_belongs_to_the_row_in_the_whole_update(sites):
    whole = sites.at(3)[0]
    for hand in range(2):
        np.testing.assert_array_equal(sites.at(3, hand, 2)[0][: ROWS // 2], whole[hand::2])
