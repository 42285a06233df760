"""The fixed tables behind positions. No MindSpore."""

from __future__ import annotations

import numpy as np

from transformer.model.spec import ModelSpec


def fixed_positions(spec: ModelSpec, length: int) -> np.ndarray | None:
    """What is added to the embeddings, if that is not learned."""
    if not spec.positions.startswith("sinusoidal"):
        return None
    return sinusoids(length, spec.hidden_size, spec.positions == "sinusoidal_inclusive")


def alibi_slopes(heads: int) -> np.ndarray:
    """If `heads` is no power of two, they are those of the next, with every other one first."""
    full = 1 << (heads - 1).bit_length()
    slopes = 2.0 ** (-8 * np.arange(1, full + 1) / full)
    slopes = slopes if full == heads else np.concatenate([slopes[1::2], slopes[::2]])
    return slopes[:heads].astype(np.float32)


def rotary_rates(spec: ModelSpec) -> np.ndarray:
    """[D / 2]: the angle by which each pair turns from one place to the next."""
    half = spec.head_size // 2
    return np.asarray(spec.rotary_base ** (-np.arange(half) / half), np.float32)


def relative_bucket_indices(spec: ModelSpec, offsets: np.ndarray, causal: bool) -> np.ndarray:
    """The bucket of each key that lies `offsets` after its query."""
    reach = spec.relative_distance
    buckets = relative_buckets(spec.relative_buckets, reach, causal)
    return np.asarray(buckets[np.clip(offsets, -reach, reach) + reach])


def sinusoids(length: int, width: int, is_inclusive: bool = False) -> np.ndarray:
    """[length, width]: all sines, then all cosines, with wavelengths from 2π up to 10,000 · 2π.

    The longest is that very length if `is_inclusive`, as in ModelZoo, and else one step short.
    """
    half = width // 2
    steps = max(half - is_inclusive, 1)
    angles = np.arange(length)[:, None] * 10000.0 ** (-np.arange(half) / steps)
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1).astype(np.float32)


def relative_buckets(count: int, reach: int, causal: bool) -> np.ndarray:
    """T5's bucket for a key that lies -reach to +reach after its query.

    Half of a direction's buckets hold one distance each, and the rest widen geometrically.
    """
    offsets = np.arange(-reach, reach + 1)
    each_way = count if causal else count // 2
    distances = np.maximum(-offsets, 0) if causal else np.abs(offsets)
    exact = each_way // 2
    growth = np.log(np.maximum(distances, 1) / exact) / np.log(reach / exact)
    # The small term keeps a distance that lies on a border, such as 16, in the upper bucket.
    far = np.minimum(exact + (growth * (each_way - exact) + 1e-9).astype(int), each_way - 1)
    return np.where(distances < exact, distances, far) + (0 if causal else each_way * (offsets > 0))
