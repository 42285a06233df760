"""Trains tiny models for 20 updates in the layouts that a JSON file lists, on one or more ranks.

The arguments are that file, and optionally a device. Each case is a list of config overrides.
Rank N writes the results of all cases to `rankN.json`. In a case whose name starts with
"overflow", one update overflows on rank 1.
"""

import contextlib
import hashlib
import json
import sys
from pathlib import Path

from tests.helpers import lay_out, packed_rows, random_pairs, tensors, tiny_config
from transformer.data.sampler import UpdateLayout
from transformer.distributed.group import join_group
from transformer.runtime.device import overwrite, start_device
from transformer.runtime.rank_layout import RankLayout
from transformer.training.step.train_step import TrainStep

UPDATES = 20
OVERFLOWING_UPDATE = 5
ROWS, ROW_LENGTH = 6, 16


@contextlib.contextmanager
def overflowing(step):
    """Make this rank's activations overflow in fp16, through a weight that it alone changes."""
    gamma = step.model.named_weights()["decoder.layers.0.feed_forward.norm.gamma"]
    values = gamma.asnumpy().copy()
    overwrite(gamma, values * 1e6)
    yield
    overwrite(gamma, values)


def state_digest(step):
    state = step.state_dict()
    digest = hashlib.sha256()
    for array in (*state["model"].values(), *state["optimizer"].values()):
        digest.update(array.tobytes())
    return digest.hexdigest()


def train_case(overrides, rank=0, ranks=1, overflows=False):
    """Return the loss and the gradient norm of each update, and how many values the rank keeps."""
    config = tiny_config(*overrides)
    layout = RankLayout(rank, ranks, config.parallel.tensor)
    rows_per_batch = config.training.tokens_per_batch // ROW_LENGTH
    update_layout = UpdateLayout.plan(ROWS, layout.data_ranks, rows_per_batch)
    step = TrainStep(config, update_layout.micro_batches, UPDATES)
    reports, digests = [], [state_digest(step)]
    for update in range(UPDATES):
        pairs = random_pairs(40, seed=update % 4)
        shares = update_layout.share(packed_rows(pairs, ROW_LENGTH)[:ROWS], layout.data_rank)
        shape = (update_layout.rows_per_batch, ROW_LENGTH)
        with contextlib.ExitStack() as stack:
            if overflows and update == OVERFLOWING_UPDATE:
                stack.enter_context(overflowing(step))
            step.update([tensors(lay_out(pairs, share, shape)) for share in shares])
        digests.append(state_digest(step))
        reports.append(step.cell.report())
    return {
        "losses": [report.loss for report in reports],
        "norms": [report.grad_norm for report in reports],
        "tokens": [report.tokens for report in reports],
        "skipped": reports[-1].skipped,
        "is_unchanged": [before == after for before, after in zip(digests, digests[1:])],
        "kept_values": sum(int(weight.size) for weight in step.model.named_weights().values()),
    }


def main():
    device = sys.argv[2] if len(sys.argv) > 2 else "cpu"
    group = join_group(device, deterministic=False)
    start_device(device)
    cases = json.loads(Path(sys.argv[1]).read_text())
    results = {
        name: train_case(
            case, group.rank, group.size, name.startswith("overflow") and group.rank == 1
        )
        for name, case in cases.items()
    }
    Path(f"rank{group.rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
