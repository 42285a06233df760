"""ModelZoo's MindRecord files. They hold ids, which the vocabulary spells out as pieces."""

from __future__ import annotations

import hashlib
import json
import os
import re
import subprocess
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path

from transformer.data.download import cache_folder
from transformer.data.readers.columns import Record
from transformer.text.tokenizers.modelzoo import ModelZooTokenizer
from transformer.utils.errors import UserError
from transformer.utils.files import explain_write_errors

_LARGEST_HEADER = 1 << 27
_EXTRACTOR = Path(__file__).with_name("mindrecord_ids.py")


def files_with_prefix(prefix: Path) -> list[Path]:
    """ModelZoo names its files PREFIX_<bucket>_<shard>."""
    pattern = re.compile(re.escape(prefix.name) + r"(_?[0-9]+){1,2}")
    siblings = prefix.parent.iterdir() if prefix.parent.is_dir() else ()
    return [path for path in siblings if pattern.fullmatch(path.name)]


def other_buckets(files: list[Path]) -> list[Path]:
    """The files that share their prefix with `files`, and are not among them."""
    prefix = Path(re.sub("_[0-9]+_[0-9]+$", "", str(files[0])))
    return sorted(set(files_with_prefix(prefix)) - set(files))


def shard_sets(files: list[Path]) -> list[tuple[Path, ...]]:
    """Each file's header lists the shards that are read with it."""
    sets: dict[tuple[Path, ...], None] = {}
    for file in files:
        if file.suffix == ".db" or any(file in known for known in sets):
            continue
        try:
            with file.open("rb") as stream:
                size = int.from_bytes(stream.read(8), "little")
                header = json.loads(stream.read(min(size, _LARGEST_HEADER)))
            shards = tuple(file.with_name(Path(name).name) for name in header["shard_addresses"])
            fields = header["schema"][0]["schema"]
        except (ValueError, LookupError, TypeError):
            raise UserError(f"{file} is not a MindRecord file.") from None
        if "source_eos_ids" not in fields or "target_eos_ids" not in fields:
            raise UserError(f"{file} has the fields {', '.join(fields)}, not those of ModelZoo's.")
        shards = (file,) if len(shards) == 1 else shards
        for needed in (*shards, *(Path(f"{shard}.db") for shard in shards)):
            if not needed.is_file():
                raise UserError(f"{needed} is missing: {file.name} is read together with it.")
        sets[shards] = None
    return list(sets)


def read_mindrecord(shards: tuple[Path, ...], tokenizer: ModelZooTokenizer) -> Iterator[Record]:
    with _extracted(shards).open() as stream:
        for row, line in enumerate(stream, start=1):
            sides = [list(map(int, side.split())) for side in line.split("\t")]
            for ids in sides:
                if ids and not 0 <= min(ids) <= max(ids) < len(tokenizer.pieces):
                    raise UserError(
                        f"{shards[0]}, row {row}: the id {max(ids)} is past the "
                        f"{len(tokenizer.pieces)} of the vocabulary. Check it and vocab_size."
                    )
                if ids[-1:] == [tokenizer.eos_id]:
                    ids.pop()
            yield row, tuple(map(tokenizer.spell, sides))


def _extracted(shards: tuple[Path, ...]) -> Path:
    """The ids as text, kept in the cache because reading them out is slow."""
    statuses = [(str(shard.resolve()), shard.stat()) for shard in shards]
    stamp = repr([(name, one.st_size, one.st_ctime_ns) for name, one in statuses])
    path = cache_folder() / f"{hashlib.sha256(stamp.encode()).hexdigest()[:16]}-mindrecord.ids"
    if path.is_file():
        return path
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with explain_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        # Without msrun's variables, or MindSpore would take the process for a rank.
        environment = {key: value for key, value in os.environ.items() if not key.startswith("MS_")}
        command = [sys.executable, str(_EXTRACTOR), str(shards[0].absolute()), str(partial)]
        done = subprocess.run(command, env=environment, capture_output=True, errors="replace")
        if done.returncode:
            reasons = re.findall(r"^\w*Error.*|^\[Internal.*|^Invalid.*", done.stderr, re.MULTILINE)
            raise UserError(
                f"MindSpore cannot read {shards[0]} ({(reasons or ['it crashed'])[-1][:300]}). "
                "Copy all its shards and .db files again, under their own names."
            )
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return path
