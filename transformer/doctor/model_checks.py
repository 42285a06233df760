"""Whole graphs: training, overflow, the all-reduce and an export."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import mindspore as ms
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
from transformer.text.tokenizers.pair import Tokenizers
from transformer.text.tokenizers.sentence_piece import train_sentence_piece
from transformer.training.step.train_step import TrainStep

# The losses of `check_updates` on a CPU in fp32. A test derives them with PyTorch.
CPU_LOSSES = (4.53007, 3.41596, 2.83774, 2.49555, 2.27759)
PAIRS = [
    ([4 + at, 9, 20 + at, 3][at % 3 :], [30 - at, 5 + at, 11, 7, 3][at % 4 :]) for at in range(6)
]


def doctor_config(precision: str, settings: RuntimeConfig) -> Config:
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
    _need_training()
    trainer, losses = TrainStep(config, micro_batches, planned_updates=5), []
    for _ in CPU_LOSSES:
        trainer.update([_batch()] * micro_batches)
        losses.append(trainer.cell.report().loss)
    tolerance = max(TOLERANCE[trainer.model.backend.precision], 1e-3)
    return f"{len(losses)} losses {compare([np.array(losses)], [np.array(CPU_LOSSES)], tolerance)}"


def check_updates_together(config: Config, group: ProcessGroup, has_finite_scores: bool) -> str:
    """Every rank and micro-batch has the same pairs, so the losses are those of one alone."""
    if group.size == 1 or not has_finite_scores:
        raise Skipped("one rank" if group.size == 1 else "another check has failed")
    return check_updates(config, micro_batches=2)


def check_early_copy(config: Config) -> str:
    if not (current_chip().is_ascend and config.runtime.prefetch):
        raise Skipped("batches are not sent ahead")
    values = np.arange(1, 513, dtype=np.int32).reshape(8, 64)
    sent = to_device(values)
    return compare([ms.jit(_doubled)(sent).asnumpy()], [2 * values], 0.0)


def _doubled(values: Tensor) -> Tensor:
    return values + values


def check_overflow(config: Config, micro_batches: int) -> str:
    """Overflow one forward pass in fp16, then one backward pass, then neither."""
    _need_training()
    config = config.model_copy(deep=True)
    config.training.precision = "fp16"
    config.model.dropout = 0.1  # whose integer arithmetic must not count as an overflow
    trainer = TrainStep(config, micro_batches, planned_updates=5)
    cell, weights = trainer.cell, trainer.model.export_weights()

    def is_unchanged() -> bool:
        now = trainer.model.export_weights()
        return all(np.array_equal(now[name], weights[name]) for name in weights)

    name = "decoder.layers.0.feed_forward.down.weight"
    trainer.model.load_weights({**weights, name: np.sign(weights[name]) * 6e4})
    cell(*_batch())
    if cell.report().skipped == 0 and micro_batches == 1:
        raise Mismatch("an overflow in the forward pass went unseen")
    trainer.model.load_weights(weights)
    for _ in range(micro_batches - 1):
        cell(*_batch())
    if cell.report().skipped != 1 or not is_unchanged() or cell.loss_scale.asnumpy() != 128:
        raise Mismatch(
            "an overflow in the forward pass did not skip the update and halve the scale"
        )
    overwrite(cell.loss_scale, 2.0**30)
    trainer.update([_batch()] * micro_batches)
    if cell.report().skipped != 2 or not is_unchanged():
        raise Mismatch("an overflow in the backward pass did not skip the update")
    overwrite(cell.loss_scale, 256.0)
    trainer.update([_batch()] * micro_batches)
    if cell.report().skipped != 2 or is_unchanged():
        raise Mismatch("a sound update after an overflow was skipped")
    return (
        f"seen by {'the float status' if current_chip().saturates else 'inf and NaN'}, and skipped"
    )


def check_all_reduce(group: ProcessGroup) -> str:
    if group.size == 1:
        raise Skipped("one rank; pass --ranks N to check several")
    values = np.arange(1, 2**16 + 1, dtype=np.float32)
    found = AllReduceSum()(Tensor(values * (group.rank + 1))).asnumpy()
    return f"{group.size} ranks, {compare([found], [values * sum(range(group.size + 1))], 1e-6)}"


def check_export(config: Config) -> str:
    tokenizer = train_sentence_piece([line for pair in sample_pairs("valid") for line in pair], 330)
    spec = ModelSpec.from_config(config).model_copy(update={"vocab_size": tokenizer.vocab_size})
    model = Transformer(spec, inference_backend(config.training.precision))
    with tempfile.TemporaryDirectory() as scratch:
        card = ModelCard(spec, Tokenizers(tokenizer, tokenizer), DecodingConfig(), None)
        difference = export_mindir(model, card, Path(scratch) / "export")
    return f"beam search on the reloaded graphs is within {difference:.1e} of the model"


def _batch() -> Any:
    sources, targets = zip(*PAIRS)
    return tuple(map(Tensor, build_batch([[0, 1, 2], [3, 4, 5]], sources, targets, (2, 16), 2)))


def _need_training() -> None:
    if not current_chip().can_train:
        raise Skipped(f"{current_chip().title} is for inference")
