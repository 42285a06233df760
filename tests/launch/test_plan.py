import json
import logging
import socket

import pytest

from transformer import UserError
from transformer.launch import plan, processes
from transformer.launch.plan import LaunchRequest, make_plan


@pytest.fixture(autouse=True)
def npus(monkeypatch):
    """A host with eight NPUs, unless a test changes the number."""
    host = {"count": 8}
    monkeypatch.delenv(plan.VISIBLE_NPUS, raising=False)
    monkeypatch.setattr(plan.chips, "host_may_have_npu", lambda: host["count"] > 0)
    monkeypatch.setattr(
        plan,
        "count_cards",
        lambda kind, listed=None: sum(one < host["count"] for one in listed or range(8)),
    )
    return host


@pytest.fixture
def table(tmp_path):
    """Writes a rank table of two servers, after `change` has had its way with it."""

    def write(change=lambda table: None):
        servers = [
            {
                "server_id": f"127.0.0.{1 + server}",
                "device": [
                    {
                        "device_id": str(4 + at),
                        "device_ip": f"127.1.{server}.{at}",
                        "rank_id": str(2 * server + at),
                    }
                    for at in range(2)
                ],
            }
            for server in range(2)
        ]
        content = {
            "version": "1.0",
            "status": "completed",
            "server_count": "2",
            "server_list": servers,
        }
        change(content)
        (tmp_path / "table.json").write_text(json.dumps(content))
        return str(tmp_path / "table.json")

    return write


def card(table, server, at):
    return table["server_list"][server]["device"][at]


def test_no_flags_means_every_npu_and_a_free_port():
    planned = make_plan(LaunchRequest())
    assert (planned.device, planned.local_ranks, planned.master_addr) == (
        "ascend",
        range(8),
        "127.0.0.1",
    )
    socket.create_server(("127.0.0.1", planned.master_port)).close()


def test_with_no_npu_it_says_so_and_takes_two_cpu_ranks(npus, caplog):
    npus["count"] = 0
    with caplog.at_level(logging.WARNING):
        planned = make_plan(LaunchRequest())
    assert (planned.device, planned.total_ranks) == ("cpu", 2)
    assert "No NPU" in caplog.text
    with pytest.raises(UserError, match="no NPU"):
        make_plan(LaunchRequest(devices="0,1"))


def test_a_device_list_reaches_the_ranks_with_their_share_of_the_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "usable_cores", lambda: 96)
    monkeypatch.delenv("MINDSEQ_THREADS", raising=False)
    environment = processes.rank_environment(make_plan(LaunchRequest(devices="6, 1-3")), tmp_path)
    assert (environment["ASCEND_RT_VISIBLE_DEVICES"], environment["MINDSEQ_THREADS"]) == (
        "1,2,3,6",
        "24",
    )


def test_a_rank_table_gives_msrun_the_whole_cluster(table, tmp_path):
    planned = make_plan(
        LaunchRequest(rank_table=table(lambda one: one["server_list"].reverse()), node_rank=1)
    )
    assert (planned.local_ranks, planned.npus) == (range(2, 4), [4, 5])
    assert set(processes.msrun_command(planned, tmp_path, [])) >= {
        "--worker_num=4",
        "--local_worker_num=2",
        "--node_rank=1",
        "--master_addr=127.0.0.1",
        "--master_port=8118",
        "--join=True",
        f"--rank_table_file={tmp_path / 'table.json'}",
    }


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda one: one.update(status="initializing"), "completed"),
        (lambda one: one.update(server_count="3"), "server_count is 3"),
        (lambda one: one.update(server_list=[]), "server_list"),
        (lambda one: card(one, 1, 1).update(rank_id="0"), "each of 0 to 3"),
        (lambda one: card(one, 1, 1).update(rank_id=3), "rank_id should be in quotes"),
        (lambda one: card(one, 1, 1).update(device_id="4"), "device_id"),
        (lambda one: card(one, 1, 1).update(device_ip="127.1.0.0"), "given twice"),
        (lambda one: card(one, 1, 1).update(device_ip="x"), "IPv4"),
        (lambda one: card(one, 0, 0).pop("device_ip"), "device_ip is missing"),
        (lambda one: one["server_list"][1]["device"].pop(), "as many devices"),
    ],
)
def test_a_bad_rank_table_is_refused(table, change, named):
    with pytest.raises(UserError, match=rf"table\.json.*{named}"):
        make_plan(LaunchRequest(rank_table=table(change), node_rank=1))


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"ranks": 0}, "--ranks"),
        ({"ranks": 9}, "8 devices are visible"),
        ({"devices": "0,0"}, "twice"),
        ({"devices": "a"}, "--devices"),
        ({"devices": "7,8"}, "1 devices are visible"),
        ({"devices": "0,1", "ranks": 3}, "2 devices are listed"),
        ({"devices": "0", "device": "cpu"}, "name NPUs"),
        ({"device": "ascend:3"}, "--devices"),
        ({"nodes": 2}, "--node-rank"),
        ({"nodes": 2, "node_rank": 2, "master_addr": "127.0.0.1"}, "0 to 1"),
        ({"master_port": 70000}, "--master-port"),
    ],
)
def test_bad_flags_are_refused(flags, named):
    with pytest.raises(UserError, match=named):
        make_plan(LaunchRequest(**flags))


def test_a_taken_port_is_refused():
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(UserError, match="cannot listen"),
    ):
        make_plan(LaunchRequest(master_port=taken.getsockname()[1]))
