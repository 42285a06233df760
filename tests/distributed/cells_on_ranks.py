"""A training script such as a user would write, which `msrun` runs on two ranks.

Each rank pickles its results into the folder that the first argument names.
"""

import contextlib
import itertools
import os
import pickle
import socket
import struct
import sys
import time
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import communication, nn, ops

from tests.helpers import lay_out, random_pairs, tensors, tiny_config
from transformer import TransformerNetworkWithLoss, UserError
from transformer import (
    TransformerTrainAccumulationAllReducePostWithLossScaleCell as AccumulationCell,
)
from transformer import TransformerTrainOneStepCell as OneStepCell
from transformer import TransformerTrainOneStepWithLossScaleCell as LossScaleCell
from transformer.distributed import all_reduce, group

PAIRS = random_pairs(12)
reduced_sizes = []
barrier_numbers = itertools.count()


def record(values):
    reduced_sizes.append(values.size)
    return values


class RecordedSum(all_reduce.AllReduceSum):
    """An all-reduce that records its size each time it is actually executed."""

    def __init__(self):
        super().__init__()
        self.record = ops.Custom(record, lambda shape: shape, lambda dtype: dtype, "pyfunc")

    def construct(self, values):
        return self.record(self.all_reduce(values))


def barrier():
    """Wait for the other rank. This barrier uses files, so that it sends no network traffic."""
    name = f"meeting{next(barrier_numbers)}-"
    (Path(sys.argv[1]) / f"{name}{os.environ['RANK_ID']}").touch()
    while len(list(Path(sys.argv[1]).glob(f"{name}*"))) < 2:
        time.sleep(0.01)


def bytes_sent():
    """Return the number of bytes that this process's TCP sockets have sent.

    The kernel counts them, so the number includes every collective.
    """
    barrier()  # If the other rank ran ahead, this rank would send replies to it.
    time.sleep(0.3)  # Sends are asynchronous.
    by_socket = {}
    for entry in list(Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(OSError):
            if entry.is_socket():
                with socket.fromfd(int(entry.name), 0, 0) as connection:
                    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
                sent, retransmitted = struct.unpack_from("QQ", info, 200)
                by_socket[entry.stat().st_ino] = sent - retransmitted
    barrier()
    return sum(by_socket.values())


def train_with_ms_model(cell_class, rank):
    """Train with `ms.Model.train` on this rank's half of the data, and return the weights."""
    network = TransformerNetworkWithLoss(tiny_config())
    options = {"accumulation_steps": 2} if cell_class is AccumulationCell else {}
    optimizer = nn.SGD(network.trainable_params(), 0.1)
    cell = cell_class(network, optimizer, clip="none", bucket_megabytes=0.02, **options)
    batch = lay_out(PAIRS, [[pair] for pair in range(rank, 12, 2)], (6, 8))
    dataset = ms.dataset.NumpySlicesDataset(batch._asdict(), shuffle=False).batch(
        3 if options else 6
    )
    ms.Model(cell).train(3, dataset, dataset_sink_mode=False)
    return network.transformer.export_weights()


def accumulate_with_an_overflow_on_rank_one(rank):
    """Run nine micro-batches, of which the fifth overflows on rank 1, and describe each call."""
    network = TransformerNetworkWithLoss(tiny_config("training.precision=fp16"))
    scaler = nn.DynamicLossScaleUpdateCell(64.0, 2, 1000)
    cell = AccumulationCell(network, nn.SGD(network.trainable_params(), 0.1), scaler, 3)
    cell.sum_over_ranks = cell.gradient_buffers.reducer.sum_over_ranks = RecordedSum()
    model = network.transformer
    name = "decoder.layers.0.feed_forward.down.weight"
    batch = tensors(lay_out(PAIRS, [[rank], [rank + 2]], (2, 16)))
    calls = []
    for step in range(9):
        weights = model.export_weights()
        sent = bytes_sent()
        if (rank, step) == (1, 4):
            model.load_weights({**weights, name: np.sign(weights[name]) * 6e4})
        reduced_sizes.clear()
        overflow = bool(cell(*batch)[1])
        if (rank, step) == (1, 4):
            model.load_weights(weights)
        calls.append(
            {
                "overflow": overflow,
                "scale": float(cell.loss_scale.asnumpy()),
                "reduced": list(reduced_sizes),
                "bytes": bytes_sent() - sent,
                "weights": model.export_weights(),
            }
        )
    return calls


def exchange_values(rank):
    """Exchange values and an error through the process group, and return what this rank got."""
    ranks = group.join_group("cpu", deterministic=False)
    assert ranks.rank == rank

    def refuse():
        raise UserError("only rank 0 knows")

    results = {
        "gathered": ranks.gather("鹰" * 3000 * ranks.rank),
        "leader_result": ranks.run_on_leader(lambda: time.sleep(0.5) or os.environ["RANK_ID"]),
    }
    try:
        ranks.run_on_leader(refuse)
    except UserError as error:
        results["error"] = str(error)
    return results


def main():
    ms.set_device("CPU")
    ms.set_context(mode=ms.GRAPH_MODE)
    ms.device_context.cpu.op_tuning.threads_num(1)
    communication.init()
    if os.environ["MS_ROLE"] == "MS_SCHED":
        return
    ms.set_auto_parallel_context(parallel_mode=ms.ParallelMode.DATA_PARALLEL, gradients_mean=True)
    rank = communication.get_rank()
    results = {
        "trained": [
            train_with_ms_model(cell_class, rank)
            for cell_class in (OneStepCell, LossScaleCell, AccumulationCell)
        ],
        "calls": accumulate_with_an_overflow_on_rank_one(rank),
        "exchanged": exchange_values(rank),
    }
    (Path(sys.argv[1]) / f"rank{rank}").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main()
