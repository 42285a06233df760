"""Find tags such as `<2zh>` at the start of sources, and remove those unknown to a model."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Collection, Sequence

from transformer.model.saved_model import ModelCard

logger = logging.getLogger(__name__)


def tag_of(source: str, tags: Collection[str]) -> str:
    """Return the first word of `source` if that word is in `tags`, or else an empty string."""
    word, space, _ = source.partition(" ")
    return word if space and word in tags else ""


def knows_tag(card: ModelCard, tag: str) -> bool:
    """Return whether the model was trained with `tag`.

    An imported model lists no tags. For such a model, a tag is known if it is a single token of the
    vocabulary, like Marian's `>>fra<<`.
    """
    tokenizer = card.tokenizers.source
    if tag in card.tags:
        return True
    if card.tags or tag.isalnum() or not tokenizer.has_text:
        return False
    ids = tokenizer.encode(tag)
    return len(ids) == 1 and ids[0] != tokenizer.unk_id


def without_unknown_tags(
    sources: Sequence[str], tags: Collection[str], card: ModelCard, role: str = "model"
) -> list[str]:
    """Remove from the sources each tag that the model was not trained with, and warn about it.

    The model would otherwise translate such a tag as if it were a word. `role` is the name of the
    model in the warning.
    """
    unknown_tags = {tag for tag in tags if not knows_tag(card, tag)}
    tags_to_remove = [tag_of(source, unknown_tags) for source in sources]
    for tag, count in Counter(filter(None, tags_to_remove)).items():
        logger.warning(
            "The %s was not trained with the tag %s, so it gets %d sources without that tag.%s",
            role,
            tag,
            count,
            f" Its tags are: {', '.join(card.tags)}." if card.tags else "",
        )
    return [
        source.removeprefix(f"{tag} ") if tag else source
        for source, tag in zip(sources, tags_to_remove)
    ]
