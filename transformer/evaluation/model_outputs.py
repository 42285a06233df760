"""Running a model over a test set."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from transformer.data.corpus import Example
from transformer.evaluation.directions import Direction, find_directions, scores_by_direction
from transformer.evaluation.metrics import Tokenization, corpus_scores
from transformer.evaluation.tags import tag_of, without_unknown_tags
from transformer.export.whole_search import WholeSearch
from transformer.text.lines import replace_line_breaks
from transformer.translation.translator import Translator

logger = logging.getLogger(__name__)


class ModelOutputs(NamedTuple):
    """What a model makes of some pairs. The outputs of the parts of a set add up."""

    hypotheses: list[str]
    references: list[list[str]]  # of each sentence
    loss_sum: float
    tokens: int
    too_long: int  # pairs that the loss leaves out
    sources: Sequence[str] = ()  # with their tags
    tags: Sequence[str] = ()  # of each sentence, or empty
    losses: Sequence[tuple[float, int]] = ()  # of each sentence: its sum and its tokens

    @classmethod
    def join(cls, parts: Sequence[ModelOutputs]) -> ModelOutputs:
        return cls(
            [line for part in parts for line in part.hypotheses],
            [line for part in parts for line in part.references],
            sum(part.loss_sum for part in parts),
            sum(part.tokens for part in parts),
            sum(part.too_long for part in parts),
            [source for part in parts for source in part.sources],
            [tag for part in parts for tag in part.tags],
            [loss for part in parts for loss in part.losses],
        )

    def directions(
        self, language: str | None, tokenizer: str | None, is_language_stated: bool = False
    ) -> list[Direction]:
        return find_directions(
            self.sources, self.tags, self.references, language, tokenizer, is_language_stated
        )

    def scores(self, language: str | None, tokenizer: str | None, has_text: bool) -> dict[str, Any]:
        """`language` and `tokenizer` are those of the model."""
        return self.scores_of(self.directions(language, tokenizer), has_text)

    def scores_of(self, directions: Sequence[Direction], has_text: bool) -> dict[str, Any]:
        """BLEU, chrF, and the loss: the unsmoothed cross-entropy per target token."""
        if self.too_long:
            logger.warning("The loss leaves out %d pairs that are too long.", self.too_long)
        of_text: dict[str, Any] = dict.fromkeys(("bleu", "chrf", "signature", "chrf_signature"))
        if has_text:
            of_text = scores_by_direction(_scores, [self.hypotheses], self.references, directions)
        for direction in directions if "directions" in of_text else ():
            loss_sum, tokens = map(sum, zip(*direction.select(self.losses)))
            of_text["directions"][direction.name]["loss"] = loss_sum / tokens if tokens else None
        return {
            **of_text,
            "loss": self.loss_sum / self.tokens if self.tokens else None,
            "sentences": len(self.references),
        }


def _scores(
    outputs: Sequence[Sequence[str]], references: Sequence[Sequence[str]], tokenizer: Tokenization
) -> dict[str, Any]:
    return corpus_scores(outputs[0], references, tokenizer=tokenizer)


def references_of(translator: Translator, examples: Sequence[Example]) -> list[list[str]]:
    """In the form of the model's output."""
    return [
        list(map(translator.card.tokenizers.target.normalise_reference, one[1:]))
        for one in examples
    ]


def run_model(
    translator: Translator,
    examples: Sequence[Example],
    translates: bool = True,
    tags: Collection[str] = (),
    **decoding: Any,
) -> ModelOutputs:
    """The loss is that of the first references. Sources may start with `tags` or the model's."""
    tags = {*tags, *translator.card.tags}
    tagged_sources = [example[0] for example in examples]
    sources = without_unknown_tags(tagged_sources, tags, translator.card)
    targets = [example[1] for example in examples]
    hypotheses = translator.translate(sources, **decoding) if translates else []
    has_loss = not isinstance(translator.engine, WholeSearch)
    losses = _losses(translator, sources, targets) if has_loss else {}
    return ModelOutputs(
        [replace_line_breaks(hypothesis) for hypothesis in hypotheses],
        references_of(translator, examples),
        sum(loss for loss, _ in losses.values()),
        sum(tokens for _, tokens in losses.values()),
        len(examples) - len(losses) if has_loss else 0,
        tagged_sources,
        [tag_of(source, tags) for source in tagged_sources],
        [losses.get(index, (0.0, 0)) for index in range(len(examples))],
    )


def _losses(
    translator: Translator, sources: Sequence[str], targets: Sequence[str]
) -> dict[int, tuple[float, int]]:
    """The summed loss and the target tokens of each pair that fits the model, by its index."""
    lengths = [
        (len(translator.encode(source)), len(translator.encode(target, "target")))
        for source, target in zip(sources, targets)
    ]
    spec = translator.card.spec
    fitting = [
        index
        for index, both in enumerate(lengths)
        if spec.positions_of(*both) <= spec.max_positions
    ]
    log_probs = translator.score(
        *([side[index] for index in fitting] for side in (sources, targets))
    )
    return {index: (-log_prob, lengths[index][1]) for index, log_prob in zip(fitting, log_probs)}


def translations(
    translator: Translator,
    sources: Sequence[str],
    tags: Collection[str],
    role: str,
    decoding: dict[str, Any],
) -> list[str]:
    """Each on a single line. `role` names the model in a warning about a tag."""
    given = without_unknown_tags(sources, tags, translator.card, role)
    return list(map(replace_line_breaks, translator.translate(given, **decoding)))
