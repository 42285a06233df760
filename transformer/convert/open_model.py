"""Opens a model from any path or name that a user can give.

This module does not import MindSpore.
"""

from __future__ import annotations

import os
from pathlib import Path

from transformer.config.paths import is_hub_name
from transformer.convert.huggingface.json_files import CONFIG_FILE
from transformer.convert.huggingface.reading import open_folder, open_hub_model
from transformer.model.saved_model import MODEL_INDEX, StoredModel, open_model
from transformer.utils.errors import UserError


def open_any_model(location: str | os.PathLike[str]) -> StoredModel:
    """Open a mindseq model, run or export folder, or a Hugging Face folder or name."""
    path = Path(os.path.expanduser(location))
    if isinstance(location, str) and is_hub_name(location, Path.cwd()):
        return open_hub_model(location)
    if (path / CONFIG_FILE).is_file() and not (path / MODEL_INDEX).is_file():
        return open_folder(path, str(path))
    if path.suffix == ".ckpt" and path.is_file():
        raise UserError(
            f"{path} is a ModelZoo checkpoint, which needs its config and vocabulary. Import it "
            f"first: mindseq import {path} --modelzoo-config F --vocab F --output D"
        )
    return open_model(path)
