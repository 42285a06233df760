"""Checks how a device is chosen and started."""

from unittest.mock import Mock, call

import pytest

from transformer import UserError
from transformer.runtime import chips, device


def test_an_old_mindspore_is_refused_with_the_supported_range(monkeypatch):
    monkeypatch.setattr(chips, "mindspore_version", lambda: (2, 4, 10))
    with pytest.raises(UserError, match=r"2\.4\.10.*2\.7 to 2\.10"):
        chips.check_device_request("cpu")


@pytest.mark.skipif(chips.host_may_have_npu(), reason="this host may have an NPU")
def test_mindspore_accepts_the_arguments_of_the_early_copy():
    tensor = device.zeros((2,), device.ms.int32)
    if chips.mindspore_version() < (2, 7, 1):
        assert device._copy_to_npu(tensor) is tensor
    else:  # MindSpore accepts the arguments, and fails only because there is no NPU.
        with pytest.raises(RuntimeError, match=r"(?i)device"):
            device._copy_to_npu(tensor)


def test_a_process_cannot_change_its_device():
    with pytest.raises(UserError, match="already runs on cpu"):
        device.start_device("gpu")


def test_an_npu_is_set_up_in_the_order_that_mindspore_needs(monkeypatch):
    calls = Mock()
    monkeypatch.setattr(device, "_started", [])
    monkeypatch.setattr(chips, "host_may_have_npu", lambda: True)
    monkeypatch.setattr(device, "device_count", lambda kind: 8)
    for name in ("set_device", "set_deterministic"):
        monkeypatch.setattr(device.ms, name, getattr(calls, name))
    with device.assume_chip("ascend910b"):
        with pytest.raises(UserError, match="0 to 7"):
            device.start_device("ascend:8")
        device.start_device("ascend:3", deterministic=True)
    assert calls.mock_calls == [call.set_device("Ascend", 3), call.set_deterministic(True)]
    assert device.ms.context.get_jit_config()["jit_level"] == "O0"


def test_native_dropout_gets_a_different_seed_for_each_seed_rank_and_resume():
    seeds = []
    for seed, rank, update in ((1, 0, 0), (1, 1, 0), (1, 0, 500), (2, 0, 0), (1, 0, 0)):
        device.seed_native_dropout(seed, rank, update)
        seeds.append(device.ms.initial_seed())
    assert len(set(seeds)) == 4 and seeds[0] == seeds[-1]
