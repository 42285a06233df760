"""Making sure at the start that all ranks see one run folder."""

from __future__ import annotations

import time
import uuid

from transformer.distributed.group import ProcessGroup
from transformer.training.run_folder import RunFolder
from transformer.utils.errors import UserError
from transformer.utils.files import exists_on_shared_storage, write_bytes

_PATIENCE_SECONDS = 20  # a network file system shows new files with a delay


def check_folder_is_shared(run: RunFolder, group: ProcessGroup) -> None:
    if group.size == 1:
        return

    def leave_token() -> str:
        name = f".shared-{uuid.uuid4().hex}"
        write_bytes(run.path / name, b"")
        return name

    token = run.path / group.run_on_leader(leave_token)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not exists_on_shared_storage(token) and time.monotonic() < deadline:
        time.sleep(0.5)
    blind = [
        rank for rank, sees in enumerate(group.gather(exists_on_shared_storage(token))) if not sees
    ]
    if group.is_leader:
        token.unlink(missing_ok=True)
    if blind:
        raise UserError(
            f"the machines do not share the run folder {run.path}: what rank 0 writes there does "
            f"not reach ranks {blind}. Give --run-dir a folder on storage that all of them mount."
        )
