"""Checks a request for tensor parallel inference, and loads the models on the ranks.

This process keeps the tokenizers and the search. It reads no weights, and imports no MindSpore.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import logging
import weakref
from collections import deque
from collections.abc import Callable, Sequence

from transformer.config.schema import parse_device
from transformer.decoding.engines.base import Engine
from transformer.decoding.engines.ensemble import Ensemble
from transformer.decoding.engines.remote import Message, RemoteEngine
from transformer.distributed.child_processes import VISIBLE_NPUS, count_devices
from transformer.model.saved_model import StoredModel
from transformer.runtime import chips
from transformer.runtime.rank_layout import check_tensor_divides_model
from transformer.translation.tensor_parallel.ranks import Ranks
from transformer.utils.errors import RunError, UserError

logger = logging.getLogger(__name__)

_SETTING = "tensor_parallel (--tensor-parallel)"


class _ModelRanks(Ranks):
    """Ranks that hold any number of models. Each call names its model by a number."""

    def __init__(self, device: str, count: int) -> None:
        super().__init__(device, count)
        self.model_numbers = itertools.count()
        self.unused_models: deque[int] = deque()  # The next model that is loaded replaces these.


# Two jobs would compete for the cards, so the models of one process share their ranks.
_running: weakref.WeakValueDictionary[tuple[str, int], _ModelRanks] = weakref.WeakValueDictionary()


class TensorParallelEngine(RemoteEngine):
    """The engine for a stored model of which each rank reads and holds only its slices."""

    def __init__(self, stored: StoredModel, precision: str, ranks: _ModelRanks) -> None:
        self._ranks = ranks
        number = next(ranks.model_numbers)
        weakref.finalize(self, ranks.unused_models.append, number)
        unused = [ranks.unused_models.popleft() for _ in range(len(ranks.unused_models))]
        request = {
            "method": "load",
            "model": number,
            "path": str(stored.folder.absolute()),
            "digest": description_digest(stored),
            "precision": precision,
            "unused_models": unused,
        }
        loaded = ranks.call(Message(request)).fields
        for warning in loaded["warnings"]:
            logger.warning("%s", warning)
        super().__init__(
            stored.card.spec,
            stored.card.tokenizers.target.bos_id,
            loaded["cache_layout"],
            lambda call: ranks.call(Message({**call.fields, "model": number}, call.arrays)),
        )

    def on_failure(self, callback: Callable[[RunError], None]) -> None:
        self._ranks.on_failure(callback)


def open_on_ranks(models: Sequence[StoredModel], device: str, precision: str, count: int) -> Engine:
    """Split each model over `count` ranks, and return their engine. Several form an ensemble."""
    chips.check_device_request(device, precision)
    check_models_can_split(models, count)
    job = (_device_kind(device, precision, count), count)
    ranks = _running.get(job)
    if ranks is None or not ranks.is_usable:
        ranks = _running[job] = _ModelRanks(*job)
    engines = [TensorParallelEngine(stored, precision, ranks) for stored in models]
    return engines[0] if len(engines) == 1 else Ensemble(engines)


def check_models_can_split(models: Sequence[StoredModel], count: int) -> None:
    """Raise a UserError unless `count` ranks can split each of the models."""
    for stored in models:
        if stored.is_export:
            raise UserError(
                f"{stored.folder} is an export, whose graphs cannot be split over ranks. Use the "
                f"original model, or leave out {_SETTING}."
            )
        check_tensor_divides_model(count, stored.card.spec, _SETTING)


def description_digest(stored: StoredModel) -> str:
    """Return a digest of the model's description, which holds the checksum of its weights."""
    content = json.dumps([stored.description, stored.card.spec.model_dump()], sort_keys=True)
    return hashlib.sha256(content.encode()).hexdigest()


def _device_kind(device: str, precision: str, count: int) -> str:
    """Return the kind of device for the ranks. Raise a UserError if it has too few cards."""
    kind, card = parse_device(device)
    if card is not None:
        raise UserError(
            f"the device {device} is a single card, but {_SETTING} needs {count}. Set the device "
            f"to {kind}, and choose NPUs with the environment variable {VISIBLE_NPUS}."
        )
    if chips.is_known_to_be_cpu(device):
        return "cpu"
    for candidate in ("ascend", "gpu") if kind == "auto" else (kind,):
        cards = count_devices(candidate)
        if cards >= count:
            return candidate
        if not cards and kind == "ascend":
            raise chips.no_npu_error()
        if cards or kind != "auto":
            raise UserError(
                f"{_SETTING} is {count}, and each rank needs its own card, but the number of "
                f"visible cards is {cards}. Lower it, or pass --device cpu."
            )
    chips.check_device_request("cpu", precision)
    if chips.host_has_npu_driver():
        logger.warning(
            "No NPU is visible, so the ranks run on the CPU. To use this machine's NPUs, source "
            "CANN's set_env.sh."
        )
    return "cpu"
