"""Starts the tensor parallel ranks, passes calls to them, and notices when one of them fails.

The ranks get the environment variables that `msrun` would set. They are direct children of this
process, so it sees at once that one has died. This module does not import MindSpore.
"""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Pipe, wait
from typing import NoReturn

from transformer.decoding.engines.remote import Message
from transformer.distributed.child_processes import TIMEOUT_VARIABLES, child_environment
from transformer.runtime.chips import THREADS_VARIABLE, cpu_threads
from transformer.utils.errors import RunError, UserError

logger = logging.getLogger(__name__)

_PROGRAM = "transformer.translation.tensor_parallel.rank_program"
_LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.2
_OUTPUT_BYTES_SHOWN = 4000


class Ranks:
    """`count` ranks on this machine. They end with this object, or with this process."""

    def __init__(self, device: str, count: int) -> None:
        self._supervisor = _Supervisor(device, count)
        weakref.finalize(self, self._supervisor.stop)
        self._supervisor.start()

    @property
    def is_usable(self) -> bool:
        return self._supervisor.failure is None and self._supervisor.owner == os.getpid()

    def call(self, message: Message) -> Message:
        """Send a call to every rank, wait for all of them, and return the result of rank 0."""
        if self._supervisor.owner != os.getpid():
            raise UserError(
                "a Translator with tensor_parallel does not work in a forked process. Use it from "
                "threads of the process that loaded it."
            )
        return self._supervisor.submit(message).result()

    def on_failure(self, callback: Callable[[RunError], None]) -> None:
        self._supervisor.add_callback(callback)


class _Child:
    """A rank or MindSpore's scheduler, with a pipe to it and a file for its output."""

    def __init__(self, name: str, device: str, environment: dict[str, str]) -> None:
        self.name = name
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
        self.pipe, other_end = Pipe()
        with other_end:
            arguments = (device, str(other_end.fileno()), str(os.getpid()))
            self.process = subprocess.Popen(
                [sys.executable, "-m", _PROGRAM, *arguments],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                pass_fds=[other_end.fileno()],
                start_new_session=True,  # After Ctrl-C, a server still needs its ranks.
            )

    def raise_failure(self, cause: str) -> NoReturn:
        """Log the end of the output, which a server's clients must not see, and raise an error."""
        size = os.fstat(self._output.fileno()).st_size
        start = max(0, size - _OUTPUT_BYTES_SHOWN)
        if output := os.pread(self._output.fileno(), size - start, start).strip():
            logger.error(
                "The output of %s ends with:\n%s", self.name, output.decode(errors="replace")
            )
        raise RunError(f"{self.name} {cause}")

    def raise_death(self) -> NoReturn:
        status = self.process.wait()
        if status == -signal.SIGKILL:
            self.raise_failure(
                "was killed. If the machine ran out of memory, lower --batch-size or "
                "--cache-megabytes, or use a smaller model."
            )
        if status < 0:
            self.raise_failure(f"was ended by signal {-status} ({signal.strsignal(-status)}).")
        self.raise_failure(f"ended unexpectedly with status {status}.")

    def kill(self) -> None:
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.process.wait()
        self.pipe.close()
        self._output.close()


