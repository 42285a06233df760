"""Check and fill in an instruction, such as `Translate into {target_language}: {source}`."""

from __future__ import annotations

import re
from collections.abc import Mapping

FIELDS = ("source", "source_language", "target_language")
_FIELD = re.compile(r"\{(\w+)\}")  # All other braces are ordinary text.


def check_instruction(instruction: str) -> str:
    """Return `instruction`, or raise a ValueError if its fields are wrong. It may be empty."""
    fields = _FIELD.findall(instruction)
    if instruction and (fields.count("source") != 1 or not set(fields) <= set(FIELDS)):
        raise ValueError(
            "should contain {source} once, and no other fields than {source_language} and "
            "{target_language}"
        )
    return instruction


def fill_instruction(instruction: str, values: Mapping[str, str]) -> str:
    """Replace the fields in one pass, so that braces in a value stay as they are."""
    return _FIELD.sub(lambda match: values[match[1]], instruction)
