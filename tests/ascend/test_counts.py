"""One update of the base model must not ask more of an NPU than docs/ascend.md says."""

import pytest

from tests.npu_emulator import unavailable_reason
from tests.npu_emulator.update_counts import count_update

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(unavailable_reason()), reason=unavailable_reason() or ""),
]


@pytest.mark.parametrize(
    ("chip", "launches", "legacy_launches", "waits"),
    [
        ("a2", 1184, 6, 2),
        pytest.param("a3", 1184, 6, 2, marks=pytest.mark.exhaustive),
        pytest.param("910a", 1594, 14, 2, marks=pytest.mark.exhaustive),
    ],
)
def test_an_update_stays_within_its_counts(chip, launches, legacy_launches, waits):
    counts = count_update(chip)
    assert 0 < counts.launches <= launches
    assert counts.legacy_launches <= legacy_launches
    assert counts.waits <= waits
    assert counts.ai_cpu_launches == counts.online_compiled_launches == 0
    assert counts.loss_bytes < (8e9 if chip == "910a" else 6e9)
