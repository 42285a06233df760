"""Gives a callback on rank 0 the whole weights and a translator of a model that the ranks split."""

from __future__ import annotations

import base64
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import mindspore as ms
import numpy as np

from transformer.config.sections.model import FinetuneConfig
from transformer.decoding.engines.remote import EngineWorker, Message, RemoteEngine
from transformer.distributed.all_reduce import AllReduceSum
from transformer.distributed.group import ProcessGroup
from transformer.training.checkpoint.averaging import whole_weights
from transformer.training.run_folder import RunFolder
from transformer.training.step.train_step import TrainStep
from transformer.training.validator import Validator
from transformer.translation.translator import Translator
from transformer.utils.errors import UserError
from transformer.utils.tensor_files import LazyTensors


class WholeModel:
    """Rank 0 calls the public methods, and the waiting ranks repeat its calls."""

    def __init__(
        self,
        run: RunFolder,
        finetune: FinetuneConfig,
        train_step: TrainStep,
        validator: Validator,
        group: ProcessGroup,
    ) -> None:
        assert validator.graph_engine is not None
        self._run = run
        self._finetune = finetune
        self._train_step = train_step
        self._group = group
        self._card = card = validator.card
        self._sum_over_ranks = AllReduceSum()
        self._worker = EngineWorker(validator.graph_engine)
        self._engine = RemoteEngine(
            card.spec, card.tokenizers.target.bos_id, self._worker.cache_layout, self._call_engines
        )
        self._open_averages: list[contextlib.ExitStack] = []
        for procedure in (self._gather, self._run_engine, self._use_average, self._restore_weights):
            group.offer(procedure.__name__, procedure)

    def trainable_weights(self) -> Mapping[str, np.ndarray]:
        """Return a mapping that gathers each trainable weight when it is accessed."""
        return self._gathered_weights(for_evaluation=False)

    def evaluation_weights(self) -> Mapping[str, np.ndarray]:
        """Return a mapping that gathers each weight that validation uses when it is accessed.

        The frozen weights come from the starting model, because the ranks have rounded theirs.
        """
        trained = self._gathered_weights(for_evaluation=True)
        return whole_weights(self._run, self._finetune, trained)[0]

    @contextlib.contextmanager
    def translator(self) -> Iterator[Translator]:
        """Yield a Translator, each of whose steps runs on all ranks."""
        self._call(self._use_average)
        try:
            yield Translator(self._engine, self._card)
        finally:
            self._call(self._restore_weights)

    def _gathered_weights(self, for_evaluation: bool) -> Mapping[str, np.ndarray]:
        self._check_is_leading()
        names = self._train_step.model.trainable_weights()
        return LazyTensors(names, lambda name: self._call(self._gather, name, for_evaluation))

    def _call(self, procedure: Any, *arguments: Any) -> Any:
        self._check_is_leading()
        return self._group.call_everywhere(procedure.__name__, *arguments)

    def _check_is_leading(self) -> None:
        if not self._group.is_leading:
            raise UserError(
                "the ranks split this model, so a callback can use run.weights(), "
                "run.trainable_weights() and run.translator() only in on_checkpoint, or in a "
                "function that it passes to run.on_leader."
            )

    def _call_engines(self, call: Message) -> Message:
        result: Message = self._call(self._run_engine, base64.b64encode(call.to_bytes()).decode())
        return result

    # Every rank runs the methods below.

    def _gather(self, name: str, for_evaluation: bool) -> np.ndarray:
        """Return a whole weight. Each rank puts its slice among zeros, and the ranks sum these."""
        step = self._train_step
        weights = step.evaluation_parameters() if for_evaluation else step.model.named_weights()
        weight_slice = step.model.weight_slice(name)
        whole = np.zeros(weight_slice.whole_shape, np.float32)
        if weight_slice.is_first_copy:
            weight_slice.put(weights[name].asnumpy(), whole)
        return np.array(self._sum_over_ranks(ms.Tensor.from_numpy(whole)).asnumpy())

    def _run_engine(self, call: str) -> Message:
        return self._worker(Message.from_bytes(base64.b64decode(call)))

    def _use_average(self) -> None:
        self._open_averages.append(contextlib.ExitStack())
        self._open_averages[-1].enter_context(self._train_step.averaged())

    def _restore_weights(self) -> None:
        self._open_averages.pop().close()
