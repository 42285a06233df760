"""The callbacks that save a loadable copy of the model at each checkpoint."""

from __future__ import annotations

import re
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from transformer.config.schema import Config
from transformer.convert.huggingface.writing import choose_family, export_huggingface
from transformer.model.saved_model import ModelCard, save_model_file
from transformer.training.callbacks.base import Callback
from transformer.utils.files import remove_partial_files

if TYPE_CHECKING:
    from transformer.training.callbacks.run_view import Run


class SingleFileSnapshots(Callback):
    """At each checkpoint, save the whole model as one file in the run's `snapshots/` folder."""

    suffix = ".safetensors"

    def on_update(self, run: Run) -> None:
        if self.options.every and run.update % max(run.updates_in(self.options.every), 1) == 0:
            run.on_leader(lambda: self._save(run))

    def on_checkpoint(self, run: Run) -> None:
        if not self.options.every:
            self._save(run)

    def _save(self, run: Run) -> None:
        folder = run.folder / Path(self.options.folder or "snapshots").expanduser()
        remove_partial_files(folder)
        self.write_snapshot(run, folder / f"update-{run.update:08d}{self.suffix}")
        if self.options.keep:
            self._remove_old_snapshots(folder, run.update)

    def _remove_old_snapshots(self, folder: Path, update: int) -> None:
        """Remove this callback's old snapshots, and keep the newest `options.keep` of them.

        Snapshots from after `update` are neither counted nor removed.
        """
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


class HuggingFaceSnapshots(SingleFileSnapshots):
    """At each checkpoint, save the model in `snapshots/` as a folder that transformers loads."""

    suffix = "-hf"

    def check(self, config: Config, card: ModelCard) -> None:
        choose_family(card, "Use the callback single_file_model instead")

    def write_snapshot(self, run: Run, path: Path) -> None:
        export_huggingface(run.card, run.weights(), path)
