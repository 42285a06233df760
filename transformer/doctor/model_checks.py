"""Checks that run whole graphs: training updates, overflows, the all-reduce and an export.

Each check returns a description of its result, or raises Skipped or Mismatch.
"""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from mindspore import Tensor

from transformer.config.schema import Config, RuntimeConfig
from transformer.config.sections.decoding import DecodingConfig
from transformer.data.packing import build_batch
from transformer.data.sample_task import sample_pairs
from transformer.distributed.all_reduce import AllReduceSum
from transformer.distributed.group import ProcessGroup
from transformer.doctor.kernel_checks import TOLERANCE, compare
from transformer.doctor.report import Mismatch, Skipped
from transformer.export.mindir import export_mindir
from transformer.model.saved_model import ModelCard
from transformer.model.spec import ModelSpec
from transformer.model.transformer import Transformer
from transformer.runtime.backend import inference_backend
from transformer.runtime.device import current_chip, overwrite, to_device
from transformer.runtime.jit import jit
from transformer.text.tokenizers.pair import Tokenizers
from transformer.text.tokenizers.sentence_piece import train_sentence_piece
from transformer.training.step.train_step import TrainStep

# These are the losses of `check_updates` on a CPU in fp32. A test recomputes them with PyTorch.
CPU_LOSSES = (4.95484, 3.79724, 3.15699, 2.74887, 2.46431)
# These six pairs of source and target ids, of different lengths, are the checks' training data.
PAIRS = [
    ([4 + index, 9, 20 + index, 3][index % 3 :], [30 - index, 5 + index, 11, 7, 3][index % 4 :])
    for index in range(6)
]


def doctor_config(precision: str, settings: RuntimeConfig) -> Config:
    """Return the config of the tiny model that the checks use."""
    sizes = {
        "hidden_size": 32,
        "ffn_size": 64,
        "heads": 2,
        "encoder_layers": 1,
        "decoder_layers": 1,
    }
    training = {
        "precision": precision,
        "tokens_per_update": 32,
        "optimizer": {"name": "muon", "learning_rate": 0.02},
        "schedule": {"name": "inverse_sqrt", "warmup": 1},
        "loss_scale": {"initial": 256},
    }
    return Config.model_validate(
        {
            "model": {**sizes, "dropout": 0},
            "tokenizer": {"vocab_size": 43},
            "data": {"max_length": 32},
            "training": training,
            "runtime": settings,
        }
    )


def check_updates(config: Config, micro_batches: int = 1) -> str:
    """Train for five updates, and compare the losses with the stored CPU losses."""
    _skip_unless_chip_can_train()
    trainer = TrainStep(config, micro_batches, planned_updates=5)
    losses = []
    for _ in CPU_LOSSES:
        trainer.update([_batch()] * micro_batches)
        losses.append(trainer.cell.report().loss)
    tolerance = max(TOLERANCE[trainer.model.backend.precision], 1e-3)
    detail = compare([np.array(losses)], [np.array(CPU_LOSSES)], tolerance)
    return f"over {len(losses)} losses, {detail}"


def check_data_parallel_updates(
    config: Config, group: ProcessGroup, other_checks_passed: bool
) -> str:
    """Run `check_updates` in data parallel mode, with two micro-batches in each update.

    Every rank and micro-batch gets the same pairs, so the losses must equal those of a single rank.
    """
    if group.size == 1:
        raise Skipped("the job has only one rank")
    if not other_checks_passed:
        raise Skipped("another check has failed")
    return check_updates(config, micro_batches=2)


def check_early_copy(config: Config) -> str:
    """Check that a graph reads the right values from a batch that was copied asynchronously."""
    if not (current_chip().queues_launches and config.runtime.prefetch):
        raise Skipped("batches are not copied to the device in advance")
    values = np.arange(1, 513, dtype=np.int32).reshape(8, 64)
    sent = to_device(values)
    return compare([jit(_doubled)(sent).asnumpy()], [2 * values], 0.0)


