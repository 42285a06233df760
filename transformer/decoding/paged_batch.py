"""The inputs and outputs of one run of a model over a paged KV cache.

The cache is a pool of blocks. A block holds the keys and values of `block_size` consecutive tokens
of a sequence, for every decoder layer. The token at `position` of a sequence is in the slot
`block_table[position // block_size] * block_size + position % block_size`.

The cross-attention keys and values of a source have the same shape as those of self-attention, so
they are stored in blocks of the same pool. This module does not import MindSpore.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

NULL_BLOCK = 0  # No sequence owns this block. Tables are padded with it, and padding may write it.


class PagedBatch(NamedTuple):
    """The new tokens of S sequences, laid end to end. There are N tokens in total.

    All arrays are int32. A token attends to the positions of its sequence up to its own. Several
    sequences may share a block, also one that an earlier sequence of the same batch writes.
    """

    ids: np.ndarray  # [N]
    positions: np.ndarray  # [N]: the position of each token in its sequence
    slot_mapping: np.ndarray  # [N]: the slot that receives each token's keys and values
    query_starts: np.ndarray  # [S + 1]: the index of each sequence's first new token, and then N
    block_tables: np.ndarray  # [S, blocks of the longest sequence]
    # These locate each sequence's source. They are None if there is no cross-attention.
    source_block_tables: np.ndarray | None = None  # [S, blocks of the longest source]
    source_lengths: np.ndarray | None = None  # [S]


class BlockCopies(NamedTuple):
    """Blocks that must be copied before a step, because sequences that shared them have parted."""

    sources: np.ndarray  # [copies], int32
    destinations: np.ndarray  # [copies], int32. No destination is also a source.


NO_COPIES = BlockCopies(*np.zeros((2, 0), np.int32))


class NextTokens(NamedTuple):
    """The model's prediction of the next token for N sequences."""

    tokens: np.ndarray  # [N, K]: the most likely tokens, in any order
    log_probs: np.ndarray  # [N, K], fp32
    logsumexp: np.ndarray  # [N]: logits = log_probs + logsumexp
    # [M, vocabulary]: all log-probabilities of the M sequences for which they were requested
    distributions: np.ndarray

    @classmethod
    def from_distributions(
        cls, log_probs: np.ndarray, logsumexp: np.ndarray, top_k: int, kept_rows: np.ndarray
    ) -> NextTokens:
        """Select the `top_k` best of `log_probs` [N, vocabulary], and keep all of `kept_rows`."""
        top_k = min(top_k, log_probs.shape[1])
        tokens = np.argpartition(log_probs, -top_k, axis=1)[
            :, -top_k:
        ]  # NaN counts as the largest.
        best = np.take_along_axis(log_probs, tokens, 1)
        return cls(tokens, best, logsumexp, log_probs[kept_rows])
