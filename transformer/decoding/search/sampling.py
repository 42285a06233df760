"""Independent samples, `beam` for each sentence. No MindSpore."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from transformer.decoding.engines.base import Candidates, Engine, likeliest
from transformer.decoding.search.logits_processors import (
    Hypothesis,
    LogitsProcessors,
    SearchOptions,
    SearchRequest,
)


def draw_samples(
    engine: Engine, requests: Sequence[SearchRequest], options: SearchOptions
) -> list[list[Hypothesis]]:
    count, rules = options.beam, LogitsProcessors(options, requests)
    # One for each sentence, so that no draw depends on the batch.
    dice = [
        np.random.RandomState(None if options.seed is None else [options.seed, one.number])
        for one in requests
    ]
    state = engine.start([one.source for one in requests], count, options.batch_size)
    samples: list[list[Hypothesis]] = [[] for _ in requests]
    sentences = np.arange(len(requests))  # those with a sample that has not ended
    tokens = np.full((len(requests), count), options.bos_id)
    parents, totals = np.arange(tokens.size).reshape(tokens.shape), np.zeros(tokens.shape)
    outputs, is_open = np.zeros((tokens.size, 0), np.int64), np.ones(tokens.shape, bool)
    for length in range(1, options.max_length + 1):
        found = rules.step(
            engine, state, (tokens, parents), sentences, outputs, options.top_k or None
        )
        tokens, log_probs = _draw(
            found, np.array([dice[at].rand(count) for at in sentences]), options
        )
        totals, outputs = totals + log_probs, np.concatenate([outputs, tokens.reshape(-1, 1)], 1)
        is_open &= np.isfinite(log_probs)  # or else the rules have left it no token
        ends = is_open & ((tokens == options.eos_id) | (rules.limits[sentences, None] == length))
        for row, column in np.argwhere(ends).tolist():
            log_prob, own_length = (
                float(totals[row, column]),
                rules.own_lengths(sentences[row], length),
            )
            score = options.normalised(log_prob, int(own_length))
            samples[sentences[row]].append(
                Hypothesis(outputs[row * count + column].tolist(), log_prob, score)
            )
        is_open &= ~ends
        if not (goes_on := is_open.any(axis=1)).any():
            break
        parents = np.arange(tokens.size).reshape(tokens.shape)[goes_on]
        sentences, outputs = sentences[goes_on], outputs[parents.ravel()]
        tokens, totals, is_open = tokens[goes_on], totals[goes_on], is_open[goes_on]
    return [sorted(own, key=lambda one: -one.score) for own in samples]


def _draw(
    found: Candidates, chances: np.ndarray, options: SearchOptions
) -> tuple[np.ndarray, np.ndarray]:
    """A token and its log-probability for each of `chances`, which are uniform in [0, 1)."""
    if options.top_k or options.top_p < 1:
        found = likeliest(found, options.top_k or found.tokens.shape[2])
    most = np.maximum(found.log_probs.max(axis=2, keepdims=True), np.finfo(np.float32).min)
    sums = np.exp((found.log_probs - most) / options.temperature).cumsum(axis=2, dtype=np.float64)
    last_kept = (sums < options.top_p * sums[..., -1:]).sum(axis=2, keepdims=True)
    passed = sums <= chances[..., None] * np.take_along_axis(sums, last_kept, 2)
    chosen = np.minimum(passed.sum(axis=2, keepdims=True), last_kept)
    return tuple(np.take_along_axis(one, chosen, 2)[..., 0] for one in found[:2])  # type: ignore[return-value]
