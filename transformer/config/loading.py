"""Reading a configuration: `extends` and overrides."""

from __future__ import annotations

import contextlib
import logging
import os
import reprlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from transformer.config import modelzoo
from transformer.config.error_messages import explain_validation_error
from transformer.config.paths import (
    OTHER_PATHS,
    Tree,
    absolute,
    anchor_paths,
    entries,
    is_path,
    with_final_paths,
)
from transformer.config.plugins import import_plugin
from transformer.config.punctuation import find_lookalikes, first_lookalike
from transformer.config.registry import KINDS, by_label
from transformer.config.schema import Config
from transformer.config.sections.data import PATH_KEYS
from transformer.config.sections.tokenizers import TokenizerConfig
from transformer.config.yaml_files import MAX_DEPTH, parse_yaml, read_yaml
from transformer.utils.errors import UserError

logger = logging.getLogger(__name__)

DEFAULT_CONFIG = "config/base.yaml"
RUN_INDEX = "run.json"  # marks a run folder
RUN_CONFIG = "config.yaml"
_MAX_FILES = 20  # in a chain of `extends`
_FROM_THE_STARTING_MODEL = ("model", "tokenizer", "decoding")
_SUITE_KEYS = {
    "tasks": "tasks",
    "icl_tasks": "tasks",
    "gauntlet": "gauntlet",
    "eval_gauntlet": "gauntlet",
}
_DEFAULT_NAMES = {
    "clip": "global_norm",
    **{name: KINDS[name].default for name in ("optimizer", "schedule", "tokenizer")},
}


class _Replacement(Tree):
    """A map that overrides have built after setting it to null. It inherits nothing."""


