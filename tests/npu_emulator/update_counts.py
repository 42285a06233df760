"""Count what one update of a model asks an NPU to do.

`count_update` runs this module as a program over the emulator, which computes nothing large.
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.npu_emulator import Log, mark, read_log, run_on_emulator
from tests.npu_emulator.environment import on_ranks
from tests.npu_emulator.log import launch_bytes
from transformer.config.loading import load_config, recipes_folder
from transformer.runtime.rank_layout import RankLayout

TRAINING_CHIPS = ("910a", "a2", "a3")


class UpdateCounts(NamedTuple):
    """The counts for one update, from the upload of its batches to its last launch."""

    launches: int
    legacy_launches: int
    ai_cpu_launches: int
    online_compiled_launches: int
    waits: int
    device_copies: int  # Copies within the device are work for its stream too, but no launches.
    loss_bytes: int  # The loss and its gradients for one micro-batch, with the output projection.
    total_bytes: int
    planned_bytes: int
    log: Log  # The events of the update.
    loss_log: Log  # The launches that `loss_bytes` counts.


def count_update(
    chip, overrides=(), *, recipe="wmt14_base", rows=32, length=256, micro_batches=1, ranks=1
):
    """Return the counts for the second update of a recipe, because the first one also sets up.

    `overrides` has the form of `mindseq train --set`. Reading the update's report is not counted.
    With several `ranks`, only rank 0 trains, and the emulator imitates the others.
    """
    _load_config(recipe, overrides)  # This reports a wrong override before the emulator starts.
    arguments = json.dumps([recipe, list(overrides), rows, length, micro_batches])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log")
        command = ("python", "-m", "tests.npu_emulator.update_counts", arguments)
        options = {}
        if ranks > 1:
            command = on_ranks(ranks, *command)
            options = {"cards": ranks, "imitates_ranks": True}
        done = run_on_emulator(
            chip, *command, compute=False, log=path, cwd=folder, timeout=3600, **options
        )
        if done.returncode:
            output = Path(folder, "worker_0.log").read_text() if ranks > 1 else done.stderr
            raise RuntimeError(f"The update failed on the {chip}:\n{output[-6000:]}")
        whole_log = read_log(path, 0 if ranks > 1 else None)
    log = whole_log.between("start", "end")
    loss_log = whole_log.between("loss start", "loss end")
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


def _load_config(recipe, overrides):
    return load_config(recipes_folder() / f"{recipe}.yaml", list(overrides))


def _run_updates(recipe, overrides, rows, length, micro_batches):
    """Run two updates, with markers around the second. This runs over the emulator."""
    from transformer.runtime import device

    config = _load_config(recipe, overrides)
    device.start_device("ascend", config.runtime.deterministic)
    if "MS_ROLE" in os.environ and _join_job(config) != 0:
        return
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
    if report.skipped or report.tokens != rows * length * micro_batches * step.cell.data_ranks:
        sys.exit(f"The counts are not those of a whole update. See no_compute.py. {report}")
    _run_loss_alone(step, device.to_device(arrays[0]), device.to_device(arrays[1]))


def _join_job(config):
    """Join every group that the model will use, and return this rank."""
    from transformer.distributed.collectives import group_name
    from transformer.distributed.host_collectives import init_communication

    rank, ranks = init_communication("ascend", config.runtime.deterministic)
    layout = RankLayout(rank, ranks, config.parallel.tensor)
    for group in (layout.tensor_group, layout.data_group):
        if group.size > 1:
            group_name(group)
    return rank


def _run_loss_alone(step, labels, mask):
    """Run the loss and its gradients between markers, as the update mixes them with other work."""
    import mindspore as ms

    from transformer.runtime.jit import jit

    table_shape = (step.network.loss.vocab_size, step.model.spec.hidden_size)
    states = ms.Tensor(np.zeros((labels.size, table_shape[1]), np.float32))
    gradients_of = ms.value_and_grad(step.network.loss, (0, 1))

    def loss_and_gradients(*inputs):
        return gradients_of(*inputs)

    graph = jit(loss_and_gradients)
    inputs = (states, ms.Tensor(np.zeros(table_shape, np.float32)), labels, mask)
    graph(*inputs)
    mark("loss start")
    graph(*inputs)
    mark("loss end")


if __name__ == "__main__":
    _run_updates(*json.loads(sys.argv[1]))
