"""Writing files so that a crash or a full disk leaves the old content or the new, never a mix."""

from __future__ import annotations

import contextlib
import errno
import glob
import hashlib
import json
import os
import shutil
import stat
import uuid
import weakref
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

from transformer.utils.errors import RunError, UserError

PREVIOUS = ".previous"
_PARTIAL = ".partial"
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)
_BLOCK_BYTES = 1 << 20
_UNRELEASED_FORMAT_VERSION = 2  # No release will use this number, so the next version is 3.


class OpenFile:
    """A file that is open for reading, from any thread, until this object is dropped.

    It keeps its content when another file is renamed to its name.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        status = os.fstat(self._descriptor)
        self.size, self._modified_at = status.st_size, status.st_mtime_ns

    def read_into(self, buffer: memoryview, start: int) -> None:
        while len(buffer) and (count := os.preadv(self._descriptor, [buffer], start)):
            buffer, start = buffer[count:], start + count
        if len(buffer) or os.fstat(self._descriptor).st_mtime_ns != self._modified_at:
            raise RunError(f"{self.path} was overwritten while it was being read. Try again.")

    def read(self, start: int = 0, end: int | None = None) -> bytes:
        content = bytearray((self.size if end is None else end) - start)
        self.read_into(memoryview(content), start)
        return bytes(content)

    def blocks(self, start: int, end: int) -> Iterator[bytes]:
        for offset in range(start, end, _BLOCK_BYTES):
            yield self.read(offset, min(offset + _BLOCK_BYTES, end))

    def sha256(self) -> str:
        digest = hashlib.sha256()
        for block in self.blocks(0, self.size):
            digest.update(block)
        return digest.hexdigest()


@contextlib.contextmanager
def explain_write_errors(path: Path) -> Iterator[None]:
    """Turn the system's refusal to write `path` into a message for the user."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        if error.errno in _DISK_FAULTS or error.errno is None:
            raise RunError(
                f"could not write {path}: {error.strerror or error}. Nothing saved earlier was "
                "harmed. Free some disk space and run the same command again."
            ) from error
        raise UserError(f"cannot write {path}: {error.strerror}. Choose another place.") from error


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that takes the place of `path` once it is whole and on the disk."""
    with explain_write_errors(path):
        if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
            with path.open("wb") as stream:
                yield stream
            return
        path = path.resolve()  # write through a symbolic link
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = _partial_name(path)
        try:
            with partial.open("wb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            if path.exists():
                partial.chmod(stat.S_IMODE(path.stat().st_mode))
            partial.replace(path)
            _sync(path.parent)
        finally:
            partial.unlink(missing_ok=True)


@contextlib.contextmanager
def staged_folder(folder: Path, index_name: str, replaced: Collection[str] = ()) -> Iterator[Path]:
    """Yield a scratch folder whose entries move into `folder` if the block succeeds.

    The file `index_name` makes a folder valid, so it goes first and comes back last. Other
    entries of `folder` stay where they are, except those that are `replaced`. Until the change is
    whole, these are kept in `folder / PREVIOUS` too.
    """
    with explain_write_errors(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        # Inside the folder where it exists, as it may be a mount point.
        staging = _partial_name(folder / "new" if folder.is_dir() else folder)
        staging.mkdir()
        try:
            yield staging
            for entry in staging.rglob("*"):
                _sync(entry)
            folder.mkdir(exist_ok=True)
            if replaced:
                _keep_as_previous(folder, [*replaced, index_name])
            (folder / index_name).unlink(missing_ok=True)
            for entry in (folder / name for name in replaced):
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
            for entry in sorted(staging.iterdir(), key=lambda entry: entry.name == index_name):
                if entry.is_dir():
                    shutil.rmtree(folder / entry.name, ignore_errors=True)
                entry.replace(folder / entry.name)
            _sync(folder)
            shutil.rmtree(folder / PREVIOUS, ignore_errors=True)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def cache_folder() -> Path:
    if chosen := os.environ.get("MINDSEQ_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mindseq"


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_file(path) as stream:
        stream.write(content)


def write_json(path: Path, content: Any) -> None:
    write_bytes(path, (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode())


def read_versioned_json(path: Path, newest_version: int) -> dict[str, Any]:
    """Read a description that we wrote, refusing a damaged one or a later format."""
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        version = int(content["format_version"])
    except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise UserError(
            f"{path} is damaged or was not written by mindseq ({error}). Restore it from a copy."
        ) from error
    check_format_version(path, version, newest_version)
    return content


def check_format_version(path: Path, version: int, newest_version: int) -> None:
    if version == _UNRELEASED_FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, which only builds from before the first release "
            "wrote. No release of mindseq reads it. Open it with the build that wrote it, or make "
            "it again with this release."
        )
    if version > newest_version:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to version "
            f"{newest_version}. Upgrade mindseq."
        )


def remove_partial_files(folder: Path, name: str | None = None) -> None:
    """Delete what killed writers left in `folder`, or those of `name`. None may be at work."""
    for entry in folder.glob(
        f".{glob.escape(name)}.????????{_PARTIAL}" if name else f".*{_PARTIAL}"
    ):
        if entry.is_dir():
            shutil.rmtree(entry, ignore_errors=True)
        else:
            entry.unlink(missing_ok=True)


def is_occupied(folder: Path) -> bool:
    """Whether a file, or a folder with visible entries, is already there."""
    return any(folder.glob("[!.]*")) if folder.is_dir() else folder.exists()


def exists_on_shared_storage(path: Path) -> bool:
    """Whether a file that another machine writes is there yet."""
    with contextlib.suppress(OSError):  # listing, unlike a look-up, refreshes NFS's cache
        return path.name in os.listdir(path.parent)
    return False


def file_digest(path: Path) -> str:
    return OpenFile(path).sha256()


def _keep_as_previous(folder: Path, names: list[str]) -> None:
    def link(source: Any, target: Any) -> None:
        try:
            os.link(source, target)
        except OSError:  # a file system that has no links
            shutil.copyfile(source, target)

    shutil.rmtree(folder / PREVIOUS, ignore_errors=True)
    (folder / PREVIOUS).mkdir()
    for entry in (folder / name for name in names):
        kept = folder / PREVIOUS / entry.name
        shutil.copytree(entry, kept, copy_function=link) if entry.is_dir() else link(entry, kept)
    _sync(folder / PREVIOUS)


def _partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:8]}{_PARTIAL}")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
