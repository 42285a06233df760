import fcntl
import logging
import os
import struct
import sys
import termios

import pytest

from transformer.training.logging.progress_bar import TrainingProgressBar
from transformer.training.run_progress import RunProgress, Stopwatch


@pytest.mark.parametrize("rows", [24, 0], ids=["a terminal", "a terminal of unknown size"])
@pytest.mark.parametrize(
    ("planned_updates", "percentage", "expected"),
    [
        (10, " 20%|", "update 2/10, loss 1.500, 1,500 tokens/s, 00:16 left"),
        (1, "100%|", "update 2/2, loss 1.500, 1,500 tokens/s, 00:00 left"),
    ],
    ids=["within the plan", "past an estimated length"],
)
def test_progress_is_a_bar_where_one_can_be_drawn_and_else_plain_lines(
    rows, planned_updates, percentage, expected, monkeypatch, caplog
):
    screen, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", rows, 100, 0, 0))
    caplog.set_level(logging.INFO)
    with open(screen, "rb", buffering=0) as drawn, open(terminal, "w") as stream:
        monkeypatch.setattr(sys, "stderr", stream)
        progress = RunProgress()
        display = TrainingProgressBar(Stopwatch(progress), planned_updates, minutes=None)
        for update in (1, 2):
            progress.update, progress.tokens, progress.seconds = update, 3000 * update, 2 * update
            display.show(1.5, {"skipped": 0})
        display.close()
        print("end", file=stream, flush=True)
        shown = b""
        while b"end" not in shown:
            shown += drawn.read(4096)
    assert (expected in shown.decode(), expected in caplog.text) == (rows > 0, rows == 0)
    last_bar = shown.decode().rpartition(expected)[0].rpartition("\r")[2]
    assert last_bar.startswith(percentage) == (rows > 0)
