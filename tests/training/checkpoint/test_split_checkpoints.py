"""Checkpoints that several ranks write. Threads stand in for the ranks, so nothing is compiled."""

import errno
import os
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.helpers import assert_same_weights, snapshot, tiny_config
from transformer.distributed.group import MultiProcessGroup
from transformer.distributed.leader_link import LeaderLink
from transformer.model.spec import ModelSpec
from transformer.model.weight_slices import WeightSlice, kept_slice
from transformer.runtime.rank_layout import RankLayout
from transformer.training.checkpoint import split_writer
from transformer.training.checkpoint.folder import Checkpoint, DamagedCheckpoint
from transformer.training.checkpoint.split_writer import SplitCheckpointWriter
from transformer.training.run_folder import RunFolder
from transformer.utils import host_memory
from transformer.utils.errors import RunError
from transformer.utils.files import OpenFile
from transformer.utils.tensor_files import LazyTensors, TensorFile

TABLE = ModelSpec.from_config(
    tiny_config("model={heads: 4, kv_heads: 2, gated_ffn: true, attention_bias: true}")
).weight_table()
# Each layout is the number of ranks, the number of tensor parallel ranks, and the sharding.
LAYOUTS = [(2, 1, "optimizer"), (3, 1, "full"), (2, 2, "none"), (4, 2, "none"), (6, 2, "full")]
TWO_SHARDS = LAYOUTS[0]


def whole_weights(update):
    rng = np.random.default_rng(update)
    return {name: rng.random(info.shape, np.float32) for name, info in TABLE.items()}


def slices_of(rank, layout):
    return {name: kept_slice(info, RankLayout(rank, *layout)) for name, info in TABLE.items()}


def on_ranks(ranks, work):
    """Call `work(group)` on one thread for each rank, and return the results or the errors."""
    barrier, values = threading.Barrier(ranks, timeout=120), [None] * ranks

    def run(rank):
        def gather(value):
            values[rank] = value
            barrier.wait()
            gathered = list(values)
            barrier.wait()
            return gathered

        try:
            return work(MultiProcessGroup(rank, ranks, gather, LeaderLink([])))
        except RunError as error:
            return error
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(run, range(ranks)))


def start(folder, group, update, layout=TWO_SHARDS, in_background=False):
    """Start a checkpoint, then change everything that it was given, and return the writer."""
    slices = slices_of(group.rank, layout)
    model = {name: slices[name].take(weight) for name, weight in whole_weights(update).items()}
    parts = {"model": model, "cell": {"updates": np.array(update + group.rank, np.int32)}}
    state = {"progress": {"update": update}}
    writer = SplitCheckpointWriter(folder, group, has_npus=True)
    writer.start(update, Checkpoint(parts, state), {"model": slices}, in_background)
    state["progress"]["update"] = None
    for weight in model.values():
        weight.fill(np.nan)
    return writer


def save(folder, update, layout=TWO_SHARDS, in_background=False):
    return on_ranks(
        layout[0], lambda group: start(folder, group, update, layout, in_background).finish(True)
    )


def assert_holds(folder, update):
    checkpoint = folder.load(update)
    assert_same_weights(checkpoint.parts["model"], whole_weights(update))
    assert checkpoint.parts["cell"]["updates"] == update  # It is the value of rank 0.
    assert checkpoint.state == {"progress": {"update": update}}


def file_names(folder):
    return sorted(path.name.removeprefix("update-0000000") for path in folder.folder.iterdir())


@pytest.fixture
def folder(tmp_path):
    """Return the checkpoints of a run, which has those of updates 1 and 2."""
    run = RunFolder(tmp_path)
    run.mark(finished=False)
    for update in (1, 2):
        save(run.checkpoints, update)
    return run.checkpoints


@pytest.fixture
def rank_1_may_write(monkeypatch):
    """Return an event. Until it is set, rank 1 cannot write its file in the background."""
    event = threading.Event()

    def write(path, *arguments, original=split_writer.write_rank_file):
        if "rank-0001" in path.name and threading.current_thread().daemon:
            assert event.wait(120)
        return original(path, *arguments)

    monkeypatch.setattr(split_writer, "write_rank_file", write)
    return event


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_each_value_is_stored_once_and_every_layout_can_read_it(folder, layout):
    assert all(result is True for result in save(folder, 3, layout))
    assert_holds(folder, 3)
    weights, stored = whole_weights(3), folder.load(3).parts["model"]
    files = [TensorFile(folder.rank_path(3, rank)) for rank in range(layout[0])]
    stored_values = sum(np.prod(shape) for file in files for shape in file.shapes.values())
    assert stored_values == sum(weight.size for weight in weights.values()) + 1
    for other_layout in LAYOUTS:
        for name, kept in slices_of(other_layout[0] - 1, other_layout).items():
            np.testing.assert_array_equal(kept.take_from(stored, name), kept.take(weights[name]))


@pytest.mark.parametrize("is_one_file", [False, True])
def test_a_rank_reads_only_its_rows(folder, monkeypatch, is_one_file):
    if is_one_file:
        folder.save(2, Checkpoint({"model": whole_weights(2)}, {}))
    sizes = []

    def read_into(file, buffer, start, original=OpenFile.read_into):
        sizes.append(len(buffer))
        original(file, buffer, start)

    monkeypatch.setattr(OpenFile, "read_into", read_into)
    stored = folder.load(2, verify=False).parts["model"]
    assert sum(sizes) < sum(weight.nbytes for weight in whole_weights(2).values()) / 3  # headers
    sizes.clear()
    slices = slices_of(0, (3, 1, "full"))
    kept_bytes = sum(kept.take_from(stored, name).nbytes for name, kept in slices.items())
    assert sum(sizes) == kept_bytes


