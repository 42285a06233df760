"""Activations, softmax, normalization layers and the fused AdamW step.

The source of each entry is `docs/aclnn<Name>.md` of ops-nn, with the dtype lists of
`op_api/aclnn_<name>.cpp`. The documents of LayerNorm, Relu and SiluBackward leave out the 310P.
Their source still serves it, and the entries follow the source.
"""

import math

import numpy as np

from .dtypes import FLOATS, HALF_AND_SINGLE
from .elementwise import elementwise, erf, sigmoid
from .registry import aclnn
from .rules import (
    OUT,
    OUT2,
    OUT3,
    accepts,
    ai_core,
    axes,
    chips,
    rank,
    require,
    same_dtype,
    same_shape,
    select,
)

_TANH_SCALE = math.sqrt(2 / math.pi)
_TANH_CUBIC = 0.044715


def gelu(x, approximate=True):
    if approximate:
        return 0.5 * x * (1 + np.tanh(_TANH_SCALE * (x + _TANH_CUBIC * x * x * x)))
    return 0.5 * x * (1 + erf(x / math.sqrt(2)))


def gelu_backward(dy, x, approximate="tanh"):
    if approximate == "none":
        density = np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
        return dy * (0.5 * (1 + erf(x / math.sqrt(2))) + x * density)
    tanh = np.tanh(_TANH_SCALE * (x + _TANH_CUBIC * x * x * x))
    inner_slope = _TANH_SCALE * (1 + 3 * _TANH_CUBIC * x * x)
    return dy * 0.5 * (1 + tanh + x * (1 - tanh * tanh) * inner_slope)


def silu_backward(dy, x):
    gate = sigmoid(x)
    return dy * gate * (1 + x * (1 - gate))


def one_of(position, *choices):
    def rule(call):
        value = call.inputs[position]
        require(value in choices, f"Input {position} is {value!r}, but must be one of {choices}.")

    return rule


def log_softmax(x, axis):
    x = x - x.max(axis, keepdims=True)
    return x - np.log(np.exp(x).sum(axis, keepdims=True))


def softmax(x, axis):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def softmax_backward(dy, y, axis):
    return y * (dy - (dy * y).sum(axis, keepdims=True))


def log_softmax_backward(dy, y, axis):
    return dy - np.exp(y) * dy.sum(axis, keepdims=True)


_FLOAT = accepts(HALF_AND_SINGLE)
_KEEPS_DTYPE = same_dtype(0, OUT)
_FROM_OUTPUT = (accepts(FLOATS), ai_core(HALF_AND_SINGLE))
_SOFTMAX = (accepts(FLOATS, 0, OUT), axes(1), same_shape(0, OUT), ai_core(HALF_AND_SINGLE))
_SOFTMAX_BACKWARD = (_FLOAT, same_dtype(), same_shape(0, 1, OUT), axes(2))
# fmt: off
elementwise("Relu", "TO", lambda x: np.maximum(x, 0), accepts(f"{HALF_AND_SINGLE} i8 u8 i32 i64"),
            _KEEPS_DTYPE, in_place=True)
elementwise("ThresholdBackward", "TTSO", lambda dy, x, threshold: np.where(x > threshold, dy, 0),
            accepts(f"{HALF_AND_SINGLE} i8 u8 i32"))
