"""Rules that many operators share. `registry.py` says what a rule is.

Where a rule takes positions, a number is the position of an input and `OUT` is the first output.
`OUT2` and `OUT3` are the next outputs. An optional tensor that the call leaves out is skipped.
"""

import functools

import numpy as np

from .dtypes import A2_AND_A3, casts_on_ai_core, full_names, is_float, promote
from .registry import TensorInfo

OUT, OUT2, OUT3 = -1, -2, -3
MAX_RANK = 8


def require(condition, message):
    if not condition:
        raise ValueError(message)


def tensors_in(values):
    """Return the tensors among `values`, including those in lists."""
    tensors = []
    for value in values:
        if isinstance(value, TensorInfo):
            tensors.append(value)
        elif isinstance(value, (list, tuple)):
            tensors += tensors_in(value)
    return tensors


def select(call, positions):
    """Return the tensors in these positions, or all input tensors if there are no positions."""
    if not positions:
        return tensors_in(call.inputs)
    return tensors_in(
        call.inputs[position] if position >= 0 else call.outputs[-1 - position]
        for position in positions
    )


def common_dtype(call, positions=()):
    """Return the promoted dtype of the tensors in these positions."""
    return functools.reduce(promote, (tensor.dtype for tensor in select(call, positions)))


def _names_on(chip, names, extra):
    return full_names(f"{names} {extra.get('on_a2' if chip == 'a3' else f'on_{chip}', '')}")


def chips(*names):
    """Only these chips have the operator."""

    def rule(call):
        require(call.chip in names, f"Only these chips have the operator: {', '.join(names)}.")

    return rule


def accepts(names, *positions, **extra):
    """The tensors in these positions, or all input tensors, must have one of the dtypes `names`.

    `on_910a`, `on_310p` and `on_a2` add dtypes for one chip, and an A3 follows the A2. No tensor of
    the call may have more than 8 axes, or be bfloat16 on a 910A or a 310P.
    """

    def rule(call):
        for tensor in tensors_in([call.inputs, call.outputs]):
            require(len(tensor.shape) <= MAX_RANK, f"A tensor has more than {MAX_RANK} axes.")
            is_known = tensor.dtype != "bfloat16" or call.chip in A2_AND_A3
            require(is_known, "This chip has no bfloat16.")
        allowed = _names_on(call.chip, names, extra)
        for tensor in select(call, positions):
            if tensor.dtype not in allowed:
                choices = ", ".join(sorted(allowed))
                raise ValueError(f"A tensor is {tensor.dtype}, but must be one of: {choices}.")

    return rule


def ai_core(names, *positions, **extra):
    """The call runs on the AI CPU unless its tensors promote to one of the dtypes `names`.

    It also does if the cast to the promoted dtype does. The arguments are those of `accepts`.
    """

    def rule(call):
        dtype = common_dtype(call, positions)
        has_kernel = dtype in _names_on(call.chip, names, extra) and all(
            casts_on_ai_core(call.chip, tensor.dtype, dtype) for tensor in select(call, positions)
        )
        return "ai_core" if has_kernel else "ai_cpu"

    return rule


def always_ai_cpu(call):
    return "ai_cpu"


def same_dtype(*positions):
    """The tensors in these positions, or all input tensors, must have one dtype."""

    def rule(call):
        dtypes = sorted({tensor.dtype for tensor in select(call, positions)})
        require(len(dtypes) <= 1, f"The tensors must have one dtype, but have {dtypes}.")

    return rule


def same_shape(*positions):
    """The tensors in these positions, or all input tensors, must have one shape."""

    def rule(call):
        shapes = sorted({tuple(tensor.shape) or (1,) for tensor in select(call, positions)})
        require(len(shapes) <= 1, f"The tensors must have one shape, but have {shapes}.")

    return rule


def rank(lowest, highest, *positions):
    """The tensors in these positions, or all input tensors, must have this many axes."""

    def rule(call):
        for tensor in select(call, positions):
            message = f"The shape {tensor.shape} must have {lowest} to {highest} axes."
            require(lowest <= len(tensor.shape) <= highest, message)

    return rule


def axes(position):
    """The input in this position names one axis of the first input, or several different axes."""

    def rule(call):
        count = max(len(select(call, [0])[0].shape), 1)
        given = np.ravel([] if call.inputs[position] is None else call.inputs[position]).tolist()
        for axis in given:
            require(-count <= axis < count, f"A tensor of {count} axes has no axis {axis}.")
        require(len({axis % count for axis in given}) == len(given), "An axis is named twice.")

    return rule


def broadcast_shape(*shapes):
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"The shapes {list(shapes)} do not broadcast.") from None


def require_output_shape(call, expected):
    shape = tuple(call.outputs[0].shape)
    is_equal = (shape or (1,)) == (tuple(expected) or (1,))
    require(is_equal, f"The output has the shape {shape}, but must have {tuple(expected)}.")


def broadcasts(call):
    """The input tensors must broadcast to the shape of the output."""
    require_output_shape(call, broadcast_shape(*(tensor.shape for tensor in select(call, ()))))


def float_output(call):
    dtype = call.outputs[0].dtype
    require(is_float(dtype), f"The output is {dtype}, but must have a floating-point dtype.")
