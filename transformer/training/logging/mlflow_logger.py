"""The logger for MLflow, which needs the extra `mlflow`."""

from __future__ import annotations

import contextlib
import json
import os
import re
import time
import urllib.parse
from pathlib import Path

from transformer.config.fields import flatten
from transformer.config.schema import Config
from transformer.training.logging.base_logger import Logger, Sample
from transformer.training.logging.passwords import config_without_passwords
from transformer.utils.extras import import_extra
from transformer.utils.files import write_bytes

_MLFLOW_BATCH_SIZE = 1000  # One request to MLflow holds at most this many metrics.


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


def _mlflow_key(name: str) -> str:
    """Replace the characters that MLflow refuses. It accepts only names that are valid paths."""
    return re.sub(r"[^\w\-. /]|(?<![^/])[./]|/$", "_", name)[:250]
