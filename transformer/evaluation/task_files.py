"""Read the JSON Lines files of in-context tasks, in LLM Foundry's format.

This module does not import MindSpore.
"""

from __future__ import annotations

import json
import re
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
    """The base class for one line of a task file."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    category: Text = ""


class Continuation(Record):
    """A record of a `language_modeling` task: a context and the text that follows it."""

    context: Text
    continuation: Answer


class _Choice(Record):
    """A record with several options. `gold` is the index of the correct option."""

    gold: Integer

    @model_validator(mode="after")
    def _gold_is_an_option(self) -> _Choice:
        options = getattr(self, "choices", None) or getattr(self, "context_options", ())
        if self.gold >= len(options):
            raise ValueError(
                f"has gold {self.gold}, but the indices of its options are 0 to {len(options) - 1}"
            )
        return self


class MultipleChoiceQuestion(_Choice):
    """A record of a `multiple_choice` task: one query and several possible answers."""

    query: Text
    choices: Annotated[list[Answer], Field(min_length=2)]


class SchemaQuestion(_Choice):
    """A record of a `schema` task: several possible contexts and one continuation."""

    context_options: Annotated[list[Text], Field(min_length=2)]
    continuation: Answer


class OpenQuestion(Record):
    """A record of a `question_answering` task. `aliases` are other correct answers."""

    context: Text
    answer: Answer
    aliases: list[Text] = Field(default=[])
    chain_of_thought: Text = ""


class CodeProblem(Record):
    """A record of a `code_evaluation` task: the start of a function, and the tests of it."""

    task_id: Text = ""
    prompt: Annotated[str, StringConstraints(min_length=1)]
    entry_point: Answer
    canonical_solution: str = ""
    test: str = ""
    test_inputs: list[str] = Field(default=[])
    test_outputs: list[str] = Field(default=[])
    language: Annotated[Text, StringConstraints(to_lower=True)] = "python"

    @property
    def has_check(self) -> bool:
        """Whether `test` defines the function `check`, which takes the function to test."""
        return bool(re.search(r"^def check\(", self.test, re.MULTILINE))

    @model_validator(mode="after")
    def _has_tests(self) -> CodeProblem:
        has_cases = len(self.test_inputs) == len(self.test_outputs) > 0
        if self.language == "python" and not (self.has_check or has_cases):
            raise ValueError(
                "needs a test that defines check(candidate), or the same number of test_inputs "
                "and test_outputs"
            )
        return self


def read_records(
    files: Sequence[Path], record_class: type[Record], needs_category: bool
) -> list[Any]:
    """Read the records of all files. Raise a UserError that names the first invalid line."""
    records = []
    for file in files:
        for line_number, line in enumerate(iter_lines(file), start=1):
            if line.strip():
                records.append(_parse_record(line, record_class, f"{file}, line {line_number}"))
                if needs_category and not records[-1].category:
                    raise UserError(
                        f"{file}, line {line_number} has no category, but has_categories is set."
                    )
    if not records:
        raise UserError(f"{files[0]} contains no examples. Add one JSON object per line.")
    return records


def _parse_record(line: str, record_class: type[Record], location: str) -> Record:
    try:
        content = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{location} is not JSON ({error}).") from None
    if not isinstance(content, dict):
        raise UserError(
            f"{location} should be one object in braces, with the fields of an example."
        )
    try:
        return record_class.model_validate(
            {key: value for key, value in content.items() if value is not None}
        )
    except ValidationError as error:
        first_error = error.errors()[0]
        key = ".".join(map(str, first_error["loc"]))
        if first_error["type"] == "missing":
            required_keys = [
                name for name, field in record_class.model_fields.items() if field.is_required()
            ]
            raise UserError(
                f"{location} has no {key}. This kind of task needs {', '.join(required_keys)}."
            ) from None
        subject = f"{location}: {key}" if key else location
        raise UserError(f"{subject} {complaint(first_error)}.") from None
