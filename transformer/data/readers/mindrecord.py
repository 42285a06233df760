"""Read ModelZoo's MindRecord files, and convert their token ids to pieces of the vocabulary."""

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

from transformer.data.readers.context import Record
from transformer.text.tokenizers.modelzoo import ModelZooTokenizer
from transformer.utils.errors import UserError
from transformer.utils.files import cache_folder, explain_write_errors

_MAX_HEADER_BYTES = 1 << 27
_EXTRACTOR = Path(__file__).with_name("mindrecord_ids.py")


def files_with_prefix(prefix: Path) -> list[Path]:
    """Return the files called PREFIX_<bucket>_<shard>, which is how ModelZoo names them."""
    pattern = re.compile(re.escape(prefix.name) + r"(_?[0-9]+){1,2}")
    siblings = prefix.parent.iterdir() if prefix.parent.is_dir() else ()
    return [path for path in siblings if pattern.fullmatch(path.name)]


def other_buckets(files: list[Path]) -> list[Path]:
    """Return the files that have the same prefix as `files` but are not among them."""
    prefix = Path(re.sub("_[0-9]+_[0-9]+$", "", str(files[0])))
    return sorted(set(files_with_prefix(prefix)) - set(files))


def shard_sets(files: list[Path]) -> list[tuple[Path, ...]]:
    """Group `files` into the sets that are read together. Each file's header lists its set."""
    groups: dict[tuple[Path, ...], None] = {}
    for file in files:
        if file.suffix == ".db" or any(file in group for group in groups):
            continue
        try:
            with file.open("rb") as stream:
                header_size = int.from_bytes(stream.read(8), "little")
                header = json.loads(stream.read(min(header_size, _MAX_HEADER_BYTES)))
            shards = tuple(file.with_name(Path(name).name) for name in header["shard_addresses"])
            fields = header["schema"][0]["schema"]
        except (ValueError, LookupError, TypeError):
            raise UserError(f"{file} is not a MindRecord file.") from None
        if "source_eos_ids" not in fields or "target_eos_ids" not in fields:
            raise UserError(
                f"{file} has the fields {', '.join(fields)}, but ModelZoo's training files have "
                "source_eos_ids and target_eos_ids."
            )
        shards = (file,) if len(shards) == 1 else shards
        for needed in (*shards, *(Path(f"{shard}.db") for shard in shards)):
            if not needed.is_file():
                raise UserError(f"{needed} is missing, and {file.name} cannot be read without it.")
        groups[shards] = None
    return list(groups)


def read_mindrecord(shards: tuple[Path, ...], tokenizer: ModelZooTokenizer) -> Iterator[Record]:
    """Yield the pairs in one set of MindRecord files, as pieces without the end token."""
    with _extract_ids(shards).open() as stream:
        for row, line in enumerate(stream, start=1):
            sides = [list(map(int, side.split())) for side in line.split("\t")]
            for ids in sides:
                if ids and not 0 <= min(ids) <= max(ids) < len(tokenizer.pieces):
                    raise UserError(
                        f"{shards[0]}, row {row}: the id {max(ids)} is out of range for the "
                        f"{len(tokenizer.pieces)} entries of the vocabulary. Check "
                        "tokenizer.vocab and tokenizer.vocab_size."
                    )
                if ids[-1:] == [tokenizer.eos_id]:
                    ids.pop()
            yield row, tuple(map(tokenizer.join_pieces, sides))


def _extract_ids(shards: tuple[Path, ...]) -> Path:
    """Return the path of a text file with the ids. It is cached, because extraction is slow."""
    file_stats = [(str(shard.resolve()), shard.stat()) for shard in shards]
    description = repr([(name, stat.st_size, stat.st_ctime_ns) for name, stat in file_stats])
    path = (
        cache_folder() / f"{hashlib.sha256(description.encode()).hexdigest()[:16]}-mindrecord.ids"
    )
    if path.is_file():
        return path
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with explain_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        # Remove msrun's variables. With them, MindSpore would treat the process as a rank.
        environment = {key: value for key, value in os.environ.items() if not key.startswith("MS_")}
        command = [sys.executable, str(_EXTRACTOR), str(shards[0].absolute()), str(partial)]
        process = subprocess.run(command, env=environment, capture_output=True, errors="replace")
        if process.returncode:
            reasons = re.findall(
                r"^\w*Error.*|^\[Internal.*|^Invalid.*", process.stderr, re.MULTILINE
            )
            reason = reasons[-1][:300] if reasons else "its reader crashed"
            raise UserError(
                f"MindSpore cannot read {shards[0]} ({reason}). "
                "Copy all shards and their .db files again, and do not rename them."
            )
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return path
