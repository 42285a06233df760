import asyncio
import threading
from types import SimpleNamespace

import pytest

from transformer import UserError
from transformer.serving.batching import Batcher


class Echo:
    """A translator that waits to be let go, and notes its batches."""

    engine = SimpleNamespace(parallel_batches=1)

    def __init__(self):
        self.batches, self.is_busy, self.may_go = [], threading.Event(), threading.Event()

    def answer(self, requests, n_best, options):
        self.is_busy.set()
        assert self.may_go.wait(60)
        self.batches.append("".join(requests))
        if "!" in requests:
            raise UserError("bad")
        return [one.upper() for one in requests]


def after_a_wait(*jobs, cancelled=None):
    """The answers to jobs that come while another is in hand, and the batches that they make."""
    echo = Echo()
    batcher = Batcher(echo, lambda size: None)

    def submit(texts, beam=4):
        return batcher.submit(list(texts), 1, SimpleNamespace(batch_size=4, beam=beam))

    submit("0")
    assert echo.is_busy.wait(60)
    answers = [submit(*job) for job in jobs]
    assert cancelled is None or answers[cancelled].cancel()
    echo.may_go.set()
    batcher.close()
    return answers, echo.batches[1:]


def test_those_with_the_same_options_share_a_batch_and_none_is_starved():
    jobs = ["ab"], ["c", 1], ["def"], ["g"], ["h", 1], ["ijklm"]
    answers, batches = after_a_wait(*jobs)
    assert batches == ["abg", "ch", "def", "ijklm"]
    assert ["".join(one.result()) for one in answers] == [job[0].upper() for job in jobs]


def test_one_that_fails_or_leaves_spoils_no_other():
    (first, bad, _, last), batches = after_a_wait(["a"], ["!"], ["b"], ["c"], cancelled=2)
    assert (first.result(), last.result(), batches[0]) == (["A"], ["C"], "a!c")
    with pytest.raises(UserError):
        bad.result()


def test_a_large_request_takes_turns_and_those_that_left_are_forgotten():
    echo, options = Echo(), SimpleNamespace(batch_size=4)
    batcher = Batcher(echo, lambda size: None)

    async def ask():
        large = asyncio.ensure_future(batcher.answer(list("abcdefgh"), 1, options))
        assert await asyncio.to_thread(echo.is_busy.wait, 60)
        batcher.submit(["x"], 1, options).cancel()
        batcher.submit(["y"], 1, options)
        assert batcher.waiting == 1
        echo.may_go.set()
        return await large

    assert asyncio.run(ask()) == list("ABCDEFGH") and echo.batches == ["abcd", "y", "efgh"]
