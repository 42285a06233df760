"""The legacy operators behind MindSpore's `nn` optimizers, which a user's script may choose.

The inputs, dtypes and formulas come from the folder `optim/apply_adam_d` of ops-nn. That folder
lists the operator for every emulated chip.
"""

import numpy as np

from .dtypes import HALF_AND_SINGLE
from .registry import aclop
from .rules import accepts, require, same_dtype, same_shape


def apply_adam(weight, m, v, *scalars_and_gradient, use_locking=False, use_nesterov=False):
    beta1_power, beta2_power, rate, beta1, beta2, epsilon, gradient = scalars_and_gradient
    m = beta1 * m + (1 - beta1) * gradient
    v = beta2 * v + (1 - beta2) * gradient**2
    direction = beta1 * m + (1 - beta1) * gradient if use_nesterov else m
    corrected_rate = rate * np.sqrt(1 - beta2_power) / (1 - beta1_power)
    return weight - corrected_rate * direction / (np.sqrt(v) + epsilon), m, v


def _has_six_scalars(call):
    sizes = [int(np.prod(tensor.shape)) for tensor in call.inputs[3:9]]
    require(sizes == [1] * 6, f"Inputs 3 to 8 must have one element each, but have {sizes}.")


_RULES = (accepts(HALF_AND_SINGLE), same_dtype(), same_shape(0, 1, 2, 9), _has_six_scalars)
aclop("ApplyAdamD", apply_adam, *_RULES, in_place=(0, 1, 2))
