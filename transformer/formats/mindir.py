"""A model as two MINDIR graphs: writing them, checking them, and running them."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn
from mindspore.train import mind_ir_pb2

from transformer.decoding.engine import Engine
from transformer.decoding.graph_engine import GraphEngine
from transformer.decoding.graphs import EncoderGraph, StepGraph
from transformer.decoding.model_engine import ModelEngine
from transformer.decoding.rules import SearchOptions
from transformer.decoding.search import search
from transformer.decoding.signature import Signature, signatures
from transformer.errors import RunError, UserError
from transformer.files import file_digest, staged_folder
from transformer.model.folder import EXPORT_INDEX, ModelCard, StoredModel, open_model
from transformer.model.transformer import Transformer
from transformer.runtime.chips import parse_version
from transformer.runtime.device import current_chip

logger = logging.getLogger(__name__)

_TOLERANCE = {"fp32": 1e-3, "fp16": 3e-2, "bf16": 2e-1}  # of a token's log-probability

_USAGE = (
    "Tokenize each source with its tokenizer's prefix, between the ids of its options opening and "
    "closing, or else with eos_id after it. Pad to one length with source_mask 0, and run the "
    "encoder. Start decoder_step with tokens = bos_id, parents = 0, 1, 2..., position = 0 and a "
    "cache of zeros. hypotheses is sentences times the beam, and a sentence's hypotheses are "
    "adjacent. Feed each new_cache back as cache: hypothesis n goes on from its row parents[n]. "
    "position must stay below cache_length and model.max_positions; a cache may be padded with "
    "zeros between steps."
)
_PROMPT_USAGE = (
    " This model has no encoder: pad prompts on the left, and the graph called encoder gives the "
    "first cache, with a row for each sentence. Start with tokens = each prompt's last, parents = "
    "each hypothesis's sentence, and position = source_length - 1. model.max_positions then "
    "bounds a prompt and its output together, without the padding."
)


def export_mindir(model: Transformer, card: ModelCard, folder: Path, **details: Any) -> float:
    """Write the export to `folder`, and return how far it is from `model` on a token.

    Nothing in `folder` changes unless the reloaded graphs agree with the model.
    """
    precision = model.backend.precision
    cells = {"encoder": EncoderGraph(model), "decoder_step": StepGraph(model)}
    with staged_folder(folder, EXPORT_INDEX) as staging:
        graphs = {
            name: _write_graph(cells[name], signature, staging, name)
            for name, signature in signatures(card.spec, precision).items()
        }
        digests = {
            path.relative_to(staging).as_posix(): file_digest(path)
            for path in sorted(staging.rglob("*"))
            if path.is_file()
        }
        card.save(
            staging / EXPORT_INDEX,
            format="mindir",
            precision=precision,
            mindspore_version=ms.__version__,
            **details,
            usage=_USAGE + _PROMPT_USAGE * (not card.spec.has_encoder),
            graphs=graphs,
            sha256=digests,
        )
        reference = ModelEngine(model, card.tokenizers.target.bos_id)
        difference = _largest_difference(load_mindir(open_model(staging)), reference, card)
        if not difference <= _TOLERANCE[precision]:
            raise RunError(
                f"the exported graphs differ from the model by {difference:.2g} in a token's "
                f"log-probability, so {folder} was not written. Try --device cpu --precision fp32."
            )
    return difference


def load_mindir(stored: StoredModel) -> GraphEngine:
    try:
        precision = current_chip().resolve_precision(stored.description["precision"])
        paths = [
            stored.folder / stored.description["graphs"][name]["file"]
            for name in ("encoder", "decoder_step")
        ]
        digests = dict(stored.description["sha256"])
    except UserError as error:
        raise UserError(f"{stored.folder} must be exported again for this chip: {error}") from None
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{stored.folder / EXPORT_INDEX} lacks {error}. Export again.") from error
    for name, digest in digests.items():  # MindSpore may crash on a damaged graph
        path = stored.folder / name
        if not path.is_file() or file_digest(path) != digest:
            raise UserError(f"{path} is missing or damaged. Copy it again, or export again.")
    made_with = str(stored.description.get("mindspore_version"))
    if parse_version(made_with)[:2] > parse_version(ms.__version__)[:2]:
        logger.warning(
            "%s was exported with MindSpore %s, and this is %s. If an operator is missing, export "
            "again with this one.",
            stored.folder,
            made_with,
            ms.__version__,
        )
    encoder, step = (nn.GraphCell(ms.load(str(path.resolve()))) for path in paths)
    return GraphEngine(
        encoder, step, stored.card.spec, precision, stored.card.tokenizers.target.bos_id
    )


def _write_graph(cell: nn.Cell, signature: Signature, folder: Path, name: str) -> dict[str, Any]:
    with _working_in(folder):  # MindSpore refuses a name with a space or a non-ASCII letter in it
        ms.export(cell, *signature.placeholders(), file_name=name, file_format="MINDIR")
    # Above 1 GiB it is <name>_graph.mindir, with the weights in a folder beside it.
    (path,) = folder.glob(f"{name}*.mindir")
    for written in folder.rglob("*"):  # MindSpore lets only their owner read them
        written.chmod(folder.stat().st_mode & (0o777 if written.is_dir() else 0o666))
    proto = mind_ir_pb2.ModelProto.FromString(path.read_bytes())
    return {
        "file": path.name,
        "inputs": [
            {**port._asdict(), "name_in_graph": node.name}
            for port, node in zip(signature.inputs, proto.graph.input)
        ],
        "outputs": [port._asdict() for port in signature.outputs],
    }


@contextlib.contextmanager
def _working_in(folder: Path) -> Iterator[None]:
    before = Path.cwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


def _largest_difference(exported: Engine, reference: Engine, card: ModelCard) -> float:
    """Search with the export, and have the model's training graph score what it finds.

    That covers padding, the cache with its reordering and growth, and sentences that drop out.
    """
    (tokenizer, target), limit = card.tokenizers, card.spec.max_positions
    rng = np.random.RandomState(0)
    sources = [
        [*rng.randint(0, tokenizer.vocab_size, min(length, limit - 1)).tolist(), tokenizer.eos_id]
        for length in (1, 4, 9, 17, 30)
    ]
    options = SearchOptions(
        3,
        min(limit, 20),
        1.0,
        len(sources),
        target.bos_id,
        target.eos_id,
        prompt_window=None if card.spec.has_encoder else limit,
    )
    try:
        found = [
            (source, hypothesis)
            for source, hypotheses in zip(sources, search(exported, sources, options))
            for hypothesis in hypotheses
        ]
    except FloatingPointError:
        return float("nan")
    expected = reference.score([source for source, _ in found], [one.ids for _, one in found])
    differences = [abs(one.log_prob - to) / len(one.ids) for (_, one), to in zip(found, expected)]
    return float(np.max(differences))
