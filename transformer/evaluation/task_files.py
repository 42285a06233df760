"""LLM Foundry's JSON Lines files of in-context tasks. No MindSpore."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    model_validator,
)

from transformer.config.error_messages import complaint
from transformer.config.fields import Integer
from transformer.utils.errors import UserError
from transformer.utils.text_files import iter_lines

Text = Annotated[str, StringConstraints(strip_whitespace=True)]
Answer = Annotated[Text, StringConstraints(min_length=1)]


class Record(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    category: Text = ""


class Continuation(Record):
    context: Text
    continuation: Answer


class _Choice(Record):
    gold: Integer

    @model_validator(mode="after")
    def _gold_is_an_option(self) -> _Choice:
        options = getattr(self, "choices", None) or getattr(self, "context_options", ())
        if self.gold >= len(options):
            raise ValueError(f"has gold {self.gold}, but its options are 0 to {len(options) - 1}")
        return self


class MultipleChoiceQuestion(_Choice):
    query: Text
    choices: Annotated[list[Answer], Field(min_length=2)]


class SchemaQuestion(_Choice):
    context_options: Annotated[list[Text], Field(min_length=2)]
    continuation: Answer


class OpenQuestion(Record):
    context: Text
    answer: Answer
    aliases: list[Text] = Field(default=[])
    chain_of_thought: Text = ""


def read_records(files: Sequence[Path], kind: type[Record], needs_category: bool) -> list[Any]:
    records = []
    for file in files:
        for number, line in enumerate(iter_lines(file), start=1):
            if line.strip():
                records.append(_parse(line, kind, f"{file}, line {number}"))
                if needs_category and not records[-1].category:
                    raise UserError(
                        f"{file}, line {number} has no category, but has_categories is set."
                    )
    if not records:
        raise UserError(f"{files[0]} holds no example.")
    return records


def _parse(line: str, kind: type[Record], place: str) -> Record:
    try:
        content = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{place} is not JSON ({error}).") from None
    if not isinstance(content, dict):
        raise UserError(f"{place} should be one object, in braces.")
    try:
        return kind.model_validate(
            {key: value for key, value in content.items() if value is not None}
        )
    except ValidationError as error:
        finding = error.errors()[0]
        key = ".".join(map(str, finding["loc"]))
        if finding["type"] == "missing":
            needed = [name for name, field in kind.model_fields.items() if field.is_required()]
            raise UserError(
                f"{place} has no {key}. This kind of task needs {', '.join(needed)}."
            ) from None
        raise UserError(f"{place}{key and ': '}{key} {complaint(finding)}.") from None
