"""Tests how the server combines waiting requests into batches."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from transformer import UserError
from transformer.serving.batching import Batcher


class FakeTranslator:
    """Translates to upper case and records its batches. It blocks until `may_continue` is set."""

    searcher = SimpleNamespace(parallel_batches=1)

    def __init__(self):
        self.batches = []
        self.is_busy = threading.Event()
        self.may_continue = threading.Event()

    def answer(self, requests, n_best, options):
        self.is_busy.set()
        assert self.may_continue.wait(60)
        self.batches.append("".join(requests))
        if "!" in requests:
            raise UserError("bad")
        return [request.upper() for request in requests]


def submit_while_busy(*jobs, cancelled=None):
    """Submit jobs while the translator is busy. Return their futures and their batches."""
    translator = FakeTranslator()
    batcher = Batcher(translator, lambda size: None)

    def submit(texts, beam=4):
        return batcher.submit(list(texts), 1, SimpleNamespace(batch_size=4, beam=beam))

    submit("0")
    assert translator.is_busy.wait(60)
    futures = [submit(*job) for job in jobs]
    assert cancelled is None or futures[cancelled].cancel()
    translator.may_continue.set()
    batcher.close()
    return futures, translator.batches[1:]


def test_jobs_with_the_same_options_share_a_batch_and_every_job_is_answered():
    jobs = ["ab"], ["c", 1], ["def"], ["g"], ["h", 1], ["ijklm"]
    futures, batches = submit_while_busy(*jobs)
    assert batches == ["abg", "ch", "def", "ijklm"]
    assert ["".join(future.result()) for future in futures] == [job[0].upper() for job in jobs]


def test_a_failed_or_cancelled_job_does_not_affect_the_other_jobs():
    (first, bad, _, last), batches = submit_while_busy(["a"], ["!"], ["b"], ["c"], cancelled=2)
    assert (first.result(), last.result(), batches[0]) == (["A"], ["C"], "a!c")
    with pytest.raises(UserError):
        bad.result()


def test_other_jobs_run_between_the_batches_of_a_large_request_and_cancelled_jobs_are_dropped():
    translator = FakeTranslator()
    options = SimpleNamespace(batch_size=4)
    batcher = Batcher(translator, lambda size: None)

    async def ask():
        large = asyncio.ensure_future(batcher.answer(list("abcdefgh"), 1, options))
        assert await asyncio.to_thread(translator.is_busy.wait, 60)
        batcher.submit(["x"], 1, options).cancel()
        batcher.submit(["y"], 1, options)
        assert batcher.waiting == 1
        translator.may_continue.set()
        return await large

    assert asyncio.run(ask()) == list("ABCDEFGH")
    assert translator.batches == ["abcd", "y", "efgh"]
