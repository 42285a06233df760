"""A user's own script, for msrun with two ranks. Each rank pickles what it saw into argv[1]."""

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
from transformer.distributed import all_reduce, rank_group

PAIRS = random_pairs(12)
reduced_sizes = []
meetings = itertools.count()


def record(values):
    reduced_sizes.append(values.size)
    return values


class RecordedSum(all_reduce.AllReduceSum):
    """Notes each all-reduce when it has really run."""

    def __init__(self):
        super().__init__()
        self.record = ops.Custom(record, lambda shape: shape, lambda dtype: dtype, "pyfunc")

    def construct(self, values):
        return self.record(self.all_reduce(values))


def meet():
    """Wait for the other rank, by files and not by the network."""
    name = f"meeting{next(meetings)}-"
    (Path(sys.argv[1]) / f"{name}{os.environ['RANK_ID']}").touch()
    while len(list(Path(sys.argv[1]).glob(f"{name}*"))) < 2:
        time.sleep(0.01)


def bytes_sent():
    """By this process's TCP sockets, as the kernel counts them: no collective can get past this."""
    meet()  # a rank that ran ahead would make this one send replies
    time.sleep(0.3)  # sends are asynchronous
    by_socket = {}
    for entry in list(Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(OSError):
            if entry.is_socket():
                with socket.fromfd(int(entry.name), 0, 0) as one:
                    info = one.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
                sent, sent_again = struct.unpack_from("QQ", info, 200)
                by_socket[entry.stat().st_ino] = sent - sent_again
    meet()
    return sum(by_socket.values())


def under_model_train(cell_class, rank):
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
    network = TransformerNetworkWithLoss(tiny_config("training.precision=fp16"))
    scaler = nn.DynamicLossScaleUpdateCell(64.0, 2, 1000)
    cell = AccumulationCell(network, nn.SGD(network.trainable_params(), 0.1), scaler, 3)
    cell.sum_over_ranks = cell.reduce_gradients.sum_over_ranks = RecordedSum()
    model, name = network.transformer, "decoder.layers.0.feed_forward.down.weight"
    batch, calls = tensors(lay_out(PAIRS, [[rank], [rank + 2]], (2, 16))), []
    for step in range(9):
        weights, sent = model.export_weights(), bytes_sent()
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


def talk():
    rank_group._BEAT_SECONDS = 0.05
    group = rank_group.RankGroup()

    def refuse():
        raise UserError("only rank 0 knows")

    seen = {
        "gathered": group.gather("鹰" * 3000 * group.rank),
        "led": group.run_on_leader(lambda: time.sleep(0.5) or os.environ["RANK_ID"]),
    }
    try:
        group.run_on_leader(refuse)
    except UserError as error:
        seen["error"] = str(error)
    return seen


def main():
    ms.set_device("CPU")
    ms.set_context(mode=ms.GRAPH_MODE)
    ms.device_context.cpu.op_tuning.threads_num(1)
    communication.init()
    if os.environ["MS_ROLE"] == "MS_SCHED":
        return
    ms.set_auto_parallel_context(parallel_mode=ms.ParallelMode.DATA_PARALLEL, gradients_mean=True)
    rank = communication.get_rank()
    seen = {
        "trained": [
            under_model_train(one, rank) for one in (OneStepCell, LossScaleCell, AccumulationCell)
        ],
        "calls": accumulate_with_an_overflow_on_rank_one(rank),
        "talk": talk(),
    }
    (Path(sys.argv[1]) / f"rank{rank}").write_bytes(pickle.dumps(seen))


if __name__ == "__main__":
    main()
