"""The fused cross-entropy and its gradient, without reduction, class weights or smoothing.

The sources are `docs/aclnnCrossEntropyLoss.md` and `docs/aclnnCrossEntropyLossGrad.md` of ops-nn.
The kernels' `*_def.cpp` files accept only int64 labels on an A2 and an A3.
"""

import numpy as np

from .dtypes import HALF_AND_SINGLE
from .indexing import in_range
from .layers import log_softmax
from .registry import aclnn
from .rules import OUT, accepts, chips, rank, require, same_dtype


def _require_plain(class_weights, reduction, smoothing):
    is_plain = class_weights is None and reduction == "none" and not smoothing
    require(is_plain, "The emulator has no class weights, reduction or smoothing for this loss.")


def _label_entries(labels, classes, ignored_label):
    """Return which rows count, and the index of each row's label."""
    is_counted = labels != ignored_label
    return is_counted, (np.arange(len(labels)), in_range(labels * is_counted, classes))


def cross_entropy(logits, labels, class_weights, reduction, ignored_label, smoothing, *z_loss):
    _require_plain(class_weights, reduction, smoothing)
    is_counted, entries = _label_entries(labels, logits.shape[1], ignored_label)
    log_probs = log_softmax(logits, 1)
    return -log_probs[entries] * is_counted, log_probs, None, None


def cross_entropy_grad(dloss, log_probs, labels, class_weights, dz_loss, logsumexp, *options):
    reduction, ignored_label, smoothing, _ = options
    _require_plain(class_weights, reduction, smoothing)
    is_counted, entries = _label_entries(labels, log_probs.shape[1], ignored_label)
    gradient = np.exp(log_probs)
    gradient[entries] -= 1
    return gradient * (dloss * is_counted)[:, None]


aclnn(
    "CrossEntropyLoss",
    "TTTsiddbOOOO",
    cross_entropy,
    chips("a2", "a3"),
    accepts(HALF_AND_SINGLE, 0),
    accepts("i64", 1),
    same_dtype(0, OUT),
    rank(2, 2, 0),
    rank(1, 1, 1),
)
aclnn(
    "CrossEntropyLossGrad",
    "TTTTTTsiddO",
    cross_entropy_grad,
    chips("a2", "a3"),
    accepts(HALF_AND_SINGLE, 0),
    accepts("i64", 2),
    same_dtype(0, 1, OUT),
    rank(2, 2, 1),
    rank(1, 1, 0, 2),
)
