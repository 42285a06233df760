"""Validation loss and greedy BLEU with the weights in training, shared out over the ranks."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import math
from collections.abc import Iterator
from typing import Any

from transformer.data.corpus import Example
from transformer.decoding.engines.cpu_engine import CpuEngine
from transformer.decoding.engines.model_engine import ModelEngine
from transformer.distributed.group import ProcessGroup
from transformer.evaluation.directions import direction_metrics, unusual_tokenizers
from transformer.evaluation.model_outputs import ModelOutputs, run_model
from transformer.model.saved_model import ModelCard
from transformer.runtime.device import release_compiler_memory
from transformer.text.line_warnings import expecting_cut_outputs
from transformer.training.step.train_step import TrainStep
from transformer.translation.translator import Translator
from transformer.utils.errors import NotANumberError

logger = logging.getLogger(__name__)


_SAMPLES = 8
# The CPU engine is faster on a packed copy of the weights. Beyond this many, memory matters more.
_MOST_COPIED_WEIGHTS = 25_000_000
_GREEDY: dict[str, Any] = {"beam": 1, "sample": False, "mbr": False}


class Validator:
    def __init__(
        self, trainer: TrainStep, card: ModelCard, pairs: list[Example], group: ProcessGroup
    ) -> None:
        self._trainer, self.card, self.examples = trainer, card, pairs
        # The graphs read the weights where they are. The CPU's engine is made anew each time.
        model, self._bos_id = trainer.model, card.tokenizers.target.bos_id
        self._graphs = None if model.backend.is_fused else ModelEngine(model, self._bos_id)
        self.samples: tuple[list[Example], list[str]] = ([], [])  # rank 0's, of the last validation
        self._share = pairs[group.rank :: group.size]
        self._group = group
        scoring = [card.target_language, *filter(None, [card.bleu_tokenizer])]
        scoring += unusual_tokenizers(card, pairs)
        described = json.dumps([pairs, *scoring]).encode()
        self._digest = hashlib.sha256(described).hexdigest()[:8]
        # A young model may never end a sentence, which would make validation slow.
        longest = max(map(len, card.tokenizers.target.sentences([pair[1] for pair in pairs])))
        self._max_length = min(2 * longest, card.decoding.max_length or 2 * longest)

    @contextlib.contextmanager
    def translator(self) -> Iterator[Translator]:
        """With the weights as they are now, or their moving average."""
        if self._graphs is None:
            weights = self._trainer.evaluation_weights()
            spec = self.card.spec
            packs = sum(map(math.prod, spec.weight_shapes().values())) <= _MOST_COPIED_WEIGHTS
            yield Translator(CpuEngine(spec, weights, self._bos_id, packs), self.card)
        else:
            with self._trainer.averaged():
                yield Translator(self._graphs, self.card)

    def validate(self, update: int) -> dict[str, Any]:
        """The row for metrics.jsonl, the same on every rank."""
        has_text = self.card.tokenizers.target.has_text
        try:
            with self.translator() as translator, expecting_cut_outputs():
                outputs = run_model(
                    translator, self._share, has_text, max_length=self._max_length, **_GREEDY
                )
        except NotANumberError:
            outputs = ModelOutputs([], [], math.nan, 0, 0)
        release_compiler_memory()
        stride = max(len(self._share) // _SAMPLES, 1)
        self.samples = (self._share[::stride][:_SAMPLES], outputs.hypotheses[::stride][:_SAMPLES])
        joined = ModelOutputs.join([ModelOutputs(*share) for share in self._group.gather(outputs)])
        if not math.isfinite(joined.loss_sum):
            logger.warning("The model's output on the validation set is not a number.")
            return {"update": update, "valid_loss": None, "bleu": None}
        scores = joined.scores(self.card.target_language, self.card.bleu_tokenizer, has_text)
        loss = scores.pop("loss")
        del scores["chrf_signature"]
        scores.update(direction_metrics(scores.pop("directions", {})))
        return {"update": update, "valid_loss": loss, **scores, "valid_set": self._digest}
