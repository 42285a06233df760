"""How far an export is from its model, in a token's log-probability. No MindSpore."""

from __future__ import annotations

import numpy as np

from transformer.decoding.engines.base import Engine
from transformer.decoding.options import search_options
from transformer.decoding.search.batching import search
from transformer.decoding.search.logits_processors import SearchOptions
from transformer.export.whole_search import WholeSearch
from transformer.model.saved_model import ModelCard


def largest_difference(
    exported: Engine, reference: Engine, card: ModelCard, is_fixed: bool
) -> float:
    """Search with the export, and have the model's training graph score what it finds.

    That covers padding, the cache with its reordering and growth, and sentences that drop out.
    """
    (tokenizer, target), limit = card.tokenizers, card.spec.max_positions
    rng = np.random.RandomState(0)
    sources = [
        [*rng.randint(0, tokenizer.vocab_size, min(length, limit - 1)).tolist(), tokenizer.eos_id]
        for length in (1, 4, 9, 17, 30)
    ]
    options = SearchOptions(
        min(3, search_options(card).beam) if is_fixed else 3,
        min(limit, 20),
        1.0,
        min(len(sources), card.decoding.batch_size),
        target.bos_id,
        target.eos_id,
        prompt_window=None if card.spec.has_encoder else limit,
    )
    try:
        found = [
            (source, hypothesis)
            for source, hypotheses in zip(sources, search(exported, sources, options))
            for hypothesis in hypotheses
        ]
    except FloatingPointError:
        return float("nan")
    expected = reference.score([source for source, _ in found], [one.ids for _, one in found])
    differences = [abs(one.log_prob - to) / len(one.ids) for (_, one), to in zip(found, expected)]
    return float(np.max(differences))


def difference_of_searches(exported: WholeSearch, reference: Engine, card: ModelCard) -> float:
    """In the middle of a few, since rounding may flip a near tie and so change a whole output."""
    tokenizer, limit = card.tokenizers.source, card.spec.max_positions
    texts = (
        ["The dog runs.", "4", "We meet at 7 on Monday, and we leave at 9.", "Thank you"]
        if tokenizer.has_text
        else ["5 6", "7", "8 9 5 6", "9 7"]
    )
    sources = [ids[:limit] for ids in tokenizer.sentences(texts)]
    try:
        found, expected = (search(one, sources, exported.options) for one in (exported, reference))
    except FloatingPointError:
        return float("nan")
    differences = [
        abs(this[0].log_prob - that[0].log_prob) / len(that[0].ids)
        for this, that in zip(found, expected)
    ]
    return float(np.sort(differences)[-2])
