"""The emulator's collectives refuse what HCCL refuses, and calls on which the ranks disagree."""

import socket
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.npu_emulator import collectives, unavailable_reason
from tests.npu_emulator.collectives import Call

pytestmark = pytest.mark.skipif(bool(unavailable_reason()), reason=unavailable_reason() or "")


def run_calls(calls):
    """Let rank N of a new group make call N on values of N + 1, and return a future for each."""
    name = uuid.uuid4().hex
    host, worker = socket.socketpair()

    def run(rank):
        group = collectives.Group(name, rank, len(calls), worker)
        values = np.full(calls[rank].count, rank + 1.0)
        return collectives.result(calls[rank], group.exchange(calls[rank], values), rank).tolist()

    with host, worker, ThreadPoolExecutor(len(calls)) as threads:
        return [threads.submit(run, rank) for rank in range(len(calls))]


@pytest.mark.parametrize(
    ("chip", "refused"),
    [
        ("910a", {"bool", "int16", "bfloat16"}),
        ("a2", {"bool"}),
        ("a3", {"bool"}),
        ("310p", {"bool", "int64", "bfloat16"}),
    ],
)
def test_each_chip_reduces_only_its_own_types(chip, refused):
    for dtype in ("bool", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32"):
        call = Call("ReduceScatter", dtype, 4, 0)
        if dtype in refused:
            with pytest.raises(ValueError, match=dtype):
                collectives.check(chip, call, 2)
        else:
            collectives.check(chip, call, 2)


@pytest.mark.parametrize(
    ("name", "expected"), [("ReduceScatter", [6]), ("AllGather", [1, 1, 1, 2, 2, 2, 3, 3, 3])]
)
def test_three_ranks_get_their_results(name, expected):
    results = run_calls([Call(name, "float32", 3, 0)] * 3)
    assert [result.result() for result in results] == [expected] * 3


@pytest.mark.parametrize("change", [{"count": 6}, {"dtype": "float16"}, {"name": "AllGather"}])
def test_ranks_that_disagree_all_fail(change):
    call = Call("ReduceScatter", "float32", 4, 0)
    for result in run_calls([call, call._replace(**change)]):
        with pytest.raises(ValueError, match="The ranks are in different collectives"):
            result.result()