elementwise("Gelu", "TO", gelu, _FLOAT, _KEEPS_DTYPE)
elementwise("GeluV2", "TiO", gelu, _FLOAT, _KEEPS_DTYPE, one_of(1, 0, 1))
elementwise("GeluBackward", "TTO", gelu_backward, _FLOAT)
elementwise("GeluBackwardV2", "TTsO", gelu_backward, _FLOAT, one_of(2, "none", "tanh"))
elementwise("Silu", "TO", lambda x: x * sigmoid(x), _FLOAT, _KEEPS_DTYPE)
elementwise("SiluBackward", "TTO", silu_backward, _FLOAT, same_dtype(0, 1, OUT))
elementwise("SigmoidBackward", "TTO", lambda dy, y: dy * y * (1 - y), *_FROM_OUTPUT)
elementwise("TanhBackward", "TTO", lambda dy, y: dy * (1 - y * y), *_FROM_OUTPUT)  # ops-math
aclnn("Softmax", "TiO", softmax, *_SOFTMAX)
aclnn("LogSoftmax", "TiO", log_softmax, *_SOFTMAX)
aclnn("SoftmaxBackward", "TTiO", softmax_backward, *_SOFTMAX_BACKWARD)
aclnn("LogSoftmaxBackward", "TTiO", log_softmax_backward, *_SOFTMAX_BACKWARD)
# fmt: on


def trailing_mean(x, axis_count):
    return x.mean(tuple(range(-axis_count, 0)), keepdims=True)


def leading_sum(x, kept_count):
    return x.sum(tuple(range(x.ndim - kept_count)))


def per_row(statistic, x, axis_count):
    """Return a mean or an rstd with a shape that broadcasts against `x`."""
    return statistic.reshape(x.shape[: x.ndim - axis_count] + (1,) * axis_count)


def layer_norm(x, shape, weight, bias, epsilon):
    mean = trailing_mean(x, len(shape))
    rstd = 1 / np.sqrt(trailing_mean(np.square(x - mean), len(shape)) + epsilon)
    y = (x - mean) * rstd
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias), mean, rstd


def layer_norm_backward(dy, x, shape, mean, rstd, weight, bias, output_mask):
    count = len(shape)
    rstd = per_row(rstd, x, count)
    normalized = (x - per_row(mean, x, count)) * rstd
    scaled = dy if weight is None else dy * weight
    projection = normalized * trailing_mean(scaled * normalized, count)
    dx = rstd * (scaled - trailing_mean(scaled, count) - projection)
    gradients = (dx, leading_sum(dy * normalized, count), leading_sum(dy, count))
    return tuple(gradient if wanted else None for gradient, wanted in zip(gradients, output_mask))


def add_layer_norm(x1, x2, weight, bias, added_bias, epsilon, writes_sum):
    x = x1 + x2 if added_bias is None else x1 + x2 + added_bias
    return (*layer_norm(x, weight.shape, weight, bias, epsilon), x if writes_sum else None)


def add_layer_norm_grad(dy, x1, x2, rstd, mean, weight, dsum):
    dx, *others = layer_norm_backward(dy, x1 + x2, weight.shape, mean, rstd, weight, None, [1] * 3)
    return (dx if dsum is None else dx + dsum, *others)


def rms_norm(x, weight, epsilon):
    rstd = 1 / np.sqrt(trailing_mean(x * x, weight.ndim) + epsilon)
    return x * rstd * weight, rstd


def add_rms_norm(x1, x2, weight, epsilon):
    return (*rms_norm(x1 + x2, weight, epsilon), x1 + x2)


def rms_norm_grad(dy, x, rstd, weight):
    rstd = per_row(rstd, x, weight.ndim)
    normalized, scaled = x * rstd, dy * weight
    dx = rstd * (scaled - normalized * trailing_mean(scaled * normalized, weight.ndim))
    return dx, leading_sum(dy * normalized, weight.ndim)


def normalized_shape(input_position, shape_position):
    """The list in `shape_position` must be the last sizes of the input."""

    def rule(call):
        shape, sizes = tuple(call.inputs[input_position].shape), tuple(call.inputs[shape_position])
        require(sizes and shape[-len(sizes) :] == sizes, f"{shape} does not end in {sizes}.")

    return rule


def weights(input_position, *positions):
    """These weights must have the last sizes of the input, and its dtype or float32."""

    def rule(call):
        x = call.inputs[input_position]
        for weight in select(call, positions):
            is_suffix = tuple(x.shape[-len(weight.shape) :]) == tuple(weight.shape)
            require(is_suffix, f"The shape {x.shape} does not end in the weight's {weight.shape}.")
            message = f"A weight is {weight.dtype}, but must be {x.dtype} or float32."
            require(weight.dtype in (x.dtype, "float32"), message)
        same_dtype(*positions)(call)

    return rule


