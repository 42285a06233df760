"""Write an export folder with its description and checksums, in any export format.

This module does not import MindSpore.
"""

from __future__ import annotations

import contextlib
import json
import re
from pathlib import Path
from typing import Any

from transformer.decoding.engines.base import Engine, Searcher
from transformer.export.verify import step_graphs_difference, whole_search_difference
from transformer.model.saved_model import EXPORT_INDEX, ModelCard, StoredModel, open_model
from transformer.utils.errors import RunError
from transformer.utils.files import PREVIOUS, file_digest, remove_partial_files, staged_folder

_LITE_CONVERTER_OUTPUT = re.compile(r"\w+_lite_[0-9a-f]{8}(\.mindir|_graph\.mindir|_variables)")
# The largest allowed difference between an export and its model, in log-probability per token.
_TOLERANCE = {"fp32": 1e-3, "fp16": 3e-2, "bf16": 2e-1, "int8": 5e-1}


class ExportWriter(contextlib.ExitStack):
    """A context manager that replaces the export in `folder` only if its block succeeds.

    Inside the block, write the graphs to `staging`, then call `write_description` and `verify`.
    """

    def __init__(self, folder: Path, card: ModelCard) -> None:
        super().__init__()
        self._folder = folder
        self._card = card
        self._details: dict[str, Any] = {}

    def __enter__(self) -> ExportWriter:
        remove_partial_files(self._folder)
        remove_partial_files(self._folder.parent, self._folder.name or ".")
        self.staging = self.enter_context(
            staged_folder(self._folder, EXPORT_INDEX, _existing_export_entries(self._folder))
        )
        return self

    def write_description(self, **details: Any) -> StoredModel:
        """Write the tokenizers and `export.json`, and return the staged export, opened again."""
        self._details = details
        self._card.tokenizers.save(self.staging)
        files = (path for path in sorted(self.staging.rglob("*")) if path.is_file())
        digests = {path.relative_to(self.staging).as_posix(): file_digest(path) for path in files}
        # Version 3 added stacked keys and values, and the precision int8. An export that has
        # neither keeps version 1, so that older releases can run it.
        needs_version_3 = details["form"] == "steps" or details.get("precision") == "int8"
        version = 3 if needs_version_3 else self._card.describe()["format_version"]
        index = self.staging / EXPORT_INDEX
        self._card.save(index, format_version=version, **details, sha256=digests)
        return open_model(self.staging)

    def verify(self, exported: Searcher, reference: Engine, precision: str) -> float:
        """Return the export's log-probability difference from the model, per token.

        Raise a RunError if the difference is too large.
        """
        if self._details["form"] == "search":
            difference = whole_search_difference(exported, reference, self._card)
        else:
            has_fixed_shapes = bool(self._details.get("sizes"))
            difference = step_graphs_difference(exported, reference, self._card, has_fixed_shapes)
        if not difference <= _TOLERANCE[precision]:  # This also catches NaN.
            raise RunError(
                f"the exported graphs differ from the model by {difference:.2g} in a token's "
                f"log-probability, so {self._folder} was not written. Try exporting in fp32 on "
                "the CPU."
            )
        return difference


def holds_export(folder: Path, kind: str) -> bool:
    """Return whether `folder` holds an export in the format `kind`.

    Also return True if the export's description is so damaged that its format is unknown.
    """
    for index in filter(Path.is_file, (folder / EXPORT_INDEX, folder / PREVIOUS / EXPORT_INDEX)):
        with contextlib.suppress(ValueError, KeyError, TypeError):
            return bool(json.loads(index.read_bytes())["format"] == kind)
        return True
    return False


def _existing_export_entries(folder: Path) -> set[str]:
    """Return the file names of the current export in `folder`. A new export removes them."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError, IndexError):
        description = json.loads((folder / EXPORT_INDEX).read_bytes())
        tokenizer_files = [tokenizer["file"] for tokenizer in description["tokenizers"].values()]
        described = {Path(file).parts[0] for file in (*description["sha256"], *tokenizer_files)}
        return {
            entry.name
            for entry in folder.iterdir()
            if entry.name in described or _LITE_CONVERTER_OUTPUT.fullmatch(entry.name)
        }
    return set()
