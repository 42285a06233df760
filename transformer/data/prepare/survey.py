"""The survey is the first pass over the training text.

It keeps a few bytes of features for each pair, and a random sample of the pairs.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from transformer.config.schema import Config
from transformer.data.corpus import CorpusReader
from transformer.data.prepare.chunks import Chunk, iter_chunks, shard_name
from transformer.text.line_shift import find_shift
from transformer.text.scripts import script_marks
from transformer.text.tokenizers.base import text_normaliser
from transformer.text.tokenizers.pair import SIDES
from transformer.utils.text_files import BAD_BYTES

# The sample holds at most this many characters per pair on average. A corpus of long documents
# therefore gets a sample with fewer pairs.
_SAMPLE_CHARACTERS_PER_PAIR = 400

# The survey keeps these features for each pair. A key is a 64-bit hash of the text of one side.
# Among 100 million pairs, the chance that two different pairs get the same combined key is 1 in
# 3,000. One of those two pairs is then dropped as a duplicate.
PAIR_FEATURES = np.dtype(
    [
        ("source_key", "<u8"),
        ("target_key", "<u8"),
        ("source_script", "u1"),
        ("target_script", "u1"),
        ("is_undecodable", "?"),
        ("is_empty", "?"),
        ("is_copy", "?"),
    ]
)


class SampledPair(NamedTuple):
    """A pair in the sample from which the tokenizer is trained."""

    priority: float  # a random number; the pairs with the lowest numbers stay in the sample
    position: int  # the index of the pair, counted over all corpora
    source: str
    target: str


@dataclass(frozen=True)
class Survey:
    """The result of the first pass over the training text."""

    features: np.ndarray  # one PAIR_FEATURES record for each pair that was read
    spans: list[slice]  # the range of each corpus in `features`
    sample: list[SampledPair]  # in the order of the text
    digest: str  # the SHA-256 of the text of all usable pairs
    warnings: list[str]
    # The unordered key of each pair is stored only if Chinese is simplified on just one side.
    # Otherwise it can be computed from `features`.
    simplified_keys: np.ndarray | None = None

    def unordered_keys(self) -> np.ndarray:
        """Return a key for each pair. A pair and its reverse have the same key."""
        if self.simplified_keys is not None:
            return self.simplified_keys
        return np.asarray(self.features["source_key"] + self.features["target_key"])


def survey_corpora(config: Config, corpora: Sequence[CorpusReader]) -> Survey:
    """Read all training corpora once, and return the pairs' features and a random sample.

    Any error in the files is raised here, before anything is written.
    """
    digest = hashlib.sha256()
    sample = _ReservoirSample(config.tokenizer.sample_pairs)
    chunk_features = [np.empty(0, PAIR_FEATURES)]
    sizes = [0] * len(corpora)
    warnings = []
    has_mix = any(
        reader.tag or reader.weight != 1 or any(reader.stated_languages) for reader in corpora
    )
    simplifies_single_side = config.tokenizer.simplify_chinese in SIDES
    simplified_keys = []
    for (corpus, shard), chunks in itertools.groupby(
        iter_chunks(corpora), lambda chunk: (chunk.corpus, chunk.shard)
    ):
        if has_mix and corpus > 0 and shard == 0:
            digest.update(b"\0")  # with tags, weights or languages, it matters where a corpus ends
        # Each chunk adds an array [3, pairs] of line numbers, source lengths and target lengths.
        lines_and_lengths = []
        for chunk in chunks:
            features, lengths = _extract_features(config, chunk)
            usable = np.nonzero(~features["is_undecodable"] & ~features["is_empty"])[0].tolist()
            text = "".join(
                [f"{chunk.sources[index]}\n{chunk.targets[index]}\n" for index in usable]
            )
            digest.update(text.encode())
            sample.offer(chunk, usable, corpora[corpus].weight)
            chunk_features.append(features)
            if simplifies_single_side:
                simplified_keys.append(unordered_keys(config, (chunk.sources, chunk.targets)))
            lines_and_lengths.append(np.array([chunk.lines, *lengths], np.int32))
            sizes[corpus] += len(features)
        lines, source_lengths, target_lengths = np.concatenate(lines_and_lengths, axis=1)
        shift = find_shift(source_lengths, target_lengths)
        # The length of an answer need not follow the length of its request.
        if shift is not None and not corpora[corpus].has_conversations:
            warnings.append(
                f"{shard_name(corpora[corpus], shard)}: the lengths of source and target stop "
                f"agreeing near line {lines[shift]}. One side may be shifted by a missing or extra "
                "line. Compare the source and the target near that line."
            )
    ends = list(itertools.accumulate(sizes))
    return Survey(
        np.concatenate(chunk_features),
        [slice(end - size, end) for end, size in zip(ends, sizes)],
        sample.finish(),
        digest.hexdigest(),
        [*(warning for reader in corpora for warning in reader.warnings), *warnings],
        np.concatenate(simplified_keys) if simplified_keys else None,
    )


def text_keys(config: Config, side: str, texts: Sequence[str]) -> np.ndarray:
    """Return a 64-bit hash of each text. The caller must strip the texts first.

    Texts that are equal after the tokenizer's normalisation get the same hash.
    """
    normalise = text_normaliser(config.tokenizer.simplifies(side))
    hashes = [
        hashlib.blake2b(normalise(text.replace(BAD_BYTES, "")).encode(), digest_size=8).digest()
        for text in texts
    ]
    return np.frombuffer(b"".join(hashes), "<u8")


def unordered_keys(config: Config, sides: Sequence[Sequence[str]]) -> np.ndarray:
    """Return a key for each pair. A pair and its reverse have the same key.

    If the config simplifies Chinese on either side, both sides are simplified for these keys.
    """
    side = "source" if config.tokenizer.simplifies("source") else "target"
    sources, targets = (text_keys(config, side, list(map(str.strip, texts))) for texts in sides)
    return np.asarray(sources + targets)


def _extract_features(config: Config, chunk: Chunk) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the features of each pair, and the lengths of both sides in characters."""
    features = np.zeros(len(chunk.lines), PAIR_FEATURES)
    lengths = []
    stripped = [list(map(str.strip, side)) for side in (chunk.sources, chunk.targets)]
    for side, texts in zip(SIDES, stripped):
        features[f"{side}_key"] = text_keys(config, side, texts)
        features[f"{side}_script"] = script_marks(texts)
        features["is_undecodable"] |= np.array([BAD_BYTES in text for text in texts])
        lengths.append(np.array(list(map(len, texts))))
    # A pair with two empty sides always counts as empty.
    combine = np.minimum if config.data.clean.empty else np.maximum
    features["is_empty"] = combine(*lengths) == 0
    features["is_copy"] = [
        len(source) == len(target) and source.lower() == target.lower()
        for source, target in zip(*stripped)
    ]
    return features, lengths


