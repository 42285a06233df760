"""The search, over a made-up model whose next token depends on the source and the whole prefix."""

import dataclasses
import itertools

import numpy as np
import pytest

from transformer.decoding.engines.base import Candidates
from transformer.decoding.search.batching import search
from transformer.decoding.search.logits_processors import SearchOptions

BOS, EOS, WORDS = 0, 1, (2, 3, 4)
SOURCES = [[index] * (1 + index % 4) for index in range(12)]
OPTIONS = SearchOptions(3, 6, 1.0, 5, BOS, EOS, banned_ids=(BOS,))


def next_log_probs(source, prefix):
    logits = 1.5 * np.random.RandomState([*source, 99, *prefix]).randn(5)
    return logits - np.logaddexp.reduce(logits)


def log_prob(source, ids):
    return sum(next_log_probs(source, [BOS, *ids[:at]])[ids[at]] for at in range(len(ids)))


class MadeUpEngine:
    parallel_batches = 2

    def start(self, sources, beam, batch_size):
        assert len(sources) <= batch_size
        return [(source, []) for source in sources for _ in range(beam)]

    def step(self, state, tokens, parents, top_k):
        pairs = zip(parents.ravel(), tokens.ravel())
        state[:] = [(state[parent][0], [*state[parent][1], token]) for parent, token in pairs]
        values = np.array([next_log_probs(*one) for one in state]).reshape(*tokens.shape, -1)
        best = np.argsort(values)[..., -top_k:] if top_k else np.indices(values.shape)[-1]
        return Candidates(best, np.take_along_axis(values, best, -1), values[..., :1] * 0)


def run(sources=SOURCES, **changes):
    return search(MadeUpEngine(), sources, dataclasses.replace(OPTIONS, **changes))


def test_one_beam_is_greedy_search():
    for source, (found,) in zip(SOURCES, run(beam=1)):
        ids = []
        while len(ids) < 6 and EOS not in ids:
            ids.append(1 + int(next_log_probs(source, [BOS, *ids])[1:].argmax()))
        assert found.ids == ids


@pytest.mark.parametrize("penalty", [0.0, 2.0])
def test_a_beam_wider_than_the_space_finds_the_best_of_all(penalty):
    ended = [[*ids, EOS] for count in range(3) for ids in itertools.product(WORDS, repeat=count)]
    everything = ended + [list(ids) for ids in itertools.product(WORDS, repeat=3)]
    for source, found in zip(SOURCES, run(beam=64, max_length=3, length_penalty=penalty)):
        ranked = sorted(
            everything, key=lambda ids: -log_prob(source, ids) / ((5 + len(ids)) / 6) ** penalty
        )
        assert [one.ids for one in found] == ranked


def test_hypotheses_are_distinct_ranked_and_carry_their_true_probability():
    for source, found in zip(SOURCES, run()):
        assert len({tuple(one.ids) for one in found}) == 3
        assert [one.score for one in found] == sorted((one.score for one in found), reverse=True)
        for one in found:
            assert one.log_prob == pytest.approx(log_prob(source, one.ids))
            assert BOS not in one.ids and EOS not in one.ids[:-1] and len(one.ids) <= 6


def test_neighbours_and_batch_size_change_nothing():
    alone = [run([source])[0] for source in SOURCES]
    assert run(batch_size=12) == alone
    assert run(SOURCES[::-1], batch_size=5) == alone[::-1]
