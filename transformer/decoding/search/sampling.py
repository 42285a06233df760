"""Sampling with temperature, top-k and top-p. This module does not import MindSpore."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from transformer.decoding.options import SearchOptions
from transformer.decoding.search.candidates import (
    Candidates,
    StepDecoder,
    take_candidates,
    top_candidates,
)
from transformer.decoding.search.logits_processors import LogitsProcessors
from transformer.decoding.search.requests import Hypothesis, SearchRequest


def draw_samples(
    decoder: StepDecoder, requests: Sequence[SearchRequest], options: SearchOptions
) -> list[list[Hypothesis]]:
    """Return `options.beam` independent samples for each request of one batch, best first."""
    count = options.beam
    processors = LogitsProcessors(options, requests)
    # Each sentence has a separate generator, so that its samples do not depend on the batch.
    generators = [
        np.random.RandomState(None if options.seed is None else [options.seed, request.line_number])
        for request in requests
    ]
    state = decoder.start([request.source for request in requests], count, options.batch_size)
    finished: list[list[Hypothesis]] = [[] for _ in requests]
    sentences = np.arange(len(requests))  # the batch indices of the unfinished sentences
    tokens = np.full((len(requests), count), options.bos_id)
    parents = np.arange(tokens.size).reshape(tokens.shape)
    total_log_probs = np.zeros(tokens.shape)
    is_live = np.ones(tokens.shape, bool)
    outputs = np.zeros((tokens.size, 0), np.int64)  # [sentences * count, length]
    for length in range(1, options.max_length + 1):
        candidates = processors.step(
            decoder, state, tokens, parents, sentences, outputs, options.top_k or None
        )
        uniforms = np.array([generators[sentence].rand(count) for sentence in sentences])
        tokens, log_probs = _draw_tokens(candidates, uniforms, options)
        total_log_probs = total_log_probs + log_probs
        outputs = np.concatenate([outputs, tokens.reshape(-1, 1)], 1)
        is_live &= np.isfinite(log_probs)  # A sample is dropped if all its tokens are banned.
        reached_limit = processors.max_lengths[sentences, None] == length
        ends = is_live & ((tokens == options.eos_id) | reached_limit)
        for row, column in np.argwhere(ends).tolist():
            ids = outputs[row * count + column].tolist()
            log_prob = float(total_log_probs[row, column])
            generated_length = int(processors.generated_lengths(sentences[row], length))
            score = options.apply_length_penalty(log_prob, generated_length)
            finished[sentences[row]].append(Hypothesis(ids, log_prob, score))

        is_live &= ~ends
        continues = is_live.any(axis=1)
        if not continues.any():
            break
        parents = np.arange(tokens.size).reshape(tokens.shape)[continues]
        outputs = outputs[parents.ravel()]
        sentences = sentences[continues]
        tokens = tokens[continues]
        total_log_probs = total_log_probs[continues]
        is_live = is_live[continues]
    return [sorted(samples, key=lambda sample: -sample.score) for samples in finished]


def _draw_tokens(
    candidates: Candidates, uniforms: np.ndarray, options: SearchOptions
) -> tuple[np.ndarray, np.ndarray]:
    """Return a token and its log-probability for each of `uniforms`, random numbers in [0, 1)."""
    if options.top_k or options.top_p < 1:
        candidates = top_candidates(candidates, options.top_k or candidates.tokens.shape[2])
    largest = np.maximum(candidates.log_probs.max(axis=2, keepdims=True), np.finfo(np.float32).min)
    weights = np.exp((candidates.log_probs - largest) / options.temperature)
    cumulative = weights.cumsum(axis=2, dtype=np.float64)
    last_in_top_p = (cumulative < options.top_p * cumulative[..., -1:]).sum(axis=2, keepdims=True)
    thresholds = uniforms[..., None] * np.take_along_axis(cumulative, last_in_top_p, 2)
    indices = np.minimum((cumulative <= thresholds).sum(axis=2, keepdims=True), last_in_top_p)
    drawn = take_candidates(candidates, indices)
    return drawn.tokens[..., 0], drawn.log_probs[..., 0]
