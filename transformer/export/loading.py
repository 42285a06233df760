"""The steps of loading an export that all runtimes share. This module does not import MindSpore."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from transformer.config.sections.decoding import DecodingConfig
from transformer.decoding.arrays import HostArrays
from transformer.decoding.engines.base import Searcher
from transformer.decoding.engines.graph_engine import Graph, GraphEngine
from transformer.decoding.fixed_shapes import FixedShapes
from transformer.decoding.options import search_options
from transformer.export.whole_search import WholeSearchExport
from transformer.model.saved_model import EXPORT_INDEX, StoredModel
from transformer.utils.errors import UserError
from transformer.utils.files import file_digest

_GRAPH_NAMES_BY_FORM = {"steps": ("encoder", "decoder_step"), "search": ("search",)}


def graph_names(stored: StoredModel) -> tuple[str, ...]:
    """Return the names of the export's graphs. Raise a UserError if its form is unknown."""
    form = str(stored.description.get("form"))
    if form not in _GRAPH_NAMES_BY_FORM:
        raise UserError(
            f"The export in {stored.folder} is of an unknown kind (form: {form!r}), "
            "which this release cannot run. Upgrade mindseq."
        )
    return _GRAPH_NAMES_BY_FORM[form]


def verified_graph_files(stored: StoredModel) -> list[Path]:
    """Check the checksum of every file in the export, and return the paths of its graphs.

    The check comes first because a damaged graph can crash the runtime that loads it.
    """
    names = graph_names(stored)
    try:
        paths = [stored.folder / stored.description["graphs"][name]["file"] for name in names]
        digests = dict(stored.description["sha256"])
    except (KeyError, TypeError, ValueError) as error:
        raise incomplete_description_error(stored, error) from error
    for name, digest in digests.items():
        path = stored.folder / name
        if not path.is_file() or file_digest(path) != digest:
            raise UserError(
                f"{path} is missing or damaged. Copy the file again, or export the model again."
            )
    return [path.resolve() for path in paths]


def incomplete_description_error(stored: StoredModel, error: Exception) -> UserError:
    """Return the error for an `export.json` in which a field is missing or malformed."""
    return UserError(
        f"{stored.folder / EXPORT_INDEX} has a missing or invalid field: {error}. "
        "Export the model again."
    )


def searcher_from_graphs(
    graphs: Sequence[Graph],
    stored: StoredModel,
    arrays: HostArrays,
    fixed_shapes: FixedShapes | None = None,
) -> Searcher:
    """Return the searcher for the loaded `graphs`, which are in the order of `graph_names`."""
    card = stored.card
    if stored.description["form"] == "search":
        exported_decoding = DecodingConfig.model_validate(stored.description["decoding"])
        built_in_options = search_options(replace(card, decoding=exported_decoding))
        return WholeSearchExport(graphs[0], built_in_options, arrays, fixed_shapes)
    encoder_graph, step_graph = graphs
    bos_id = card.tokenizers.target.bos_id
    return GraphEngine(encoder_graph, step_graph, card.spec, bos_id, arrays, fixed_shapes)
