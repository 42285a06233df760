"""Activations, softmax and normalization layers."""

import functools
import math

import numpy as np

from .elementwise import erf
from .registry import aclnn


def log_softmax(x, axis):
    x = x - x.max(axis, keepdims=True)
    return x - np.log(np.exp(x).sum(axis, keepdims=True))


def last_axes(count):
    return tuple(range(-count, 0))


def leading_sum(x, kept):
    return x.sum(tuple(range(x.ndim - kept)))


def layer_norm(x, shape, weight, bias, epsilon):
    mean = x.mean(last_axes(len(shape)), keepdims=True)
    rstd = 1 / np.sqrt(x.var(last_axes(len(shape)), keepdims=True) + epsilon)
    return (x - mean) * rstd * weight + bias, mean, rstd


def layer_norm_backward(dy, x, shape, mean, rstd, weight, bias, wanted):
    unit, g, kept = (x - mean) * rstd, dy * weight, len(shape)
    average = functools.partial(np.mean, axis=last_axes(kept), keepdims=True)
    dx = rstd * (g - average(g) - unit * average(g * unit))
    return dx, leading_sum(dy * unit, kept), leading_sum(dy, kept)


def rms_norm(x, weight, epsilon):
    rstd = 1 / np.sqrt((x * x).mean(last_axes(weight.ndim), keepdims=True) + epsilon)
    return x * rstd * weight, rstd


def rms_norm_grad(dy, x, rstd, weight):
    unit, g = x * rstd, dy * weight
    dx = rstd * (g - unit * (g * unit).mean(last_axes(weight.ndim), keepdims=True))
    return dx, leading_sum(dy * unit, weight.ndim)


def gelu(x, approximate=True):
    inner = (
        np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)) if approximate else erf(x / 2**0.5)
    )
    return 0.5 * x * (1 + inner)


def silu(x):
    return x / (1 + np.exp(-x))


def slope(function, x, *options):
    x = x.astype(np.float64)
    return (function(x + 1e-5, *options) - function(x - 1e-5, *options)) / 2e-5


aclnn("Gelu", "TO", gelu)
aclnn("Silu", "TO", silu)
aclnn("Softmax", "TiO", lambda x, axis: np.exp(log_softmax(x, axis)))
aclnn("SoftmaxBackward", "TTiO", lambda dy, y, axis: y * (dy - (dy * y).sum(axis, keepdims=True)))
aclnn("LogSoftmax", "TiO", log_softmax)
aclnn("ThresholdBackward", "TTSO", lambda dy, x, threshold: np.where(x > threshold, dy, 0))
aclnn("GeluV2", "TiO", gelu)
aclnn("GeluBackward", "TTO", lambda dy, x: dy * slope(gelu, x))
aclnn("GeluBackwardV2", "TTsO", lambda dy, x, how: dy * slope(gelu, x, how == "tanh"))
aclnn("SiluBackward", "TTO", lambda dy, x: dy * slope(silu, x))
aclnn("SigmoidBackward", "TTO", lambda dy, y: dy * y * (1 - y))
aclnn("LayerNorm", "TATTdOOO", layer_norm)
aclnn("LayerNormBackward", "TTATTTTAOOO", layer_norm_backward)
aclnn("RmsNorm", "TTdOO", rms_norm)
aclnn(
    "AddRmsNorm",
    "TTTdOOO",
    lambda x, y, weight, epsilon: (*rms_norm(x + y, weight, epsilon), x + y),
)
aclnn("RmsNormGrad", "TTTTOO", rms_norm_grad)
