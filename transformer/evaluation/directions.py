"""Split a test set by tag or by direction of translation, and score each part separately."""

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
# The reverse direction needs this share and this number of pairs. Fewer pairs count as noise.
_MIN_REVERSE_SHARE = 0.1
_MIN_REVERSE_PAIRS = 2


class Direction(NamedTuple):
    """A part of a test set whose sentences have the same tag and direction of translation."""

    name: str  # The name is a tag, or two scripts as in `Latin-Chinese`.
    indices: list[int]  # These are the positions of its sentences in the test set.
    tokenizer: str  # BLEU uses this tokenizer for its sentences.

    def select(self, values: Sequence[Any]) -> list[Any]:
        """Return this direction's items from `values`, which has one item per sentence."""
        return [values[index] for index in self.indices]


def find_directions(
    sources: Sequence[str],
    tags: Sequence[str],
    references: Sequence[Sequence[str]],
    language: str | None,
    tokenizer: str | None,
    is_language_stated: bool = False,
    corpus_languages: Sequence[str | None] = (),
) -> list[Direction]:
    """Split a test set into directions, and choose the BLEU tokenizer of each direction.

    `tags[n]` is the tag of sentence n, or an empty string.

    `is_language_stated` means that the user gave `language` for this test set. Otherwise `language`
    is only the model's usual target language, and references in another writing system get the
    tokenizer for that writing system. `corpus_languages[n]` is the target language that the corpus
    of sentence n states, if any. It replaces `language`.
    """
    targets = [next((text for text in texts if text.strip()), "") for texts in references]
    directions = []
    for name, indices in _indices_by_direction(sources, tags, targets).items():
        texts = [targets[index] for index in indices]
        target_language = language
        if corpus_languages and corpus_languages[indices[0]]:
            target_language = corpus_languages[indices[0]]
        elif language and not is_language_stated:
            target_language = language_of_references(texts, language, tags[indices[0]] != "")
        direction_tokenizer = tokenizer or tokenizer_for(target_language, texts)
        directions.append(Direction(name, indices, direction_tokenizer))
    return directions


def scores_by_direction(
    score: Callable[..., dict[str, Any]],
    outputs: Sequence[Sequence[str]],
    references: Sequence[Sequence[str]],
    directions: Sequence[Direction],
) -> dict[str, Any]:
    """Return the scores of the whole test set.

    If the set has several directions, the key `directions` holds the scores of each direction. The
    function `score` takes the outputs of each model, the references, and the keyword `tokenizer`.
    """
    tokenizers = {
        index: direction.tokenizer for direction in directions for index in direction.indices
    }
    scores = score(outputs, references, tokenizer=[name for _, name in sorted(tokenizers.items())])
    if len(directions) > 1:
        scores["directions"] = {
            direction.name: {
                **score(
                    list(map(direction.select, outputs)),
                    direction.select(references),
                    tokenizer=direction.tokenizer,
                ),
                "sentences": len(direction.indices),
            }
            for direction in directions
        }
    return scores


def direction_metrics(directions: dict[str, dict[str, Any]]) -> dict[str, float]:
    """Return the scores of each direction as validation fields, such as `valid/<2zh>/bleu`."""
    return {
        f"valid/{name}/{metric}": scores[metric]
        for name, scores in directions.items()
        for metric in ("bleu", "chrf", "loss")
        if scores.get(metric) is not None
    }


def non_default_bleu_tokenizers(card: ModelCard, examples: Sequence[Example]) -> list[str]:
    """Return the BLEU tokenizer of each direction, or [] if all use the model's default.

    The result is used to detect whether the validation set has changed, because BLEU scores from
    different tokenizers cannot be compared.
    """
    sources = [example[0] for example in examples]
    references = [example[1:] for example in examples]
    tags = [tag_of(source, card.tags) for source in sources]
    directions = find_directions(
        sources, tags, references, card.target_language, card.bleu_tokenizer
    )
    language = card.target_language or guess_language([texts[0] for texts in references])
    default_tokenizer = card.bleu_tokenizer or bleu_tokenizer(language)
    tokenizers = [direction.tokenizer for direction in directions]
    return [] if set(tokenizers) == {default_tokenizer} else tokenizers


def _indices_by_direction(
    sources: Sequence[str], tags: Sequence[str], targets: Sequence[str]
) -> dict[str, list[int]]:
    """Group the indices of the sentences by tag, then by writing system, such as Latin or Han."""
    # A blank source has no tag, so it takes the tag of the sentence before it.
    current_tag = next((tag for tag, source in zip(tags, sources) if not is_blank(source)), "")
    by_tag = defaultdict(list)
    for index, (tag, source) in enumerate(zip(tags, sources)):
        current_tag = current_tag if is_blank(source) else tag
        by_tag[current_tag].append(index)
    groups = defaultdict(list)
    for tag, indices in sorted(by_tag.items()):
        pairs = [(sources[index].removeprefix(tag), targets[index]) for index in indices]
        for index, scripts in zip(indices, _script_directions(pairs)):
            groups[f"{tag} {scripts}".strip() or UNTAGGED].append(index)
    return dict(sorted(groups.items()))


def _script_directions(pairs: Sequence[tuple[str, str]]) -> list[str]:
    """Return a name such as `Latin-Chinese` for each pair.

    The names are empty strings unless the pairs go in both directions between two writing systems.
    """
    marks_by_side = (script_marks(side)[:, None] for side in zip(*pairs))  # [pairs, 1]
    scripts = list(zip(*(map(usual_script, marks) for marks in marks_by_side)))
    counts = Counter(pair for pair in scripts if pair[0] != pair[1] and "none" not in pair)
    if not counts:
        return [""] * len(pairs)
    (first, second), _ = counts.most_common(1)[0]
    if counts[second, first] < max(_MIN_REVERSE_SHARE * len(pairs), _MIN_REVERSE_PAIRS):
        return [""] * len(pairs)
    names = []
    for source, target in scripts:
        forward_matches = (source == first) + (target == second)
        reverse_matches = (source == second) + (target == first)
        is_reverse = reverse_matches > forward_matches
        names.append(f"{second}-{first}" if is_reverse else f"{first}-{second}")
    return names
