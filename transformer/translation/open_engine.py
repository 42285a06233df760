"""The engine that runs a stored model, or several. MindSpore is loaded only if it is needed."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from transformer.config.schema import parse_device
from transformer.decoding.engines.base import Engine
from transformer.decoding.engines.cpu_engine import CpuEngine
from transformer.decoding.engines.ensemble import Ensemble
from transformer.export.lite import converted_files, load_lite
from transformer.export.onnx.running import load_onnx
from transformer.model.saved_model import ModelCard, StoredModel
from transformer.runtime import cpu_library
from transformer.runtime.chips import check_device_request, host_may_have_npu, is_known_to_be_cpu
from transformer.utils.errors import UserError


def open_engine(
    models: Sequence[StoredModel], device: str, precision: str, is_forked: bool = False
) -> Engine:
    """`is_forked` says that this process was forked from one that had loaded MindSpore."""
    check_device_request(device, precision)
    for stored in models:
        exported_as = stored.description.get("precision")
        if stored.is_export and precision not in ("auto", exported_as):
            raise UserError(
                f"{stored.folder} was exported in {exported_as}, which is fixed. Leave out "
                f"--precision, or export again with --precision {precision}."
            )
    engines = [_open_one(stored, device, precision, is_forked) for stored in models]
    bos_id = models[0].card.tokenizers.target.bos_id
    return engines[0] if len(engines) == 1 else Ensemble(engines, bos_id)


def shared_card(models: Sequence[StoredModel]) -> ModelCard:
    """The first one's, with the limit on length that holds for all.

    Text is stripped if any of the models was trained so, since that one never saw the white space.
    """
    if not models:
        raise UserError("an ensemble needs at least one model.")
    first = models[0].card
    for other in models[1:]:
        cards = (first, other.card)
        ours, theirs = (
            (one.tokenizers.describe(), one.tokenizers.files(), one.spec.has_encoder)
            for one in cards
        )
        if ours != theirs:
            raise UserError(
                f"{models[0].folder} and {other.folder} cannot form an ensemble: they need the "
                "same tokenizers and prefix, and both an encoder or neither."
            )
    longest = min(one.card.spec.max_positions for one in models)
    return dataclasses.replace(
        first,
        spec=first.spec.model_copy(update={"max_positions": longest}),
        strips_text=any(stored.card.strips_text for stored in models),
    )


def _open_one(stored: StoredModel, device: str, precision: str, is_forked: bool) -> Engine:
    kind = stored.description.get("format") if stored.is_export else None
    if kind == "onnx":
        if parse_device(device)[0] not in ("auto", "cpu"):
            raise UserError(
                f"{stored.folder} is ONNX, which is run on the CPU. Leave out --device."
            )
        return load_onnx(stored)
    if kind not in (None, "mindir"):
        raise UserError(
            f"{stored.folder} is in the format {kind!r}, which this release lacks. Upgrade mindseq."
        )
    if (
        kind
        and parse_device(device)[0] in ("auto", "ascend")
        and host_may_have_npu()
        and converted_files(stored)
    ):
        return load_lite(stored, device)
    is_cpu, bos_id = is_known_to_be_cpu(device), stored.card.tokenizers.target.bos_id
    if not is_cpu:
        from transformer.runtime.device import start_device

        is_cpu = start_device(device).name == "cpu"
    if (
        is_cpu
        and precision in ("auto", "fp32")
        and not stored.is_export
        and not cpu_library.unavailable_reason()
    ):
        return CpuEngine(stored.card.spec, stored.read_weights(), bos_id)
    if is_forked:  # a graph would wait for ever for MindSpore's threads, which a fork does not copy
        raise UserError(
            f"{stored.folder} runs on MindSpore, which does not work in a forked process. Start "
            'the workers from multiprocessing.get_context("spawn").'
        )

    from transformer.decoding.engines.model_engine import ModelEngine, load_transformer
    from transformer.export.mindir import load_mindir
    from transformer.runtime.backend import inference_backend
    from transformer.runtime.device import start_device

    start_device(device)
    if stored.is_export:
        return load_mindir(stored)
    return ModelEngine(load_transformer(stored, inference_backend(precision)), bos_id)
