"""Measure how much an export differs from its model, in log-probability per token.

This module does not import MindSpore.
"""

from __future__ import annotations

import numpy as np

from transformer.decoding.engines.base import Engine, Searcher
from transformer.decoding.options import SearchOptions, search_options
from transformer.decoding.search.batching import search
from transformer.model.saved_model import ModelCard


def step_graphs_difference(
    exported: Searcher, reference: Engine, card: ModelCard, has_fixed_shapes: bool
) -> float:
    """Search with the export, score the results with the model, and return the largest difference.

    The search exercises padding, the reordering and growth of the KV cache, and the removal of
    finished sentences. The model scores with its training graph.
    """
    source_tokenizer, target_tokenizer = card.tokenizers
    max_positions = card.spec.max_positions
    rng = np.random.RandomState(0)
    sources = []
    for length in (1, 4, 9, 17, 30):
        ids = rng.randint(0, source_tokenizer.vocab_size, min(length, max_positions - 1))
        sources.append([*ids.tolist(), source_tokenizer.eos_id])
    options = SearchOptions(
        beam=min(3, search_options(card).beam) if has_fixed_shapes else 3,
        max_length=min(max_positions, 20),
        batch_size=min(len(sources), card.decoding.batch_size),
        bos_id=target_tokenizer.bos_id,
        eos_id=target_tokenizer.eos_id,
        prompt_window=None if card.spec.has_encoder else max_positions,
    )
    try:
        results = search(exported, sources, options)
    except FloatingPointError:
        return float("nan")
    repeated_sources = [source for source, result in zip(sources, results) for _ in result]
    hypotheses = [hypothesis for result in results for hypothesis in result]
    expected = reference.score(repeated_sources, [hypothesis.ids for hypothesis in hypotheses])
    differences = [
        abs(hypothesis.log_prob - expected_log_prob) / len(hypothesis.ids)
        for hypothesis, expected_log_prob in zip(hypotheses, expected)
    ]
    return float(np.max(differences))


def whole_search_difference(exported: Searcher, reference: Engine, card: ModelCard) -> float:
    """Decode four sentences with the export and the model. Return the second largest difference.

    The largest difference is ignored, because rounding may swap two hypotheses with almost equal
    scores, and so change a whole output.
    """
    tokenizer = card.tokenizers.source
    if tokenizer.has_text:
        texts = ["The dog runs.", "4", "We meet at 7 on Monday, and we leave at 9.", "Thank you"]
    else:
        texts = ["5 6", "7", "8 9 5 6", "9 7"]
    sources = [ids[: card.spec.max_positions] for ids in tokenizer.sentences(texts)]
    options = search_options(card)
    try:
        actual_results = search(exported, sources, options)
        expected_results = search(reference, sources, options)
    except FloatingPointError:
        return float("nan")
    differences = [
        abs(actual[0].log_prob - expected[0].log_prob) / len(expected[0].ids)
        for actual, expected in zip(actual_results, expected_results)
    ]
    return float(np.sort(differences)[-2])
