"""The tags at the start of a test set's sources, and which of them a model is given."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Collection, Sequence

from transformer.model.saved_model import ModelCard

logger = logging.getLogger(__name__)


def tag_of(source: str, tags: Collection[str]) -> str:
    """The source's first word if it is among `tags`, or else an empty string."""
    word, space, _ = source.partition(" ")
    return word if space and word in tags else ""


def knows_tag(card: ModelCard, tag: str) -> bool:
    """An imported model lists no tags, but its vocabulary may hold some, as Marian's `>>fra<<`."""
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
    """A model would translate a tag that it was not trained with as if it were a word."""
    unknown = {tag for tag in tags if not knows_tag(card, tag)}
    found = [tag_of(source, unknown) for source in sources]
    for tag, count in Counter(filter(None, found)).items():
        logger.warning(
            "The %s was not trained with the tag %s, so it gets %d sources without that tag.%s",
            role,
            tag,
            count,
            f" Its tags are: {', '.join(card.tags)}." if card.tags else "",
        )
    return [source[len(tag) + 1 :] if tag else source for source, tag in zip(sources, found)]
