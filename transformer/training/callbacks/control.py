"""The callbacks for early stopping, learning-rate scaling, freezing and garbage collection."""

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
from transformer.training.callbacks.base import Callback, PeriodicCallback, Row
from transformer.utils.errors import UserError

if TYPE_CHECKING:
    from transformer.training.callbacks.run_view import Run

logger = logging.getLogger(__name__)

_DIRECTION_METRIC = re.compile("valid/.+/(bleu|chrf|loss)")


class EarlyStopping(Callback):
    """Stop the run when a validation metric has not improved for `options.patience`."""

    def __init__(self, options: Any) -> None:
        super().__init__(options)
        # Only the part after the last slash names the metric. A task's label may contain any word.
        words = options.monitor.rpartition("/")[2].split("_")
        if options.better == "auto":
            lower_is_better = "loss" in words or words == ["ter"]
        else:
            lower_is_better = options.better == "lower"
        self._sign = -1 if lower_is_better else 1
        self._best: dict[str, Any] = {}

    def check(self, config: Config, card: ModelCard) -> None:
        text_metrics = ["bleu", "chrf"] if card.tokenizers.target.has_text else []
        known_metrics = ["valid_loss", *text_metrics, *metric_names(config.evaluation)]
        # A callback from a plugin may add any metric to the validation row.
        has_plugin_callback = any(
            not builder_of(options).__module__.startswith("transformer.")
            for options in config.callbacks.values()
        )
        # The translation directions depend on the validation set, so `on_validation` checks them.
        is_direction_metric = _DIRECTION_METRIC.fullmatch(self.options.monitor)
        if not (
            self.options.monitor in known_metrics or has_plugin_callback or is_direction_metric
        ):
            raise UserError(
                f"early_stopping.monitor should be one of {', '.join(known_metrics)}, "
                f"not {self.options.monitor!r}."
            )

    def on_validation(self, run: Run, row: Row) -> None:
        options = self.options
        best = self._best
        is_missing = options.monitor not in row and row.get("bleu") is not None
        if is_missing and _DIRECTION_METRIC.fullmatch(options.monitor):
            known_metrics = ["bleu", *filter(_DIRECTION_METRIC.fullmatch, row)]
            logger.warning(
                "early_stopping.monitor is %s, but validation does not measure that metric, so "
                "early stopping has no effect. Choose among %s.",
                options.monitor,
                ", ".join(known_metrics),
            )
        value = row.get(options.monitor)
        if value is None or not math.isfinite(value):
            return
        # Scores can be compared only if they have the same metric and the same validation set.
        metric_and_set = [options.monitor, row.get("valid_set")]
        is_comparable = best.get("of") == metric_and_set
        if not is_comparable or self._sign * (value - best["value"]) > options.min_delta:
            self._best = {
                "of": metric_and_set,
                "value": value,
                "update": run.update,
                "validations_since": 0,
            }
            return
        best["validations_since"] += 1
        if isinstance(options.patience, int):
            is_out_of_patience = best["validations_since"] >= options.patience
        else:
            is_out_of_patience = run.update - best["update"] >= run.updates_in(options.patience)
        if is_out_of_patience:
            run.stop(
                f"{options.monitor} has not improved on {best['value']:.4g} "
                f"since update {best['update']}"
            )

    def state_dict(self) -> dict[str, Any]:
        return self._best

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best = state


class RateScaling(Callback):
    """Multiply the learning rate of every weight by `options.lr_scale`."""

    def on_start(self, run: Run) -> None:
        run.scale_learning_rate(self, self.options.lr_scale)


class LayerFreezing(Callback):
    """Set the learning rate of some weights to 0 between `options.start` and `options.end`."""

    def check(self, config: Config, card: ModelCard) -> None:
        self._matching_names(trainable_names(card.spec, config.finetune))

    def on_start(self, run: Run) -> None:
        start, end = self.options.start, self.options.end
        if end and run.updates_in(end) <= run.updates_in(start):
            raise UserError(
                f"layer_freezing.end is {end}, which is not later than layer_freezing.start, "
                f"{start}. Set a later end or an earlier start."
            )
        self._weight_names = self._matching_names(list(run.learning_rates()))
        self._is_frozen = False
        self.on_update(run)

    def on_update(self, run: Run) -> None:
        start = run.updates_in(self.options.start)
        end = run.updates_in(self.options.end) if self.options.end else math.inf
        should_freeze = start <= run.update < end
        if should_freeze != self._is_frozen:
            run.scale_learning_rate(self, 0.0 if should_freeze else 1.0, self._weight_names)
            self._is_frozen = should_freeze

    def _matching_names(self, trainable: list[str]) -> list[str]:
        """Return the names that `options.match` selects. Raise a UserError for a wrong pattern."""
        return matching(trainable, self.options.match, "layer_freezing.match")


class ScheduledCollection(PeriodicCallback):
    """Replace Python's automatic garbage collection with a collection at fixed intervals.

    All ranks then collect after the same update, so no rank has to wait for another one.
    """

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        self._was_enabled = gc.isenabled()
        gc.disable()

    def on_update(self, run: Run) -> None:
        gc.disable()  # Compiling a graph may have enabled the collector again.
        if self.claim_if_due(run):
            gc.collect()

    def on_end(self, run: Run) -> None:
        if self._was_enabled:
            gc.enable()
