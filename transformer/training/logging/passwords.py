"""Hide the passwords in a config before a report or a logger shows that config to other people."""

from __future__ import annotations

import json
import re
from typing import Any

from transformer.config.schema import Config


def without_passwords(text: str) -> str:
    """Replace the user name and the password of each URL in `text` with asterisks."""
    return re.sub(r"(://)[^/\s@\"]+@", r"\1***@", text)


def config_without_passwords(config: Config) -> Any:
    """Return `config` as nested dicts, with the passwords in its URLs hidden."""
    return json.loads(without_passwords(config.model_dump_json()))
