"""Test the progress bar, with and without a terminal."""

import logging
import os
import pty
import sys
import termios
import tty
from fcntl import ioctl
from struct import pack

from transformer.utils import progress_bar
from transformer.utils.progress_bar import ProgressBar


def test_a_terminal_gets_a_bar(monkeypatch, caplog):
    screen, terminal = pty.openpty()
    tty.setraw(terminal)
    ioctl(terminal, termios.TIOCSWINSZ, pack("4H", 24, 80, 0, 0))
    with open(terminal, "w") as stderr, caplog.at_level(logging.INFO):
        monkeypatch.setattr(sys, "stderr", stderr)
        with ProgressBar("Translating", "lines", 70):
            assert b"0/70" in os.read(screen, 999)
    os.close(screen)


def test_progress_is_logged_at_intervals_without_a_terminal(monkeypatch, caplog):
    with caplog.at_level(logging.INFO), ProgressBar("Translating", "lines", 7000) as bar:
        bar.advance(1000)
        monkeypatch.setattr(progress_bar, "_SECONDS_BETWEEN_LINES", -1)
        bar.advance(1000)
    assert caplog.messages == ["Translating: 2,000 of 7,000 lines"]
