"""The second pass over the training text tokenizes it on all cores, and writes the ids."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from transformer.data.corpus import CorpusReader, Example, tagged
from transformer.data.corpus_languages import with_languages
from transformer.data.prepare.chunks import Chunk, iter_chunks, shard_name
from transformer.data.prepare.cleaning import Cleaner, Verdict
from transformer.data.token_store import TokenStoreWriter, fingerprint_of
from transformer.text.chat.conversation import Conversation
from transformer.text.chat.prompts import PromptEncoder
from transformer.text.tokenizers.coverage import count_characters
from transformer.text.tokenizers.pair import SIDES, Tokenizers
from transformer.utils.errors import UserError
from transformer.utils.progress_bar import ProgressBar
from transformer.utils.text_files import BAD_BYTES

CHANGED_WHILE_READ = (
    "a file of data.train changed while it was read. Wait until the file is completely written, "
    "and run the command again."
)

_CHUNKS_AHEAD = 2
_MAX_EXAMPLES = 3  # the report shows this many dropped pairs for each corpus and reason
_EXAMPLE_LENGTH = 120


class _EncodedChunk(NamedTuple):
    """The token ids of those pairs of a chunk that passed the text checks."""

    chunk: Chunk
    pair_indices: np.ndarray  # the indices in the chunk of the pairs that were tokenized
    ids: list[np.ndarray]  # for each side, all sentences end to end, with their end tokens
    lengths: np.ndarray  # [2, pairs]
    characters: list[collections.Counter[str]]  # for each side, how often each character occurs


class CorpusEncoder:
    """Tokenizes the training pairs, checks their lengths, and writes the kept pairs.

    It also collects the held-out pairs, and the examples and counts that the report needs.
    """

    def __init__(
        self,
        corpora: Sequence[CorpusReader],
        tokenizers: Tokenizers,
        prompt_encoders: Sequence[PromptEncoder],  # one for each corpus
        cleaner: Cleaner,
        strip: bool,
        threads: int,
    ) -> None:
        self._corpora = corpora
        self._tokenizers = tokenizers
        self._prompt_encoders = prompt_encoders
        self._cleaner = cleaner
        self._clean_text = str.strip if strip else str
        self._threads = threads
        self.held_out: dict[int, list[Example]] = {
            Verdict.HELD_OUT_VALID: [],
            Verdict.HELD_OUT_TEST: [],
        }
        # These are examples of dropped pairs, by corpus index and verdict.
        self.examples: dict[tuple[int, int], list[dict[str, Any]]] = collections.defaultdict(list)
        self.unknown_tokens = 0
        # These are the character counts of each side. They include the pairs that are dropped for
        # their length, because lost characters may be the reason for that length.
        self.characters = [collections.Counter(tokenizer.prefix) for tokenizer in tokenizers]

    def write(self, folder: Path) -> str:
        """Write the source and target token ids into `folder`, and return a digest of them."""
        total = len(self._cleaner.verdicts)
        done = 0
        with (
            TokenStoreWriter(folder, SIDES[0]) as sources,
            TokenStoreWriter(folder, SIDES[1]) as targets,
            ProgressBar("Tokenizing", "pairs", total) as progress,
        ):
            for encoded in self._encode_ahead():
                is_kept = self._finish_verdicts(encoded)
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

    def _encode_ahead(self) -> Iterator[_EncodedChunk]:
        """Yield the tokenized chunks in order, while other threads tokenize the next chunks.

        The tokenizer releases the GIL, so the calling thread can read and write files meanwhile.
        """
        pending: collections.deque[Future[_EncodedChunk]] = collections.deque()
        with ThreadPoolExecutor(_CHUNKS_AHEAD, "tokenizer") as pool:
            for chunk in iter_chunks(self._corpora):
                pending.append(pool.submit(self._encode, chunk))
                if len(pending) > _CHUNKS_AHEAD:
                    yield pending.popleft().result()
            for future in pending:
                yield future.result()

    def _encode(self, chunk: Chunk) -> _EncodedChunk:
        (pair_indices,) = np.nonzero(self._verdicts(chunk) == Verdict.KEPT)
        pairs = [self._tagged_pair(chunk, index) for index in pair_indices.tolist()]
        ids, lengths, characters = [], [], []
        prompt_encoder = self._prompt_encoders[chunk.corpus]
        # An encoder only reads the earlier answers, so they cannot be labels.
        marks_answers = self._cleaner.is_decoder_only
        encoders: list[Callable[[list[str], int], list[list[int]]]] = [
            functools.partial(prompt_encoder.sources, marks_answers=marks_answers),
            prompt_encoder.targets,
        ]
        for side, encode in enumerate(encoders):
            texts = [pair[side] for pair in pairs]
            characters.append(count_characters(texts))
            encoded = encode(texts, self._threads)
            lengths.append(list(map(len, encoded)))
            ids.append(np.fromiter(itertools.chain.from_iterable(encoded), np.int32))
        return _EncodedChunk(chunk, pair_indices, ids, np.array(lengths, np.int32), characters)

    def _finish_verdicts(self, encoded: _EncodedChunk) -> np.ndarray:
        """Apply the length checks, and return for each tokenized pair whether it is kept.

        This also records the chunk's held-out pairs, and examples of its dropped pairs.
        """
        chunk = encoded.chunk
        verdicts = self._verdicts(chunk)
        reader = self._corpora[chunk.corpus]
        overhead = self._overhead(encoded)
        length_verdicts = self._cleaner.judge_lengths(
            chunk.corpus, encoded.lengths - overhead, overhead
        )
        verdicts[encoded.pair_indices] = length_verdicts
        for verdict in np.unique(verdicts[verdicts != Verdict.KEPT]).tolist():
            indices = np.nonzero(verdicts == verdict)[0].tolist()
            if verdict in self.held_out:
                self.held_out[verdict] += [
                    with_languages(self._tagged_pair(chunk, index), reader.stated_languages)
                    for index in indices
                ]
                continue
            examples = self.examples[chunk.corpus, verdict]
            examples += [
                {
                    "file": shard_name(reader, chunk.shard),
                    "line": chunk.lines[index],
                    "source": _excerpt(chunk.sources[index]),
                    "target": _excerpt(chunk.targets[index]),
                }
                for index in indices[: _MAX_EXAMPLES - len(examples)]
            ]
        return np.asarray(length_verdicts == Verdict.KEPT)

    def _overhead(self, encoded: _EncodedChunk) -> np.ndarray:
        """Return how many ids [2, pairs] do not come from the text, such as a template's ids."""
        chunk = encoded.chunk
        reader = self._corpora[chunk.corpus]
        overhead = np.empty_like(encoded.lengths)
        if reader.has_conversations:  # What the template adds depends on a record's messages.
            texts = [chunk.sources[index] for index in encoded.pair_indices.tolist()]
            pieces = self._tokenizers.source.encode_many(texts, self._threads)
            overhead[0] = encoded.lengths[0] - list(map(len, pieces))
        else:
            overhead[0] = sum(map(len, self._prompt_encoders[chunk.corpus].frame(reader.tag)))
        overhead[1] = self._tokenizers.with_languages(*reader.languages).target.overhead()
        return overhead

    def _verdicts(self, chunk: Chunk) -> np.ndarray:
        """Return the keep-or-drop decision for each pair of `chunk`, as a writable view."""
        verdicts = self._cleaner.verdicts[chunk.start : chunk.start + len(chunk.lines)]
        if len(verdicts) < len(chunk.lines):
            raise UserError(CHANGED_WHILE_READ)
        return verdicts

    def _tagged_pair(self, chunk: Chunk, index: int) -> Example:
        source, target = chunk.sources[index], self._clean_text(chunk.targets[index])
        if not isinstance(source, Conversation):
            source = self._clean_text(source)
        return tagged(self._corpora[chunk.corpus].tag, source), target


def _excerpt(text: str) -> str:
    """Return `text` shortened for the report, with U+FFFD in place of undecodable bytes."""
    if len(text) > _EXAMPLE_LENGTH:
        text = text[:_EXAMPLE_LENGTH] + "…"
    return text.replace(BAD_BYTES, "\ufffd")
