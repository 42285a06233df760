"""Make a training process wait in the middle of a save, so that it cannot outrun its test.

Python imports this file at its start when this folder is in PYTHONPATH. The process then waits
before it renames the temporary file of a checkpoint whose update is HOLD_FROM_UPDATE or later. It
creates the file HOLD_MARKER when it starts to wait, and goes on when the file HOLD_RELEASE exists.
"""

import os
import re
import sys
import time
from pathlib import Path


def hold_save(event, arguments):
    if event != "os.rename":
        return
    checkpoint = re.search(r"update-(\d+)\.safetensors$", str(arguments[1]))
    if checkpoint and int(checkpoint[1]) >= int(os.environ["HOLD_FROM_UPDATE"]):
        Path(os.environ["HOLD_MARKER"]).touch()
        while not Path(os.environ["HOLD_RELEASE"]).exists():
            time.sleep(0.02)


sys.addaudithook(hold_save)
