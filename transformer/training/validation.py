"""Validation loss and greedy BLEU with the weights in training, shared out over the ranks."""

from __future__ import annotations

import hashlib
import json
import logging
import math
from typing import Any

from transformer.data.corpus import Example
from transformer.decoding.cpu_engine import CpuEngine
from transformer.decoding.model_engine import ModelEngine
from transformer.errors import RunError
from transformer.evaluation.suite import Outputs, run_model
from transformer.model.folder import ModelCard
from transformer.model.transformer import Transformer
from transformer.runtime.device import release_compiler_memory
from transformer.runtime.group import Group
from transformer.translator import Translator

logger = logging.getLogger(__name__)


class Validator:
    def __init__(
        self, model: Transformer, card: ModelCard, pairs: list[Example], group: Group
    ) -> None:
        self._model, self._card = model, card
        # The graphs read the weights where they are. The CPU's engine copies them each time.
        bos_id = card.tokenizers.target.bos_id
        self._graphs = None if model.backend.is_fused else ModelEngine(model, bos_id)
        self._share = pairs[group.rank :: group.size]
        self._group = group
        described = json.dumps([pairs, card.target_language]).encode()
        self._digest = hashlib.sha256(described).hexdigest()[:8]
        # A young model may never end a sentence, which would make validation slow.
        longest = max(map(len, card.tokenizers.target.sentences([pair[1] for pair in pairs])))
        self._max_length = min(2 * longest, card.decoding.max_length or 2 * longest)

    def translator(self) -> Translator:
        """With the weights as they are now."""
        card = self._card
        engine = self._graphs or CpuEngine(
            card.spec, self._model.merged_weights(), card.tokenizers.target.bos_id
        )
        return Translator(engine, card)

    def validate(self, update: int) -> dict[str, Any]:
        """The row for metrics.jsonl, the same on every rank."""
        has_text = self._card.tokenizers.target.has_text
        try:
            outputs = run_model(
                self.translator(), self._share, has_text, beam=1, max_length=self._max_length
            )
        except RunError:
            outputs = Outputs([], [], math.nan, 0, 0)
        release_compiler_memory()
        joined = Outputs.join([Outputs(*share) for share in self._group.gather(outputs)])
        if not math.isfinite(joined.loss_sum):
            logger.warning("The model's output on the validation set is not a number.")
            return {"update": update, "valid_loss": None, "bleu": None}
        scores = joined.scores(self._card.target_language, has_text)
        loss = scores.pop("loss")
        del scores["chrf_signature"]
        return {"update": update, "valid_loss": loss, **scores, "valid_set": self._digest}