def _doubled(values: Tensor) -> Tensor:
    return values + values


def check_overflow(config: Config, micro_batches: int) -> str:
    """Check that an fp16 update is skipped if its forward or backward pass overflows.

    Also check that the next update without an overflow is applied.
    """
    _skip_unless_chip_can_train()
    config = config.model_copy(deep=True)
    config.training.precision = "fp16"
    config.model.dropout = 0.1  # Dropout's integer arithmetic must not count as an overflow.
    trainer = TrainStep(config, micro_batches, planned_updates=5)
    cell = trainer.cell
    weights = trainer.model.export_weights()

    def is_unchanged() -> bool:
        current_weights = trainer.model.export_weights()
        return all(np.array_equal(current_weights[name], weights[name]) for name in weights)

    def load_weights(new_weights: dict[str, np.ndarray]) -> None:
        trainer.model.load_weights(new_weights)
        trainer.optimizer.refresh_weight_copies()

    # Very large weights make the forward pass of the first micro-batch overflow.
    name = "decoder.layers.0.feed_forward.down.weight"
    load_weights({**weights, name: np.sign(weights[name]) * 6e4})
    cell(*_batch())
    if cell.report().skipped == 0 and micro_batches == 1:
        raise Mismatch("an overflow in the forward pass was not detected")
    load_weights(weights)
    for _ in range(micro_batches - 1):
        cell(*_batch())
    if cell.report().skipped != 1 or not is_unchanged() or cell.loss_scale.asnumpy() != 128:
        raise Mismatch(
            "an overflow in the forward pass did not skip the update and halve the scale"
        )
    # A very large loss scale makes the backward pass overflow.
    overwrite(cell.loss_scale, 2.0**30)
    trainer.update([_batch()] * micro_batches)
    if cell.report().skipped != 2 or not is_unchanged():
        raise Mismatch("an overflow in the backward pass did not skip the update")
    overwrite(cell.loss_scale, 256.0)
    trainer.update([_batch()] * micro_batches)
    if cell.report().skipped != 2 or is_unchanged():
        raise Mismatch("the update after an overflow was skipped, although it did not overflow")
    method = "the float status" if current_chip().saturates else "inf and NaN"
    return f"overflows were detected through {method}, and their updates were skipped"


def check_all_reduce(group: ProcessGroup) -> str:
    """Sum known values over all ranks, and check the result."""
    if group.size == 1:
        raise Skipped("the job has only one rank. Pass --ranks N to check N ranks")
    values = np.arange(1, 2**16 + 1, dtype=np.float32)
    actual = AllReduceSum()(Tensor(values * (group.rank + 1))).asnumpy()
    expected = values * sum(range(group.size + 1))
    return f"on {group.size} ranks, {compare([actual], [expected], 1e-6)}"


def check_export(config: Config) -> str:
    """Export a random model to MINDIR, reload it, and compare its beam search with the model's."""
    tokenizer = train_sentence_piece([line for pair in sample_pairs("valid") for line in pair], 330)
    spec = ModelSpec.from_config(config).model_copy(update={"vocab_size": tokenizer.vocab_size})
    model = Transformer(spec, inference_backend(config.training.precision))
    with tempfile.TemporaryDirectory() as scratch:
        card = ModelCard(spec, Tokenizers(tokenizer, tokenizer), DecodingConfig(), None)
        difference = export_mindir(model, card, Path(scratch) / "export")
    return f"the export's log-probabilities per token are within {difference:.1e} of the model's"


def _batch() -> Any:
    """Return `PAIRS` packed into one batch of two rows."""
    sources, targets = zip(*PAIRS)
    return tuple(map(Tensor, build_batch([[0, 1, 2], [3, 4, 5]], sources, targets, (2, 16), 2)))


def _skip_unless_chip_can_train() -> None:
    """Raise Skipped if this chip cannot train."""
    if not current_chip().can_train:
        raise Skipped(f"{current_chip().title} supports only inference")
