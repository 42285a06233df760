"""Callbacks that use the model as it is at the moment."""

from __future__ import annotations

import logging
import re
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from transformer.config.schema import Config
from transformer.convert.huggingface.writing import choose_family, export_huggingface
from transformer.evaluation.suite import Suite
from transformer.model.saved_model import ModelCard, save_model_file
from transformer.text.line_warnings import expecting_cut_outputs
from transformer.training.callbacks.base import Callback, Periodic, Row
from transformer.utils.errors import RunError
from transformer.utils.files import remove_partial_files

if TYPE_CHECKING:
    from transformer.training.callbacks.run_view import Run

logger = logging.getLogger(__name__)

_DEFAULT_SAMPLES = 3


class SampleTranslations(Periodic):
    def on_log(self, run: Run, row: Row) -> None:
        if not (self.takes_turn(run) and run.is_leader):
            return
        given = self.options.sources
        examples = (
            [(one,) for one in given] if given else run.validation_examples[:_DEFAULT_SAMPLES]
        )
        sources = [example[0] for example in examples]
        try:
            with run.translator() as translator, expecting_cut_outputs():
                outputs = translator.translate(sources, max_length=self.options.max_length)
        except RunError as error:
            logger.warning("There are no sample translations: %s", error)
            return
        for source, output in zip(sources, outputs):  # as literals, which cannot steer a terminal
            logger.info("%r -> %r", source, output)
        run.log_samples(self.options.name, examples, outputs)


class SuiteRunner(Periodic):
    """Its options are the config's `evaluation`."""

    def check(self, config: Config, card: ModelCard) -> None:
        Suite(config, card)

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        self._suite = Suite(run.config, run.card) if run.is_leader else None

    def on_validation(self, run: Run, row: Row) -> None:
        is_due = not self.options.every or self.takes_turn(run) or run.is_ending
        if is_due and row["valid_loss"] is not None:
            row.update(run.on_leader(lambda: self._metrics(run)))

    def _metrics(self, run: Run) -> dict[str, float]:
        assert self._suite is not None
        try:
            with run.translator() as translator, expecting_cut_outputs():
                metrics = self._suite.run(translator).metrics()
        except RunError as error:
            logger.warning("The suite has no result: %s", error)
            return {}
        logger.info("%s", ", ".join(f"{name} {value:.4g}" for name, value in metrics.items()))
        return metrics


class SingleFileModels(Callback):
    suffix = ".safetensors"

    def on_checkpoint(self, run: Run) -> None:
        folder = run.folder / "snapshots"
        remove_partial_files(folder)
        self.write(run, folder / f"update-{run.update:08d}{self.suffix}")
        names = (
            re.fullmatch(f"update-([0-9]+){re.escape(self.suffix)}", one.name)
            for one in folder.iterdir()
        )
        own = sorted(
            (int(match[1]), folder / match[0])
            for match in names
            if match and int(match[1]) <= run.update
        )
        for _, path in own[: -self.options.keep] if self.options.keep else ():
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def write(self, run: Run, path: Path) -> None:
        save_model_file(path, run.card, run.weights(), update=run.update)


class HuggingFaceFolders(SingleFileModels):
    suffix = "-hf"

    def check(self, config: Config, card: ModelCard) -> None:
        choose_family(card, way_out="Use the callback single_file_model")

    def write(self, run: Run, path: Path) -> None:
        export_huggingface(run.card, run.weights(), path)
