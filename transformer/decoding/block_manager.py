"""The bookkeeping of a paged KV cache: which blocks each sequence uses, and which are free.

The manager never touches keys or values. This module does not import MindSpore.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from transformer.decoding.paged_batch import NULL_BLOCK, BlockCopies

# A full block is identified by the block before it and by its own tokens.
_PrefixKey = tuple[int, tuple[int, ...]]


class BlockManager:
    """Owns the blocks of one cache, and counts the references to each.

    Sequences share the blocks of a common beginning: the beams or samples of a sentence, and
    prompts that begin alike. A shared block is copied before a sequence appends to it.
    """

    def __init__(self, block_count: int, block_size: int) -> None:
        self.block_count = block_count  # This includes the null block.
        self.block_size = block_size
        self.free_count = block_count - 1
        # This is a stack. A freed block is used again first, so that little memory is touched.
        self._free_blocks = np.arange(block_count - 1, NULL_BLOCK, -1, dtype=np.int32)
        self._references = np.zeros(block_count, np.intp)
        # For the blocks of a prompt, this tells whether any sequence has prefilled them yet.
        self.is_unwritten = np.zeros(block_count, bool)
        self._blocks_by_prefix: dict[_PrefixKey, int] = {}
        self._prefixes_by_block: dict[int, _PrefixKey] = {}

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def allocate(self, count: int) -> np.ndarray:
        """Return `count` free blocks, which then have one reference each."""
        assert count <= self.free_count, "the caller must check that there is room"
        self.free_count -= count
        blocks = self._free_blocks[self.free_count : self.free_count + count][::-1].copy()
        self._references[blocks] = 1
        return blocks

    def count_new_blocks(self, sequences: Iterable[tuple[int, ...]], root: int | None) -> int:
        """Return the number of blocks that `allocate_prompt` needs for the distinct `sequences`.

        `root` is None if it is a block that has not been allocated yet.
        """
        count = 0
        previous: tuple[int, ...] = ()
        for tokens in sorted(set(sequences)):  # This order puts a sequence after its nearest match.
            pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(tokens, previous))
            shared = len(list(pairs)) // self.block_size
            if root is not None:
                shared = max(shared, len(self._find_prefix(self._full_blocks(tokens), root)) - 1)
            count += self.blocks_for(len(tokens)) - shared
            previous = tokens
        return count

    def allocate_prompt(self, tokens: tuple[int, ...], root: int) -> np.ndarray:
        """Return the blocks for `tokens`. Those that are new are marked in `is_unwritten`.

        Only sequences with the same `root` share blocks. For a sequence that attends to a source,
        it must be a block of that source. Otherwise it is the null block.
        """
        contents = self._full_blocks(tokens)
        chain = self._find_prefix(contents, root)
        shared_count = len(chain) - 1
        self._references[chain[1:]] += 1
        new_blocks = self.allocate(self.blocks_for(len(tokens)) - shared_count)
        self.is_unwritten[new_blocks] = True
        chain += new_blocks.tolist()
        for index in range(shared_count, len(contents)):
            key = (chain[index], contents[index])
            self._blocks_by_prefix[key] = chain[index + 1]
            self._prefixes_by_block[chain[index + 1]] = key
        return np.array(chain[1:], np.int32)

    def _full_blocks(self, tokens: tuple[int, ...]) -> list[tuple[int, ...]]:
        size = self.block_size
        return [tokens[end - size : end] for end in range(size, len(tokens) + 1, size)]

    def _find_prefix(self, contents: Sequence[tuple[int, ...]], root: int) -> list[int]:
        """Return `root`, and then the blocks that already exist for the first of `contents`."""
        chain = [root]
        for content in contents:
            if (block := self._blocks_by_prefix.get((chain[-1], content))) is None:
                break
            chain.append(block)
        return chain

    def share(self, blocks: np.ndarray) -> None:
        """Add a reference to each of `blocks`. A block may be listed several times."""
        np.add.at(self._references, blocks, 1)

    def release(self, blocks: np.ndarray) -> None:
        """Remove a reference from each of `blocks`, and free those that then have none.

        The null block may be listed. Its count has no meaning.
        """
        np.subtract.at(self._references, blocks, 1)
        unused = set(blocks.compress(self._references.take(blocks) == 0).tolist())
        unused.discard(NULL_BLOCK)
        self._free_blocks[self.free_count : self.free_count + len(unused)] = sorted(
            unused, reverse=True
        )
        self.free_count += len(unused)
        if self._prefixes_by_block:
            for block in unused & self._prefixes_by_block.keys():
                del self._blocks_by_prefix[self._prefixes_by_block.pop(block)]

    def needs_new_block(self, last_blocks: np.ndarray) -> np.ndarray:
        """Return whether each sequence needs a block of its own for its next token.

        `last_blocks` holds the block of that token's position, or the null block if there is none.
        """
        return np.asarray((last_blocks == NULL_BLOCK) | (self._references[last_blocks] > 1))

    def make_writable(self, last_blocks: np.ndarray) -> tuple[np.ndarray, BlockCopies]:
        """Return the block to which each sequence may append, and the copies that this needs."""
        is_new = self.needs_new_block(last_blocks)
        blocks = last_blocks.copy()
        blocks[is_new] = self.allocate(int(is_new.sum()))
        is_copied = is_new & (last_blocks != NULL_BLOCK)
        # The originals are released last, so that none of them is also a destination.
        self.release(last_blocks[is_copied])
        return blocks, BlockCopies(last_blocks[is_copied], blocks[is_copied])