class _Supervisor(threading.Thread):
    """The only thread that uses the pipes, so Ctrl-C cannot leave half of a message in them.

    It also starts the children, because Linux kills them when the thread that started them ends.
    """

    def __init__(self, device: str, count: int) -> None:
        super().__init__(name="tensor parallel ranks", daemon=True)
        self.owner = os.getpid()
        self.failure: str | None = None
        self._device = device
        self._count = count
        self._environment = _job_environment(count)
        self._children: list[_Child] = []  # the ranks, and then the scheduler
        self._calls: queue.SimpleQueue[tuple[Message, Future[Message]] | None] = queue.SimpleQueue()
        self._unanswered: set[Future[Message]] = set()
        self._callbacks: list[Callable[[RunError], None]] = []
        self._lock = threading.Lock()  # Nothing joins the two collections above after a failure.
        self._is_stopping = False

    def submit(self, message: Message) -> Future[Message]:
        result: Future[Message] = Future()
        with self._lock:
            self._raise_any_failure()
            self._unanswered.add(result)
        self._calls.put((message, result))
        return result

    def add_callback(self, callback: Callable[[RunError], None]) -> None:
        with self._lock:
            self._raise_any_failure()
            self._callbacks.append(callback)

    def stop(self) -> None:
        """Kill the ranks, which have nothing to save, and wait until they are gone."""
        if self.owner != os.getpid():
            return
        self._is_stopping = True
        self._calls.put(None)
        for child in self._children:
            child.kill()
        if self.is_alive() and self is not threading.current_thread():
            self.join()

    def run(self) -> None:
        failure = "the tensor parallel ranks have been stopped."
        try:
            self._start_children()
            while not self._is_stopping:
                self._answer_next_call()
        except RunError as error:
            failure = str(error)
        except OSError as error:
            failure = f"the tensor parallel ranks cannot run: {error}."
        finally:
            self._end(failure)

    def _start_children(self) -> None:
        for rank in range(self._count):
            variables = dict.fromkeys(("MS_NODE_ID", "RANK_ID", "DEVICE_ID"), str(rank))
            self._start_child(f"tensor parallel rank {rank}", MS_ROLE="MS_WORKER", **variables)
        self._start_child("the process that connects the ranks", MS_ROLE="MS_SCHED", RANK_ID="0")

    def _start_child(self, name: str, **variables: str) -> None:
        self._children.append(_Child(name, self._device, {**self._environment, **variables}))

    def _answer_next_call(self) -> None:
        try:
            call = self._calls.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            self._check_children()
            return
        if call is None:
            return
        message, result = call
        replies = self._exchange(message)
        if refusals := [reply.fields["refusal"] for reply in replies if "refusal" in reply.fields]:
            result.set_exception(UserError(refusals[0]))
        else:
            result.set_result(replies[0])
        self._unanswered.remove(result)

    def _exchange(self, message: Message) -> list[Message]:
        """Return the reply of each rank. Raise a RunError as soon as any of them fails."""
        ranks, content = self._children[: self._count], message.to_bytes()
        for rank in ranks:
            with contextlib.suppress(ConnectionError):  # Reading from that rank finds the cause.
                rank.pipe.send_bytes(content)
        replies: dict[_Child, Message] = {}
        while waiting := [rank for rank in ranks if rank not in replies]:
            ready = wait([rank.pipe for rank in waiting], _POLL_SECONDS)
            self._check_children()  # The death of one rank may be why another reports a failure.
            replies.update({rank: self._receive(rank) for rank in waiting if rank.pipe in ready})
        return [replies[rank] for rank in ranks]

    def _receive(self, rank: _Child) -> Message:
        try:
            reply = Message.from_bytes(rank.pipe.recv_bytes())
        except (EOFError, OSError):
            self._raise_death(rank)
        if "failure" in reply.fields:
            rank.raise_failure(f"failed: {reply.fields['failure']}")
        return reply

    def _check_children(self) -> None:
        for child in self._children:
            if child.process.poll() is not None:
                self._raise_death(child)

    def _raise_death(self, child: _Child) -> NoReturn:
        if self._is_stopping:
            raise RunError("the tensor parallel ranks have been stopped.")
        child.raise_death()

    def _raise_any_failure(self) -> None:
        if self.failure is not None:
            raise RunError(self.failure)

    def _end(self, failure: str) -> None:
        for child in self._children:
            child.kill()
        for child in self._children:
            child.close()
        with self._lock:
            self.failure = failure
            for callback in () if self._is_stopping else self._callbacks:
                callback(RunError(failure))
        for result in self._unanswered:
            result.set_exception(RunError(failure))


def _job_environment(count: int) -> dict[str, str]:
    """Return the environment variables that the ranks and MindSpore's scheduler have in common."""
    is_set = os.environ.get(THREADS_VARIABLE)
    threads = str(cpu_threads() if is_set else max(1, cpu_threads() // count))
    with socket.create_server((_LOOPBACK, 0)) as probe:
        free_port = probe.getsockname()[1]
    environment = {
        **TIMEOUT_VARIABLES,
        **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), threads),
        "GLOG_v": "3",
        **child_environment(),  # The user's variables override the defaults above.
        THREADS_VARIABLE: threads,
        **dict.fromkeys(("MS_WORKER_NUM", "RANK_SIZE"), str(count)),
        **dict.fromkeys(("MS_SCHED_HOST", "MS_WORKER_IP"), _LOOPBACK),
        "MS_SCHED_PORT": str(free_port),
    }
    # Another launcher may have set these variables, and MindSpore would use the wrong values.
    for name in ("MS_NODE_ID", "DEVICE_ID", "RANK_TABLE_FILE", "MINDSPORE_HCCL_CONFIG_PATH"):
        environment.pop(name, None)
    return environment
