"""TensorBoard, MLflow and Weights & Biases, each through its own library."""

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
from transformer.training.logging.report.records import without_passwords
from transformer.utils.extras import import_extra
from transformer.utils.files import write_bytes

_MLFLOW_BATCH = 1000  # metrics


class TensorBoardLogger(Logger):
    def check(self) -> None:
        self._import("summary.writer.event_file_writer")

    def open(self, folder: Path, config: Config, update: int) -> None:
        self._events = self._import("compat.proto.event_pb2")
        writers = self._import("summary.writer.event_file_writer")
        self._writer = writers.EventFileWriter(self.options.log_dir or str(folder / "tensorboard"))
        # Which makes TensorBoard forget what a killed run had logged after its checkpoint.
        start = self._events.SessionLog(status=self._events.SessionLog.START)
        self._add(update + 1, session_log=start)

    def log(self, update: int, metrics: dict[str, float]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in metrics.items()]
        self._add(update, summary={"value": values})

    def log_samples(self, update: int, origin: str, samples: list[Sample]) -> None:
        # Indented, so that it is not read as Markdown.
        lines = "\n".join(json.dumps(one, ensure_ascii=False) for one in samples)
        text = textwrap.indent(lines, "    ", lambda _: True)
        self._add(update, summary=self._import("plugins.text.summary_v2").text_pb(origin, text))

    def close(self, has_finished: bool) -> None:
        self._writer.close()

    def _add(self, update: int, **content: Any) -> None:
        self._writer.add_event(self._events.Event(wall_time=time.time(), step=update, **content))
        self._writer.flush()

    def _import(self, module: str) -> Any:
        return import_extra(f"tensorboard.{module}", "tensorboard", "the logger tensorboard")


class MlflowLogger(Logger):
    def check(self) -> None:
        self._mlflow = import_extra("mlflow", "mlflow", "the logger mlflow")

    def open(self, folder: Path, config: Config, update: int) -> None:
        self.check()
        options, home = self.options, folder.absolute() / "mlflow"
        home.mkdir(exist_ok=True)
        given = options.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        local = f"sqlite:///{urllib.parse.quote(str(home / 'mlflow.db'))}"
        self._client = client = self._mlflow.MlflowClient(given or local)
        with contextlib.suppress(OSError, self._mlflow.exceptions.MlflowException):
            self._id = client.get_run((home / "run_id").read_text()).info.run_id
            client.update_run(self._id, status="RUNNING")
            return
        experiment = client.get_experiment_by_name(options.experiment_name)
        artifacts = None if given else (home / "artifacts").as_uri()
        number = (
            experiment.experiment_id
            if experiment
            else client.create_experiment(options.experiment_name, artifacts)
        )
        name = options.run_name or folder.absolute().name
        self._id = client.create_run(number, tags=options.tags, run_name=name).info.run_id
        write_bytes(home / "run_id", self._id.encode())
        settings = flatten(_settings(config))
        given_settings = {
            _mlflow_key(key): str(one)[:500] for key, one in settings.items() if one is not None
        }
        client.log_batch(
            self._id, params=[self._mlflow.entities.Param(*one) for one in given_settings.items()]
        )

    def log(self, update: int, metrics: dict[str, float]) -> None:
        now, metric = int(time.time() * 1000), self._mlflow.entities.Metric
        batch = [metric(_mlflow_key(name), value, now, update) for name, value in metrics.items()]
        for start in range(0, len(batch), _MLFLOW_BATCH):
            self._client.log_batch(self._id, batch[start : start + _MLFLOW_BATCH])

    def log_samples(self, update: int, origin: str, samples: list[Sample]) -> None:
        text = json.dumps(samples, ensure_ascii=False, indent=2)
        self._client.log_text(self._id, text, f"{_mlflow_key(origin)}/update-{update:08d}.json")

    def close(self, has_finished: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if has_finished else "KILLED")


class WandbLogger(Logger):
    def check(self) -> None:
        self._wandb = import_extra("wandb", "wandb", "the logger wandb")

    def open(self, folder: Path, config: Config, update: int) -> None:
        self.check()
        options, id_file = self.options, folder / "wandb" / "run_id"
        if not id_file.exists():
            write_bytes(id_file, uuid.uuid4().hex[:12].encode())
        is_offline = (options.mode or os.environ.get("WANDB_MODE")) == "offline"
        self._run = self._wandb.init(
            **options.model_dump(include={"project", "entity", "group", "tags", "mode"}),
            name=options.run_name or folder.absolute().name,
            id=id_file.read_text(),
            resume=None if is_offline else "allow",
            dir=str(folder),
            config=_settings(config),
            settings=self._wandb.Settings(console="off"),
        )
        # Its own step can only grow, and a resume goes back.
        self._run.define_metric("*", step_metric="update")

    def log(self, update: int, metrics: dict[str, float]) -> None:
        self._run.log({"update": update, **metrics})

    def log_samples(self, update: int, origin: str, samples: list[Sample]) -> None:
        rows = [
            [one["source"], one["translation"], "\n".join(one["references"])] for one in samples
        ]
        table = self._wandb.Table(columns=["source", "translation", "references"], data=rows)
        self._run.log({"update": update, origin: table})

    def close(self, has_finished: bool) -> None:
        self._run.finish(int(not has_finished))


def _settings(config: Config) -> Any:
    return json.loads(without_passwords(config.model_dump_json()))


def _mlflow_key(name: str) -> str:
    """It takes only names that would do as paths."""
    return re.sub(r"[^\w\-. /]|(?<![^/])[./]|/$", "_", name)[:250]
