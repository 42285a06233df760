"""Read and write YAML with safer rules than PyYAML's defaults.

`1e-4` is a number, `no` is a string, and a repeated key is an error.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import yaml

from transformer.config.punctuation import find_lookalikes, first_lookalike, in_ascii
from transformer.utils.errors import UserError
from transformer.utils.text_files import read_text

MAX_CHARACTERS = 256_000
MAX_DEPTH = 20  # The schema itself is five levels deep.
MAX_VALUES = 50_000  # An alias counts as all the values that it refers to.
_MAX_LINES_SHOWN = 5  # At most this many lines with lookalike punctuation are reported.

_TAG = "tag:yaml.org,2002:"
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
}


class _OverLimit(Exception):
    """A YAML document is nested too deeply or has too many values."""


class _Loader(yaml.SafeLoader):
    """A YAML loader that refuses repeated keys, and limits the size and depth of a document."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        # This maps the id of each finished node to its number of values and its number of levels.
        self._sizes: dict[int, tuple[int, int]] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Check the size that a node has with its aliases expanded, without expanding them."""
        mark = self.peek_event().start_mark
        is_alias = self.check_event(yaml.AliasEvent)
        self._depth += 1
        node: Any = super().compose_node(parent, index) if self._depth <= MAX_DEPTH else None
        self._depth -= 1
        if node is not None and not is_alias:
            children = [] if isinstance(node, yaml.ScalarNode) else node.value
            if isinstance(node, yaml.MappingNode):
                children = [child for pair in children for child in pair]
            child_sizes = [self._sizes[id(child)] for child in children]
            self._sizes[id(node)] = (
                1 + sum(values for values, _ in child_sizes),
                1 + max((levels for _, levels in child_sizes), default=0),
            )
        # An alias of an unfinished node is inside that node, so the nesting would never end.
        values, levels = self._sizes.get(id(node), (0, MAX_DEPTH + 1))
        if self._depth + levels > MAX_DEPTH:
            raise _OverLimit(
                f"line {mark.line + 1}: the YAML is nested more than {MAX_DEPTH} levels deep"
            )
        if values > MAX_VALUES:
            raise _OverLimit(f"line {mark.line + 1}: the YAML has more than {MAX_VALUES:,} values")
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
    """A YAML dumper that quotes each string that our loader or PyYAML's could misread."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        has_lookalike = not data.isascii() and first_lookalike(data)
        return self.represent_scalar(_TAG + "str", data, style='"' if has_lookalike else None)


_Dumper.add_representer(str, _Dumper.represent_str)


for _kind, _pattern in _SCALARS.items():
    for _yaml_class in (_Loader, _Dumper):
        _yaml_class.add_implicit_resolver(_TAG + _kind, re.compile(rf"(?:{_pattern})\Z"), None)


def read_yaml(path: Path, warnings: list[str] | None = None) -> list[Any]:
    """Return the YAML documents in the file at `path`.

    A message is appended to `warnings` for each line that has non-ASCII punctuation, such as a
    full-width colon, where YAML expects ASCII.
    """
    text = read_text(path, MAX_CHARACTERS)
    lookalikes = find_lookalikes(text)
    messages = [
        lookalike.describe(f"{path}, line {lookalike.line}")
        for lookalike in lookalikes[:_MAX_LINES_SHOWN]
    ]
    try:
        documents = _parse_documents(text, str(path))
    except UserError as error:
        # The parser often fails some lines after a lookalike, with a misleading message. That
        # message is left out if ASCII punctuation makes the file valid.
        is_explained = lookalikes and _is_valid(in_ascii(text, lookalikes))
        raise UserError("\n".join(messages if is_explained else [*messages, str(error)])) from error
    if warnings is not None:
        warnings += messages
    return documents


def parse_yaml(text: str, origin: str) -> Any:
    """Return the first YAML document in `text`. An error message starts with `origin`."""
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
            f"{origin}, {error}, which is the limit. An alias counts as all the values that it "
            "refers to. Simplify the YAML."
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
