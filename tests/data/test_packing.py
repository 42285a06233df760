"""Test how pairs are packed into rows, shuffled, and divided among ranks."""

import itertools
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from transformer.data import sampler
from transformer.data.packing import build_batch, pack
from transformer.data.sampler import Cursor, RowSampler, UpdateLayout


def realistic_lengths(count):
    """Return source and target lengths that are distributed like those of real sentences."""
    rng = np.random.RandomState(0)
    targets = np.clip(rng.gamma(8, 2, count), 2, 60).astype(int)
    return np.clip(targets + rng.randint(-3, 3, count), 2, 60), targets


@given(st.lists(st.tuples(st.integers(1, 32), st.integers(1, 32)), max_size=60))
def test_each_pair_is_packed_once_and_no_row_overflows(pairs):
    lengths = np.array(pairs, int).reshape(-1, 2)
    rows = pack(*lengths.T, 32)
    assert sorted(pair for row in rows for pair in row) == list(range(len(pairs)))
    assert all(row and lengths[row].sum(axis=0).max() <= 32 for row in rows)


def test_rows_are_nearly_full():
    sources, targets = realistic_lengths(3000)
    assert targets.sum() / (64 * len(pack(sources, targets, 64))) > 0.97


def test_a_batch_numbers_its_segments():
    batch = build_batch([[1, 0]], [[5, 3], [6, 7, 3]], [[8, 9, 3], [4, 3]], (2, 6), bos_id=2)
    assert [array[0].tolist() for array in batch] == [
        [6, 7, 3, 5, 3, 0],
        [1, 1, 1, 2, 2, 0],
        [2, 4, 2, 8, 9, 0],
        [1, 1, 2, 2, 2, 0],
        [4, 3, 8, 9, 3, 0],
        [1, 1, 2, 2, 2, 0],
    ]
    assert not np.array(batch)[:, 1].any()


@pytest.fixture
def new_sampler(monkeypatch):
    monkeypatch.setattr(sampler, "WINDOW", 40)
    return lambda seed=1: RowSampler(*realistic_lengths(100), 64, seed)


def test_each_epoch_holds_every_pair_once_in_a_new_order(new_sampler):
    rows, cursor = new_sampler().take(Cursor(), 10**6, max_epochs=2)
    pairs = [pair for row in rows for pair in row]
    assert sorted(pairs[:100]) == sorted(pairs[100:]) == list(range(100))
    assert pairs[:100] != pairs[100:]
    assert cursor == Cursor(2, 0, 0)
    assert new_sampler().count_rows(2) == len(rows)
    assert new_sampler(seed=2).take(Cursor(), 5)[0] != rows[:5]


def test_a_new_sampler_resumes_from_any_cursor(new_sampler):
    uninterrupted, _ = new_sampler().take(Cursor(), 70)
    resumed, cursor = [], Cursor()
    for _ in range(10):
        rows, cursor = new_sampler().take(cursor, 7)
        resumed += rows
    assert resumed == uninterrupted
    assert cursor.epoch >= 2


@given(st.integers(1, 70), st.integers(1, 9), st.integers(1, 20))
def test_the_shares_of_an_update_are_disjoint_even_and_within_the_limit(rows, ranks, max_rows):
    layout = UpdateLayout.plan(rows, ranks, max_rows)
    shares = [share for rank in range(ranks) for share in layout.share(list(range(rows)), rank)]
    assert sorted(row for share in shares for row in share) == list(range(rows))
    assert max(map(len, shares)) == layout.rows_per_batch <= max_rows
    assert min(map(len, shares)) >= layout.rows_per_batch - 1


@given(
    st.lists(st.tuples(st.integers(0, 40), st.sampled_from([0.5, 1, 2])), min_size=1, max_size=3),
    st.lists(st.tuples(st.integers(1, 9), st.integers(1, 3), st.integers(1, 4)), min_size=1),
    st.integers(1, 12),
    st.integers(5, 50),
)
def test_no_pair_is_lost_repeated_or_misaligned_over_ranks_and_resumes(mix, stages, rows, window):
    """Each stage is a resume with its own ranks, micro-batch size and number of updates."""
    mix = [(2 * size, weight) for size, weight in [(1, 1), *mix]]
    weights = [weight for size, weight in mix for _ in range(size)]
    lengths = [side[: len(weights)] for side in realistic_lengths(300)]
    sources, targets = ([[pair + 1] * size for pair, size in enumerate(side)] for side in lengths)
    seen, cursor = [], Cursor()
    with mock.patch.object(sampler, "WINDOW", window):
        for ranks, max_rows, updates in itertools.cycle(stages):
            resumed = RowSampler(*lengths, 64, 1, mix)
            layout = UpdateLayout.plan(rows, ranks, max_rows)
            for _ in range(updates):
                taken, cursor = resumed.take(cursor, rows, max_epochs=2)
                shares = [share for rank in range(ranks) for share in layout.share(taken, rank)]
                for share in shares:
                    batch = build_batch(share, sources, targets, (layout.rows_per_batch, 64), 0)
                    seen += unpack(batch)
            if cursor.epoch == 2:
                break
    expected = [
        pair for *pair, weight in zip(sources, targets, weights) for _ in range(int(2 * weight))
    ]
    assert sorted(seen) == expected


def unpack(batch):
    """Return the source ids and target ids of each pair in a batch."""
    return [
        [source[source_mask == segment].tolist(), target[target_mask == segment].tolist()]
        for source, source_mask, target, target_mask in zip(*batch[:2], *batch[4:])
        for segment in range(1, target_mask.max() + 1)
    ]
