"""Requests that arrive, leave and are set back at random get the results that they get alone."""

import functools
import logging

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.decoding.search.test_beam import OPTIONS, SOURCES, FakeEngine
from tests.kernels.cases import search_options, sentences, variant
from transformer.decoding.block_manager import BlockManager
from transformer.decoding.engines.cpu_engine import CpuEngine
from transformer.decoding.engines.ensemble import Ensemble
from transformer.decoding.engines.paged import PagedEngine, PagedRunner
from transformer.decoding.jobs import Job
from transformer.decoding.paged_batch import NULL_BLOCK, NextTokens
from transformer.decoding.scheduler import ContinuousScheduler
from transformer.decoding.search.batching import search
from transformer.decoding.search.requests import SearchRequest


class HashEngine(PagedEngine):
    """A model whose cache holds token ids, and whose output depends on all that it reads there.

    Any mistake in the block tables, the copies or the prefill changes its output.
    """

    def __init__(self, family, block_size):
        super().__init__(variant(family)[0], 2, block_size, 4)
        self.prefilled_tokens = 0
        self.steps = []

    def new_cache(self, block_count):
        return np.full((block_count, self.block_size), -1)

    def encode(self, cache, batch):
        assert (batch.slot_mapping // self.block_size != NULL_BLOCK).all()
        cache.flat[batch.slot_mapping] = batch.ids

    def prefill(self, cache, batch):
        self.prefilled_tokens += len(batch.ids)
        self.encode(cache, batch)

    def decode(self, cache, batch, copies, top_k, distribution_rows):
        assert not set(copies.sources) & set(copies.destinations)
        cache[copies.destinations] = cache[copies.sources]
        self.encode(cache, batch)
        self.steps.append(len(batch.ids))
        log_probs = []
        for row, position in enumerate(batch.positions):
            seen = cache[batch.block_tables[row]].ravel()[: position + 1].tolist()
            if self.spec.has_encoder:
                source = cache[batch.source_block_tables[row]].ravel()
                seen = [*source[: batch.source_lengths[row]].tolist(), *seen]
            log_probs.append(self.distribution(seen))
        return NextTokens.from_distributions(
            np.array(log_probs), np.ones(len(log_probs), np.float32), top_k, distribution_rows
        )

    def distribution(self, seen):
        logits = 2 * np.random.default_rng(seen).standard_normal(self.spec.vocab_size, np.float32)
        logits[search_options(self.spec).eos_id] += 3
        return logits - np.logaddexp.reduce(logits)

    def token_log_probs(self, sources, targets):
        start = [self.bos_id] * self.spec.has_encoder
        return [
            np.array(
                [
                    self.distribution([*source, *start, *ids[:end]])[token]
                    for end, token in enumerate(ids)
                ]
            )
            for source, ids in zip(sources, targets)
        ]


@functools.cache
def engine_named(name):
    kind, family, detail = name
    if kind == "hash":
        return HashEngine(family, detail)
    return CpuEngine(*variant(family), 2, detail)


def random_job(rng, spec):
    def pick(*choices):
        return choices[rng.randint(len(choices))]

    changes = {
        "beam": pick(1, 1, 2, 4, 5),
        "max_length": pick(3, 9, 20),
        "min_length": pick(0, 0, 3),
        "length_penalty": pick(0.0, 1.0),
        "no_repeat_ngram": pick(0, 0, 2),
        "repetition_penalty": pick(1.0, 1.0, 1.3, 0.8),
        "banned_ids": pick([], [0, 2], [5, 6, 7]),
        "forced_end": pick(False, True),
        "batch_size": 6,
    }
    if rng.rand() < 0.4:
        changes |= {"sample": True, "seed": rng.randint(99), "temperature": pick(0.7, 1.5)}
        changes |= {"top_k": pick(0, 3, 129), "top_p": pick(1.0, 0.8)}
    # The sources begin alike, so that prompts share blocks.
    sources = [
        [9, 8, 7, 6, 5, 4][: rng.randint(7)] + [*rng.randint(4, 9, rng.randint(1, 9)).tolist()]
        for _ in range(pick(1, 1, 2, 7))
    ]
    requests = [
        SearchRequest(ids, pick((), (), (11, 12)), line) for line, ids in enumerate(sources)
    ]
    return requests, search_options(spec).model_copy(update=changes)


def run_at_random(engine, seed, cache_tokens):
    """Return the complete jobs, and the number of times that a sentence was set back."""
    rng = np.random.RandomState(seed)
    runner = PagedRunner(engine, cache_tokens // engine.block_size)
    scheduler = ContinuousScheduler(runner)
    unsent = [Job(*random_job(rng, engine.spec)) for _ in range(10)]
    ended = []
    while unsent or scheduler.jobs:
        while unsent and rng.rand() < 0.4:
            scheduler.add(unsent.pop())
        if scheduler.jobs and rng.rand() < 0.04:
            scheduler.jobs[rng.randint(len(scheduler.jobs))].cancel()
        ended += scheduler.step()
        assert scheduler.last_batch_size <= 6
    assert len(ended) == 10
    assert runner.blocks.block_count == cache_tokens // engine.block_size
    assert runner.blocks.free_count == runner.blocks.block_count - 1
    assert sorted(runner.blocks.allocate(runner.blocks.free_count)) == [
        *range(1, runner.blocks.block_count)
    ]
    return [job for job in ended if not job.is_cancelled], scheduler.set_back_count


@pytest.mark.parametrize(
    "name",
    [
        ("hash", "plain", 4),
        ("hash", "gpt", 3),
        ("cpu", "t5", "fp32"),
        ("cpu", "bart", "int8"),
        ("cpu", "rotary gpt", "int8"),
    ],
    ids=lambda name: " ".join(map(str, name)),
)
def test_a_result_does_not_depend_on_its_neighbours_or_on_being_set_back(name):
    engine = engine_named(name)
    set_back_counts = []

    @settings(max_examples=8)
    @given(st.integers(0, 2**31), st.sampled_from([60, 100, 160]))
    def check(seed, cache_tokens):
        jobs, set_back_count = run_at_random(engine, seed, cache_tokens)
        set_back_counts.append(set_back_count)
        for job in jobs:
            for sentence, hypotheses in zip(job.sentences, job.results()):
                assert [hypotheses] == search(engine, [sentence.request], job.options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformer.decoding.scheduler._SHARED_PREFILL_TOKENS", 5)
        check()
    assert sum(set_back_counts) > 5


@pytest.mark.parametrize("family", ["plain", "gpt"])
@pytest.mark.parametrize("block_size", [1, 4, 16])
def test_beams_that_share_and_copy_blocks_read_their_own_tokens(family, block_size):
    engine = HashEngine(family, block_size)
    sources = sentences(5)
    for source, hypotheses in zip(sources, search(engine, sources, search_options(engine.spec))):
        expected = engine.score([source] * len(hypotheses), [result.ids for result in hypotheses])
        assert [result.log_prob for result in hypotheses] == pytest.approx(expected)


def test_prompts_that_begin_alike_are_prefilled_once():
    engine = HashEngine("gpt", 4)
    prompts = [[*range(20, 36), ending, 9] for ending in range(5, 10)]
    search(engine, prompts, search_options(engine.spec, sample=True))
    assert engine.prefilled_tokens == 16 + len(prompts)


def test_a_short_job_joins_at_once_and_the_heavy_job_gets_only_a_share():
    engine = HashEngine("plain", 1)
    heavy_options = search_options(engine.spec, sample=True, beam=16, min_length=29, batch_size=32)
    heavy = Job([SearchRequest(source) for source in sentences(40)], heavy_options)
    short = Job(
        [SearchRequest([5, 6])], search_options(engine.spec, beam=1, max_length=3, min_length=3)
    )
    with engine.runner() as runner:
        scheduler = ContinuousScheduler(runner)
        scheduler.add(heavy)
        scheduler.step()
        scheduler.add(short)
        assert [scheduler.step() for _ in range(3)] == [[], [], [short]]
        assert engine.steps == [160, 17, 1, 17]
        heavy.cancel()
        assert scheduler.step() == [heavy] and len(engine.steps) == 4
        assert runner.blocks.free_count == runner.blocks.block_count - 1


def test_a_long_prompt_is_prefilled_in_chunks_between_the_steps_of_a_short_job():
    engine = HashEngine("gpt", 4)
    options = search_options(engine.spec, beam=1, max_length=3, min_length=3)
    options = options.model_copy(update={"prompt_window": 2000})
    long, short = (Job([SearchRequest(ids)], options) for ids in ([7] * 1001, [5]))
    prefilled = []
    with engine.scheduler() as scheduler:
        scheduler.add(long)
        scheduler.step()
        scheduler.add(short)
        while scheduler.jobs:
            prefilled.append(engine.prefilled_tokens)
            scheduler.step()
    assert prefilled[:5] == [512, 576, 640, 704, 1000] and short.results()
    (hypothesis,) = long.results()[0]
    assert [hypothesis.log_prob] == pytest.approx(engine.score([[7] * 1001], [hypothesis.ids]))


def test_long_int8_prompts_do_not_depend_on_sharing_their_beginning():
    spec, weights = variant("gpt", max_positions=300)
    engine = CpuEngine(spec, weights, 2, "int8")
    prompts = [[*range(4, 124), ending] for ending in (5, 6, 7)]
    alone = [search(engine, [prompt], search_options(spec))[0] for prompt in prompts]
    assert search(engine, prompts, search_options(spec)) == alone


def test_beams_that_were_set_back_need_room_only_for_their_distinct_tokens():
    blocks = BlockManager(20, 2)
    histories = [(1, 2, 3, 4, 5), (1, 2, 3, 4, 6), (1, 2, 3, 7, 8), (1, 2, 3, 4, 5)]
    assert blocks.count_new_blocks(histories, None) == 6
    blocks.allocate_prompt((1, 2, 9), NULL_BLOCK)
    assert blocks.count_new_blocks(histories, NULL_BLOCK) == 5


def test_the_cache_stays_within_its_limit_unless_one_sentence_needs_more(caplog):
    engine = CpuEngine(*variant("plain"), 2)
    engine.parallel_batches = 1
    sources, options = sentences(30), search_options(engine.spec)
    expected = search(engine, sources, options)
    engine.limit_cache(0.2)
    with caplog.at_level(logging.WARNING):
        assert search(engine, sources, options) == expected and not caplog.text
        with engine.runner() as runner:
            assert 0 < sum(layer.nbytes for layer in runner.cache.layer_caches) <= 0.2 * 2**20
        engine.limit_cache(0.01)
        assert search(engine, sources, options) == expected
    assert "needs more than the whole KV cache" in caplog.text


def test_a_job_whose_output_is_not_a_number_fails_alone():
    spec, weights = variant("bart")
    weights["source_embedding"][77] = np.nan
    engine = CpuEngine(spec, weights, 2)
    options = search_options(spec)
    good, bad = (Job([SearchRequest([5, token, 3])], options) for token in (6, 77))
    with engine.scheduler() as scheduler:
        scheduler.add(bad)
        scheduler.add(good)
        while scheduler.jobs:
            scheduler.step()
    assert good.results() == search(engine, [[5, 6, 3]], options)
    with pytest.raises(FloatingPointError):
        bad.results()


def test_jobs_with_other_beams_take_turns_in_an_engine_with_closed_batches():
    variations = [{"beam": 3}, {"beam": 2}, {"beam": 3, "sample": True, "seed": 1}, {"beam": 3}]
    requests = [SearchRequest(source, (), line) for line, source in enumerate(SOURCES)]
    jobs = [Job(requests, OPTIONS.model_copy(update=changes)) for changes in variations]
    with FakeEngine().scheduler() as scheduler:
        for job in jobs:
            scheduler.add(job)
        scheduler.step()
        jobs[-1].cancel()
        while scheduler.jobs:
            scheduler.step()
    for job in jobs[:-1]:
        assert job.results() == search(FakeEngine(), requests, job.options)


def test_an_ensemble_with_closed_batches_restarts_a_sentence_that_is_set_back():
    spec, weights = variant("plain", 5)
    paged = CpuEngine(spec, weights, 0)
    ensemble = Ensemble([paged, FakeEngine()])
    sources = [[token % 5 for token in source] for source in SOURCES]
    options = OPTIONS.model_copy(update={"sample": True, "seed": 1, "min_length": 5})
    expected = search(ensemble, sources, options)
    paged.limit_cache(50 * paged.parallel_batches * paged.bytes_per_block / 2**20)
    assert search(ensemble, sources, options) == expected
