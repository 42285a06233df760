"""What every export folder has in common: its description and checksums. No MindSpore."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformer.config.sections.decoding import DecodingConfig
from transformer.decoding.engines.base import Engine
from transformer.decoding.engines.graph_engine import Graph, GraphEngine, HostArrays
from transformer.decoding.fixed_shapes import FixedShapes
from transformer.decoding.options import search_options
from transformer.export.verify import difference_of_searches, largest_difference
from transformer.export.whole_search import WholeSearch
from transformer.model.saved_model import EXPORT_INDEX, ModelCard, StoredModel, open_model
from transformer.model.spec import ModelSpec
from transformer.utils.errors import RunError, UserError
from transformer.utils.files import PREVIOUS, file_digest, remove_partial_files, staged_folder

_GRAPHS = {"steps": ("encoder", "decoder_step"), "search": ("search",)}
_FROM_LITE = re.compile(r"\w+_lite_[0-9a-f]{8}(\.mindir|_graph\.mindir|_variables)")
# Of a token's log-probability.
_TOLERANCE = {"fp32": 1e-3, "fp16": 3e-2, "bf16": 2e-1, "int8": 5e-1}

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
_SEARCH_USAGE = (
    "Tokenize each source with its tokenizer's prefix, between the ids of its options opening and "
    "closing, or else with eos_id after it. Pad to one length with source_mask 0: on the right, or "
    "on the left if model.encoder_layers is 0. A row of ids holds its `lengths` tokens, with "
    "eos_id last unless the length limit cut it, and then -1. The search is built in."
)


def usage(spec: ModelSpec, form: str = "steps") -> str:
    return _SEARCH_USAGE if form == "search" else _USAGE + _PROMPT_USAGE * (not spec.has_encoder)


class Export(contextlib.ExitStack):
    """Files are written to `staging`, and replace those in `folder` if the block succeeds."""

    def __init__(self, folder: Path, card: ModelCard) -> None:
        super().__init__()
        self._folder, self._card = folder, card

    def __enter__(self) -> Export:
        remove_partial_files(self._folder)
        remove_partial_files(self._folder.parent, self._folder.name or ".")
        self.staging = self.enter_context(
            staged_folder(self._folder, EXPORT_INDEX, _entries_of(self._folder))
        )
        return self

    def describe(self, **details: Any) -> StoredModel:
        """Once the graphs are written. Returns the export as it will be found."""
        self._card.tokenizers.save(self.staging)
        files = (path for path in sorted(self.staging.rglob("*")) if path.is_file())
        digests = {path.relative_to(self.staging).as_posix(): file_digest(path) for path in files}
        self._is_fixed = bool(details.get("sizes"))
        self._card.save(self.staging / EXPORT_INDEX, **details, sha256=digests)
        return open_model(self.staging)

    def check(self, exported: Engine, reference: Engine, precision: str) -> float:
        if isinstance(exported, WholeSearch):
            difference = difference_of_searches(exported, reference, self._card)
        else:
            difference = largest_difference(exported, reference, self._card, self._is_fixed)
        if not difference <= _TOLERANCE[precision]:
            raise RunError(
                f"the exported graphs differ from the model by {difference:.2g} in a token's "
                f"log-probability, so {self._folder} was not written. Try it in fp32 on the CPU."
            )
        return difference


def graph_names(stored: StoredModel) -> tuple[str, ...]:
    if (form := str(stored.description.get("form"))) not in _GRAPHS:
        raise UserError(
            f"{stored.folder} has the form {form!r}, which this release lacks. Upgrade mindseq."
        )
    return _GRAPHS[form]


def engine_over(
    graphs: Sequence[Graph],
    stored: StoredModel,
    arrays: HostArrays,
    sizes: FixedShapes | None = None,
) -> Engine:
    card = stored.card
    if len(graphs) == 1:
        built_in = DecodingConfig.model_validate(stored.description["decoding"])
        return WholeSearch(
            graphs[0], search_options(replace(card, decoding=built_in)), arrays, sizes
        )
    encoder, step = graphs
    return GraphEngine(encoder, step, card.spec, card.tokenizers.target.bos_id, arrays, sizes)


def checked_graphs(stored: StoredModel) -> list[Path]:
    """Their files, once every file of the export is found whole: a damaged one may crash."""
    names = graph_names(stored)
    try:
        paths = [stored.folder / stored.description["graphs"][name]["file"] for name in names]
        digests = dict(stored.description["sha256"])
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{stored.folder / EXPORT_INDEX} lacks {error}. Export again.") from error
    for name, digest in digests.items():
        path = stored.folder / name
        if not path.is_file() or file_digest(path) != digest:
            raise UserError(f"{path} is missing or damaged. Copy it again, or export again.")
    return [path.resolve() for path in paths]


def holds_export(folder: Path, kind: str) -> bool:
    """Whether it is one in that format, or one too damaged to tell."""
    for index in filter(Path.is_file, (folder / EXPORT_INDEX, folder / PREVIOUS / EXPORT_INDEX)):
        with contextlib.suppress(ValueError, KeyError, TypeError):
            return bool(json.loads(index.read_bytes())["format"] == kind)
        return True
    return False


def _entries_of(folder: Path) -> set[str]:
    """Those of the export that is there, which the next may not have."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError, IndexError):
        description = json.loads((folder / EXPORT_INDEX).read_bytes())
        names = [
            *description["sha256"],
            *(one["file"] for one in description["tokenizers"].values()),
        ]
        own = {Path(name).parts[0] for name in names}
        there = (entry.name for entry in folder.iterdir())
        return {name for name in there if name in own or _FROM_LITE.fullmatch(name)}
    return set()