def test_without_memory_for_a_copy_a_rank_writes_one_tensor_at_a_time(folder, monkeypatch):
    rows, names = 2**19, list(map(str, range(16)))
    tensor_bytes = 4 * rows
    # The copy of one rank would fit, but both ranks are on this machine.
    monkeypatch.setattr(split_writer, "available_host_bytes", lambda: 2 * 20 * tensor_bytes)

    def write(group):
        tensors = LazyTensors(names, lambda name: np.full(rows, int(name), np.float32))
        kept = WeightSlice((2 * rows,), ((0, 2 * rows),)).shard(group.rank, 2)
        writer = SplitCheckpointWriter(folder, group, has_npus=True)
        slices = {"model": dict.fromkeys(names, kept)}
        writer.start(3, Checkpoint({"model": tensors}, {}), slices, in_background=True)
        return writer.finish(wait=False)

    tracemalloc.start()
    try:
        assert on_ranks(2, write) == [True, True]
        minima = {name: array.min() for name, array in folder.load(3).parts["model"].items()}
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert minima == {name: int(name) for name in names}
    assert peak < 8 * tensor_bytes  # The checkpoint has 32 times as many bytes.


def test_a_checkpoint_counts_only_once_every_rank_has_written(folder, rank_1_may_write):
    def write(group):
        writer = start(folder, group, 3, in_background=True)
        assert not writer.finish(wait=group.is_leader)
        if group.is_leader:
            folder.prune(keep=1, best=None)
            assert folder.updates() == [2] and folder.rank_path(3, 0).exists()
            rank_1_may_write.set()
        assert writer.finish(wait=True)

    assert on_ranks(2, write) == [None, None]
    assert_holds(folder, 2)
    assert_holds(folder, 3)


def test_the_next_job_removes_the_files_of_an_unfinished_checkpoint(folder, tmp_path):
    before = snapshot(folder.folder)
    on_ranks(2, lambda group: start(folder, group, 3).cancel())
    assert folder.rank_path(3, 1).exists()
    assert folder.load_newest().state == {"progress": {"update": 2}}
    with RunFolder(tmp_path).claim():
        assert snapshot(folder.folder) == before


@pytest.mark.parametrize("in_background", [False, True])
@pytest.mark.parametrize("failing_file", ["3.rank-0000.", "3.rank-0001.", "3.safetensors"])
def test_a_full_disk_on_any_rank_gives_all_ranks_one_error(
    folder, monkeypatch, failing_file, in_background
):
    def fsync(descriptor):
        if failing_file in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = snapshot(folder.folder)
    monkeypatch.setattr(os, "fsync", fsync)
    (message,) = set(map(str, save(folder, 3, in_background=in_background)))
    assert failing_file in message and "No space left" in message
    assert snapshot(folder.folder) == before


def test_slices_that_leave_a_gap_do_not_become_a_checkpoint(folder):
    before = snapshot(folder.folder)
    errors = on_ranks(2, lambda group: start(folder, group, 3, (3, 1, "full")).finish(wait=True))
    assert all("do not make up the whole tensor" in str(error) for error in errors)
    assert snapshot(folder.folder) == before


DAMAGES = {
    "missing": lambda path, older: path.unlink(),
    "cut": lambda path, older: path.write_bytes(path.read_bytes()[:-100]),
    "a weight": lambda path, older: path.write_bytes(path.read_bytes()[:-1] + b"\xff"),
    "a slice": lambda path, older: path.write_bytes(
        path.read_bytes().replace(b"[[22, 43]]", b"[[21, 42]]")
    ),
    "another update": lambda path, older: path.write_bytes(older.read_bytes()),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_rank_file_is_named_and_its_checkpoint_is_passed_over(folder, damage):
    DAMAGES[damage](folder.rank_path(2, 1), folder.rank_path(1, 1))
    with pytest.raises(DamagedCheckpoint, match=folder.rank_path(2, 1).name):
        folder.load(2)
    assert folder.load_newest().state == {"progress": {"update": 1}}


def test_the_files_of_a_checkpoint_are_removed_and_set_aside_together(folder):
    save(folder, 3, (3, 1, "full"))
    folder.set_aside_after(2, ".diverged")
    folder.prune(keep=1, best=None)
    folder.remove_leftovers()
    assert file_names(folder) == [
        *("2.rank-0000.safetensors", "2.rank-0001.safetensors", "2.safetensors"),
        *("3.diverged", "3.rank-0000.diverged", "3.rank-0001.diverged", "3.rank-0002.diverged"),
    ]


def test_an_amendment_replaces_the_state_of_its_own_split_checkpoint_only(folder):
    folder.amend(2, {"validated": True})
    assert [folder.load(update).state.get("validated") for update in (1, 2)] == [None, True]


def test_older_releases_find_a_split_checkpoint_and_see_its_newer_version(folder):
    assert (
        TensorFile(folder.folder / "update-00000002.safetensors").metadata["format_version"] == "3"
    )


@pytest.mark.parametrize(("limit", "is_limited"), [("5000", True), ("max", False)])
def test_the_available_memory_respects_a_container(tmp_path, monkeypatch, limit, is_limited):
    files = {"max": limit, "current": "4000", "stat": "anon 3300\ninactive_file 700"}
    for name, content in files.items():
        (tmp_path / f"memory.{name}").write_text(content + "\n")
    monkeypatch.setattr(host_memory, "_CGROUP", tmp_path)
    assert (host_memory.available_host_bytes() == 1700) == is_limited