def load_config(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Config:
    """Read the YAML file at `path`, then apply `overrides` of the form `key.path=value`."""
    file = _find_config(_checked_path(path), Path.cwd())
    overrides = _checked_overrides(overrides)
    doubts: list[str] = []  # about punctuation, which may explain an error or hide a wrong value
    try:
        config = _load(file, overrides, doubts)
    except UserError as error:
        if not doubts:
            raise
        raise UserError("\n".join([*doubts, str(error)])) from error
    for doubt in doubts:
        logger.warning("%s", doubt)
    return config


def _checked_path(path: Any) -> Path:
    location = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(location, str) or "\0" in location:
        raise UserError(f"load_config needs the path of a YAML file, not {reprlib.repr(path)}.")
    return Path(location)


def _checked_overrides(overrides: Any) -> list[str]:
    is_collection = isinstance(overrides, Iterable) and not isinstance(overrides, (str, bytes))
    texts = list(overrides) if is_collection else []
    has_values = isinstance(overrides, dict) and overrides  # which would be lost
    if not is_collection or has_values or not all(isinstance(text, str) for text in texts):
        raise UserError(
            'overrides should be a list of strings such as ["model.heads=8"], not '
            f"{reprlib.repr(overrides)}."
        )
    return texts


def _load(file: Path, overrides: Sequence[str], doubts: list[str]) -> Config:
    layers = _all_layers(file, overrides, reports=True, doubts=doubts)
    is_a_runs_own = file.name == RUN_CONFIG and file.with_name(RUN_INDEX).exists()
    if is_a_runs_own and not any(layer for _, layer in layers[:-1]):  # the last is the overrides
        raise _damaged_run_config(file)
    _check_nulls_remove_parts(layers)
    merged = _merge_layers(layers)
    try:
        for plugin in merged["plugins"] if isinstance(merged.get("plugins"), list) else ():
            import_plugin(str(plugin))
        if isinstance(merged.get("finetune"), dict) and merged["finetune"].get("model"):
            for origin, layer in layers:
                for section in _FROM_THE_STARTING_MODEL if _is_base(origin) else ():
                    del layer[section]
            merged = _merge_layers(layers)
        if merged.get("run_dir") is None:
            merged["run_dir"] = str(
                file.parent if is_a_runs_own else Path.cwd() / "runs" / file.stem
            )
        return Config.model_validate(with_final_paths(merged))
    except ValidationError as error:
        raise UserError(explain_validation_error(error, merged, layers, str(file))) from None


def load_run_config(file: Path) -> Config:
    """The sections of a run's own config that describe its model. All others are defaults.

    No plugin of that run is imported.
    """
    layers = _read_layers(file, ())
    tree = _merge_layers(layers)
    if not (tree.get("data") and tree.get("model")):  # the defaults would describe another run
        raise _damaged_run_config(file)
    tree = {
        key: tree[key]
        for key in ("data", "tokenizer", "model", "finetune", "decoding")
        if key in tree
    }
    if isinstance(tokenizer := tree.get("tokenizer"), dict):
        common = TokenizerConfig.model_fields.keys() - {"name"}
        tree["tokenizer"] = {key: tokenizer[key] for key in common & tokenizer.keys()}
    try:
        return Config.model_validate(with_final_paths(tree))
    except ValidationError as error:
        raise UserError(explain_validation_error(error, tree, layers, str(file))) from None


def _damaged_run_config(file: Path) -> UserError:
    return UserError(
        f"{file} is empty or incomplete, so it does not describe its run. Restore it from a copy. "
        f"The run's model still works without it, as --model {file.with_name('model')}."
    )


def stated_keys(path: str | os.PathLike[str], overrides: Sequence[str], section: str) -> set[str]:
    """The keys of `section` that the user has set, as opposed to those that `base.yaml` lists."""
    layers = _all_layers(_find_config(Path(path), Path.cwd()), overrides, reports=False)
    own = [layer for origin, layer in layers if not _is_base(origin)]
    stated = _merge_layers([("", layer) for layer in own]).get(section) or {}
    return {key for key, value in stated.items() if value is not None}


def read_flat_keys(path: str | os.PathLike[str]) -> Tree | None:
    """The keys of a ModelZoo config as they are written, or None if it is one of ours."""
    layers = _read_layers(_find_config(Path(path), Path.cwd()), ())
    is_flat = any(modelzoo.is_flat_config(layer) for _, layer in layers)
    return _merge_layers(layers) if is_flat else None


def recipes_folder() -> Path:
    """The shipped configs: inside the package in a wheel, beside it in a checkout."""
    here = Path(__file__).resolve().parent
    return here / "recipes" if (here / "recipes").is_dir() else here.parents[1] / "config"


def _find_config(path: Path, folder: Path) -> Path:
    """Look for `path` in `folder`; a bare `name.yaml` or `config/name.yaml` may be a recipe."""
    local = Path(absolute(str(path), folder))
    shipped = recipes_folder() / path.name
    if not local.exists() and str(path.parent) in (".", "config") and shipped.is_file():
        return shipped
    return local


def _is_base(origin: str) -> bool:
    return Path(origin).resolve() == recipes_folder() / Path(DEFAULT_CONFIG).name


def _all_layers(
    file: Path, overrides: Sequence[str], reports: bool, doubts: list[str] | None = None
) -> list[tuple[str, Tree]]:
    """Where a file is ModelZoo's, the flat keys of all layers are merged, and put into ours."""
    doubts = [] if doubts is None else doubts
    layers = [*_read_layers(file, (), doubts), ("--set", _parse_overrides(overrides, doubts))]
    first = next((at for at, (_, one) in enumerate(layers) if modelzoo.is_flat_config(one)), None)
    if first is None:
        return layers
    flat: Tree = {}
    for at, (origin, layer) in enumerate(layers[first:]):
        # ModelZoo's users add keys of their own to its file, so there those are only reported.
        keys = [
            key for key in layer if key in modelzoo.KEYS or not (at or key in Config.model_fields)
        ]
        own = {key: layer.pop(key) for key in keys}
        folder = Path.cwd() if origin == "--set" else Path(origin).parent
        for key in modelzoo.PATH_KEYS:
            if is_path(own.get(key)) and own[key] != "./":
                own[key] = absolute(str(own[key]), folder)
        flat = _merge(flat, own)
    converted = anchor_paths(modelzoo.convert(flat, str(file), reports), Path.cwd())
    return [*layers[:first], (str(file), converted), *layers[first:]]


def _merge_layers(layers: Sequence[tuple[str, Tree]]) -> Tree:
    merged: Tree = {}
    for _, layer in layers:
        merged = _merge(merged, layer)
        # A size in tokens replaces an earlier one in pairs, which would otherwise go before it.
        for unit in ("update", "batch") if isinstance(layer.get("training"), dict) else ():
            stated = layer["training"]
            if stated.get(f"tokens_per_{unit}") and not stated.get(f"pairs_per_{unit}"):
                merged["training"] = {**merged["training"], f"pairs_per_{unit}": None}
    return merged


def _read_layers(
    file: Path, extended_by: tuple[Path, ...], doubts: list[str] | None = None
) -> list[tuple[str, Tree]]:
    """The content of `file` and of the files that it extends, the most basic first."""
    if os.path.realpath(file) in map(os.path.realpath, extended_by):
        chain = " -> ".join(str(link) for link in (*extended_by, file))
        raise UserError(f"'extends' forms a cycle: {chain}. Remove one of these links.")
    if extended_by and not file.exists():
        raise UserError(f"{extended_by[-1]}: 'extends' names {file}, which does not exist.")
    if len(extended_by) >= _MAX_FILES:
        raise UserError(f"{extended_by[0]}: 'extends' chains over {_MAX_FILES} files. Join some.")
    content, *others = read_yaml(file, doubts) or [None]
    if any(others) and not modelzoo.is_flat_config(content):  # whose others are help texts
        raise UserError(f"{file} holds several YAML documents. Remove the '---' between them.")
    if not isinstance(content, (dict, type(None))):
        raise UserError(f"{file}: a config is a map of 'key: value' lines. See {DEFAULT_CONFIG}.")
    layer = anchor_paths(_in_one_form(_unshared(content or {})), file.parent)
    parent = layer.pop("extends", None)
    if parent is None:
        return [(str(file), layer)]
    if not isinstance(parent, str):
        raise UserError(f"{file}: 'extends' should be the path of one file, not {parent!r}.")
    parent_file = _find_config(Path(parent), file.parent)
    return [*_read_layers(parent_file, (*extended_by, file), doubts), (str(file), layer)]


def _parse_overrides(overrides: Sequence[str], doubts: list[str]) -> Tree:
    """All overrides as one layer, so that a changed `name` keeps the options set beside it."""
    layer: Tree = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        names = key.strip().split(".")
        suspects = [first_lookalike(key), *find_lookalikes(f"key: {text}")]
        if suspect := next(filter(None, suspects), None):
            doubts.append(suspect.describe(f"--set {override}"))
        if not equals or not all(names) or len(names) > MAX_DEPTH:
            raise UserError(f"--set {override}: write it as key=value, such as model.heads=8.")
        names_a_file = key.strip() in (*OTHER_PATHS, *modelzoo.PATH_KEYS) or (
            len(names) == 4 and names[-1] in PATH_KEYS
        )
        is_list = text.startswith("[") and text.endswith("]")
        if (
            (names_a_file or key.strip() == "data.source_prefix")
            and text not in ("", "null")
            and text[0] not in "'\""
            and not is_list
        ):
            value: Any = text  # a file name may hold ': ' or ' #'
        else:
            value = _unshared(parse_yaml(text, f"--set {key}"))
        for name in reversed(names):
            value = {name: value}
        layer = _merge(layer, _in_one_form(value), among_overrides=True)
    return anchor_paths(layer, Path.cwd())


def _in_one_form(layer: Tree) -> Tree:
    """A suite may stand at the top, and parts in a list, which then replaces the inherited ones."""
    suite = {} if layer.get("evaluation") is None else layer["evaluation"]
    for holder in (suite, layer) if isinstance(suite, dict) else ():
        for key in _SUITE_KEYS.keys() & holder.keys():
            suite[_SUITE_KEYS[key]] = holder.pop(key)
            layer["evaluation"] = suite
    for holder, key in ((layer, "callbacks"), (layer, "loggers"), (suite, "tasks")):
        if isinstance(holder, dict) and isinstance(holder.get(key), list):
            with contextlib.suppress(ValueError):  # which the schema then reports
                holder[key] = _Replacement(by_label(holder[key]))
    return layer


def _unshared(value: Any) -> Any:
    """A copy in which YAML aliases are separate maps and lists."""
    if isinstance(value, dict):
        return {key: _unshared(item) for key, item in value.items()}
    return [_unshared(item) for item in value] if isinstance(value, list) else value


def _merge(base: Tree, layer: Tree, among_overrides: bool = False) -> Tree:
    """Nulls stay for now, so that the schema sees a mistyped key even if it is set to null."""
    merged = type(base)(base)
    for key, value in layer.items():
        old = merged.get(key, {})
        if isinstance(value, dict) and old is None and among_overrides:
            value = _Replacement(value)
        elif type(value) is dict and isinstance(old, dict):
            old_name = old.get("name") or _DEFAULT_NAMES.get(key)
            is_renamed = isinstance(old_name, str) and old_name != value.get("name", old_name)
            if among_overrides or not is_renamed:
                value = _merge(old, value, among_overrides)
        if not isinstance(value, dict):
            merged.pop(key, None)  # so that it comes after any other spelling of it
        merged[key] = value
    return merged


def _check_nulls_remove_parts(layers: Sequence[tuple[str, Tree]]) -> None:
    """A bare `tensorboard:` is null, and whoever writes it wants that logger."""
    for section in ("callbacks", "loggers"):
        inherited: set[str] = set()
        for origin, layer in layers:
            parts = entries(layer.get(section))
            for label in parts.keys() - inherited if origin != "--set" else ():
                if parts[label] is None:
                    raise UserError(
                        f"{origin}: {section}.{label} is empty, which would remove it. To "
                        f"use it, write '{label}: {{}}'."
                    )
            inherited.update(parts)
