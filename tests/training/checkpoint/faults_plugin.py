"""Callbacks that make a job fail or wait at an exact point."""

import errno
import os
import re
import signal
import time
from pathlib import Path

import numpy as np

import transformer
from transformer.runtime.device import overwrite


def call_before_sync(hook):
    """Call `hook` with the path of each file that this process has written and will now sync."""
    original = os.fsync

    def fsync(descriptor):
        hook(os.readlink(f"/proc/self/fd/{descriptor}"))
        original(descriptor)

    os.fsync = fsync


@transformer.register("callback", "held_save")
class HeldSave(transformer.Callback):
    """Waits in the first save at or after `update`, before the checkpoint has its final name."""

    class Options(transformer.Options):
        update: int = 0
        marker: str = ""  # The callback creates this file when it starts to wait.
        release: str = ""  # The save goes on when this file exists.

    def on_start(self, run):
        def wait(path):
            checkpoint = re.search(r"update-(\d+)\.safetensors", path)
            if checkpoint and int(checkpoint[1]) >= self.options.update:
                Path(self.options.marker).touch()
                while not Path(self.options.release).exists():
                    time.sleep(0.02)

        call_before_sync(wait)


@transformer.register("callback", "fault")
class Fault(transformer.Callback):
    """Makes the last rank of a job fail."""

    class Options(transformer.Options):
        cause: str = "signal"  # signal | nan | kill | full_disk
        update: int = 0

    def on_start(self, run):
        self.is_faulty = int(os.environ.get("RANK_ID", 0)) == run.ranks - 1
        if not (self.is_faulty and self.options.cause in ("kill", "full_disk")):
            return
        prefix = f"update-{self.options.update:08d}.rank-"

        def fail(path):
            if prefix not in path:
                return
            # This rank's file is not synced yet. The fault waits until that of rank 0 is complete.
            while not (run.folder / "checkpoints" / f"{prefix}0000.safetensors").exists():
                time.sleep(0.01)
            if self.options.cause == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        call_before_sync(fail)

    def on_log(self, run, row):
        if not (self.is_faulty and run.update == self.options.update):
            return
        if self.options.cause == "signal":  # The job stops after the next update.
            signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None)
        elif self.options.cause == "nan":
            weight = run._train_step.model.target_embedding
            overwrite(weight, np.full(weight.shape, np.nan))
