"""The second pass over the training text: tokenizing it on all cores into the token stores."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from transformer.data.corpus import CorpusReader, Example, tagged
from transformer.data.prepare.chunks import Chunk, iter_chunks, shard_name
from transformer.data.prepare.cleaning import Cleaner, Verdict
from transformer.data.token_store import TokenStoreWriter, fingerprint_of
from transformer.text.tokenizers.coverage import count_characters
from transformer.text.tokenizers.pair import SIDES, Tokenizers
from transformer.utils.errors import UserError
from transformer.utils.progress_bar import ProgressBar
from transformer.utils.text_files import BAD_BYTES

CHANGED_WHILE_READ = "a file of data.train changed while it was read. Run again once it is whole."

_CHUNKS_AHEAD = 2
_EXAMPLES = 3  # for each corpus and verdict
_EXAMPLE_LENGTH = 120


class _Encoded(NamedTuple):
    chunk: Chunk
    chosen: np.ndarray  # the places in the chunk of the pairs that were tokenized
    ids: list[np.ndarray]  # for each side, sentence after sentence with end tokens
    lengths: np.ndarray  # [2, pairs]
    characters: list[collections.Counter[str]]  # for each side


class Encoder:
    """Writes the kept pairs, settles the verdicts on length, and collects what a report needs."""

    def __init__(
        self,
        corpora: Sequence[CorpusReader],
        tokenizers: Tokenizers,
        cleaner: Cleaner,
        strips: bool,
        threads: int,
    ) -> None:
        self._corpora, self._tokenizers, self._cleaner = corpora, tokenizers, cleaner
        self._tidy = str.strip if strips else str
        self._threads = threads
        self.held_out: dict[int, list[Example]] = {
            Verdict.HELD_OUT_VALID: [],
            Verdict.HELD_OUT_TEST: [],
        }
        self.examples: dict[tuple[int, int], list[dict[str, Any]]] = collections.defaultdict(list)
        self.unknown_tokens = 0
        # Of each side. Pairs that are dropped for their length count, as lost text may be why.
        self.characters = [collections.Counter(tokenizer.prefix) for tokenizer in tokenizers]

    def write(self, folder: Path) -> str:
        """Returns a fingerprint of all ids."""
        total, done = len(self._cleaner.verdicts), 0
        with (
            TokenStoreWriter(folder, SIDES[0]) as sources,
            TokenStoreWriter(folder, SIDES[1]) as targets,
            ProgressBar("Tokenizing", "pairs", total) as progress,
        ):
            for encoded in self._encode_ahead():
                is_kept = self._settle(encoded)
                for writer, tokenizer, ids, lengths in zip(
                    (sources, targets), self._tokenizers, encoded.ids, encoded.lengths
                ):
                    ids = ids[np.repeat(is_kept, lengths)]
                    writer.add(ids, lengths[is_kept])
                    self.unknown_tokens += int(np.count_nonzero(ids == tokenizer.unk_id))
                for total_counts, counts in zip(self.characters, encoded.characters):
                    total_counts.update(counts)
                done += len(encoded.chunk.lines)
                progress.advance(len(encoded.chunk.lines))
        if done != total:
            raise UserError(CHANGED_WHILE_READ)
        return fingerprint_of([sources, targets])

    def _encode_ahead(self) -> Iterator[_Encoded]:
        """The tokenizer's threads run outside Python's lock, while this one reads and writes."""
        pending: collections.deque[Future[_Encoded]] = collections.deque()
        with ThreadPoolExecutor(_CHUNKS_AHEAD, "tokenizer") as pool:
            for chunk in iter_chunks(self._corpora):
                pending.append(pool.submit(self._encode, chunk))
                if len(pending) > _CHUNKS_AHEAD:
                    yield pending.popleft().result()
            for future in pending:
                yield future.result()

    def _encode(self, chunk: Chunk) -> _Encoded:
        (chosen,) = np.nonzero(self._verdicts(chunk) == Verdict.KEPT)
        pairs = [self._pair(chunk, at) for at in chosen.tolist()]
        ids, lengths, characters = [], [], []
        for side, tokenizer in enumerate(self._tokenizers):
            texts = [pair[side] for pair in pairs]
            characters.append(count_characters(texts))
            encoded = tokenizer.sentences(texts, self._threads)
            lengths.append(list(map(len, encoded)))
            ids.append(np.fromiter(itertools.chain.from_iterable(encoded), np.int32))
        return _Encoded(chunk, chosen, ids, np.array(lengths, np.int32), characters)

    def _settle(self, encoded: _Encoded) -> np.ndarray:
        """Which of the tokenized pairs are kept."""
        chunk, verdicts = encoded.chunk, self._verdicts(encoded.chunk)
        reader = self._corpora[chunk.corpus]
        extra = np.array(
            [[one.overhead(tag)] for one, tag in zip(self._tokenizers, (reader.tag, None))]
        )
        by_length = self._cleaner.judge_lengths(chunk.corpus, encoded.lengths - extra, extra)
        verdicts[encoded.chosen] = by_length
        for verdict in np.unique(verdicts[verdicts != Verdict.KEPT]).tolist():
            places = np.nonzero(verdicts == verdict)[0].tolist()
            if verdict in self.held_out:
                self.held_out[verdict] += [self._pair(chunk, at) for at in places]
                continue
            examples = self.examples[chunk.corpus, verdict]
            examples += [
                {
                    "file": shard_name(reader, chunk.shard),
                    "line": chunk.lines[at],
                    "source": _excerpt(chunk.sources[at]),
                    "target": _excerpt(chunk.targets[at]),
                }
                for at in places[: _EXAMPLES - len(examples)]
            ]
        return np.asarray(by_length == Verdict.KEPT)

    def _verdicts(self, chunk: Chunk) -> np.ndarray:
        verdicts = self._cleaner.verdicts[chunk.start : chunk.start + len(chunk.lines)]
        if len(verdicts) < len(chunk.lines):
            raise UserError(CHANGED_WHILE_READ)
        return verdicts

    def _pair(self, chunk: Chunk, at: int) -> Example:
        source, target = self._tidy(chunk.sources[at]), self._tidy(chunk.targets[at])
        return tagged(self._corpora[chunk.corpus].tag, source), target


def _excerpt(text: str) -> str:
    cut = text[:_EXAMPLE_LENGTH] + "…" * (len(text) > _EXAMPLE_LENGTH)
    return cut.replace(BAD_BYTES, "\ufffd")
