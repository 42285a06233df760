"""Read the training corpora in chunks. Both passes over the training text use this module."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from transformer.data.corpus import CorpusReader

_MAX_PAIRS = 8192
_MAX_CHARACTERS = 2_000_000


class Chunk(NamedTuple):
    """Consecutive pairs from one shard, before any cleaning."""

    start: int  # the index of the first pair, counted over all corpora
    corpus: int  # the index of the corpus
    shard: int  # the index of the shard in that corpus
    lines: list[int]  # the line number of each pair
    sources: list[str]
    targets: list[str]


def iter_chunks(corpora: Sequence[CorpusReader]) -> Iterator[Chunk]:
    """Yield all pairs of `corpora` in order, in chunks of limited size."""
    start = 0
    for corpus, reader in enumerate(corpora):
        for shard, files in enumerate(reader.shards):
            records = reader.records(files)
            while True:
                chunk = Chunk(start, corpus, shard, [], [], [])
                character_count = 0
                for line, (source, target) in records:
                    chunk.lines.append(line)
                    chunk.sources.append(source)
                    chunk.targets.append(target)
                    character_count += len(source) + len(target)
                    if len(chunk.lines) == _MAX_PAIRS or character_count > _MAX_CHARACTERS:
                        break
                if not chunk.lines:
                    break
                start += len(chunk.lines)
                yield chunk


def shard_name(reader: CorpusReader, shard: int) -> str:
    """Return the name of a shard for reports: its files, or else the name of its corpus."""
    files = reader.shards[shard]
    if len(files) > 2:
        return f"{files[0]} and its shards"
    return " and ".join(map(str, files)) or reader.name
