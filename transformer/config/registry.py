"""The registry of parts: the optimizers, callbacks and so on that a config chooses by `name`.

It holds the built-in parts and those that users register. This module does not import MindSpore.
"""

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
    """The base class for the options of a part. Its fields are the keys written next to `name`."""

    kind: ClassVar[str]
    name: str


class Entry(NamedTuple):
    """A registered part, such as Adam: its options class, and the class that implements it."""

    options: type[PartConfig]
    # This is a class, or a "module:class" string so that checking a config need not import it.
    builder: Any


class Kind(NamedTuple):
    """One kind of part, such as "optimizer": its shared options, default part and parts by name."""

    base: type[PartConfig]
    default: str | None
    entries: dict[str, Entry]


KINDS: dict[str, Kind] = {}
# Users can register parts of these kinds.
_EXTENSIBLE_KINDS = ("callback", "logger", "optimizer", "schedule", "tokenizer")


def kind(name: str, default: str | None = None) -> Callable[[Class], Class]:
    """Return a class decorator that declares the base options of a new kind of part."""

    def decorate(base: Any) -> Any:
        base.kind = name
        KINDS[name] = Kind(base, default, {})
        return base

    return decorate


def built_by(builder: str, *aliases: str) -> Callable[[Class], Class]:
    """Return a class decorator that registers the options of a built-in part.

    `builder` is the "module:class" that implements the part, relative to `transformer`. The part is
    registered under the default of its `name` field, and under each of `aliases`.
    """

    def decorate(options: Any) -> Any:
        for name in (options.model_fields["name"].default, *aliases):
            KINDS[options.kind].entries[name] = Entry(options, f"transformer.{builder}")
        return options

    return decorate


def register(kind: str, name: str) -> Callable[[Class], Class]:
    """Return a class decorator that lets a config choose the class by `name`.

    `kind` is "callback", "logger", "optimizer", "schedule" or "tokenizer". If the class has a
    nested class `Options`, the fields of `Options` become its config keys.
    """
    if not isinstance(kind, str) or kind not in _EXTENSIBLE_KINDS:
        raise UserError(
            f"a part cannot be of the kind {kind!r}. Use one of: {', '.join(_EXTENSIBLE_KINDS)}."
        )
    if not isinstance(name, str) or not name.strip():
        raise UserError(f"the name of a {kind} should be a string that is not blank, not {name!r}.")

    def decorate(part: Any) -> Any:
        if not callable(part) or not hasattr(part, "__qualname__"):
            raise UserError(f"register({kind!r}, {name!r}) should decorate a class, not {part!r}.")
        base, _, entries = KINDS[kind]
        if name in entries and _builder_name(entries[name].builder) != _builder_name(part):
            raise UserError(f"a {kind} called {name!r} is already registered. Choose another name.")
        options = getattr(part, "Options", None)
        if options is not None and not (
            isinstance(options, type) and issubclass(options, BaseModel)
        ):
            raise UserError(
                f"{part.__qualname__}.Options should be a subclass of transformer.Options."
            )
        bases: Any
        if options is None:
            bases = (base,)
        elif issubclass(options, base):
            bases = (options,)
        else:
            bases = (options, base)
        if kind == "tokenizer":
            part.kind = name  # A saved model records its tokenizer under this name.
        entries[name] = Entry(create_model(name, __base__=bases, name=(str, name)), part)
        return part

    return decorate


def find(kind: str, name: Any) -> Entry:
    """Return the part called `name`, and load it from an entry point if necessary.

    Raise a ValueError that lists the valid names if there is no such part.
    """
    entries = KINDS[kind].entries
    if isinstance(name, str) and name in entries:
        return entries[name]
    entry_points = _entry_points(f"mindseq.{kind}s") if kind in _EXTENSIBLE_KINDS else []
    installed = {entry_point.name: entry_point for entry_point in entry_points}
    if isinstance(name, str) and name in installed:
        try:
            register(kind, name)(installed[name].load())
        except Exception as error:
            raise ValueError(
                f"is {name}, but loading its entry point failed with {error!r}"
            ) from error
        return entries[name]
    names = [*entries, *(other for other in installed if other not in entries)]
    close_matches = difflib.get_close_matches(str(name), names, n=1)
    hint = f" (did you mean {close_matches[0]!r}?)" if close_matches else ""
    raise ValueError(f"should be one of {', '.join(map(repr, names))}, not {name!r}{hint}")


def builder_of(options: PartConfig) -> Any:
    """Return the class that implements the part that `options` configures."""
    return load_builder(find(options.kind, options.name))


def load_builder(entry: Entry) -> Any:
    """Return the class that implements `entry`, and import its module if necessary."""
    if not isinstance(entry.builder, str):
        return entry.builder
    module, name = entry.builder.split(":")
    return getattr(importlib.import_module(module), name)


def one_of(base: type[PartConfig]) -> Any:
    """Return the type of a field that holds one part of the kind `base`, such as an optimizer."""
    hint: Any = SerializeAsAny
    return Annotated[hint[base], BeforeValidator(lambda values: _validate_part(base, values))]


def several_of(base: type[PartConfig]) -> Any:
    """Return the type annotation for a field that maps labels to parts of the kind `base`."""
    return Annotated[dict[str, one_of(base)], BeforeValidator(by_label)]  # type: ignore[misc]


def by_label(parts: Any) -> Any:
    """Return a list or a map of parts as a map from labels to parts, without the null ones.

    A label is the key under which a part, such as a callback, is listed. A part that has no `name`
    gets its label as its name. If `parts` is neither a list nor a map, it is returned unchanged, so
    that validation reports the mistake.
    """
    if isinstance(parts, list):
        parts = _label_parts(parts)
    if not isinstance(parts, dict):
        return parts
    return {
        label: {"name": label, **part} if isinstance(part, dict) else part
        for label, part in parts.items()
        if part is not None
    }


def _label_parts(parts: list[Any]) -> dict[str, Any]:
    """Return the parts by label. A part's label is its `label`, its `name` or its position."""
    labelled: dict[str, Any] = {}
    for position, item in enumerate(parts, start=1):
        part = {"name": item} if isinstance(item, str) else item
        options = dict(part) if isinstance(part, dict) else {}
        explicit_label = options.pop("label", None)
        label = str(explicit_label or options.get("name") or position)
        if explicit_label and label in labelled:
            raise ValueError(f"has the label {label!r} twice")
        labelled[f"{label}_{position}" if label in labelled else label] = options or part
    return labelled


def options_for(base: type[PartConfig], values: dict[str, Any]) -> type[PartConfig]:
    """Return the options class of the part that `values` names, or of the default part."""
    name = base.resolve_aliases(values).get("name") or KINDS[base.kind].default
    try:
        return find(base.kind, name).options
    except ValueError as error:
        # `error_messages.py` puts the key of the part directly before this text.
        raise ValueError(f".name {error}") from None


def _validate_part(base: type[PartConfig], values: Any) -> Any:
    """Return the options of the part that `values` describes. A string is the name of a part."""
    values = {"name": values} if isinstance(values, str) else values
    if not isinstance(values, dict):
        return values
    options = options_for(base, values)
    return options.model_validate(
        {**base.resolve_aliases(values), "name": options.model_fields["name"].default}
    )


def _builder_name(builder: Any) -> str:
    return builder if isinstance(builder, str) else builder.__qualname__


def _entry_points(group: str) -> list[Any]:
    entry_points: Any = importlib.metadata.entry_points()
    if hasattr(entry_points, "select"):
        return list(entry_points.select(group=group))
    return list(entry_points.get(group, ()))  # Python 3.9 returns a dict.
