"""The fixed (not learned) tables of the position encodings.

This module does not import MindSpore.
"""

from __future__ import annotations

import numpy as np

from transformer.model.spec import ModelSpec


def fixed_positions(spec: ModelSpec, length: int) -> np.ndarray | None:
    """Return the sinusoids to add to the embeddings, or None for other kinds of position."""
    if not spec.positions.startswith("sinusoidal"):
        return None
    if spec.positions == "sinusoidal_fairseq":  # fairseq counts from its padding id plus 1.
        return sinusoids(length + 2, spec.hidden_size, is_inclusive=True)[2:]
    return sinusoids(length, spec.hidden_size, spec.positions == "sinusoidal_inclusive")


def alibi_slopes(heads: int) -> np.ndarray:
    """Return the ALiBi slope of each head.

    If `heads` is not a power of two, the slopes come from the next power of two: first every second
    slope, and then the remaining ones.
    """
    power_of_two = 1 << (heads - 1).bit_length()
    slopes = 2.0 ** (-8 * np.arange(1, power_of_two + 1) / power_of_two)
    if power_of_two != heads:
        slopes = np.concatenate([slopes[1::2], slopes[::2]])
    return slopes[:heads].astype(np.float32)


def rotary_frequencies(spec: ModelSpec) -> np.ndarray:
    """Return the angle per position of each pair of rotary channels, [head size / 2]."""
    half = spec.head_size // 2
    frequencies = spec.rotary_base ** (-np.arange(half) / half)
    slowed = _slowed_shares(spec, frequencies)
    scales = 1 - slowed + slowed / spec.rotary_scaling.factor
    return np.asarray(frequencies * scales, np.float32)


def _slowed_shares(spec: ModelSpec, frequencies: np.ndarray) -> np.ndarray:
    """Return how far `rotary_scaling` applies to each frequency, from 0 (not at all) to 1."""
    scaling = spec.rotary_scaling
    if not scaling.original_positions:
        return np.ones_like(frequencies)
    rotations = scaling.original_positions * frequencies / (2 * np.pi)
    limits = np.array([scaling.fast_rotations, scaling.slow_rotations])
    if scaling.name == "llama3":  # The blend is linear in the number of rotations.
        return np.asarray(np.interp(rotations, limits[::-1], [1, 0]))
    # YaRN's blend is linear in the channel's index. These two indices have the limits' rotations.
    first, last = len(frequencies) * np.log(rotations[0] / limits) / np.log(spec.rotary_base)
    if scaling.truncate:
        first, last = np.floor(first), np.ceil(last)
    first, last = max(first, 0), min(last, spec.head_size - 1)
    return np.asarray(np.clip((np.arange(len(frequencies)) - first) / (last - first or 1e-3), 0, 1))


def relative_bucket_indices(spec: ModelSpec, offsets: np.ndarray, causal: bool) -> np.ndarray:
    """Return the relative position bucket for each offset (key position minus query position)."""
    max_distance = spec.relative_distance
    buckets = relative_buckets(spec.relative_buckets, max_distance, causal)
    return np.asarray(buckets[np.clip(offsets, -max_distance, max_distance) + max_distance])


def sinusoids(length: int, width: int, is_inclusive: bool = False) -> np.ndarray:
    """Return the sinusoidal position table [length, width], with the sines before the cosines.

    The wavelengths form a geometric series from 2π to 10,000 · 2π. With `is_inclusive`, as in
    ModelZoo, the series includes 10,000 · 2π. Otherwise it stops one step earlier.
    """
    half = width // 2
    steps = max(half - 1 if is_inclusive else half, 1)
    angles = np.arange(length)[:, None] * 10000.0 ** (-np.arange(half) / steps)
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1).astype(np.float32)


def relative_buckets(count: int, max_distance: int, causal: bool) -> np.ndarray:
    """Return T5's bucket for each offset from -`max_distance` to +`max_distance`.

    In each direction, half of the buckets hold one distance each. The other buckets hold ranges of
    distances that grow geometrically.
    """
    offsets = np.arange(-max_distance, max_distance + 1)
    per_direction = count if causal else count // 2
    distances = np.maximum(-offsets, 0) if causal else np.abs(offsets)
    max_exact = per_direction // 2
    log_fraction = np.log(np.maximum(distances, 1) / max_exact) / np.log(max_distance / max_exact)
    # Adding 1e-9 puts a distance that is exactly on a boundary, such as 16, in the upper bucket.
    far_buckets = np.minimum(
        max_exact + (log_fraction * (per_direction - max_exact) + 1e-9).astype(int),
        per_direction - 1,
    )
    buckets = np.where(distances < max_exact, distances, far_buckets)
    # Keys after the query use the second half of the buckets, unless the attention is causal.
    return buckets if causal else buckets + np.where(offsets > 0, per_direction, 0)
