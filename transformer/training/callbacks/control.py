"""Callbacks that change how a run goes."""

from __future__ import annotations

import gc
import logging
import math
import re
from typing import TYPE_CHECKING, Any

from transformer.config.registry import builder_of
from transformer.config.schema import Config
from transformer.evaluation.suite import metric_names
from transformer.model.lora import matching, trainable_names
from transformer.model.saved_model import ModelCard
from transformer.training.callbacks.base import Callback, Periodic, Row
from transformer.utils.errors import UserError

if TYPE_CHECKING:
    from transformer.training.callbacks.run_view import Run

logger = logging.getLogger(__name__)

_DIRECTION_METRIC = re.compile("valid/.+/(bleu|chrf|loss)")


class EarlyStopping(Callback):
    def __init__(self, options: Any) -> None:
        super().__init__(options)
        words = options.monitor.rpartition("/")[2].split("_")  # a task's label says nothing
        is_a_cost = "loss" in words or words == ["ter"]
        self._sign = {"higher": 1, "lower": -1, "auto": -1 if is_a_cost else 1}[options.better]
        self._best: dict[str, Any] = {}

    def check(self, config: Config, card: ModelCard) -> None:
        known = [
            "valid_loss",
            *["bleu", "chrf"] * card.tokenizers.target.has_text,
            *metric_names(config.evaluation),
        ]
        builders = map(builder_of, config.callbacks.values())
        may_be_added = any(not one.__module__.startswith("transformer.") for one in builders)
        # The validation set decides which directions there are. `on_validation` checks the name.
        is_of_a_direction = _DIRECTION_METRIC.fullmatch(self.options.monitor)
        if self.options.monitor not in known and not (may_be_added or is_of_a_direction):
            raise UserError(
                f"early_stopping.monitor should be one of {', '.join(known)}, "
                f"not {self.options.monitor!r}."
            )

    def on_validation(self, run: Run, row: Row) -> None:
        options, best = self.options, self._best
        is_missing = options.monitor not in row and row.get("bleu") is not None
        if is_missing and _DIRECTION_METRIC.fullmatch(options.monitor):
            known = ["bleu", *filter(_DIRECTION_METRIC.fullmatch, row)]
            logger.warning(
                "early_stopping.monitor is %s, which the validation does not measure, so it cannot "
                "stop the run. Choose among %s.",
                options.monitor,
                ", ".join(known),
            )
        if (value := row.get(options.monitor)) is None or not math.isfinite(value):
            return
        what = [options.monitor, row.get("valid_set")]  # scores of anything else do not compare
        if best.get("of") != what or self._sign * (value - best["value"]) > options.min_delta:
            self._best = {"of": what, "value": value, "update": run.update, "validations_since": 0}
            return
        best["validations_since"] += 1
        if isinstance(options.patience, int):
            has_waited = best["validations_since"] >= options.patience
        else:
            has_waited = run.update - best["update"] >= run.updates_in(options.patience)
        if has_waited:
            run.stop(
                f"{options.monitor} has not improved on {best['value']:.4g} "
                f"of update {best['update']}"
            )

    def state_dict(self) -> dict[str, Any]:
        return self._best

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best = state


class RateScaling(Callback):
    def on_start(self, run: Run) -> None:
        run.scale_learning_rate(self, self.options.lr_scale)


class LayerFreezing(Callback):
    def check(self, config: Config, card: ModelCard) -> None:
        self._names(trainable_names(card.spec, config.finetune))

    def on_start(self, run: Run) -> None:
        start, end = self.options.start, self.options.end
        if end and run.updates_in(end) <= run.updates_in(start):
            raise UserError(f"layer_freezing ends at {end}, which is not after its start, {start}.")
        self._frozen, self._is_on = self._names(list(run.learning_rates())), False
        self.on_update(run)

    def on_update(self, run: Run) -> None:
        start, end = self.options.start, self.options.end
        is_on = run.updates_in(start) <= run.update < (run.updates_in(end) if end else math.inf)
        if is_on != self._is_on:
            run.scale_learning_rate(self, float(not is_on), self._frozen)
            self._is_on = is_on

    def _names(self, trainable: list[str]) -> list[str]:
        return matching(trainable, self.options.match, "layer_freezing.match")


class ScheduledCollection(Periodic):
    def on_start(self, run: Run) -> None:
        super().on_start(run)
        self._was_enabled = gc.isenabled()
        gc.disable()

    def on_update(self, run: Run) -> None:
        gc.disable()  # which a compile may have undone
        if self.takes_turn(run):
            gc.collect()

    def on_end(self, run: Run) -> None:
        if self._was_enabled:
            gc.enable()
