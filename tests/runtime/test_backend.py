"""The precision and the kernels that each chip gets."""

import pytest

from tests.helpers import (
    tiny_config,
)
from transformer import UserError
from transformer.runtime.backend import optimizer_kernel, training_backend
from transformer.runtime.chips import ascend_chip
from transformer.runtime.device import assume_chip
from transformer.runtime.overflow import FloatStatusMonitor, overflow_monitor

ALL_PORTABLE = "runtime={attention: portable, norm: portable, optimizer: portable, dropout: hashed}"


@pytest.mark.parametrize(
    ("chip", "overrides", "expected"),
    [
        ("cpu", [], "fp32 fused fused hashed"),
        ("cpu", ["runtime.cpu_kernels=portable"], "fp32 portable portable hashed"),
        ("cpu", ["training.precision=fp16"], "fp16 portable portable hashed"),
        ("cpu", ["runtime={cpu_kernels: portable, norm: fused}"], "fp32 portable portable hashed"),
        ("ascend910", [], "fp16 portable ascend hashed"),
        ("ascend910", ["model.norm=rms"], "fp16 portable portable hashed"),
        ("ascend910b", [], "bf16 flash ascend hashed"),
        ("ascend910_93", ["model.norm=rms"], "bf16 flash ascend hashed"),
        ("ascend910b", ["training.precision=fp32"], "fp32 portable ascend hashed"),
        ("ascend910b", ["model.heads=4"], "bf16 portable ascend hashed"),
        ("ascend910b", ["model.attention_dropout=0.1"], "bf16 flash ascend hashed"),
        ("ascend910b", ["runtime.deterministic=true"], "bf16 flash ascend hashed"),
        ("ascend910b", ["runtime.dropout=native"], "bf16 flash ascend native"),
        ("ascend910b", [ALL_PORTABLE], "bf16 portable portable hashed"),
    ],
)
def test_what_each_chip_gets(chip, overrides, expected):
    config = tiny_config(*overrides)
    with assume_chip(chip):
        backend = training_backend(config)
        assert [
            backend.precision,
            backend.attention,
            backend.norm,
            backend.dropout,
        ] == expected.split()
        fast = "fused" if backend.is_fused else "stock"
        assert optimizer_kernel(config) == ("portable" if ALL_PORTABLE in overrides else fast)
        assert isinstance(overflow_monitor(), FloatStatusMonitor) == (chip == "ascend910")


def test_an_unknown_npu_gets_no_fused_kernel():
    chip = ascend_chip("ascend999")
    assert chip.is_ascend and not (
        chip.has_flash_attention or chip.fused_norms or chip.has_fused_optimizer
    )


@pytest.mark.parametrize(
    ("chip", "override", "named"),
    [
        ("ascend910", "training.precision=bf16", "910A"),
        ("ascend910", "runtime.attention=flash", "no flash attention"),
        ("ascend910b", "runtime={dropout: native, deterministic: true}", "deterministic"),
        ("cpu", "runtime.dropout=native", "runtime.dropout"),
    ],
)
def test_a_setting_that_the_chip_cannot_honour_is_refused(chip, override, named):
    with assume_chip(chip), pytest.raises(UserError, match=named):
        training_backend(tiny_config(override))
