"""Opens a model from any path or name that a user can give.

This module does not import MindSpore.
"""

from __future__ import annotations

import os
import re
from pathlib import Path

from transformer.config.loading import RUN_INDEX
from transformer.config.paths import is_hub_name
from transformer.convert.huggingface.adapters import ADAPTER_CONFIG
from transformer.convert.huggingface.json_files import CONFIG_FILE
from transformer.convert.huggingface.reading import open_folder, open_hub_model
from transformer.model.saved_model import EXPORT_INDEX, MODEL_INDEX, StoredModel, open_model
from transformer.utils.errors import UserError

_MAX_FOLDERS_SHOWN = 5


def open_any_model(location: str | os.PathLike[str]) -> StoredModel:
    """Open a mindseq model, run or export folder, or a Hugging Face folder or name."""
    path = Path(os.path.expanduser(location))
    if isinstance(location, str) and is_hub_name(location, Path.cwd()):
        return open_hub_model(location)
    if _is_huggingface_folder(path) and not (path / MODEL_INDEX).is_file():
        return open_folder(path, str(path))
    if path.suffix == ".ckpt" and path.is_file():
        raise UserError(
            f"{path} is a ModelZoo checkpoint, which needs its config and vocabulary. Import it "
            f"first: mindseq import {path} --modelzoo-config F --vocab F --output D"
        )
    try:
        return open_model(path)
    except UserError:
        if not any((path / name).exists() for name in (MODEL_INDEX, EXPORT_INDEX, RUN_INDEX)):
            _suggest_nearby_folders(path)
        raise


def _is_huggingface_folder(path: Path) -> bool:
    return any(os.path.isfile(path / name) for name in (CONFIG_FILE, ADAPTER_CONFIG))


def _suggest_nearby_folders(path: Path) -> None:
    """Raise a UserError that names the Hugging Face folders around `path`, if there are any."""
    if path.is_file() and _is_huggingface_folder(path.parent):
        raise UserError(f"{path} is only one file of a model. Name its folder, {path.parent}.")
    # These are the layouts of a Trainer's output and of the hub's cache.
    candidates = [*path.glob("*"), *path.glob("snapshots/*")]
    folders = sorted(filter(_is_huggingface_folder, candidates), key=_step_number, reverse=True)
    if folders:
        names = ", ".join(map(str, folders[:_MAX_FOLDERS_SHOWN]))
        rest = len(folders) - _MAX_FOLDERS_SHOWN
        more = f", and {rest} more" if rest > 0 else ""
        raise UserError(f"{path} holds models in its subfolders. Name one of them: {names}{more}.")


def _step_number(folder: Path) -> tuple[float, str]:
    """Return a key that sorts checkpoint-900 before checkpoint-1000, and other folders last."""
    match = re.fullmatch(r"checkpoint-(\d+)", folder.name)
    return (int(match[1]) if match else float("inf"), folder.name)
