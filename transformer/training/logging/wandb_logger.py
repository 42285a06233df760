"""The logger for Weights & Biases, which needs the extra `wandb`."""

from __future__ import annotations

import os
import uuid
from pathlib import Path

from transformer.config.schema import Config
from transformer.training.logging.base_logger import Logger, Sample
from transformer.training.logging.passwords import config_without_passwords
from transformer.utils.extras import import_extra
from transformer.utils.files import write_bytes


class WandbLogger(Logger):
    """Send metrics, samples and the config to Weights & Biases. A resume keeps the run's id."""

    def check(self) -> None:
        self._wandb = import_extra("wandb", "wandb", "the logger wandb")

    def open(self, folder: Path, config: Config, update: int) -> None:
        self.check()
        options = self.options
        id_file = folder / "wandb" / "run_id"
        if not id_file.exists():
            write_bytes(id_file, uuid.uuid4().hex[:12].encode())
        is_offline = (options.mode or os.environ.get("WANDB_MODE")) == "offline"
        self._run = self._wandb.init(
            **options.model_dump(include={"project", "entity", "group", "tags", "mode"}),
            name=options.run_name or folder.absolute().name,
            id=id_file.read_text(),
            resume=None if is_offline else "allow",
            dir=str(folder),
            config=config_without_passwords(config),
            settings=self._wandb.Settings(console="off"),
        )
        # The built-in step of wandb can only increase, but a resumed run may repeat updates.
        self._run.define_metric("*", step_metric="update")

    def log(self, update: int, metrics: dict[str, float]) -> None:
        self._run.log({"update": update, **metrics})

    def log_samples(self, update: int, origin: str, samples: list[Sample]) -> None:
        rows = [
            [sample["source"], sample["translation"], "\n".join(sample["references"])]
            for sample in samples
        ]
        table = self._wandb.Table(columns=["source", "translation", "references"], data=rows)
        self._run.log({"update": update, origin: table})

    def close(self, has_finished: bool) -> None:
        self._run.finish(0 if has_finished else 1)
