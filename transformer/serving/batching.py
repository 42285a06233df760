"""Combines the HTTP requests that wait at the same time into batches.

This module does not import MindSpore.
"""

from __future__ import annotations

import asyncio
import collections
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from transformer.decoding.options import SearchOptions
from transformer.decoding.search.requests import SearchRequest
from transformer.translation.translator import Answer, Translator

Answers = list[Answer]

_MAX_WAIT_SECONDS = 0.05


class _Job(NamedTuple):
    """Lines from a single HTTP request, and the future that receives their answers."""

    requests: list[SearchRequest | None]
    n_best: int
    options: SearchOptions
    future: Future[Answers]


class Batcher:
    """Runs the model on one thread. The jobs that arrive while it is busy form its next batch."""

    def __init__(self, translator: Translator, on_batch: Callable[[int], None]) -> None:
        self._translator = translator
        self._on_batch = on_batch
        self._queue: collections.deque[_Job] = collections.deque()
        self._queue_changed = threading.Condition()
        self._is_open = True
        self._thread = threading.Thread(target=self._run, name="translator", daemon=True)
        self._thread.start()

    @property
    def waiting(self) -> int:
        """The number of jobs in the queue."""
        return len(self._queue)

    async def answer(
        self, requests: list[SearchRequest | None], n_best: int, options: SearchOptions
    ) -> Answers:
        """Translate the lines of an HTTP request, and return their answers in the same order.

        The lines are submitted one batch at a time, so that other clients are served in between,
        and so that the work stops if the client disconnects.
        """
        by_length = sorted(
            range(len(requests)), key=lambda index: len(getattr(requests[index], "source", ()))
        )
        answers: dict[int, Answer] = {}
        capacity = self._capacity(options)
        for start in range(0, len(by_length), capacity):
            indices = by_length[start : start + capacity]
            future = self.submit([requests[index] for index in indices], n_best, options)
            answers.update(zip(indices, await asyncio.wrap_future(future)))
        return [answers[index] for index in range(len(requests))]

    def submit(
        self, requests: list[SearchRequest | None], n_best: int, options: SearchOptions
    ) -> Future[Answers]:
        """Add a job to the queue, and remove the jobs that have been cancelled."""
        new_job = _Job(requests, n_best, options, Future())
        with self._queue_changed:
            active_jobs = (job for job in self._queue if not job.future.cancelled())
            self._queue = collections.deque([*active_jobs, new_job])
            self._queue_changed.notify()
        return new_job.future

    def close(self) -> None:
        """Finish the jobs in the queue, and then stop the thread."""
        with self._queue_changed:
            self._is_open = False
            self._queue_changed.notify()
        self._thread.join()

    def _run(self) -> None:
        while True:
            with self._queue_changed:
                self._queue_changed.wait_for(lambda: self._queue or not self._is_open)
                if not self._queue:
                    return
                batch = self._take_batch()
            if jobs := [job for job in batch if job.future.set_running_or_notify_cancel()]:
                start_time = time.monotonic()
                self._translate(jobs)
                self._wait_for_returning_clients(jobs, time.monotonic() - start_time)

    def _wait_for_returning_clients(self, answered: list[_Job], batch_seconds: float) -> None:
        """Wait briefly, because the clients that were just answered often send another request.

        One large batch is much faster than two small batches. The wait ends as soon as those
        clients have sent new requests or a batch is full, so a client that is the only one is never
        delayed.
        """
        with self._queue_changed:
            expected = min(len(answered) + len(self._queue), answered[0].options.batch_size)
            self._queue_changed.wait_for(
                lambda: sum(len(job.requests) for job in self._queue) >= expected,
                min(batch_seconds / 2, _MAX_WAIT_SECONDS),
            )

    def _capacity(self, options: SearchOptions) -> int:
        """Return the number of lines that the model can translate at the same time."""
        return options.batch_size * self._translator.searcher.parallel_batches

    def _take_batch(self) -> list[_Job]:
        """Take the oldest job from the queue, and as many jobs with the same options as fit."""
        oldest = self._queue.popleft()
        batch = [oldest]
        skipped = []
        free_lines = self._capacity(oldest.options) - len(oldest.requests)
        while self._queue and free_lines > 0:
            job = self._queue.popleft()
            has_same_options = (job.n_best, job.options) == (oldest.n_best, oldest.options)
            if has_same_options and len(job.requests) <= free_lines:
                batch.append(job)
                free_lines -= len(job.requests)
            else:
                skipped.append(job)
        self._queue.extendleft(reversed(skipped))
        return batch

    def _translate(self, jobs: list[_Job]) -> None:
        """Translate the jobs together, and set the result or the exception of each future."""
        requests = [request for job in jobs for request in job.requests]
        try:
            answers = iter(self._translator.answer(requests, jobs[0].n_best, jobs[0].options))
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].future.set_exception(error)
            else:  # Each job is retried alone, so that only the job that caused the error fails.
                for job in jobs:
                    self._translate([job])
            return
        self._on_batch(len(requests))
        for job in jobs:
            job.future.set_result([next(answers) for _ in job.requests])
