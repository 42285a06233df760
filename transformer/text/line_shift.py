"""Finding where one side of a corpus has slipped against the other, from lengths alone.

The logarithms of a sentence's length and its translation's correlate at about 0.8. Those of
unrelated sentences do not.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

_AGREEING = 0.55  # a correlation that shows alignment
_LEAST_SPREAD = 0.1  # of log lengths. A file sorted by length has less, and shows nothing
_LARGEST_LAG = 50
_MOST_FOR_LAGS = 2000  # lines
_RUN = 3  # windows in a row, as one alone may disagree by chance


def find_shift(source_lengths: Sequence[int], target_lengths: Sequence[int]) -> int | None:
    """The index of the pair near which the lengths stop agreeing, if they do."""
    count = min(len(source_lengths), len(target_lengths))
    sides = [np.asarray(side)[:count] for side in (source_lengths, target_lengths)]
    (has_text,) = np.nonzero((sides[0] > 0) & (sides[1] > 0))
    source, target = (np.log(side[has_text], dtype=np.float32) for side in sides)
    window = int(np.clip(len(source) // 10, 25, 200))
    if len(source) < 2 * window:
        return None
    # Windows count from the end, which a shift always reaches.
    skipped = len(source) % window
    products, is_telling = _standard_products(
        source[skipped:].reshape(-1, window), target[skipped:].reshape(-1, window)
    )
    (telling,) = np.nonzero(is_telling)
    correlations = products.mean(axis=1)[telling]
    so_far = np.cumsum(correlations) / np.arange(1, len(telling) + 1)
    for at in np.nonzero(correlations[1:] < so_far[:-1] / 2)[0] + 1:
        usual, run = so_far[max(at - 2, 0)], correlations[at : at + _RUN]
        # A run that the end cuts short counts if it is long enough to rule out chance.
        if usual >= _AGREEING and len(run) * window >= 50 and (abs(run) < usual / 2).all():
            first = telling[at - 1]
            around = products[first : telling[at] + 1].ravel()
            turn = int(np.cumsum(around - usual / 2).argmax())
            return int(has_text[skipped + first * window + turn])
    is_shifted = _is_shifted_from_the_start(source[:_MOST_FOR_LAGS], target[:_MOST_FOR_LAGS])
    return 0 if is_shifted else None


def _is_shifted_from_the_start(source: np.ndarray, target: np.ndarray) -> bool:
    def correlation(lag: int) -> float:
        products, is_telling = _standard_products(source[None], np.roll(target, lag)[None])
        return float(products.mean() * is_telling[0])

    largest = min(len(source) // 20, _LARGEST_LAG)
    best = max(map(correlation, range(-largest, largest + 1)))
    return best >= _AGREEING and correlation(0) < best / 2


def _standard_products(source: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[windows, pairs], whose row means are correlations; and which windows vary enough."""
    spreads = [side.std(axis=1, keepdims=True) for side in (source, target)]
    products = (source - source.mean(axis=1, keepdims=True)) / np.maximum(spreads[0], 1e-6)
    products *= (target - target.mean(axis=1, keepdims=True)) / np.maximum(spreads[1], 1e-6)
    return products, np.minimum(*spreads)[:, 0] >= _LEAST_SPREAD
