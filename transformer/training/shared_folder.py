"""Check at the start of a job that all ranks see the same run folder."""

from __future__ import annotations

import time
import uuid

from transformer.distributed.group import ProcessGroup
from transformer.training.run_folder import RunFolder
from transformer.utils.errors import UserError
from transformer.utils.files import exists_on_shared_storage, write_bytes

_WAIT_SECONDS = 20  # A network file system shows new files with a delay.


def check_folder_is_shared(run: RunFolder, group: ProcessGroup) -> None:
    """Raise a UserError if a marker file that rank 0 writes does not reach every rank."""
    if group.size == 1:
        return

    def write_marker() -> str:
        name = f".shared-{uuid.uuid4().hex}"
        write_bytes(run.path / name, b"")
        return name

    marker = run.path / group.run_on_leader(write_marker)
    deadline = time.monotonic() + _WAIT_SECONDS
    while not exists_on_shared_storage(marker) and time.monotonic() < deadline:
        time.sleep(0.5)
    unreached = [
        rank
        for rank, is_seen in enumerate(group.gather(exists_on_shared_storage(marker)))
        if not is_seen
    ]
    if group.is_leader:
        marker.unlink(missing_ok=True)
    if unreached:
        raise UserError(
            f"the machines do not share the run folder {run.path}: what rank 0 writes there does "
            f"not reach ranks {unreached}. Choose a --run-dir on storage that all of them mount."
        )