class _ReservoirSample:
    """A random sample of pairs, with a fixed seed and a limited size.

    The chance that a pair is in the sample grows with the weight of its corpus.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._threshold = np.inf  # a pair needs a lower priority than this to enter the sample
        self._max_characters = size * _SAMPLE_CHARACTERS_PER_PAIR
        self._kept: list[SampledPair] = []
        self._characters = 0
        self._rng = np.random.RandomState(0)  # fixed, so that all seeds get the same tokenizer

    def offer(self, chunk: Chunk, usable: list[int], weight: float) -> None:
        """Give each pair of `chunk` whose index is in `usable` a chance to be sampled."""
        priorities = self._rng.standard_exponential(len(usable)) / weight
        for chosen in np.nonzero(priorities < self._threshold)[0].tolist():
            index = usable[chosen]
            source, target = chunk.sources[index], chunk.targets[index]
            self._kept.append(
                SampledPair(float(priorities[chosen]), chunk.start + index, source, target)
            )
            self._characters += len(source) + len(target)
        if len(self._kept) > 1.25 * self._size or self._characters > 1.25 * self._max_characters:
            self._prune()

    def finish(self) -> list[SampledPair]:
        """Return the sampled pairs in the order of the text."""
        self._prune()
        return sorted(self._kept, key=lambda pair: pair.position)

    def _prune(self) -> None:
        """Keep the pairs with the lowest `priority` values, as many as the size limits allow."""
        self._kept.sort()
        self._characters = 0
        for count, pair in enumerate(self._kept):
            size = len(pair.source) + len(pair.target)
            if count == self._size or (count and self._characters + size > self._max_characters):
                self._threshold = pair.priority
                del self._kept[count:]
                break
            self._characters += size
