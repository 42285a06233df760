"""Find the line at which the source and the target of a corpus stop being aligned.

Only the lengths of the lines are used. The log length of a sentence and the log length of its
translation have a correlation of about 0.8. The log lengths of unrelated sentences are not
correlated.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

# Lines count as aligned if their log lengths have at least this correlation.
_ALIGNED_CORRELATION = 0.55
# A window is ignored if its log lengths have a smaller standard deviation than this. That happens
# in a file that is sorted by length, where the correlation means nothing.
_MIN_STD = 0.1
# The test for a shift at the first line tries offsets up to _MAX_LAG on the first _LAG_TEST_LINES.
_MAX_LAG = 50
_LAG_TEST_LINES = 2000
# This many windows in a row must have a low correlation, because one window may do so by chance.
_CONSECUTIVE_WINDOWS = 3


def find_shift(source_lengths: Sequence[int], target_lengths: Sequence[int]) -> int | None:
    """Return the index of the pair near which source and target become misaligned, or None."""
    count = min(len(source_lengths), len(target_lengths))
    sides = [np.asarray(side)[:count] for side in (source_lengths, target_lengths)]
    (text_indices,) = np.nonzero((sides[0] > 0) & (sides[1] > 0))
    source, target = (np.log(side[text_indices], dtype=np.float32) for side in sides)
    window = int(np.clip(len(source) // 10, 25, 200))
    if len(source) < 2 * window:
        return None
    # The windows are counted from the end of the file, because a shift always lasts to the end.
    skipped = len(source) % window
    products, is_informative = _z_score_products(
        source[skipped:].reshape(-1, window), target[skipped:].reshape(-1, window)
    )
    (informative,) = np.nonzero(is_informative)
    correlations = products.mean(axis=1)[informative]
    running_mean = np.cumsum(correlations) / np.arange(1, len(informative) + 1)
    for drop in np.nonzero(correlations[1:] < running_mean[:-1] / 2)[0] + 1:
        before = running_mean[max(drop - 2, 0)]
        after = correlations[drop : drop + _CONSECUTIVE_WINDOWS]
        # Near the end of the file, fewer windows are left. They must hold enough pairs to rule out
        # chance.
        has_enough_pairs = len(after) * window >= 50
        if before >= _ALIGNED_CORRELATION and has_enough_pairs and (abs(after) < before / 2).all():
            # Find the pair inside these windows after which the products become small.
            first_window = informative[drop - 1]
            nearby_products = products[first_window : informative[drop] + 1].ravel()
            offset = int(np.cumsum(nearby_products - before / 2).argmax())
            return int(text_indices[skipped + first_window * window + offset])
    is_shifted = _is_shifted_from_the_start(source[:_LAG_TEST_LINES], target[:_LAG_TEST_LINES])
    return 0 if is_shifted else None


def _is_shifted_from_the_start(source: np.ndarray, target: np.ndarray) -> bool:
    """Return whether the lengths agree much better when the target is moved by some lines."""

    def correlation(lag: int) -> float:
        products, is_informative = _z_score_products(source[None], np.roll(target, lag)[None])
        return float(products.mean() * is_informative[0])

    max_lag = min(len(source) // 20, _MAX_LAG)
    best = max(map(correlation, range(-max_lag, max_lag + 1)))
    return best >= _ALIGNED_CORRELATION and correlation(0) < best / 2


def _z_score_products(source: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the products of source and target z-scores, and a mask of the usable windows.

    A window is a group of consecutive pairs. It is usable if its line lengths vary enough. The
    inputs and the products are [windows, pairs]. The mean of a row of products is the correlation
    in that window.
    """
    stds = [side.std(axis=1, keepdims=True) for side in (source, target)]
    products = (source - source.mean(axis=1, keepdims=True)) / np.maximum(stds[0], 1e-6)
    products *= (target - target.mean(axis=1, keepdims=True)) / np.maximum(stds[1], 1e-6)
    return products, np.minimum(*stds)[:, 0] >= _MIN_STD
