"""Run a model over a test set, and collect its translations and losses."""

from __future__ import annotations

import functools
import logging
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from transformer.data.corpus import Example
from transformer.data.corpus_languages import Languages, languages_of
from transformer.evaluation.directions import Direction, find_directions, scores_by_direction
from transformer.evaluation.language_groups import direction_name, map_by_languages
from transformer.evaluation.metrics import Tokenization, corpus_scores
from transformer.evaluation.tags import tag_of, without_unknown_tags
from transformer.text.lines import replace_line_breaks
from transformer.translation.translator import Translator

logger = logging.getLogger(__name__)


class ModelOutputs(NamedTuple):
    """A model's translations and losses for a test set, or for a part of a test set."""

    hypotheses: list[str]
    references: list[list[str]]  # Each sentence has one or more references.
    loss_sum: float
    tokens: int  # The number of target tokens in `loss_sum`.
    too_long: int  # The number of pairs that are too long for the model, and so have no loss.
    sources: Sequence[str] = ()  # The sources include their tags.
    tags: Sequence[str] = ()  # The languages and the tag of each sentence, or an empty string.
    losses: Sequence[tuple[float, int]] = ()  # The summed loss and token count of each sentence.
    target_languages: Sequence[str | None] = ()  # The language that each sentence's corpus states.

    @classmethod
    def join(cls, parts: Sequence[ModelOutputs]) -> ModelOutputs:
        """Combine the outputs for the parts of a test set, in order."""
        return cls(
            [hypothesis for part in parts for hypothesis in part.hypotheses],
            [references for part in parts for references in part.references],
            sum(part.loss_sum for part in parts),
            sum(part.tokens for part in parts),
            sum(part.too_long for part in parts),
            [source for part in parts for source in part.sources],
            [tag for part in parts for tag in part.tags],
            [loss for part in parts for loss in part.losses],
            [language for part in parts for language in part.target_languages],
        )

    def directions(
        self, language: str | None, tokenizer: str | None, is_language_stated: bool = False
    ) -> list[Direction]:
        """Group the sentences by translation direction."""
        return find_directions(
            self.sources,
            self.tags,
            self.references,
            language,
            tokenizer,
            is_language_stated,
            self.target_languages,
        )

    def scores(self, language: str | None, tokenizer: str | None, has_text: bool) -> dict[str, Any]:
        """Return the scores, given the model's target language and BLEU tokenizer."""
        return self.scores_of(self.directions(language, tokenizer), has_text)

    def scores_of(self, directions: Sequence[Direction], has_text: bool) -> dict[str, Any]:
        """Return BLEU, chrF and the loss (the unsmoothed cross-entropy per target token)."""
        if self.too_long:
            logger.warning(
                "The loss leaves out %d pairs that are too long for the model.", self.too_long
            )
        text_scores: dict[str, Any] = dict.fromkeys(("bleu", "chrf", "signature", "chrf_signature"))
        if has_text:
            text_scores = scores_by_direction(
                _corpus_scores, [self.hypotheses], self.references, directions
            )
        if "directions" in text_scores:
            for direction in directions:
                loss_sum, tokens = map(sum, zip(*direction.select(self.losses)))
                loss = loss_sum / tokens if tokens else None
                text_scores["directions"][direction.name]["loss"] = loss
        return {
            **text_scores,
            "loss": self.loss_sum / self.tokens if self.tokens else None,
            "sentences": len(self.references),
        }


def _corpus_scores(
    outputs: Sequence[Sequence[str]], references: Sequence[Sequence[str]], tokenizer: Tokenization
) -> dict[str, Any]:
    return corpus_scores(outputs[0], references, tokenizer=tokenizer)


def normalised_references(translator: Translator, examples: Sequence[Example]) -> list[list[str]]:
    """Return each example's references, normalised in the same way as the model's output."""
    normalise = translator.card.tokenizers.target.normalise_reference
    return [list(map(normalise, example[1:])) for example in examples]


def run_model(
    translator: Translator,
    examples: Sequence[Example],
    translates: bool = True,
    tags: Collection[str] = (),
    **decoding: Any,
) -> ModelOutputs:
    """Translate the examples if `translates` is set, and compute the loss of each first reference.

    A source may start with one of `tags` or with one of the model's tags.
    """
    tags = {*tags, *translator.card.tags}
    tagged_sources = [example[0] for example in examples]
    sources = without_unknown_tags(tagged_sources, tags, translator.card)
    targets = [example[1] for example in examples]
    languages = list(map(languages_of, examples))
    translate = functools.partial(_translate, **decoding)
    hypotheses = map_by_languages(translator, languages, translate, sources) if translates else []
    losses = {}
    if translator.can_score:
        pair_losses = map_by_languages(translator, languages, _pair_losses, sources, targets)
        losses = {index: loss for index, loss in enumerate(pair_losses) if loss}
    return ModelOutputs(
        hypotheses,
        normalised_references(translator, examples),
        sum(loss for loss, _ in losses.values()),
        sum(tokens for _, tokens in losses.values()),
        len(examples) - len(losses) if translator.can_score else 0,
        tagged_sources,
        [
            direction_name(pair, tag_of(source, tags))
            for pair, source in zip(languages, tagged_sources)
        ],
        [losses.get(index, (0.0, 0)) for index in range(len(examples))],
        [target_language for _, target_language in languages],
    )


def _translate(translator: Translator, sources: Sequence[str], **decoding: Any) -> list[str]:
    return list(map(replace_line_breaks, translator.translate(sources, **decoding)))


def _pair_losses(
    translator: Translator, sources: Sequence[str], targets: Sequence[str]
) -> list[tuple[float, int] | None]:
    """Return the summed loss and target length of each pair, or None if the pair is too long."""
    lengths = [
        (len(translator.encode(source)), len(translator.encode(target, "target")))
        for source, target in zip(sources, targets)
    ]
    spec = translator.card.spec
    fitting = [
        index
        for index, pair_lengths in enumerate(lengths)
        if spec.positions_needed(*pair_lengths) <= spec.max_positions
    ]
    log_probs = translator.score(
        [sources[index] for index in fitting], [targets[index] for index in fitting]
    )
    losses = {index: (-log_prob, lengths[index][1]) for index, log_prob in zip(fitting, log_probs)}
    return list(map(losses.get, range(len(sources))))


def translations(
    translator: Translator,
    sources: Sequence[str],
    tags: Collection[str],
    role: str,
    decoding: dict[str, Any],
    languages: Sequence[Languages],
) -> list[str]:
    """Translate the sources, and replace the line breaks in each translation with spaces.

    A warning about an unknown tag uses `role` to say which model it refers to.
    """
    sources = without_unknown_tags(sources, tags, translator.card, role)
    translate = functools.partial(_translate, **decoding)
    return map_by_languages(translator, languages, translate, sources)
