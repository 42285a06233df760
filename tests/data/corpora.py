"""These helpers write pairs in each corpus format, read them back, and prepare them."""

import csv
import io
import json
from xml.sax.saxutils import escape

import pyarrow
import pyarrow.parquet

from transformer import load_config
from transformer.config.sections.data import DataConfig
from transformer.data.corpus import open_split
from transformer.data.prepare.preparation import Preparation


def as_lines(lines):
    return "".join(f"{line}\n" for line in lines)


def as_tsv(rows):
    return as_lines(map("\t".join, rows))


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


def as_jsonl(pairs, ensure_ascii=False):
    """Return JSON Lines as Hugging Face writes it: nested, with the languages sorted."""
    records = ({"id": "x", "translation": {"de": de, "en": en}} for en, de in pairs)
    return as_lines(json.dumps(record, ensure_ascii=ensure_ascii) for record in records)


def as_tmx(pairs, prolog='<?xml version="1.0" encoding="UTF-8"?>'):
    units = (
        f'<tu><tuv xml:lang="de-DE"><seg>{escape(de)}</seg></tuv>'
        f'<tuv xml:lang="EN-us"><seg>{escape(en)}</seg></tuv></tu>'
        for en, de in pairs
    )
    start = '<tmx version="1.4"><header srclang="en-US"/><body>'
    return as_lines([prolog, start, *units, "</body></tmx>"])


def write_parquet(path, records, **options):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path, **options)


def open_corpus(folder, split="train", data=(), **corpus):
    """Return the reader of a corpus called `a`. `data` holds more keys of the data section."""
    settings = {"train": {"a": {"tsv": "unread"}}, split: {"a": corpus}, **dict(data)}
    return open_split(DataConfig(root=str(folder), **settings), split)[0]


def read(folder, split="train", data=(), **corpus):
    return open_corpus(folder, split, data, **corpus).examples()


def config_for(folder, *overrides):
    return load_config("base.yaml", [f"data.root={folder}", "tokenizer.vocab_size=500", *overrides])


def prepare(folder, *overrides, into="data"):
    return Preparation(config_for(folder, *overrides), folder / into, threads=2).finish()


def prepare_pairs(folder, pairs, *overrides):
    """Write `pairs` to `a.tsv`, and prepare that file as the training corpus."""
    (folder / "a.tsv").write_text(as_tsv(pairs))
    return prepare(folder, "data.train.a.tsv=a.tsv", *overrides)


def stored_pairs(data):
    """Return the training pairs in prepared data, decoded to text."""
    source, target = data.tokenizers
    return [
        (source.decode(data.sources[index]), target.decode(data.targets[index]))
        for index in range(len(data.sources))
    ]