def limits_of_310p(*positions):
    """On a 310P these tensors must have one dtype, and rows of at least 32 bytes."""

    def rule(call):
        if call.chip == "310p":
            same_dtype(*positions)(call)
            x = call.inputs[0]
            require(x.shape[-1] * np.dtype(x.dtype).itemsize >= 32, "A row is under 32 bytes.")

    return rule


_FUSED_NORM = (chips("a2", "a3", "310p"), _FLOAT, rank(1, 8))
# fmt: off
aclnn("LayerNorm", "TATTdOOO", layer_norm, _FLOAT, _KEEPS_DTYPE, normalized_shape(0, 1),
      weights(0, 2, 3))
aclnn("LayerNormBackward", "TTATTTTAOOO", layer_norm_backward, _FLOAT, same_dtype(0, 1),
      same_shape(0, 1), same_dtype(3, 4), normalized_shape(1, 2), weights(1, 5, 6))
aclnn("AddLayerNorm", "TTTTTdbOOOO", add_layer_norm, *_FUSED_NORM, same_shape(0, 1),
      weights(0, 2, 3), accepts("f32", OUT2, OUT3), limits_of_310p(0, 1, 2, 3))
aclnn("AddLayerNormGrad", "TTTTTTTOOO", add_layer_norm_grad, *_FUSED_NORM, same_shape(0, 1, 2, 6),
      same_dtype(0, 1, 2, 5, 6, OUT), weights(0, 5), accepts("f32", 3, 4, OUT2, OUT3))
aclnn("RmsNorm", "TTdOO", rms_norm, *_FUSED_NORM, _KEEPS_DTYPE, weights(0, 1),
      accepts("f32", OUT2), limits_of_310p(0, 1))
aclnn("AddRmsNorm", "TTTdOOO", add_rms_norm, *_FUSED_NORM, same_dtype(0, 1, 2, OUT, OUT3),
      same_shape(0, 1), weights(0, 2), accepts("f32", OUT2))
aclnn("RmsNormGrad", "TTTTOO", rms_norm_grad, *_FUSED_NORM, rank(2, 8, 0, 1), same_shape(0, 1),
      same_dtype(0, 1, OUT), weights(1, 3), accepts("f32", 2, OUT2))
# fmt: on


def adamw(weight, m, v, max_v, gradient, step, rate, beta1, beta2, decay, epsilon, *flags):
    """`step` counts the earlier updates, since the kernel adds 1 to it (apply_adam_w_v2_fp.h)."""
    amsgrad, maximize = flags
    count = step.item() + 1
    gradient = -gradient if maximize else gradient
    m = beta1 * m + (1 - beta1) * gradient
    v = beta2 * v + (1 - beta2) * gradient * gradient
    max_v = np.maximum(max_v, v) if amsgrad else None
    denominator = np.sqrt((max_v if amsgrad else v) / (1 - beta2**count)) + epsilon
    return weight * (1 - rate * decay) - rate / (1 - beta1**count) * m / denominator, m, v, max_v


def adamw_rule(call):
    max_v, step, amsgrad = call.inputs[3], call.inputs[5], call.inputs[11]
    require(math.prod(step.shape) == 1, "The step must be one number.")
    require(max_v is not None or not amsgrad, "AMSGrad needs the tensor of maxima.")


# The source has a dtype list for the 910A, but apply_adam_w_v2_def.cpp builds no kernel for it.
# fmt: off
aclnn("ApplyAdamWV2", "MMMMTTfffffbb", adamw, chips("a2", "a3"),
      accepts(HALF_AND_SINGLE, 0, 1, 2, 3, 4), accepts("f32 i64", 5), same_dtype(0, 1, 2),
      same_shape(0, 1, 2, 3, 4), adamw_rule)
# fmt: on
