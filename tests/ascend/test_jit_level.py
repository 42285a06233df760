"""Tests of `runtime.jit_level`."""

import pytest

from tests.helpers import tiny_config
from tests.npu_emulator import run_on_emulator, unavailable_reason
from transformer import TransformerNetworkWithLoss, UserError
from transformer.runtime.device import assume_chip

SCRIPT = """
import mindspore as ms
import transformer
from tests.helpers import lay_out, packed_rows, random_pairs, tensors, tiny_config

ms.set_context(mode=ms.{mode})
network = transformer.TransformerNetworkWithLoss(tiny_config("runtime.jit_level=O1"))
pairs = random_pairs(4)
network(*tensors(lay_out(pairs, packed_rows(pairs), (4, 16))))
"""


@pytest.mark.parametrize("chip", ["cpu", "ascend910"])
def test_o1_is_refused_on_a_chip_without_operator_fusion(chip):
    with assume_chip(chip), pytest.raises(UserError, match="jit_level is O1"):
        TransformerNetworkWithLoss(tiny_config("runtime.jit_level=O1"))


@pytest.mark.exhaustive
@pytest.mark.skipif(bool(unavailable_reason()), reason=unavailable_reason() or "")
@pytest.mark.parametrize("mode", ["GRAPH_MODE", "PYNATIVE_MODE"])
def test_o1_reaches_the_fusing_compiler(mode, tmp_path):
    # That compiler, DVM, makes machine code for the NPU, so the emulator cannot go any further.
    (tmp_path / "script.py").write_text(SCRIPT.format(mode=mode))
    assert "DVM EXCEPTION" in run_on_emulator("a2", "python", "script.py", cwd=tmp_path).stderr
