"""Applies fixed gradients to a few small weights with each optimizer, on one or more ranks.

The arguments are a device and a JSON list of cases. A case is an optimizer's name in `OPTIMIZERS`,
the number of tensor parallel ranks, and the sharding. For case C, rank N writes its weights and its
state to `C.rankN.npz`, and their slices to `C.rankN.json`.
"""

import dataclasses
import json
import sys
from pathlib import Path

import numpy as np
from mindspore import Parameter, Tensor, nn, ops

import transformer
from tests.helpers import tiny_config
from transformer.config.lengths import Units
from transformer.distributed.group import join_group
from transformer.model.lora import describe_adapter
from transformer.model.weight_slices import kept_slice
from transformer.model.weight_table import WeightInfo, WeightKind
from transformer.runtime.backend import Backend, optimizer_kernel
from transformer.runtime.device import start_device
from transformer.runtime.rank_layout import RankLayout
from transformer.training.optimizers.lr_schedules import build_schedule
from transformer.training.optimizers.optimizer import build_optimizer

UPDATES = 8
OUTLIERS = "delay: 2, outlier_threshold: 1.2"
OPTIMIZERS = {
    "adamw": "name: adamw",
    "muon": "name: muon",
    "adafactor": "name: adafactor",
    "lionw": "name: lionw",
    "lion_8bit": "name: lion_8bit",
    "clip_lion": f"name: clip_lion, {OUTLIERS}",
    "adalr_lion": f"name: adalr_lion, {OUTLIERS}, timeout: 2",
    "plugin": "name: elementwise_momentum",
}

QKV = WeightInfo(WeightKind.LAYER_MATRIX, (22, 10), (14, 4, 4), shard_axis=0)
DOWN = WeightInfo(WeightKind.LAYER_MATRIX, (11, 26), (11,), shard_axis=1)
TABLE = {
    # Rows of 64 are whole blocks of 8-bit Lion. On 2 x 2 ranks, one rank holds only padding.
    "embedding": WeightInfo(WeightKind.TOKEN_TABLE, (5, 64), shard_axis=0),
    "output_bias": WeightInfo(WeightKind.BIAS, (5,), shard_axis=0),
    "norm.gamma": WeightInfo(WeightKind.NORM_SCALE, (10,)),
    "relative_bias": WeightInfo(WeightKind.POSITION_TABLE, (3, 4), shard_axis=1),
    **{f"layers.{index}.qkv": QKV for index in range(3)},  # Muon shares these among the ranks.
    "down": DOWN,
    "qkv.lora_a": describe_adapter(QKV, 3)[0],
    "qkv.lora_b": describe_adapter(QKV, 3)[1],
    "down.lora_a": describe_adapter(DOWN, 3)[0],
}


@transformer.register("optimizer", "elementwise_momentum")
class Momentum(transformer.UpdateRule):
    is_elementwise = True

    def __init__(self, weights, options):
        super().__init__(weights, options)
        self.velocities = self.new_state("my.velocity")

    def step(self, at, gradient, rate, count):
        velocity = self.velocities[at] * 0.9 + gradient
        ops.assign(self.velocities[at], velocity)
        return velocity * rate


def random_tensors(seed):
    """Return a whole tensor for each weight. The sizes of its rows and columns differ widely."""
    rng = np.random.RandomState(seed)
    return {
        name: np.float32(rng.choice([0.01, 0.05]) * rng.randn(*info.shape) ** 3)
        for name, info in TABLE.items()
    }


class SlicedWeights:
    """Has the parts of a model that an optimizer reads, for the weights of `TABLE`."""

    weight_table = TABLE

    def __init__(self, layout):
        self.backend = Backend(layout=layout)
        self.weights = {
            name: Parameter(Tensor(self.weight_slice(name).take(whole)), name=name)
            for name, whole in random_tensors(0).items()
        }

    def weight_slice(self, name):
        return kept_slice(TABLE[name], self.backend.layout)

    def trainable_weights(self):
        return dict(self.weights)

    named_weights = trainable_weights


def optimizer_for(model, options):
    config = tiny_config(
        f"training.optimizer={{{options}, learning_rate: 0.01, weight_decay: 0.01}}",
        "training.schedule={name: constant, warmup: 0}",
    )
    schedule = build_schedule(config.training, Units(1, 1), UPDATES)
    kernel = optimizer_kernel(config)
    optimizer = build_optimizer(model, schedule, config.training.optimizer, kernel)
    if config.training.optimizer.name == "adamw":
        optimizer.add_moving_average(0.7, kernel)
    return optimizer


class OptimizerStep(nn.Cell):
    def __init__(self, optimizer):
        super().__init__(auto_prefix=False)
        self.optimizer = optimizer
        self.pack = optimizer.traits().stacks.pack if optimizer.takes_stacks else None

    def construct(self, factors, *gradients):
        return self.optimizer(gradients if self.pack is None else self.pack(gradients), factors)


def run_case(name, layout):
    """Return this rank's tensors after the updates, and the slices of those that are divided."""
    model = SlicedWeights(layout)
    optimizer = optimizer_for(model, OPTIMIZERS[name])
    step = OptimizerStep(optimizer)
    factors = Tensor(np.float32([1 + list(TABLE).index(name) / 8 for name in optimizer.names]))
    for update in range(1, UPDATES + 1):
        whole = random_tensors(update)
        step(
            factors, *(Tensor(model.weight_slice(key).take(whole[key])) for key in optimizer.names)
        )
    tensors, slices = optimizer.named_state(), optimizer.state_slices(model)
    for part, weights in (("model", model.weights), ("average", optimizer.named_averages())):
        tensors.update({f"{part}.{key}": weight for key, weight in weights.items()})
        slices.update({f"{part}.{key}": model.weight_slice(key) for key in weights})
    return {key: np.array(tensor.asnumpy()) for key, tensor in tensors.items()}, slices


def main():
    group = join_group(sys.argv[1], deterministic=False)
    start_device(sys.argv[1])
    for number, (name, tensor, sharding) in enumerate(json.loads(Path(sys.argv[2]).read_text())):
        arrays, slices = run_case(name, RankLayout(group.rank, group.size, tensor, sharding))
        np.savez(f"{number}.rank{group.rank}.npz", **arrays)
        described = {key: dataclasses.asdict(entry) for key, entry in slices.items()}
        Path(f"{number}.rank{group.rank}.json").write_text(json.dumps(described))


if __name__ == "__main__":
    main()
