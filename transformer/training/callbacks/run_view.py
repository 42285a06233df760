"""A run in progress, as callbacks see it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from transformer.config.schema import Config
from transformer.data.corpus import Example
from transformer.data.prepared import PreparedData
from transformer.distributed.group import ProcessGroup
from transformer.training.logging.metrics_writer import MetricsWriter
from transformer.training.run_progress import RunProgress
from transformer.training.step.train_step import TrainStep
from transformer.training.validation import Validator
from transformer.translation.translator import Translator


class Run:
    """The run as callbacks see it. docs/extending.md has what is public."""

    def __init__(
        self,
        config: Config,
        data: PreparedData,
        trainer: TrainStep,
        validator: Validator,
        progress: RunProgress,
        journal: MetricsWriter,
        group: ProcessGroup,
    ) -> None:
        self.config, self.card, self.validation_examples = (
            config,
            validator.card,
            validator.examples,
        )
        self.folder: Path = journal.folder.path
        self.ranks, self.is_leader = group.size, group.is_leader
        self.stop_reason: str | None = None
        self.is_ending = False  # true in the last validation
        self._data, self._trainer, self._validator = data, trainer, validator
        self._progress, self._journal, self._group = progress, journal, group
        self._scales: dict[object, tuple[float, list[str] | None]] = {}

    @property
    def update(self) -> int:
        """Updates so far, skipped ones included."""
        return self._progress.update

    @property
    def tokens(self) -> int:
        return self._progress.tokens

    @property
    def seconds(self) -> float:
        """Without validation."""
        return self._progress.seconds

    @property
    def elapsed(self) -> float:
        """Seconds, with everything."""
        return self._progress.elapsed

    def updates_in(self, length: int | str) -> float:
        """A length such as 100, "2ep", "1e6tok" or "10%" as a number of updates."""
        updates, share = self._trainer.units.split(length)
        return updates + share * self._trainer.schedule.run_length

    def stop(self, reason: str) -> None:
        """Finish the run on all ranks: from a validation at once, and else an update later."""
        self.stop_reason = reason or "a callback asked for it"

    def scale_learning_rate(
        self, owner: object, factor: float, names: Iterable[str] | None = None
    ) -> None:
        """Set `owner`'s factor on the rate of some weights or all. Call it on every rank."""
        if not (0 <= factor < math.inf and (factor or names is not None)):
            raise ValueError(f"a learning rate cannot be scaled by {factor}")
        self._scales[owner] = (factor, None if names is None else list(names))
        of_all, of_some = 1.0, dict.fromkeys(self._trainer.optimizer.names, 1.0)
        for own_factor, own_names in self._scales.values():
            of_all *= own_factor if own_names is None else 1
            for name in own_names or ():
                of_some[name] *= own_factor
        self._trainer.optimizer.scale_rates(of_all, of_some)

    def learning_rates(self) -> dict[str, float]:
        """Of each trainable weight, in the last update that was applied."""
        return self._trainer.optimizer.last_rates()

    def gradient_norms(self) -> dict[str, float]:
        """Of each trainable weight, in the last update and before clipping."""
        return dict(
            zip(self._trainer.optimizer.names, self._trainer.cell.last_norms.asnumpy().tolist())
        )

    def trainable_weights(self) -> dict[str, np.ndarray]:
        """Copies."""
        return {
            name: np.array(one.asnumpy())
            for name, one in self._trainer.model.trainable_weights().items()
        }

    def weights(self) -> Mapping[str, np.ndarray]:
        """The whole model as validation sees it, to be read before the next update."""
        return self._trainer.evaluation_weights()

    @contextlib.contextmanager
    def translator(self) -> Iterator[Translator]:
        """With those weights, for the length of the block."""
        with self._validator.translator() as translator:
            yield translator

    def operations_per_token(self) -> float:
        """Those of the matmuls that training needs for a real target token."""
        stride = max(len(self._data.targets.lengths) // 100_000, 1)
        lengths = (side.lengths[::stride] for side in (self._data.sources, self._data.targets))
        return self.card.spec.training_operations(*lengths) * (
            2 if self.config.training.r_drop else 1
        )

    def on_leader(self, work: Callable[[], Any]) -> Any:
        """Every rank must call this. Rank 0 does `work`, and all get its JSON-like result."""
        return self._group.run_on_leader(work)

    def log_samples(
        self, origin: str, examples: Sequence[Example], translations: Sequence[str]
    ) -> None:
        """Each example is a source and its references."""
        self._journal.add_samples(self.update, origin, examples, translations)
