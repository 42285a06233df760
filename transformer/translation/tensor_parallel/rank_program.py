"""The program of a tensor parallel rank. It answers the calls that arrive through a pipe.

Its arguments are the kind of device, the file descriptor of the pipe, and the id of the parent.
A reply with the field `refusal` leaves the ranks usable, and one with `failure` does not.
"""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import logging
import logging.handlers
import os
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from transformer.convert.open_model import open_any_model
from transformer.decoding.engines.remote import EngineWorker, Message
from transformer.distributed.child_processes import die_with_parent, raise_open_file_limit
from transformer.runtime.rank_layout import RankLayout
from transformer.translation.tensor_parallel.engines import description_digest
from transformer.utils.errors import RunError, UserError
from transformer.utils.out_of_memory import explain_out_of_memory

_MEMORY_ADVICE = "Raise --tensor-parallel, or lower --batch-size, --beam or --cache-megabytes."


class _Rank:
    """Joins the other ranks, and then holds its slices of the models."""

    def __init__(self, device: str) -> None:
        from transformer.distributed.host_collectives import init_communication

        self._warnings = logging.handlers.BufferingHandler(sys.maxsize)
        logging.getLogger("transformer").addHandler(self._warnings)
        rank, count = init_communication(device, deterministic=False)
        self._layout = RankLayout(rank, count, tensor=count)
        self._workers: dict[int, EngineWorker] = {}

    def answer(self, call: Message) -> Message:
        if call.fields["method"] != "load":
            result = self._workers[call.fields["model"]](call)
            return result if self._layout.rank == 0 else Message({})
        try:
            return self._load(call.fields)
        except UserError as error:  # Loading runs no collective, so no rank waits for this one.
            return Message({"refusal": str(error)})

    def _load(self, request: dict[str, Any]) -> Message:
        from transformer.decoding.engines.model_engine import ModelEngine, load_transformer
        from transformer.runtime.backend import decoding_backend

        for number in request["unused_models"]:
            self._workers.pop(number, None)
        gc.collect()
        stored = open_any_model(Path(request["path"]))
        self._warnings.flush()  # The parent has opened the model too, and has logged these.
        if description_digest(stored) != request["digest"]:
            raise UserError(
                f"{stored.folder} changed while the ranks were loading it. Try again. If a "
                "training run keeps replacing the model, use a copy of it."
            )
        precision = request["precision"]
        if precision == "auto" and stored.weight_type == "int8":
            precision = "int8"
        backend = decoding_backend(stored.card.spec, precision)
        model = load_transformer(stored, dataclasses.replace(backend, layout=self._layout))
        worker = EngineWorker(ModelEngine(model, stored.card.tokenizers.target.bos_id))
        self._workers[request["model"]] = worker
        warnings = [record.getMessage() for record in self._warnings.buffer]
        return Message({"cache_layout": worker.cache_layout, "warnings": warnings})


def _answer_calls(pipe: Connection, device: str) -> None:
    """Answer until something fails, and then report that failure."""
    try:
        with explain_out_of_memory(_MEMORY_ADVICE):
            rank = _Rank(device)
            while True:
                pipe.send_bytes(rank.answer(Message.from_bytes(pipe.recv_bytes())).to_bytes())
    except (UserError, RunError) as error:
        failure = str(error)
    except Exception as error:
        traceback.print_exc()
        first_line = str(error).strip().partition("\n")[0]
        failure = f"{type(error).__name__}: {first_line}"
    if os.environ["MS_ROLE"] == "MS_SCHED":  # The parent reads only the pipes of the ranks.
        print(failure, file=sys.stderr)
        return
    with contextlib.suppress(EOFError, OSError):
        pipe.send_bytes(Message({"failure": failure}).to_bytes())
        while True:  # If this rank ended now, the parent might report its death and not the cause.
            pipe.recv_bytes()


def main() -> None:
    device, descriptor, parent = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    die_with_parent()
    if os.getppid() == parent:  # The parent may have ended before the call above.
        raise_open_file_limit()
        os.set_inheritable(descriptor, False)
        _answer_calls(Connection(descriptor), device)
    os._exit(1)  # In a normal exit, MindSpore would wait for the other ranks.


if __name__ == "__main__":
    main()
