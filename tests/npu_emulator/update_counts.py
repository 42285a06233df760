"""Count what one update of a model asks an NPU to do.

`count_update` runs this module as a program over the emulator, which computes nothing large.
"""

import json
import math
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.npu_emulator import Log, mark, read_log, run_on_emulator
from tests.npu_emulator.log import launch_bytes, tensors_in
from transformer.config.loading import load_config, recipes_folder

TRAINING_CHIPS = ("910a", "a2", "a3")
_MAX_VOCABULARY_PADDING = 256


class UpdateCounts(NamedTuple):
    """The counts for one update, from the upload of its batches to its last launch."""

    launches: int
    legacy_launches: int
    ai_cpu_launches: int
    online_compiled_launches: int
    waits: int
    device_copies: int  # Copies within the device are work for its stream too, but no launches.
    loss_bytes: int
    total_bytes: int
    planned_bytes: int
    log: Log  # The events of the update.
    loss_log: Log  # The launches that `loss_bytes` counts.


def count_update(chip, overrides=(), *, recipe="wmt14_base", rows=32, length=256, micro_batches=1):
    """Return the counts for the second update of a recipe, because the first one also sets up.

    `overrides` has the form of `mindseq train --set`. Reading the update's report is not counted.
    """
    config = _load_config(recipe, overrides)
    arguments = json.dumps([recipe, list(overrides), rows, length, micro_batches])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log")
        command = ("python", "-m", "tests.npu_emulator.update_counts", arguments)
        done = run_on_emulator(chip, *command, compute=False, log=path, cwd=folder, timeout=3600)
        if done.returncode:
            raise RuntimeError(f"The update failed on the {chip}:\n{done.stderr[-6000:]}")
        log = read_log(path).between("start", "end")
    loss_log = _loss_launches(log, config.tokenizer.vocab_size, config.model.hidden_size)
    return UpdateCounts(
        launches=len(log.launches),
        legacy_launches=len(log.legacy_launches),
        ai_cpu_launches=len(log.ai_cpu_launches),
        online_compiled_launches=len(log.online_compiled_launches),
        waits=len(log.waits),
        device_copies=sum(copy["direction"] == "device_to_device" for copy in log.copies),
        loss_bytes=sum(map(launch_bytes, loss_log.launches)),
        total_bytes=log.bytes_moved,
        planned_bytes=log.planned_bytes,
        log=log,
        loss_log=loss_log,
    )


def _loss_launches(log, vocab_size, hidden_size):
    """Return the launches of the loss, which include the output projection and its gradients.

    They are the launches on a tensor with an axis of the vocabulary, from the first launch on
    logits to the last. With several micro-batches, the embedding's launches between them count too.
    No other axis of the model may have about the size of the vocabulary.
    """

    def vocabulary_axes(launch):
        for tensor in tensors_in([launch["inputs"], launch["outputs"]]):
            for axis, size in enumerate(tensor["shape"]):
                if vocab_size <= size < vocab_size + _MAX_VOCABULARY_PADDING:
                    yield tensor, axis

    def is_logits(tensor, axis):
        # The table has such an axis too, but with `hidden_size` contiguous values for each token.
        values_per_token = math.prod(tensor["shape"]) // tensor["shape"][axis]
        is_table = values_per_token == hidden_size and tensor["strides"][axis] != 1
        return values_per_token > 1 and not is_table

    launches = [launch for launch in log.launches if any(vocabulary_axes(launch))]
    positions = [
        index
        for index, launch in enumerate(launches)
        if any(is_logits(tensor, axis) for tensor, axis in vocabulary_axes(launch))
    ]
    if not positions:
        raise ValueError("No launch has logits, so the loss cannot be found in the log.")
    return Log(launches[positions[0] : positions[-1] + 1])


def _load_config(recipe, overrides):
    return load_config(recipes_folder() / f"{recipe}.yaml", list(overrides))


def _run_updates(recipe, overrides, rows, length, micro_batches):
    """Run two updates, with markers around the second. This runs over the emulator."""
    from transformer.runtime import device

    config = _load_config(recipe, overrides)
    device.start_device("ascend", config.runtime.deterministic)
    from transformer.training.step.train_step import TrainStep

    step = TrainStep(config, micro_batches, planned_updates=100)
    ids = np.random.RandomState(0).randint(4, config.tokenizer.vocab_size, (rows, length))
    arrays = [ids.astype(np.int32), np.ones((rows, length), np.int32)] * 3

    def update():
        step.update([[device.to_device(array) for array in arrays] for _ in range(micro_batches)])

    update()
    mark("start")
    update()
    mark("end")
    report = step.cell.report()
    if report.skipped or report.tokens != rows * length * micro_batches:
        sys.exit(f"The counts are not those of a whole update. See no_compute.py. {report}")


if __name__ == "__main__":
    _run_updates(*json.loads(sys.argv[1]))
