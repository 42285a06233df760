"""Running a model over a test set."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from transformer.data.corpus import Example
from transformer.decoding.whole_search import WholeSearch
from transformer.evaluation.metrics import corpus_scores
from transformer.text.lines import on_one_line
from transformer.translator import Translator

logger = logging.getLogger(__name__)


class Outputs(NamedTuple):
    """What a model makes of some pairs. The outputs of the parts of a set add up."""

    hypotheses: list[str]
    references: list[list[str]]  # of each sentence
    loss_sum: float
    tokens: int
    too_long: int  # pairs that the loss leaves out

    @classmethod
    def join(cls, parts: Sequence[Outputs]) -> Outputs:
        return cls(
            [line for part in parts for line in part.hypotheses],
            [line for part in parts for line in part.references],
            sum(part.loss_sum for part in parts),
            sum(part.tokens for part in parts),
            sum(part.too_long for part in parts),
        )

    def scores(self, language: str | None, tokenizer: str | None, has_text: bool) -> dict[str, Any]:
        """BLEU, chrF, and the loss: the unsmoothed cross-entropy per target token."""
        if self.too_long:
            logger.warning("The loss leaves out %d pairs that are too long.", self.too_long)
        of_text: dict[str, Any] = dict.fromkeys(("bleu", "chrf", "signature", "chrf_signature"))
        if has_text:
            of_text = corpus_scores(self.hypotheses, self.references, language, tokenizer)
        return {
            **of_text,
            "loss": self.loss_sum / self.tokens if self.tokens else None,
            "sentences": len(self.references),
        }


def references_of(translator: Translator, examples: Sequence[Example]) -> list[list[str]]:
    """In the form of the model's output."""
    return [list(map(translator.card.tokenizers.target.as_output, one[1:])) for one in examples]


def run_model(
    translator: Translator, examples: Sequence[Example], translates: bool = True, **decoding: Any
) -> Outputs:
    """The loss is that of the first references."""
    sources = [example[0] for example in examples]
    hypotheses = translator.translate(sources, **decoding) if translates else []
    lengths = [
        (len(translator.encode(example[0])), len(translator.encode(example[1], "target")))
        for example in examples
    ]
    spec = translator.card.spec
    fitting = [
        at for at, both in enumerate(lengths) if spec.positions_of(*both) <= spec.max_positions
    ]
    if isinstance(translator.engine, WholeSearch):  # which has no loss to give
        return Outputs(
            list(map(on_one_line, hypotheses)), references_of(translator, examples), 0.0, 0, 0
        )
    log_probs = translator.score(*([examples[at][side] for at in fitting] for side in (0, 1)))
    return Outputs(
        [on_one_line(hypothesis) for hypothesis in hypotheses],
        references_of(translator, examples),
        -sum(log_probs),
        sum(lengths[at][1] for at in fitting),
        len(examples) - len(fitting),
    )
