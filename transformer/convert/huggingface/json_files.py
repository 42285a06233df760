"""Reads the JSON files of a Hugging Face folder."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from transformer.utils.errors import UserError

CONFIG_FILE = "config.json"
GENERATION_CONFIG_FILE = "generation_config.json"
# In an exported config.json, this key holds the settings that transformers has no key for.
MINDSEQ_KEY = "mindseq"

Settings = dict[str, Any]


def read_json(path: Path, required: bool = True) -> Settings:
    """Return the JSON object in a file. A missing file that is not required gives an empty dict."""
    if not required and not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it holds no JSON object")
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is missing or damaged ({error}). Download it again.") from error
    return content
