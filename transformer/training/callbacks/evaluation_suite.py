"""The callback that runs the evaluation suite during training."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from transformer.config.schema import Config
from transformer.evaluation.suite import Suite
from transformer.model.saved_model import ModelCard
from transformer.text.line_warnings import expecting_cut_outputs
from transformer.training.callbacks.base import PeriodicCallback, Row
from transformer.utils.errors import RunError

if TYPE_CHECKING:
    from transformer.training.callbacks.run_view import Run

logger = logging.getLogger(__name__)


class SuiteRunner(PeriodicCallback):
    """Run the evaluation tasks on rank 0, and add their scores to the validation row.

    The options of this callback are the `evaluation` section of the config.
    """

    def check(self, config: Config, card: ModelCard) -> None:
        Suite(config, card)  # The constructor raises a UserError if a task cannot run.

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        self._suite = Suite(run.config, run.card) if run.is_leader else None

    def on_validation(self, run: Run, row: Row) -> None:
        is_due = not self.options.every or self.claim_if_due(run) or run.is_ending
        if is_due and row["valid_loss"] is not None:
            row.update(run.on_leader(lambda: self._run_suite(run)))

    def _run_suite(self, run: Run) -> dict[str, float]:
        """Run the suite and return its scores. After a RunError, warn and return no scores."""
        assert self._suite is not None
        try:
            with run.translator() as translator, expecting_cut_outputs():
                metrics = self._suite.run(translator).metrics()
        except RunError as error:
            logger.warning(
                "The evaluation suite failed, so this validation has no suite scores: %s", error
            )
            return {}
        logger.info("%s", ", ".join(f"{name} {value:.4g}" for name, value in metrics.items()))
        return metrics
