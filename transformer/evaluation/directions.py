"""The parts of a test set that are scored apart: one for each tag or direction of translation."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from transformer.data.corpus import Example
from transformer.evaluation.metrics import (
    bleu_tokenizer,
    guess_language,
    language_of_references,
    tokenizer_for,
)
from transformer.evaluation.tags import tag_of
from transformer.model.saved_model import ModelCard
from transformer.text.lines import is_blank
from transformer.text.scripts import script_marks, usual_script

UNTAGGED = "untagged"
_LEAST_SHARE = 0.1  # of the pairs for a second direction; fewer are taken for noise
_LEAST_PAIRS = 2


class Direction(NamedTuple):
    name: str  # a tag, or two scripts as in `Latin-Chinese`
    indices: list[int]  # of its sentences in the test set
    tokenizer: str  # of BLEU

    def select(self, values: Sequence[Any]) -> list[Any]:
        return [values[index] for index in self.indices]


def find_directions(
    sources: Sequence[str],
    tags: Sequence[str],
    references: Sequence[Sequence[str]],
    language: str | None,
    tokenizer: str | None,
    is_language_stated: bool = False,
) -> list[Direction]:
    """`tags[n]` is that of sentence n, or empty.

    Unless `language` is stated for this test set, it is only the model's usual target language,
    and references in another script get the tokenizer of that script.
    """
    targets = [next((text for text in texts if text.strip()), "") for texts in references]
    directions = []
    for name, indices in _groups(sources, tags, targets).items():
        texts, target_language = [targets[index] for index in indices], language
        if language and not is_language_stated:
            target_language = language_of_references(texts, language, tags[indices[0]] != "")
        chosen = tokenizer or tokenizer_for(target_language, texts)
        directions.append(Direction(name, indices, chosen))
    return directions


def scores_by_direction(
    score: Callable[..., dict[str, Any]],
    outputs: Sequence[Sequence[str]],
    references: Sequence[Sequence[str]],
    directions: Sequence[Direction],
) -> dict[str, Any]:
    """The scores of the whole set. If it has several directions, `directions` has those of each.

    `score` takes the outputs of each model, the references, and `tokenizer`.
    """
    tokenizers = {index: part.tokenizer for part in directions for index in part.indices}
    scores = score(outputs, references, tokenizer=[name for _, name in sorted(tokenizers.items())])
    if len(directions) > 1:
        scores["directions"] = {
            part.name: {
                **score(
                    list(map(part.select, outputs)),
                    part.select(references),
                    tokenizer=part.tokenizer,
                ),
                "sentences": len(part.indices),
            }
            for part in directions
        }
    return scores


def direction_metrics(directions: dict[str, dict[str, Any]]) -> dict[str, float]:
    """The scores under `directions` as fields of a validation row, such as `valid/<2zh>/bleu`."""
    return {
        f"valid/{name}/{metric}": scores[metric]
        for name, scores in directions.items()
        for metric in ("bleu", "chrf", "loss")
        if scores.get(metric) is not None
    }


def unusual_tokenizers(card: ModelCard, examples: Sequence[Example]) -> list[str]:
    """Those of the directions, or none if the model's single tokenizer serves them all.

    They belong to the identity of a validation set, as BLEU with other tokenizers does not compare.
    """
    sources, references = [pair[0] for pair in examples], [pair[1:] for pair in examples]
    tags = [tag_of(source, card.tags) for source in sources]
    parts = find_directions(sources, tags, references, card.target_language, card.bleu_tokenizer)
    language = card.target_language or guess_language([texts[0] for texts in references])
    tokenizers = [part.tokenizer for part in parts]
    return (
        [] if set(tokenizers) == {card.bleu_tokenizer or bleu_tokenizer(language)} else tokenizers
    )


def _groups(
    sources: Sequence[str], tags: Sequence[str], targets: Sequence[str]
) -> dict[str, list[int]]:
    # A blank source has lost its tag. It stays with the sentence before it.
    previous = next((tag for tag, source in zip(tags, sources) if not is_blank(source)), "")
    by_tag = defaultdict(list)
    for index, (tag, source) in enumerate(zip(tags, sources)):
        previous = previous if is_blank(source) else tag
        by_tag[previous].append(index)
    groups = defaultdict(list)
    for tag, indices in sorted(by_tag.items()):
        pairs = [(sources[index].removeprefix(tag), targets[index]) for index in indices]
        for index, scripts in zip(indices, _script_directions(pairs)):
            groups[f"{tag} {scripts}".strip() or UNTAGGED].append(index)
    return dict(sorted(groups.items()))


def _script_directions(pairs: Sequence[tuple[str, str]]) -> list[str]:
    """The direction of each pair if they go both ways between two scripts, or else empty names."""
    sides = (script_marks(side)[:, None] for side in zip(*pairs))  # [pairs, 1]
    scripts = list(zip(*(map(usual_script, marks) for marks in sides)))
    counts = Counter(pair for pair in scripts if pair[0] != pair[1] and "none" not in pair)
    for (first, second), _ in counts.most_common(1):
        if counts[second, first] >= max(_LEAST_SHARE * len(pairs), _LEAST_PAIRS):
            return [
                f"{second}-{first}"
                if (source == second) + (target == first) > (source == first) + (target == second)
                else f"{first}-{second}"
                for source, target in scripts
            ]
    return [""] * len(pairs)
