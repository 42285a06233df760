"""YAML as people write it: `1e-4` is a number, `no` is a word, and a repeated key is an error."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import yaml

from transformer.config.punctuation import find_lookalikes, first_lookalike, in_ascii
from transformer.utils.errors import UserError
from transformer.utils.text_files import read_text

MAX_CHARACTERS = 256_000
MAX_DEPTH = 20  # the schema is five levels deep
MAX_VALUES = 50_000  # with every alias spelt out
_MOST_SHOWN = 5  # lines with suspect punctuation

_TAG = "tag:yaml.org,2002:"
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
}


class _OverLimit(Exception):
    pass


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._measures: dict[int, tuple[int, int]] = {}  # values and levels of each whole node

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Measure each node as if its aliases were copies, before anything copies them."""
        mark, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)
        self._depth += 1
        node: Any = super().compose_node(parent, index) if self._depth <= MAX_DEPTH else None
        self._depth -= 1
        if node is not None and not is_alias:
            inner = [] if isinstance(node, yaml.ScalarNode) else node.value
            if isinstance(node, yaml.MappingNode):
                inner = [one for pair in inner for one in pair]
            measures = [self._measures[id(one)] for one in inner]
            self._measures[id(node)] = (
                1 + sum(values for values, _ in measures),
                1 + max((levels for _, levels in measures), default=0),
            )
        # An alias to a node that is not yet whole lies inside that node, so it is endless.
        values, levels = self._measures.get(id(node), (0, MAX_DEPTH + 1))
        if self._depth + levels > MAX_DEPTH:
            raise _OverLimit(f"line {mark.line + 1}: nested more than {MAX_DEPTH} deep")
        if values > MAX_VALUES:
            raise _OverLimit(f"line {mark.line + 1}: more than {MAX_VALUES:,} values")
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key {key.value!r} is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}


class _Dumper(yaml.SafeDumper):
    """Quotes the strings that either our loader or a stock one would take for something else."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        is_suspect = not data.isascii() and first_lookalike(data)
        return self.represent_scalar(_TAG + "str", data, style='"' if is_suspect else None)


_Dumper.add_representer(str, _Dumper.represent_str)


for _kind, _pattern in _SCALARS.items():
    for _side in (_Loader, _Dumper):
        _side.add_implicit_resolver(_TAG + _kind, re.compile(rf"(?:{_pattern})\Z"), None)


def read_yaml(path: Path, doubts: list[str] | None = None) -> list[Any]:
    """Each document of the file. `doubts` gains a message for each suspect punctuation mark."""
    text = read_text(path, MAX_CHARACTERS)
    lookalikes = find_lookalikes(text)
    messages = [found.describe(f"{path}, line {found.line}") for found in lookalikes[:_MOST_SHOWN]]
    try:
        documents = _parse_documents(text, str(path))
    except UserError as error:
        # The parser notices such a mark only lines later, and then blames something else.
        is_explained = lookalikes and _is_valid(in_ascii(text, lookalikes))
        raise UserError("\n".join(messages if is_explained else [*messages, str(error)])) from error
    if doubts is not None:
        doubts += messages
    return documents


def parse_yaml(text: str, origin: str) -> Any:
    return next(iter(_parse_documents(text, origin)), None)


def _is_valid(text: str) -> bool:
    try:
        _parse_documents(text, "")
    except UserError:
        return False
    return True


def _parse_documents(text: str, origin: str) -> list[Any]:
    try:
        return list(yaml.load_all(text, _Loader))
    except _OverLimit as error:
        raise UserError(
            f"{origin}, {error}, which is the limit. Aliases count as what they stand for."
        ) from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        context = f" ({error.context})" if error.context else ""
        raise UserError(
            f"{origin}{line}: not valid YAML: {error.problem}{context}. Check the brackets and "
            "quotes there, and indent with spaces."
        ) from error
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, OverflowError) as error:
        raise UserError(f"{origin}: not valid YAML: {' '.join(str(error).split())}") from error


def dump_yaml(content: Any) -> str:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
