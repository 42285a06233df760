"""Estimate a device's peak memory in training from the weight table, before the model is built.

This module does not import MindSpore. All sizes are in bytes. benchmarks/sharding.py compares the
estimate with a real run.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from transformer.config.schema import Config
from transformer.config.sections import optimizers
from transformer.data.sampler import UpdateLayout
from transformer.model.lora import describe_adapter, plan_finetuning
from transformer.model.spec import ModelSpec
from transformer.model.weight_slices import is_sharded, kept_slice, tensor_slice
from transformer.model.weight_table import WeightInfo, WeightKind
from transformer.runtime.chips import Chip
from transformer.runtime.rank_layout import RankLayout
from transformer.training.memory.activations import FP32, activation_bytes, compute_bytes
from transformer.training.memory.validation_cache import validation_cache_bytes

if TYPE_CHECKING:
    from transformer.runtime.backend import Backend

# The bytes of state that each built-in optimizer keeps for one value of a matrix.
_STATE_BYTES = {
    optimizers.AdamConfig: 8.0,
    optimizers.AdamWConfig: 8.0,
    optimizers.DecoupledAdamWConfig: 8.0,
    optimizers.MuonConfig: 8.0,  # A layer's matrix has only half of this.
    optimizers.AdafactorConfig: 0.0,  # It keeps only one number for each row and column.
    optimizers.LionConfig: 4.0,
    optimizers.ClipLionConfig: 4.0,
    optimizers.AdaptiveRateLionConfig: 4.0,
    optimizers.Lion8BitConfig: 1 + 4 / 64,
}
_GUESSED_STATE_BYTES = 8  # A user's own optimizer is assumed to keep as much as Adam.

# MindSpore keeps this much host memory for the graphs of a run, and for each weight in them.
_GRAPH_BYTES = 200e6
_GRAPH_BYTES_PER_WEIGHT = 2e6
_GRAPH_BYTES_PER_GATHER = 8e6


class MemoryEstimate(NamedTuple):
    """The peak memory of one device, by what it holds."""

    weights: int  # with their copies in the compute type
    optimizer_state: int  # with the moving average
    gradients: int  # with their sums over micro-batches
    activations: int
    buffers: int  # gathered matrices, collectives, validation's cache, and on a CPU the graph
    # The part of the total that is known exactly, and that the device holds between updates too.
    certain: int

    @property
    def total(self) -> int:
        return (
            self.weights + self.optimizer_state + self.gradients + self.activations + self.buffers
        )


class _LocalWeight(NamedTuple):
    """One weight, as a rank sees it."""

    info: WeightInfo
    is_frozen: bool
    is_sharded: bool
    kept: int  # the number of values that the rank keeps
    used: int  # the number of values that the rank computes with


def estimate_memory(config: Config, chip: Chip, backend: Backend, ranks: int) -> MemoryEstimate:
    """Return the memory that each of `ranks` devices needs to train `config`.

    `config` must have its real vocabulary size and `data.row_length`. `backend` gives the compute
    type and the kernels. Its layout is not used, so that other layouts can be tried.
    """
    spec, training = ModelSpec.from_config(config), config.training
    layout = RankLayout(0, ranks, config.parallel.tensor, config.parallel.sharding)
    batches = update_layout(config, layout.data_ranks)
    weights = _local_weights(spec, config, layout)
    trainable = [weight for weight in weights if not weight.is_frozen]

    weight_bytes = gradients = accumulators = 0
    for weight in weights:
        narrow = _matmul_bytes(weight.info, spec, backend)
        is_narrow = weight.is_frozen and layout.is_split and weight.info.is_matmul_weight
        weight_bytes += weight.kept * (narrow if is_narrow else FP32)
        if weight.is_sharded:
            has_copy = not layout.is_fully_sharded
        else:
            has_copy = (
                backend.uses_aclnn
                and weight.info.kind is WeightKind.LAYER_MATRIX
                and narrow < FP32
                and not (is_narrow or training.recompute or layout.is_sharded)
            )
        weight_bytes += weight.used * narrow * has_copy
        if not weight.is_frozen:
            values = weight.used if has_copy else weight.kept
            gradients += values * (narrow if has_copy and weight.is_sharded else FP32)
            accumulators += values * FP32 if batches.micro_batches > 1 else 0

    kept_values = sum(weight.kept for weight in trainable)
    known_state = _optimizer_state(config, trainable)
    known_state += kept_values * FP32 if training.moving_average else 0
    is_built_in = type(training.optimizer) in _STATE_BYTES
    guessed_state = 0 if is_built_in else kept_values * _GUESSED_STATE_BYTES
    return MemoryEstimate(
        weights=weight_bytes,
        optimizer_state=known_state + guessed_state,
        gradients=gradients + accumulators,
        activations=activation_bytes(config, chip, backend, batches.rows_per_batch),
        buffers=_buffers(config, chip, backend, layout, weights),
        certain=weight_bytes + known_state + accumulators,
    )


def update_layout(config: Config, data_ranks: int) -> UpdateLayout:
    """Return how the rows of an update are divided among the data parallel ranks."""
    assert config.data.row_length is not None
    return UpdateLayout.for_training(config.training, config.data.row_length, data_ranks)


def _local_weights(spec: ModelSpec, config: Config, layout: RankLayout) -> list[_LocalWeight]:
    table = spec.weight_table()
    plan = plan_finetuning(spec, config.finetune)
    frozen = set(plan.frozen)
    entries = [(info, name in frozen) for name, info in table.items()]
    for layer in plan.adapted:
        adapter = describe_adapter(table[f"{layer}.weight"], config.finetune.lora.rank or 0)
        entries += [(info, False) for info in adapter]
    return [
        _LocalWeight(
            info,
            is_frozen,
            is_sharded(info, layout, is_frozen),
            math.prod(kept_slice(info, layout, is_frozen).shape),
            math.prod(tensor_slice(info, layout).shape),
        )
        for info, is_frozen in entries
    ]


def _matmul_bytes(info: WeightInfo, spec: ModelSpec, backend: Backend) -> int:
    """Return the bytes of one value of the matrix that a matmul reads."""
    is_wide = spec.wide_outputs and backend.precision == "fp16" and info.shard_axis == 1
    return FP32 if is_wide and backend.has_fp32_matmul else compute_bytes(backend)


def _optimizer_state(config: Config, trainable: list[_LocalWeight]) -> int:
    """Return the state of a built-in optimizer, or 0 for a user's own."""
    kind = type(config.training.optimizer)
    state = _STATE_BYTES.get(kind, 0.0) * sum(weight.kept for weight in trainable)
    if kind is optimizers.MuonConfig:
        matrices = (WeightKind.LAYER_MATRIX, WeightKind.LORA_A, WeightKind.LORA_B)
        state -= FP32 * sum(weight.kept for weight in trainable if weight.info.kind in matrices)
    return int(state)


def _buffers(
    config: Config, chip: Chip, backend: Backend, layout: RankLayout, weights: list[_LocalWeight]
) -> int:
    """Return the memory that is neither state, nor a gradient, nor an activation."""
    sharded = [weight.used for weight in weights if weight.is_sharded]
    buffers = 0.0
    if sharded:  # A gathered matrix, its gradient, and the result of a collective.
        buffers += 3 * FP32 * max(sharded)
    elif layout.data_ranks > 1:
        buffers += 3 * config.runtime.bucket_megabytes * 2**20
    if layout.is_split or not backend.is_fused:  # Otherwise the CPU engine validates.
        spec = ModelSpec.from_config(config)
        buffers += validation_cache_bytes(spec, chip, layout, compute_bytes(backend))
    if chip.is_cpu:
        buffers += _GRAPH_BYTES + _GRAPH_BYTES_PER_WEIGHT * len(weights)
        buffers += _GRAPH_BYTES_PER_GATHER * len(sharded)
    return int(buffers)
