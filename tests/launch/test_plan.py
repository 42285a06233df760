"""Tests of how the launcher turns its flags and a rank table into a plan."""

import json
import logging
import socket

import pytest

from transformer import UserError
from transformer.launch import plan, processes
from transformer.launch.plan import LaunchRequest, make_plan


@pytest.fixture(autouse=True)
def npus(monkeypatch):
    """Simulate a host with eight NPUs. A test can change `count` in the returned dict."""
    host = {"count": 8}
    monkeypatch.delenv(plan.VISIBLE_NPUS, raising=False)
    monkeypatch.setattr(plan.chips, "host_may_have_npu", lambda: host["count"] > 0)
    monkeypatch.setattr(
        plan,
        "count_devices",
        lambda kind, listed=None: sum(npu < host["count"] for npu in listed or range(8)),
    )
    return host


@pytest.fixture
def write_table(tmp_path):
    """Return a function that writes a rank table of two servers, edited by `change`."""

    def write(change=lambda content: None):
        servers = [
            {
                "server_id": f"127.0.0.{1 + server}",
                "device": [
                    {
                        "device_id": str(4 + index),
                        "device_ip": f"127.1.{server}.{index}",
                        "rank_id": str(2 * server + index),
                    }
                    for index in range(2)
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


def card(content, server, index):
    return content["server_list"][server]["device"][index]


def test_the_default_plan_uses_every_npu_and_a_free_port():
    planned = make_plan(LaunchRequest())
    assert (planned.device, planned.local_ranks, planned.master_addr) == (
        "ascend",
        range(8),
        "127.0.0.1",
    )
    socket.create_server(("127.0.0.1", planned.master_port)).close()


def test_without_an_npu_the_plan_warns_and_uses_two_cpu_ranks(npus, caplog):
    npus["count"] = 0
    with caplog.at_level(logging.WARNING):
        planned = make_plan(LaunchRequest())
    assert (planned.device, planned.total_ranks) == ("cpu", 2)
    assert "No NPU" in caplog.text
    with pytest.raises(UserError, match="no NPU"):
        make_plan(LaunchRequest(devices="0,1"))


def test_the_ranks_get_the_device_list_and_an_equal_share_of_the_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "usable_cores", lambda: 96)
    monkeypatch.delenv("MINDSEQ_THREADS", raising=False)
    environment = processes.rank_environment(make_plan(LaunchRequest(devices="6, 1-3")), tmp_path)
    assert (environment["ASCEND_RT_VISIBLE_DEVICES"], environment["MINDSEQ_THREADS"]) == (
        "1,2,3,6",
        "24",
    )


def test_a_rank_table_gives_msrun_the_whole_cluster(write_table, tmp_path):
    planned = make_plan(
        LaunchRequest(
            rank_table=write_table(lambda content: content["server_list"].reverse()), node_rank=1
        )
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
    ("change", "fragment"),
    [
        (lambda content: content.update(status="initializing"), "completed"),
        (lambda content: content.update(server_count="3"), "server_count is 3"),
        (lambda content: content.update(server_list=[]), "server_list"),
        (lambda content: card(content, 1, 1).update(rank_id="0"), "each of 0 to 3"),
        (lambda content: card(content, 1, 1).update(rank_id=3), "rank_id should be in quotes"),
        (lambda content: card(content, 1, 1).update(device_id="4"), "device_id"),
        (lambda content: card(content, 1, 1).update(device_ip="127.1.0.0"), "given twice"),
        (lambda content: card(content, 1, 1).update(device_ip="x"), "IPv4"),
        (lambda content: card(content, 0, 0).pop("device_ip"), "device_ip is missing"),
        (lambda content: content["server_list"][1]["device"].pop(), "same number of devices"),
    ],
)
def test_a_bad_rank_table_is_refused(write_table, change, fragment):
    with pytest.raises(UserError, match=rf"table\.json.*{fragment}"):
        make_plan(LaunchRequest(rank_table=write_table(change), node_rank=1))


@pytest.mark.parametrize(
    ("flags", "fragment"),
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
def test_bad_flags_are_refused(flags, fragment):
    with pytest.raises(UserError, match=fragment):
        make_plan(LaunchRequest(**flags))


def test_a_port_that_is_in_use_is_refused():
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(UserError, match="cannot listen"),
    ):
        make_plan(LaunchRequest(master_port=taken.getsockname()[1]))


def with_super_pods(content, *pods):
    """Turn a table into version 1.2, with named servers and without `device_ip`."""
    for index, server in enumerate(content["server_list"]):
        server.update(host_ip=server["server_id"], server_id=f"node_{index}")
        for device in server["device"]:
            del device["device_ip"]
            device["super_device_id"] = device["rank_id"]
    content["version"] = "1.2"
    content["super_pod_list"] = [
        {"super_pod_id": str(index), "server_list": [{"server_id": name} for name in names]}
        for index, names in enumerate(pods or [["node_0", "node_1"]])
    ]
    return content


def test_a_table_of_one_super_pod_needs_no_device_addresses(write_table):
    planned = make_plan(LaunchRequest(rank_table=write_table(with_super_pods), node_rank=1))
    assert (planned.master_addr, planned.local_ranks) == ("127.0.0.1", range(2, 4))


@pytest.mark.parametrize(
    ("change", "fragment"),
    [
        (lambda content: with_super_pods(content, ["node_0"], ["node_1"]), "device_ip is missing"),
        (lambda content: with_super_pods(content, ["node_0"]), "exactly once"),
        (lambda content: with_super_pods(content, ["node_0", "node_1"], ["node_1"]), "once"),
        (lambda content: with_super_pods(content).update(super_pod_list=[1]), "super_pod_id"),
        (lambda content: with_super_pods(content).update(version="1.0"), "device_ip is missing"),
        (
            lambda content: card(with_super_pods(content), 1, 0).pop("super_device_id"),
            "super_device_id is missing",
        ),
        (
            lambda content: card(with_super_pods(content), 1, 0).update(super_device_id="0"),
            "super_device_id 0 is given twice",
        ),
    ],
)
def test_a_bad_table_of_super_pods_is_refused(write_table, change, fragment):
    with pytest.raises(UserError, match=fragment):
        make_plan(LaunchRequest(rank_table=write_table(change), node_rank=1))
