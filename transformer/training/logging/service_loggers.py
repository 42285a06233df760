"""The loggers for TensorBoard, MLflow and Weights & Biases. Each needs an optional package."""

from __future__ import annotations

import contextlib
import json
import os
import re
import textwrap
import time
import urllib.parse
import uuid
from pathlib import Path
from typing import Any

from transformer.config.fields import flatten
from transformer.config.schema import Config
from transformer.training.logging.base_logger import Logger, Sample
from transformer.training.logging.passwords import config_without_passwords
from transformer.utils.extras import import_extra
from transformer.utils.files import write_bytes

_MLFLOW_BATCH_SIZE = 1000  # One request to MLflow holds at most this many metrics.


class TensorBoardLogger(Logger):
    """Write metrics and sample translations to TensorBoard event files."""

    def check(self) -> None:
        self._import("summary.writer.event_file_writer")

    def open(self, folder: Path, config: Config, update: int) -> None:
        self._events = self._import("compat.proto.event_pb2")
        writers = self._import("summary.writer.event_file_writer")
        self._writer = writers.EventFileWriter(self.options.log_dir or str(folder / "tensorboard"))
        # This event makes TensorBoard discard what a killed run logged after its last checkpoint.
        start = self._events.SessionLog(status=self._events.SessionLog.START)
        self._add_event(update + 1, session_log=start)

    def log(self, update: int, metrics: dict[str, float]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in metrics.items()]
        self._add_event(update, summary={"value": values})

    def log_samples(self, update: int, origin: str, samples: list[Sample]) -> None:
        # The text is indented, so that TensorBoard does not interpret it as Markdown.
        lines = "\n".join(json.dumps(sample, ensure_ascii=False) for sample in samples)
        text = textwrap.indent(lines, "    ", lambda _: True)
        self._add_event(
            update, summary=self._import("plugins.text.summary_v2").text_pb(origin, text)
        )

    def close(self, has_finished: bool) -> None:
        self._writer.close()

    def _add_event(self, update: int, **content: Any) -> None:
        self._writer.add_event(self._events.Event(wall_time=time.time(), step=update, **content))
        self._writer.flush()

    def _import(self, module: str) -> Any:
        return import_extra(f"tensorboard.{module}", "tensorboard", "the logger tensorboard")


class MlflowLogger(Logger):
    """Send metrics, samples and the config to an MLflow run. A resume continues the same run."""

    def check(self) -> None:
        self._mlflow = import_extra("mlflow", "mlflow", "the logger mlflow")

    def open(self, folder: Path, config: Config, update: int) -> None:
        self.check()
        options = self.options
        mlflow_folder = folder.absolute() / "mlflow"
        mlflow_folder.mkdir(exist_ok=True)
        id_file = mlflow_folder / "run_id"
        tracking_uri = options.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        local_uri = f"sqlite:///{urllib.parse.quote(str(mlflow_folder / 'mlflow.db'))}"
        self._client = client = self._mlflow.MlflowClient(tracking_uri or local_uri)
        # Continue the earlier MLflow run if it still exists. Otherwise, create a new run below.
        with contextlib.suppress(OSError, self._mlflow.exceptions.MlflowException):
            self._run_id = client.get_run(id_file.read_text()).info.run_id
            client.update_run(self._run_id, status="RUNNING")
            return
        experiment = client.get_experiment_by_name(options.experiment_name)
        if experiment:
            experiment_id = experiment.experiment_id
        else:
            artifacts_uri = None if tracking_uri else (mlflow_folder / "artifacts").as_uri()
            experiment_id = client.create_experiment(options.experiment_name, artifacts_uri)
        name = options.run_name or folder.absolute().name
        self._run_id = client.create_run(
            experiment_id, tags=options.tags, run_name=name
        ).info.run_id
        write_bytes(id_file, self._run_id.encode())
        settings = {
            _mlflow_key(key): str(value)[:500]
            for key, value in flatten(config_without_passwords(config)).items()
            if value is not None
        }
        params = [self._mlflow.entities.Param(key, value) for key, value in settings.items()]
        client.log_batch(self._run_id, params=params)

    def log(self, update: int, metrics: dict[str, float]) -> None:
        timestamp = int(time.time() * 1000)
        batch = [
            self._mlflow.entities.Metric(_mlflow_key(name), value, timestamp, update)
            for name, value in metrics.items()
        ]
        for start in range(0, len(batch), _MLFLOW_BATCH_SIZE):
            self._client.log_batch(self._run_id, batch[start : start + _MLFLOW_BATCH_SIZE])

    def log_samples(self, update: int, origin: str, samples: list[Sample]) -> None:
        text = json.dumps(samples, ensure_ascii=False, indent=2)
        self._client.log_text(self._run_id, text, f"{_mlflow_key(origin)}/update-{update:08d}.json")

    def close(self, has_finished: bool) -> None:
        self._client.set_terminated(self._run_id, "FINISHED" if has_finished else "KILLED")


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


def _mlflow_key(name: str) -> str:
    """Replace the characters that MLflow refuses. It accepts only names that are valid paths."""
    return re.sub(r"[^\w\-. /]|(?<![^/])[./]|/$", "_", name)[:250]
