"""Interprets the small part of the pickle language in which PyTorch writes a state dict.

Python's unpickler calls whatever a file names, and even a restricted one allocates as much memory
as a file asks for. This interpreter imports and calls nothing. Each instruction makes at most one
plain value, so the size of the file bounds the time and the memory.
"""

from __future__ import annotations

import pickletools
from typing import IO, Any, NamedTuple

# This maps PyTorch's storage classes to the names that safetensors gives to their types.
_STORAGE_TYPES = {
    "torch.DoubleStorage": "F64",
    "torch.FloatStorage": "F32",
    "torch.HalfStorage": "F16",
    "torch.BFloat16Storage": "BF16",
    "torch.LongStorage": "I64",
    "torch.IntStorage": "I32",
    "torch.ShortStorage": "I16",
    "torch.CharStorage": "I8",
    "torch.ByteStorage": "U8",
    "torch.BoolStorage": "BOOL",
}
_ORDERED_DICT = "collections.OrderedDict"
_TENSOR_BUILDERS = ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2")
_PARAMETER_BUILDER = "torch._utils._rebuild_parameter"
_ALLOWED_NAMES = {*_STORAGE_TYPES, _ORDERED_DICT, *_TENSOR_BUILDERS, _PARAMETER_BUILDER}

_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "NONE"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINSTRING", "SHORT_BINSTRING"),
}
_TUPLE_SIZES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_MAX_AXES = 8
_MAX_NAME_LENGTH = 1000


class ForbiddenName(Exception):
    """A pickle names a function or a class that a state dict does not need."""


class Storage(NamedTuple):
    """A flat array that the file holds outside of the pickle."""

    key: str
    dtype: str
    size: int  # This counts elements.


class TensorView(NamedTuple):
    """The place of a tensor in a storage. The offset and the strides count elements."""

    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def span(self) -> int:
        """The number of elements from the tensor's first element up to its last."""
        if 0 in self.shape:
            return 0
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))


class _Name(NamedTuple):
    """An allowed function or class. It stays a name, and is never imported."""

    text: str


class PickleInterpreter:
    """Reads the pickles in a stream, one after another.

    Attributes:
        storages: Each storage that the pickles have referred to, by its key.
    """

    def __init__(self, stream: IO[bytes]) -> None:
        self.storages: dict[str, Storage] = {}
        self._stream = stream
        self._stack: list[Any] = []
        self._outer_stacks: list[list[Any]] = []  # Each MARK instruction starts a new stack.
        self._memo: dict[int, Any] = {}

    def load(self) -> Any:
        """Return the next pickle's value. Raise ForbiddenName, or ValueError if it is damaged."""
        self._stack, self._outer_stacks, self._memo = [], [], {}
        try:
            for opcode, argument, _ in pickletools.genops(self._stream):
                self._execute(opcode.name, argument)
            (value,) = self._stack
        except (LookupError, TypeError, AttributeError, OverflowError) as error:
            raise ValueError("its pickle has an instruction with the wrong operands") from error
        return value

    def _execute(self, instruction: str, argument: Any) -> None:
        if instruction == "MARK":
            self._outer_stacks.append(self._stack)
            self._stack = []
        elif instruction in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            self._memo[len(self._memo) if argument is None else argument] = self._stack[-1]
        elif instruction in ("APPEND", "APPENDS"):
            items = self._pop(1) if instruction == "APPEND" else self._pop_to_mark()
            self._stack[-1].extend(items)
        elif instruction in ("SETITEM", "SETITEMS"):
            items = self._pop(2) if instruction == "SETITEM" else self._pop_to_mark()
            self._stack[-1].update(zip(map(_text, items[::2]), items[1::2]))
        elif instruction == "BUILD":  # This would set the versions of the modules on a state dict.
            self._pop(1)
        elif instruction not in ("PROTO", "FRAME", "STOP"):
            value = self._make_value(instruction, argument)
            self._stack.append(value)

    def _make_value(self, instruction: str, argument: Any) -> Any:
        if instruction in _LITERALS:
            return argument
        if instruction in ("NEWTRUE", "NEWFALSE"):
            return instruction == "NEWTRUE"
        if instruction in ("EMPTY_LIST", "EMPTY_DICT"):
            return [] if instruction == "EMPTY_LIST" else {}
        if instruction in _TUPLE_SIZES:
            return tuple(self._pop(_TUPLE_SIZES[instruction]))
        if instruction == "TUPLE":
            return tuple(self._pop_to_mark())
        if instruction in ("BINGET", "LONG_BINGET"):
            return self._memo[argument]
        if instruction in ("GLOBAL", "INST"):
            return _allowed_name(argument.replace(" ", "."))
        if instruction == "STACK_GLOBAL":
            return _allowed_name(".".join(map(_text, self._pop(2))))
        if instruction == "BINPERSID":
            return self._find_storage(*self._pop(1))
        if instruction == "REDUCE":
            return _build(*self._pop(2))
        raise ValueError(f"its pickle has the instruction {instruction}, which tensors do not need")

    def _pop(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _pop_to_mark(self) -> list[Any]:
        items, self._stack = self._stack, self._outer_stacks.pop()
        return items

    def _find_storage(self, reference: Any) -> Storage:
        kind, storage_class, key, _device, size = reference[:5]
        # The older form has a sixth item, which only PyTorch before 0.4 used.
        if kind != "storage" or reference[5:7] not in ((), (None,)):
            raise ValueError("its pickle refers to something that is not a whole storage")
        storage = Storage(_text(key), _STORAGE_TYPES[storage_class.text], _count(size))
        if self.storages.setdefault(key, storage) != storage:
            raise ValueError("its pickle describes one storage in two ways")
        return storage


def _allowed_name(text: str) -> _Name:
    if text not in _ALLOWED_NAMES:
        raise ForbiddenName(text[:_MAX_NAME_LENGTH])
    return _Name(text)


def _build(function: Any, arguments: Any) -> Any:
    """Return what stands for the result of calling an allowed function."""
    if function.text == _ORDERED_DICT and arguments in ((), ([],)):
        return {}
    if function.text == _PARAMETER_BUILDER:
        return arguments[0]
    if function.text not in _TENSOR_BUILDERS:
        raise ValueError(f"its pickle calls {function.text} in a way that tensors do not need")
    storage, offset, shape, strides = arguments[:4]
    if not isinstance(storage, Storage) or not len(shape) == len(strides) <= _MAX_AXES:
        raise ValueError("its pickle describes a tensor wrongly")
    if any(arguments[6:7]):  # This holds flags, such as that the values are to be negated.
        raise ValueError("its pickle has a tensor with special flags")
    view = TensorView(
        storage, _count(offset), tuple(map(_count, shape)), tuple(map(_count, strides))
    )
    if view.offset + view.span > storage.size:
        raise ValueError("a tensor lies outside of its storage")
    return view


def _text(value: Any) -> str:
    if not isinstance(value, str) or len(value) > _MAX_NAME_LENGTH:
        raise ValueError("its pickle has a name that is not a short text")
    return value


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**48:
        raise ValueError("its pickle has an impossible size")
    return value
