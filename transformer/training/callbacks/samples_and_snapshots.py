"""The callbacks that translate sample sentences and save snapshots during training."""

from __future__ import annotations

import logging
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from transformer.config.schema import Config
from transformer.convert.huggingface.writing import choose_family, export_huggingface
from transformer.data.corpus import Example
from transformer.model.saved_model import ModelCard, save_model_file
from transformer.text.line_warnings import expecting_cut_outputs
from transformer.training.callbacks.base import Callback, PeriodicCallback, Row
from transformer.utils.errors import RunError
from transformer.utils.files import remove_partial_files

if TYPE_CHECKING:
    from transformer.training.callbacks.run_view import Run

logger = logging.getLogger(__name__)

_DEFAULT_SAMPLE_COUNT = 3


class SampleTranslations(PeriodicCallback):
    """Translate a few sentences with the current weights, and log the translations."""

    def on_log(self, run: Run, row: Row) -> None:
        if not (self.claim_if_due(run) and run.is_leader):
            return
        examples: Sequence[Example]
        if self.options.sources:
            examples = [(source,) for source in self.options.sources]
        else:
            examples = run.validation_examples[:_DEFAULT_SAMPLE_COUNT]
        sources = [example[0] for example in examples]
        try:
            with run.translator() as translator, expecting_cut_outputs():
                outputs = translator.translate(sources, max_length=self.options.max_length)
        except RunError as error:
            logger.warning("The sample sentences could not be translated: %s", error)
            return
        for source, output in zip(sources, outputs):
            # %r escapes control characters, so that the text cannot send commands to a terminal.
            logger.info("%r -> %r", source, output)
        run.log_samples(self.options.name, examples, outputs)


class SingleFileModels(Callback):
    """At each checkpoint, save the whole model as one file in the run's `snapshots/` folder."""

    suffix = ".safetensors"

    def on_checkpoint(self, run: Run) -> None:
        folder = run.folder / "snapshots"
        remove_partial_files(folder)
        self.write_snapshot(run, folder / f"update-{run.update:08d}{self.suffix}")
        if self.options.keep:
            self._remove_old_snapshots(folder, run.update)

    def _remove_old_snapshots(self, folder: Path, update: int) -> None:
        """Remove all but the newest `options.keep` snapshots of this kind, up to `update`."""
        snapshots = []
        for path in folder.iterdir():
            match = re.fullmatch(f"update-([0-9]+){re.escape(self.suffix)}", path.name)
            if match and int(match[1]) <= update:
                snapshots.append((int(match[1]), path))
        for _, path in sorted(snapshots)[: -self.options.keep]:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()

    def write_snapshot(self, run: Run, path: Path) -> None:
        save_model_file(path, run.card, run.weights(), update=run.update)


class HuggingFaceFolders(SingleFileModels):
    """At each checkpoint, save the model in `snapshots/` as a folder that transformers loads."""

    suffix = "-hf"

    def check(self, config: Config, card: ModelCard) -> None:
        choose_family(card, "Use the callback single_file_model instead")

    def write_snapshot(self, run: Run, path: Path) -> None:
        export_huggingface(run.card, run.weights(), path)
