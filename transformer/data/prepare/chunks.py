"""The training corpora as a stream of chunks, which both passes over them read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from transformer.data.corpus import CorpusReader

_MOST_PAIRS = 8192
_MOST_CHARACTERS = 2_000_000


class Chunk(NamedTuple):
    """Pairs of one shard, as they stand there."""

    start: int  # the index of its first pair among all that are read
    corpus: int
    shard: int
    lines: list[int]
    sources: list[str]
    targets: list[str]


def iter_chunks(corpora: Sequence[CorpusReader]) -> Iterator[Chunk]:
    start = 0
    for corpus, reader in enumerate(corpora):
        for shard, files in enumerate(reader.shards):
            records = reader.records(files)
            while True:
                chunk, size = Chunk(start, corpus, shard, [], [], []), 0
                for line, (source, target) in records:
                    chunk.lines.append(line)
                    chunk.sources.append(source)
                    chunk.targets.append(target)
                    size += len(source) + len(target)
                    if len(chunk.lines) == _MOST_PAIRS or size > _MOST_CHARACTERS:
                        break
                if not chunk.lines:
                    break
                start += len(chunk.lines)
                yield chunk


def shard_name(reader: CorpusReader, shard: int) -> str:
    files = reader.shards[shard]
    return (
        " and ".join(map(str, files if len(files) <= 2 else [files[0], "its shards"]))
        or reader.name
    )
