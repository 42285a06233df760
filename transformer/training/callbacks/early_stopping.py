"""The callback that stops a run when a validation metric no longer improves."""

from __future__ import annotations

import logging
import math
import re
from typing import TYPE_CHECKING, Any

from transformer.config.registry import builder_of
from transformer.config.schema import Config
from transformer.evaluation.suite import metric_names
from transformer.model.saved_model import ModelCard
from transformer.training.callbacks.base import Callback, Row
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
                f"{options.monitor} has not improved on {best['value']:.4g} (its best value) "
                f"since update {best['update']}"
            )

    def state_dict(self) -> dict[str, Any]:
        return self._best

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best = state
