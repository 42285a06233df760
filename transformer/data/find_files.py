"""From the paths, patterns and URLs of a corpus to its files."""

from __future__ import annotations

import glob
import itertools
import os
import re
from pathlib import Path

from transformer.config.paths import is_url
from transformer.config.sections.data import SPLITS, Corpus, DataConfig
from transformer.data.download import check_digest, fetch, split_digest
from transformer.data.readers.mindrecord import files_with_prefix, shard_sets
from transformer.utils.compression import SUFFIXES
from transformer.utils.errors import UserError

Shard = tuple[Path, ...]  # files that are read side by side: one, or a source and its targets


def find_shards(corpus: Corpus, root: str | None, prefix: str) -> list[Shard]:
    """Downloaded if need be. `prefix` starts the corpus's keys in messages."""
    sides = [
        _locate(location, root, (prefix + key).replace("--target", "--reference"))
        for key, location in corpus.locations
    ]
    if corpus.mindrecord:
        return shard_sets(sides[0])
    for side in sides[1:]:
        for these, those in itertools.zip_longest(_own_parts(sides[0]), _own_parts(side)):
            if these is None or those is None or these[0] != those[0]:
                names = " and ".join(str(one[1]) if one else "nothing" for one in (these, those))
                raise UserError(
                    f"{prefix}source matches {len(sides[0])} file(s) and its target {len(side)}, "
                    f"and they do not pair up by name: {names} would be read side by side."
                )
    return list(zip(*sides))


def check_local_files(data: DataConfig) -> None:
    """Report a missing file now, without reading or downloading anything."""
    for split in SPLITS:
        for name, corpus in getattr(data, split).items():
            if not any(map(is_url, [data.root or "", *(one for _, one in corpus.locations)])):
                find_shards(corpus, data.root, f"data.{split}.{name}.")


def _locate(location: str, root: str | None, key: str) -> list[Path]:
    path = Path(os.path.expanduser(location))
    if is_url(location):
        return [fetch(location)]
    if root and is_url(root) and not path.is_absolute():
        return [fetch(f"{root.rstrip('/')}/{location}")]
    name, digest = split_digest(location)
    if digest:  # the same config must work when data.root is a folder of downloaded files
        found = _locate(name, root, key)
        if len(found) > 1:
            raise UserError(f"{key}: {name} matches several files, and a digest is for one file.")
        check_digest(found[0], digest)
        return found
    path = Path(root or "") / path
    is_flag = key.startswith("--")  # then it is read once, so a pipe will do
    if path.is_file() or (is_flag and path.exists() and not path.is_dir()):
        return [path]
    if key.endswith("mindrecord") and (buckets := list(map(str, files_with_prefix(path)))):
        return [Path(one) for one in sorted(buckets, key=_in_counting_order)]
    if path.exists():
        problem = f"is not a file. For the files of a folder, write a pattern: {path / '*'}"
    else:
        # The folders that exist are taken as they are, whatever their names hold.
        folder = next(filter(Path.is_dir, path.parents), Path())
        pattern = os.path.join(glob.escape(str(folder)), path.relative_to(folder))
        if files := [one for one in glob.glob(pattern, recursive=True) if os.path.isfile(one)]:
            return [Path(one) for one in sorted(files, key=_in_counting_order)]
        problem = "matches no file" if re.search(r"[*?]", location) else "does not exist"
        problem += ". Correct that path" + ("" if is_flag else " or data.root")
    raise UserError(f"{key}: {path} {problem}.")


def _in_counting_order(name: str) -> tuple[list[str], str]:
    """So that part 10 comes after part 9."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split("([0-9]+)", name)], name


def _own_parts(files: list[Path]) -> list[tuple[str, Path]]:
    """What tells each file from the others of its pattern. Both sides must agree on it."""
    names = [str(file.with_suffix("") if file.suffix in SUFFIXES else file) for file in files]
    start = len(os.path.commonprefix(names))  # noqa: RUF071
    end = len(os.path.commonprefix([name[start:][::-1] for name in names]))  # noqa: RUF071
    # What remains may still name the side, as in europarl.en/part.en: numbers must then suffice.
    parts = [name[start : len(name) - end] for name in names]
    numbers = ["-".join(re.findall("[0-9]+", part)) for part in parts]
    return list(zip(numbers if len(set(numbers)) == len(parts) else parts, files))
