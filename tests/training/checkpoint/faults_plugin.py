"""A callback that makes the last rank of a job fail at an exact point."""

import errno
import os
import signal
import time

import numpy as np

import transformer
from transformer.runtime.device import overwrite


@transformer.register("callback", "fault")
class Fault(transformer.Callback):
    class Options(transformer.Options):
        cause: str = "signal"  # signal | nan | kill | full_disk
        update: int = 0

    def on_start(self, run):
        self.is_faulty = int(os.environ.get("RANK_ID", 0)) == run.ranks - 1
        if not (self.is_faulty and self.options.cause in ("kill", "full_disk")):
            return
        prefix = f"update-{self.options.update:08d}.rank-"

        def fsync(descriptor, original=os.fsync):
            if prefix not in os.readlink(f"/proc/self/fd/{descriptor}"):
                return original(descriptor)
            # This rank's file is not synced yet. The fault waits until that of rank 0 is complete.
            while not (run.folder / "checkpoints" / f"{prefix}0000.safetensors").exists():
                time.sleep(0.01)
            if self.options.cause == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        os.fsync = fsync

    def on_log(self, run, row):
        if not (self.is_faulty and run.update == self.options.update):
            return
        if self.options.cause == "signal":  # The job stops after the next update.
            signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None)
        elif self.options.cause == "nan":
            weight = run._train_step.model.target_embedding
            overwrite(weight, np.full(weight.shape, np.nan))
