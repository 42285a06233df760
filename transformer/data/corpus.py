"""The texts that a configuration names, whatever their format."""

from __future__ import annotations

import array
import itertools
import logging
from collections.abc import Callable, Iterator
from pathlib import Path

from transformer.config.sections.data import Corpus, DataConfig
from transformer.data.find_files import Shard, find_shards
from transformer.data.readers.columns import ColumnSelection, Record
from transformer.data.readers.mindrecord import other_buckets, read_mindrecord
from transformer.data.readers.records import read_jsonl, read_parquet
from transformer.data.readers.tables import read_csv, read_tsv
from transformer.data.readers.tmx import read_tmx
from transformer.data.sample_task import sample_pairs
from transformer.text.lines import is_blank, iter_parallel
from transformer.text.tokenizers.modelzoo import ModelZooTokenizer
from transformer.text.tokenizers.pair import Tokenizers
from transformer.utils.errors import UserError
from transformer.utils.text_files import seems_to_be_utf_8_instead

logger = logging.getLogger(__name__)

Example = tuple[str, ...]  # a source, then its target or its several references

_READERS = {
    "tsv": read_tsv,
    "csv": read_csv,
    "jsonl": read_jsonl,
    "parquet": read_parquet,
    "tmx": read_tmx,
}


class CorpusReader:
    """One corpus, with its files found. Its doubts about them gather in `warnings`."""

    def __init__(
        self,
        name: str,
        corpus: Corpus,
        data: DataConfig,
        prefix: str,
        tokenizers: Tokenizers | None = None,
        may_drop: bool = False,
    ) -> None:
        self.name, self.tag, self.weight = name, corpus.tag, corpus.weight
        self.shards = find_shards(corpus, data.root, prefix)
        self._pieces = tokenizers.target if tokenizers else None
        if corpus.mindrecord and not isinstance(self._pieces, ModelZooTokenizer):
            raise UserError(
                f"{prefix}mindrecord holds ids, which only ModelZoo's vocabulary can read. Use a "
                "model or a tokenizer.vocab that has it, or name the text."
            )
        self.warnings: dict[str, None] = {}  # each once, however often the files are read
        if corpus.mindrecord and may_drop and (others := other_buckets(self.files)):
            self.warnings[f"{prefix}mindrecord leaves out {others[0]}. Name their prefix."] = None
        self._request = ColumnSelection(
            corpus,
            prefix,
            (data.source_language, data.target_language),
            self.warnings.setdefault,
            data.bad_bytes if may_drop else None,
        )

    @property
    def files(self) -> list[Path]:
        return [file for shard in self.shards for file in shard]

    def records(self, shard: Shard) -> Iterator[Record]:
        """Without the tag, and without the blank lines at the end."""
        request = self._request
        if request.corpus.mindrecord and isinstance(self._pieces, ModelZooTokenizer):
            return read_mindrecord(shard, self._pieces)
        if shard == self.shards[0]:
            request.earlier_columns.clear()
        decodings = [request.decoding(index) for index in range(len(shard))]
        for file, decoding in zip(shard, decodings):
            if seems_to_be_utf_8_instead(file, decoding):
                request.warn(
                    f"{file} is read as {decoding.encoding}, but seems to be UTF-8. Check "
                    f"{request.prefix}encoding, which may list one for each side."
                )
        if request.corpus.format != "text":
            return _without_blank_end(_READERS[request.corpus.format](shard[0], request))
        return _without_blank_end(enumerate(iter_parallel(shard, decodings, request.warn), start=1))

    def examples(self, warn: Callable[[str], None] = logger.warning) -> list[Example]:
        """All of a validation or test set, with its tag."""
        records = itertools.chain.from_iterable(map(self.records, self.shards))
        examples = [(tagged(self.tag, source), *targets) for _, (source, *targets) in records]
        for warning in self.warnings:
            warn(warning)
        return examples


class _SampleReader(CorpusReader):
    def __init__(self, split: str) -> None:
        self.name, self.tag, self.weight = "sample", None, 1.0
        self.shards, self.warnings, self._split = [()], {}, split

    def records(self, shard: Shard) -> Iterator[Record]:
        return enumerate(sample_pairs(self._split), start=1)


def open_split(
    data: DataConfig, split: str, tokenizers: Tokenizers | None = None
) -> list[CorpusReader]:
    """The corpora of `train`, `valid` or `test`, in the order that the config names them.

    Only MindRecord files need `tokenizers`.
    """
    corpora = getattr(data, split)
    if data.is_sample and not corpora:
        return [_SampleReader(split)]
    return [
        CorpusReader(
            name, corpus, data, f"data.{split}.{name}.", tokenizers, may_drop=split == "train"
        )
        for name, corpus in corpora.items()
    ]


def tagged(tag: str | None, source: str) -> str:
    return f"{tag} {source}" if tag and not is_blank(source) else source


def _without_blank_end(records: Iterator[Record]) -> Iterator[Record]:
    blank_lines = array.array("q")
    for line, texts in records:
        if is_blank(texts[0]) and all(map(is_blank, texts)):
            blank_lines.append(line)
            continue
        if blank_lines:
            yield from ((blank, ("",) * len(texts)) for blank in blank_lines)
            del blank_lines[:]
        yield line, texts
