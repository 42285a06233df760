"""The argument `run` that each hook of a callback receives."""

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
from transformer.training.callbacks.whole_model import WholeModel
from transformer.training.logging.metrics_writer import MetricsWriter
from transformer.training.run_progress import RunProgress
from transformer.training.step.train_step import TrainStep
from transformer.training.validator import Validator
from transformer.translation.translator import Translator
from transformer.utils.tensor_files import LazyTensors

_SAMPLED_PAIRS = 100_000  # About this many pairs are enough to estimate the cost of a token.


class Run:
    """A running job, as callbacks see it. docs/extending.md lists what is public."""

    def __init__(
        self,
        config: Config,
        data: PreparedData,
        train_step: TrainStep,
        validator: Validator,
        progress: RunProgress,
        metrics: MetricsWriter,
        group: ProcessGroup,
    ) -> None:
        self.config = config
        self.card = validator.card
        self.validation_examples = validator.examples
        self.folder: Path = metrics.folder.path
        self.ranks = group.size
        self.is_leader = group.is_leader
        self.stop_reason: str | None = None
        self.is_ending = False  # This is true during the last validation.
        self._data = data
        self._train_step = train_step
        self._validator = validator
        self._progress = progress
        self._metrics = metrics
        self._group = group
        self._whole_model = (
            WholeModel(metrics.folder, config.finetune, train_step, validator, group)
            if train_step.cell.is_split
            else None
        )
        # Each owner has a factor, and the names of the weights that it applies to, or None for all.
        self._rate_factors: dict[object, tuple[float, list[str] | None]] = {}

    @property
    def update(self) -> int:
        """The number of updates so far, including the skipped ones."""
        return self._progress.update

    @property
    def tokens(self) -> int:
        """The number of target tokens used for training so far, without padding."""
        return self._progress.tokens

    @property
    def seconds(self) -> float:
        """The seconds spent on training so far, without validation."""
        return self._progress.seconds

    @property
    def elapsed(self) -> float:
        """All wall-clock seconds of the run so far."""
        return self._progress.elapsed

    def updates_in(self, length: int | str) -> float:
        """Convert a length such as 100, "2ep", "1e6tok" or "10%" to a number of updates."""
        updates, share_of_run = self._train_step.units.split(length)
        return updates + share_of_run * self._train_step.schedule.run_length

    def stop(self, reason: str) -> None:
        """Finish the run on all ranks: at once from `on_validation`, or else one update later."""
        self.stop_reason = reason or "a callback asked for it"

    def scale_learning_rate(
        self, owner: object, factor: float, names: Iterable[str] | None = None
    ) -> None:
        """Multiply the learning rate of the weights in `names`, or of all weights, by `factor`.

        This replaces the earlier factor of the same `owner`. Call it on every rank.
        """
        if not (0 <= factor < math.inf and (factor or names is not None)):
            raise ValueError(
                f"a learning rate cannot be scaled by {factor}. The factor must be finite and "
                "above 0. It may be 0 only if `names` is given."
            )
        self._rate_factors[owner] = (factor, None if names is None else list(names))
        optimizer = self._train_step.optimizer
        common_factor = 1.0
        weight_factors = dict.fromkeys(optimizer.names, 1.0)
        for owner_factor, owner_names in self._rate_factors.values():
            if owner_names is None:
                common_factor *= owner_factor
            for name in owner_names or ():
                weight_factors[name] *= owner_factor
        optimizer.scale_rates(common_factor, weight_factors)

    def learning_rates(self) -> dict[str, float]:
        """Return the learning rate of each trainable weight in the last applied update."""
        return self._train_step.optimizer.last_rates()

    def gradient_norms(self) -> dict[str, float]:
        """Return the gradient norm of each trainable weight in the last update, before clipping."""
        norms = self._train_step.cell.last_norms.asnumpy().tolist()
        return dict(zip(self._train_step.optimizer.names, norms))

    def trainable_weights(self) -> Mapping[str, np.ndarray]:
        """Return a copy of each trainable weight. A split model's are gathered on access."""
        if self._whole_model:
            return self._whole_model.trainable_weights()
        weights = self._train_step.model.trainable_weights()
        return {name: np.array(weight.asnumpy()) for name, weight in weights.items()}

    def weights(self) -> Mapping[str, np.ndarray]:
        """Return the weights that validation uses. Read them before the next update."""
        if self._whole_model:
            return self._whole_model.evaluation_weights()
        return self._train_step.evaluation_weights()

    @contextlib.contextmanager
    def translator(self) -> Iterator[Translator]:
        """Yield a Translator with the weights that validation uses. Use it only inside `with`."""
        with (self._whole_model or self._validator).translator() as translator:
            yield translator

    def weight_slices(self) -> Mapping[str, np.ndarray]:
        """Return this rank's slices of the trainable weights, without those of an earlier rank."""
        model = self._train_step.model
        weights = model.trainable_weights()
        if self._whole_model:
            names = [name for name in weights if model.weight_slice(name).is_first_copy]
        else:
            names = list(weights) if self.is_leader else []
        return LazyTensors(names, lambda name: weights[name].asnumpy())

    def whole_norms(self, slices: Mapping[str, np.ndarray]) -> dict[str, float]:
        """Return the norm of each tensor whose slices the ranks pass. Every rank must call this."""
        by_rank = self._group.gather({name: float(np.linalg.norm(slices[name])) for name in slices})
        return {
            name: math.hypot(*(norms.get(name, 0.0) for norms in by_rank))
            for name in self._train_step.optimizer.names
        }

    def operations_per_token(self) -> float:
        """Return the number of matmul FLOPs that training needs for one target token."""
        targets = self._data.label_counts  # These include the earlier answers of a conversation.
        sources = self._data.sources.lengths + self._data.targets.lengths - targets
        stride = max(len(targets) // _SAMPLED_PAIRS, 1)
        passes = 2 if self.config.training.r_drop else 1
        return passes * self.card.spec.training_flops_per_token(
            sources[::stride], targets[::stride]
        )

    def on_leader(self, work: Callable[[], Any]) -> Any:
        """Run `work` on rank 0, and return its result on all ranks. Every rank must call this.

        The result must be JSON-serializable.
        """
        return self._group.run_on_leader(work)

    def log_samples(
        self, origin: str, examples: Sequence[Example], translations: Sequence[str]
    ) -> None:
        """Record sample translations. Each example is a source followed by its references."""
        self._metrics.add_samples(self.update, origin, examples, translations)
