"""The parts that a config chooses by `name`: ours, and a user's own. No MindSpore."""

from __future__ import annotations

import difflib
import importlib
import importlib.metadata
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

from pydantic import BaseModel, BeforeValidator, SerializeAsAny, create_model

from transformer.config.fields import Section
from transformer.utils.errors import UserError

Class = TypeVar("Class", bound=type)


class PartConfig(Section):
    """The options of one part. Its fields are the keys beside `name`."""

    kind: ClassVar[str]
    name: str


class Entry(NamedTuple):
    options: type[PartConfig]
    builder: Any  # a class, or "module:class" so that a config is checked without importing it


class Kind(NamedTuple):
    base: type[PartConfig]
    default: str | None
    entries: dict[str, Entry]


KINDS: dict[str, Kind] = {}
_OPEN_KINDS = ("callback", "logger", "optimizer", "schedule", "tokenizer")  # to a user's own parts


def kind(name: str, default: str | None = None) -> Callable[[Class], Class]:
    """Marks the options that all parts of a kind have."""

    def mark(base: Any) -> Any:
        base.kind, KINDS[name] = name, Kind(base, default, {})
        return base

    return mark


def built_by(builder: str, *other_names: str) -> Callable[[Class], Class]:
    """Enters one of our parts, under the default of its `name` and under `other_names`."""

    def enter(options: Any) -> Any:
        for name in (options.model_fields["name"].default, *other_names):
            KINDS[options.kind].entries[name] = Entry(options, f"transformer.{builder}")
        return options

    return enter


def register(kind: str, name: str) -> Callable[[Class], Class]:
    """Let configs choose the decorated class by `name`. Its nested `Options` are its keys."""
    if not isinstance(kind, str) or kind not in _OPEN_KINDS:
        raise UserError(f"a part cannot be of the kind {kind!r}, only {', '.join(_OPEN_KINDS)}.")
    if not isinstance(name, str) or not name.strip():
        raise UserError(f"the name of a {kind} should be a string with some text, not {name!r}.")

    def enter(part: Any) -> Any:
        if not callable(part) or not hasattr(part, "__qualname__"):
            raise UserError(f"register({kind!r}, {name!r}) should decorate a class, not {part!r}.")
        base, _, entries = KINDS[kind]
        if name in entries and _origin(entries[name].builder) != _origin(part):
            raise UserError(f"there is a {kind} called {name!r} already. Choose another name.")
        own = getattr(part, "Options", None)
        if own is not None and not (isinstance(own, type) and issubclass(own, BaseModel)):
            raise UserError(
                f"{part.__qualname__}.Options should be a subclass of transformer.Options."
            )
        bases: Any = (base,) if own is None else (own,) if issubclass(own, base) else (own, base)
        if kind == "tokenizer":
            part.kind = name  # under which a model stores it
        entries[name] = Entry(create_model(name, __base__=bases, name=(str, name)), part)
        return part

    return enter


def find(kind: str, name: Any) -> Entry:
    """Raises ValueError, with the names that there are."""
    entries = KINDS[kind].entries
    if isinstance(name, str) and name in entries:
        return entries[name]
    points = _entry_points(f"mindseq.{kind}s") if kind in _OPEN_KINDS else []
    offered = {point.name: point for point in points}
    if isinstance(name, str) and name in offered:
        try:
            register(kind, name)(offered[name].load())
        except Exception as error:
            raise ValueError(f"is {name}, whose entry point fails with {error!r}") from error
        return entries[name]
    names = [*entries, *(one for one in offered if one not in entries)]
    close = difflib.get_close_matches(str(name), names, n=1)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    raise ValueError(f"should be one of {', '.join(map(repr, names))}, not {name!r}{hint}")


def builder_of(options: PartConfig) -> Any:
    return load_builder(find(options.kind, options.name))


def load_builder(entry: Entry) -> Any:
    if not isinstance(entry.builder, str):
        return entry.builder
    module, name = entry.builder.split(":")
    return getattr(importlib.import_module(module), name)


def one_of(base: type[PartConfig]) -> Any:
    """The type of a field that holds one part."""
    hint: Any = SerializeAsAny
    return Annotated[hint[base], BeforeValidator(lambda given: _choose(base, given))]


def several_of(base: type[PartConfig]) -> Any:
    """The type of a field that holds parts by label. A part with no `name` is named by that."""
    return Annotated[dict[str, one_of(base)], BeforeValidator(by_label)]  # type: ignore[misc]


def by_label(given: Any) -> Any:
    """A list of parts, or of their names, as a map."""
    if isinstance(given, list):
        parts, given = [{"name": one} if isinstance(one, str) else one for one in given], {}
        for at, part in enumerate(parts, start=1):
            own = dict(part) if isinstance(part, dict) else {}
            stated = own.pop("label", None)
            label = str(stated or own.get("name") or at)
            if stated and label in given:
                raise ValueError(f"has the label {label!r} twice")
            given[f"{label}_{at}" if label in given else label] = own or part
    if not isinstance(given, dict):
        return given
    return {
        label: {"name": label, **part} if isinstance(part, dict) else part
        for label, part in given.items()
        if part is not None
    }


def options_for(base: type[PartConfig], given: dict[str, Any]) -> type[PartConfig]:
    name = base.respelt(given).get("name") or KINDS[base.kind].default
    try:
        return find(base.kind, name).options
    except ValueError as error:
        raise ValueError(f".name {error}") from None


def _choose(base: type[PartConfig], given: Any) -> Any:
    given = {"name": given} if isinstance(given, str) else given
    if not isinstance(given, dict):
        return given
    options = options_for(base, given)
    return options.model_validate(
        {**base.respelt(given), "name": options.model_fields["name"].default}
    )


def _origin(builder: Any) -> str:
    return builder if isinstance(builder, str) else builder.__qualname__


def _entry_points(group: str) -> list[Any]:
    found: Any = importlib.metadata.entry_points()
    return list(found.select(group=group) if hasattr(found, "select") else found.get(group, ()))
