"""The first pass over the training text: a few bytes about each pair, and a sample of them all."""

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
from transformer.text.tokenizers.base import normaliser
from transformer.text.tokenizers.pair import SIDES
from transformer.utils.text_files import BAD_BYTES

_SAMPLE_CHARACTERS_PER_PAIR = 400  # on average; a corpus of documents gets a sample of fewer

# Keys are 64-bit hashes of a side's text. Among 100 million pairs, two that differ share both
# keys' mix with a chance of 1 in 3,000, and one of them is then taken for a duplicate.
FACTS = np.dtype(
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


class Sampled(NamedTuple):
    priority: float  # the lowest ones stay
    at: int
    source: str
    target: str


@dataclass(frozen=True)
class Survey:
    facts: np.ndarray  # FACTS, for each pair that was read
    spans: list[slice]  # of each corpus
    sample: list[Sampled]  # in the order of the text
    digest: str
    warnings: list[str]
    # The unordered key of each pair. It is kept only if the sides' own keys do not give it.
    folded_keys: np.ndarray | None = None

    def unordered_keys(self) -> np.ndarray:
        """Return a key for each pair that is the same for the reverse of that pair."""
        if self.folded_keys is not None:
            return self.folded_keys
        return np.asarray(self.facts["source_key"] + self.facts["target_key"])


def survey_corpora(config: Config, corpora: Sequence[CorpusReader]) -> Survey:
    """Any fault in the files shows here, before anything is written."""
    digest, sample = hashlib.sha256(), _Sample(config.tokenizer.sample_pairs)
    parts, sizes, warnings = [np.empty(0, FACTS)], [0] * len(corpora), []
    folds_one_side = config.tokenizer.simplify_chinese in SIDES
    folded_keys = []
    for (corpus, shard), chunks in itertools.groupby(
        iter_chunks(corpora), lambda chunk: (chunk.corpus, chunk.shard)
    ):
        if corpus and not shard and any(one.tag or one.weight != 1 for one in corpora):
            digest.update(b"\0")  # then it matters where a corpus ends
        shape = []  # the line and the two lengths of each pair
        for chunk in chunks:
            facts, lengths = _examine(config, chunk)
            usable = np.nonzero(~facts["is_undecodable"] & ~facts["is_empty"])[0].tolist()
            text = "".join([f"{chunk.sources[at]}\n{chunk.targets[at]}\n" for at in usable])
            digest.update(text.encode())
            sample.offer(chunk, usable, corpora[corpus].weight)
            parts.append(facts)
            if folds_one_side:
                folded_keys.append(unordered_keys(config, (chunk.sources, chunk.targets)))
            shape.append(np.array([chunk.lines, *lengths], np.int32))
            sizes[corpus] += len(facts)
        lines, source_lengths, target_lengths = np.concatenate(shape, axis=1)
        if (shift := find_shift(source_lengths, target_lengths)) is not None:
            warnings.append(
                f"{shard_name(corpora[corpus], shard)}: the lengths of source and target stop "
                f"agreeing near line {lines[shift]}. One side may be shifted: compare them there."
            )
    ends = list(itertools.accumulate(sizes))
    return Survey(
        np.concatenate(parts),
        [slice(end - size, end) for end, size in zip(ends, sizes)],
        sample.finish(),
        digest.hexdigest(),
        [*(warning for reader in corpora for warning in reader.warnings), *warnings],
        np.concatenate(folded_keys) if folded_keys else None,
    )


def text_keys(config: Config, side: str, texts: Sequence[str]) -> np.ndarray:
    """Texts that the tokenizer folds together have one key. `texts` are stripped."""
    normalise = normaliser(config.tokenizer.simplifies(side))
    hashes = [
        hashlib.blake2b(normalise(text.replace(BAD_BYTES, "")).encode(), digest_size=8).digest()
        for text in texts
    ]
    return np.frombuffer(b"".join(hashes), "<u8")


def unordered_keys(config: Config, sides: Sequence[Sequence[str]]) -> np.ndarray:
    """Return the keys of pairs, whatever their direction. If a side is folded, both are here."""
    side = "source" if config.tokenizer.simplifies("source") else "target"
    sources, targets = (text_keys(config, side, list(map(str.strip, texts))) for texts in sides)
    return np.asarray(sources + targets)


def _examine(config: Config, chunk: Chunk) -> tuple[np.ndarray, list[np.ndarray]]:
    facts, lengths = np.zeros(len(chunk.lines), FACTS), []
    stripped = [list(map(str.strip, side)) for side in (chunk.sources, chunk.targets)]
    for side, texts in zip(SIDES, stripped):
        facts[f"{side}_key"] = text_keys(config, side, texts)
        facts[f"{side}_script"] = script_marks(texts)
        facts["is_undecodable"] |= np.array([BAD_BYTES in text for text in texts])
        lengths.append(np.array(list(map(len, texts))))
    combine = np.minimum if config.data.clean.empty else np.maximum
    facts["is_empty"] = combine(*lengths) == 0
    facts["is_copy"] = [
        len(source) == len(target) and source.lower() == target.lower()
        for source, target in zip(*stripped)
    ]
    return facts, lengths


class _Sample:
    """A seeded sample of bounded size, in which a pair's chance follows its corpus's weight."""

    def __init__(self, size: int) -> None:
        self._size, self._bar = size, np.inf
        self._most_characters = size * _SAMPLE_CHARACTERS_PER_PAIR
        self._kept: list[Sampled] = []
        self._characters = 0
        self._rng = np.random.RandomState(0)  # not the run's seed, so that seeds compare

    def offer(self, chunk: Chunk, usable: list[int], weight: float) -> None:
        priorities = self._rng.standard_exponential(len(usable)) / weight
        for chosen in np.nonzero(priorities < self._bar)[0].tolist():
            at = usable[chosen]
            source, target = chunk.sources[at], chunk.targets[at]
            self._kept.append(Sampled(float(priorities[chosen]), chunk.start + at, source, target))
            self._characters += len(source) + len(target)
        if len(self._kept) > 1.25 * self._size or self._characters > 1.25 * self._most_characters:
            self._prune()

    def finish(self) -> list[Sampled]:
        self._prune()
        return sorted(self._kept, key=lambda one: one.at)

    def _prune(self) -> None:
        self._kept.sort()
        self._characters = 0
        for count, one in enumerate(self._kept):
            size = len(one.source) + len(one.target)
            if count == self._size or (count and self._characters + size > self._most_characters):
                self._bar = one.priority
                del self._kept[count:]
                break
            self._characters += size
