"""Which values of a config are paths, and where the relative ones count from."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformer.config.sections.data import PATH_KEYS, SPLITS, as_list

OTHER_PATHS = (
    "run_dir",
    "data.root",
    "finetune.model",
    *(f"tokenizer.{key}" for key in ("model", "source_model", "vocab", "codes")),
)

Tree = dict[str, Any]


class _WrittenPath(str):
    """A corpus path, and the folder it counts from unless the merged config has a `data.root`."""

    folder: Path


def is_hub_name(location: str, folder: Path) -> bool:
    """Whether `location` is a name such as google-t5/t5-small, and no path from `folder`."""
    is_shaped = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?", location, re.ASCII)
    is_local = os.path.lexists(folder / location)
    return (
        bool(is_shaped)
        and not is_local
        and not re.search(r"^runs/|\.(ckpt|model|json|tiktoken|safetensors)$", location)
    )


def is_url(location: str) -> bool:
    return location.lower().startswith(("http://", "https://"))


def with_final_paths(merged: Tree) -> Tree:
    has_root = entries(merged.get("data")).get("root")
    for corpus, side in _corpus_paths(merged):
        written = corpus[side]
        corpus[side] = str(written) if has_root else absolute(written, written.folder)
    return merged


def anchor_paths(layer: Tree, folder: Path) -> Tree:
    for section, _, key in (path.rpartition(".") for path in OTHER_PATHS):
        holder = entries(layer.get(section)) if section else layer
        may_be_name = key.endswith("model")
        if is_path(holder.get(key)) and not (may_be_name and is_hub_name(str(holder[key]), folder)):
            holder[key] = absolute(str(holder[key]), folder)
    for logger in map(entries, entries(layer.get("loggers")).values()):
        if is_path(logger.get("log_dir")):
            logger["log_dir"] = absolute(str(logger["log_dir"]), folder)
    if plugins := layer.get("plugins"):
        layer["plugins"] = [
            absolute(one, folder) if str(one).endswith(".py") else one for one in as_list(plugins)
        ]
    for corpus, side in _corpus_paths(layer):
        corpus[side] = _WrittenPath(corpus[side])
        corpus[side].folder = folder
    return layer


def _corpus_paths(tree: Tree) -> Iterator[tuple[Any, Any]]:
    """Each corpus path, as the map or list that holds it and its key there."""
    holders = [entries(tree.get("data")).get(split) for split in SPLITS]
    for holder in [*holders, entries(tree.get("evaluation")).get("tasks")]:
        for corpus in entries(holder).values():
            for key in (*PATH_KEYS, "dataset_uri"):
                value = entries(corpus).get(key)
                if isinstance(value, list):
                    yield from ((value, at) for at, one in enumerate(value) if is_path(one))
                elif is_path(value):
                    yield corpus, key


def entries(value: Any) -> Tree:
    return value if isinstance(value, dict) else {}


def is_path(value: Any) -> bool:
    return type(value) is int or (isinstance(value, str) and bool(value))


def absolute(location: str, folder: Path) -> str:
    if is_url(location):
        return str(location)
    path = folder / os.path.expanduser(location)
    return os.path.realpath(path) if ".." in path.parts else str(path)
