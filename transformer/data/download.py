"""Download corpus files into a cache, and verify their digests."""

from __future__ import annotations

import hashlib
import http.client
import logging
import os
import re
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path

import pooch  # type: ignore[import-untyped]

from transformer.utils.errors import UserError
from transformer.utils.files import cache_folder, explain_write_errors
from transformer.utils.progress_bar import ProgressBar

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 60
_RETRIES = 3
_BLOCK_SIZE = 1 << 16
_DIGEST = re.compile(r"#(md5|sha1|sha224|sha256|sha384|sha512)=(.*)", re.IGNORECASE)
_TEMPORARY_CLIENT_ERRORS = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_DOWNLOAD_ADVICE = (
    "Check the address, or fetch the files another way and pass --set data.root=FOLDER."
)


class _TemporaryError(ValueError):
    """A download failed, but may succeed later. pooch retries after any ValueError."""


class _PermanentError(Exception):
    """A download failed, and another attempt would fail in the same way."""


def split_digest(location: str) -> tuple[str, str | None]:
    """Split `a.tsv#sha256=HEX` into `a.tsv` and `sha256:HEX`, the form that pooch expects."""
    if not (match := _DIGEST.search(location)):
        return location, None
    algorithm, digits = match[1].lower(), match[2].lower()
    length = 2 * hashlib.new(algorithm, usedforsecurity=False).digest_size
    if not re.fullmatch(f"[0-9a-f]{{{length}}}", digits):
        raise UserError(
            f"{location}: #{algorithm}= must be followed by {length} hexadecimal digits and "
            "nothing else. Put the digest at the end of a file name, not in data.root."
        )
    return location[: match.start()], f"{algorithm}:{digits}"


def check_digest(path: Path, digest: str) -> None:
    """Raise a UserError unless a local file has `digest`, as returned by `split_digest`."""
    algorithm, expected = digest.split(":")
    try:
        actual = pooch.file_hash(path, algorithm)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from error
    if actual != expected:
        raise UserError(
            f"{path} has the {algorithm} digest {actual}, but {expected} is expected. Fetch the "
            "file again, or correct the digest."
        )


def fetch(location: str) -> Path:
    """Return the path of the cached copy of a URL, and download the file first if necessary.

    Only a complete download is cached.
    """
    url, digest = split_digest(location)
    url_file_name = re.sub(r"[^\w.-]", "_", url.split("?")[0].rsplit("/", 1)[-1])[-60:]
    name = f"{hashlib.sha256(url.encode()).hexdigest()[:16]}-{url_file_name}"
    folder = cache_folder()
    cache = pooch.Pooch(folder, "", {name: digest}, {name: url}, retry_if_failed=_RETRIES)
    pooch.get_logger().setLevel(logging.WARNING)  # pooch's messages bypass our logging
    with explain_write_errors(folder / name):
        try:
            cache.fetch(name, downloader=_download)
        except (_TemporaryError, _PermanentError) as error:
            raise UserError(f"cannot download {url}: {error}. {_DOWNLOAD_ADVICE}") from error
        except ValueError as error:
            raise UserError(
                f"{url} does not have the digest that you specified. {error} Check the address "
                "and the digest."
            ) from error
        except PermissionError as error:
            raise UserError(
                f"cannot use the cache in {folder}: permission denied. Set MINDSEQ_CACHE to "
                "another folder."
            ) from error
    return folder / name


def _download(url: str, output_file: str, _cache: pooch.Pooch) -> None:
    """Download `url` to `output_file`. pooch calls this function once for each attempt.

    The downloader in pooch is not used, because it ignores the system's certificates, retries after
    a 404, and accepts a truncated body with urllib3 1.x.
    """
    logger.info("Downloading %s", url)
    # Only the owner can read the file that pooch created, but users may share a cache.
    os.unlink(output_file)
    with open(output_file, "xb") as stream:
        stream.writelines(_read_blocks(url))
        stream.flush()
        os.fsync(stream.fileno())


def _read_blocks(url: str) -> Iterator[bytes]:
    """Yield the body of `url` in blocks, and show a progress bar."""
    try:
        quoted = urllib.parse.quote(url, safe="%/:=&?~#+!$,;'@()*[]")
        with (
            urllib.request.urlopen(quoted, timeout=_TIMEOUT_SECONDS) as response,
            ProgressBar("Downloading", "bytes", response.length) as progress,
        ):
            while block := response.read(_BLOCK_SIZE):
                yield block
                progress.advance(len(block))
            if response.length:  # the server sent fewer bytes than it announced
                raise OSError(f"the connection closed {response.length} bytes early")
    except (OSError, ValueError, http.client.HTTPException) as error:
        if _is_permanent(error):
            raise _PermanentError(error) from error
        logger.info("The download failed: %s.", error)
        raise _TemporaryError(error) from error


def _is_permanent(error: Exception) -> bool:
    """Return whether repeating the download would cause the same error."""
    if isinstance(error, urllib.error.HTTPError):
        is_server_error = error.code >= HTTPStatus.INTERNAL_SERVER_ERROR
        return not is_server_error and error.code not in _TEMPORARY_CLIENT_ERRORS
    return isinstance(error, (ValueError, http.client.InvalidURL))
