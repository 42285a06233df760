"""Translating the requests that wait at the same time together. No MindSpore."""

from __future__ import annotations

import asyncio
import collections
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from transformer.decoding.search.logits_processors import SearchOptions, SearchRequest
from transformer.translation.translator import Answer, Translator

Answers = list[Answer]

_LONGEST_PAUSE = 0.05  # seconds


class _Job(NamedTuple):
    requests: list[SearchRequest | None]
    n_best: int
    options: SearchOptions
    answers: Future[Answers]


class Batcher:
    """One thread runs the model. What came while it worked is its next batch."""

    def __init__(self, translator: Translator, on_batch: Callable[[int], None]) -> None:
        self._translator, self._on_batch = translator, on_batch
        self._jobs: collections.deque[_Job] = collections.deque()
        self._changed, self._is_open = threading.Condition(), True
        self._thread = threading.Thread(target=self._work, name="translator", daemon=True)
        self._thread.start()

    @property
    def waiting(self) -> int:
        return len(self._jobs)

    async def answer(
        self, requests: list[SearchRequest | None], n_best: int, options: SearchOptions
    ) -> Answers:
        """In turns, so that others get theirs between them, and a client that leaves ends them."""
        order = sorted(
            range(len(requests)), key=lambda at: len(getattr(requests[at], "source", ()))
        )
        found: dict[int, Answer] = {}
        size = self._room(options)
        for start in range(0, len(order), size):
            places = order[start : start + size]
            turn = self.submit([requests[at] for at in places], n_best, options)
            found.update(zip(places, await asyncio.wrap_future(turn)))
        return [found[at] for at in range(len(requests))]

    def submit(
        self, requests: list[SearchRequest | None], n_best: int, options: SearchOptions
    ) -> Future[Answers]:
        job = _Job(requests, n_best, options, Future())
        with self._changed:
            wanted = (one for one in self._jobs if not one.answers.cancelled())
            self._jobs = collections.deque([*wanted, job])
            self._changed.notify()
        return job.answers

    def close(self) -> None:
        """After those that wait."""
        with self._changed:
            self._is_open = False
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or not self._is_open)
                if not self._jobs:
                    return
                taken = self._take_alike()
            if jobs := [job for job in taken if job.answers.set_running_or_notify_cancel()]:
                started = time.monotonic()
                self._answer(jobs)
                self._let_clients_return(jobs, time.monotonic() - started)

    def _let_clients_return(self, answered: list[_Job], seconds: float) -> None:
        """Those just answered often ask again, and one large batch is far quicker than two small.

        A lone client is never held up, nor is a full batch.
        """
        with self._changed:
            expected = min(len(answered) + len(self._jobs), answered[0].options.batch_size)
            self._changed.wait_for(
                lambda: sum(len(job.requests) for job in self._jobs) >= expected,
                min(seconds / 2, _LONGEST_PAUSE),
            )

    def _room(self, options: SearchOptions) -> int:
        return options.batch_size * self._translator.engine.parallel_batches

    def _take_alike(self) -> list[_Job]:
        """The oldest, and as many with its options as the engine takes at once."""
        first = self._jobs.popleft()
        taken, others = [first], []
        room = self._room(first.options) - len(first.requests)
        while self._jobs and room > 0:
            job = self._jobs.popleft()
            if job[1:3] == first[1:3] and len(job.requests) <= room:
                taken.append(job)
                room -= len(job.requests)
            else:
                others.append(job)
        self._jobs.extendleft(reversed(others))
        return taken

    def _answer(self, jobs: list[_Job]) -> None:
        requests = [one for job in jobs for one in job.requests]
        try:
            answers = iter(self._translator.answer(requests, jobs[0].n_best, jobs[0].options))
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].answers.set_exception(error)
            for job in jobs if len(jobs) > 1 else ():  # so that only the one at fault fails
                self._answer([job])
            return
        self._on_batch(len(requests))
        for job in jobs:
            job.answers.set_result([next(answers) for _ in job.requests])
