"""The logger for TensorBoard, which needs the extra `tensorboard`."""

from __future__ import annotations

import json
import textwrap
import time
from pathlib import Path
from typing import Any

from transformer.config.schema import Config
from transformer.training.logging.base_logger import Logger, Sample
from transformer.utils.extras import import_extra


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
