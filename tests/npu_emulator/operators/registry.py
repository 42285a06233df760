"""The tables of operators, and the two functions that declare an operator.

    aclnn("Ceil", "TO", np.ceil, accepts("f16 bf16 f32 f64"), ai_core("f16 bf16 f32"), broadcasts)
    aclop("AssignAdd", np.add, accepts(ALL), same_dtype(), same_shape(), in_place=(0,))

The signature of an aclnn operator has one letter for each argument of its `GetWorkspaceSize`:

    T  tensor          L  list of tensors    S  scalar    A  array of integers or booleans
    O  output, or list of outputs            M  tensor that is both an input and an output
    i  int64    t  C int, such as a dtype    c  int8    b  bool    d  double    f  float    s  text

The inputs are the arguments other than O, and the outputs are the arguments O and M.

The function takes the inputs, with float16 and bfloat16 tensors as float32 arrays and with scalars
as Python numbers. A legacy operator also takes its attributes by keyword. The function must not
change an input. It returns one output or a tuple of them, with None for an output that it does not
write. The caller converts each result to the dtype of its tensor.

A rule takes a `Call`. It raises ValueError if CANN refuses the call, and returns "ai_cpu" if CANN
sends the call to the AI CPU. `rules.py` has the common rules.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Optional

import numpy as np

CHIPS = ("910a", "a2", "a3", "310p")
Placement = Literal["ai_core", "ai_cpu"]


class TensorInfo(NamedTuple):
    """The dtype of a tensor, such as "float32" or "bfloat16", and its shape."""

    dtype: str
    shape: tuple[int, ...]


class Call(NamedTuple):
    """One launch of an operator, with a `TensorInfo` in place of each tensor."""

    chip: str
    inputs: list[Any]
    outputs: list[Any]
    attributes: dict[str, Any]


Rule = Callable[[Call], Optional[Placement]]


@dataclass(frozen=True)
class Operator:
    """The arithmetic of one CANN operator, and the rules that its calls must follow."""

    name: str
    function: Callable[..., Any]
    rules: tuple[Rule, ...] = ()
    signature: str = ""  # Only aclnn operators have one.
    in_place: tuple[int, ...] = ()  # The inputs that a legacy operator's first outputs must be.
    is_compiled_online: bool = False  # CANN has no prebuilt kernel of this legacy operator.
    # This takes a call and its input values, and returns the values as the chip's kernel gets them.
    round_inputs: Callable[[Call, list[Any]], list[Any]] | None = None

    def check(self, chip, inputs, outputs, attributes=None) -> Placement:
        """Return where the call runs on `chip`, or raise ValueError if CANN refuses it."""
        if chip not in CHIPS:
            raise ValueError(f"The chip must be one of {', '.join(CHIPS)}, but it is {chip!r}.")
        call = Call(chip, list(inputs), list(outputs), attributes or {})
        try:
            placements = [rule(call) for rule in self.rules]
        except ValueError as error:
            raise ValueError(f"{self.name} refuses this call on the {chip}. {error}") from None
        return "ai_cpu" if "ai_cpu" in placements else "ai_core"

    def compute(self, *values, **attributes):
        """Return the outputs for these inputs, without the rounding that depends on the chip."""
        return self.function(*self._with_python_scalars(values), **attributes)

    def compute_on(self, chip, inputs, values, attributes=None):
        """Return the outputs as `chip` computes them. `inputs` is what `check` takes.

        Unlike `compute`, this first rounds the inputs as CANN does. For example, a 910A casts the
        float32 operands of a matrix product to float16.
        """
        attributes = attributes or {}
        values = self._with_python_scalars(values)
        if self.round_inputs is not None:
            values = self.round_inputs(Call(chip, list(inputs), [], attributes), values)
        return self.function(*values, **attributes)

    def _with_python_scalars(self, values):
        values = list(values)
        for index, letter in enumerate(self.signature.replace("O", "")):
            if letter == "S" and isinstance(values[index], (np.ndarray, np.generic)):
                values[index] = values[index].item()
        return values


ACLNN: dict[str, Operator] = {}
ACLOP: dict[str, Operator] = {}


def aclnn(name, signature, function, *rules, **options):
    """Declare the operator `aclnn<name>`. The options are the other fields of `Operator`."""
    _register(ACLNN, Operator(f"aclnn{name}", function, rules, signature, **options))


def aclop(name, function, *rules, **options):
    """Declare a legacy operator. The options are the other fields of `Operator`."""
    _register(ACLOP, Operator(name, function, rules, **options))


def _register(table, operator):
    if operator.name in table:
        raise ValueError(f"The operator {operator.name} is declared twice.")
    table[operator.name] = operator
