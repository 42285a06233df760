"""Corpora by URL, fetched once into a cache."""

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
_WAY_OUT = "Check the address, or fetch the files another way and pass --set data.root=FOLDER."


class _TemporaryError(ValueError):
    """Another attempt may succeed. pooch retries after a ValueError."""


class _PermanentError(Exception):
    """Another attempt would fail in the same way."""


def split_digest(location: str) -> tuple[str, str | None]:
    """Split `a.tsv#sha256=HEX` into `a.tsv` and `sha256:HEX`, which is how pooch writes it."""
    if not (match := _DIGEST.search(location)):
        return location, None
    algorithm, digits = match[1].lower(), match[2].lower()
    length = 2 * hashlib.new(algorithm, usedforsecurity=False).digest_size
    if not re.fullmatch(f"[0-9a-f]{{{length}}}", digits):
        raise UserError(
            f"{location}: #{algorithm}= must be followed by {length} hexadecimal digits and "
            "nothing else. Put it at the end of a file's name, and not in data.root."
        )
    return location[: match.start()], f"{algorithm}:{digits}"


def check_digest(path: Path, digest: str) -> None:
    """Refuse a local file that does not have the digest that `split_digest` returned."""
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
    """Return the cached copy of a URL. Only a complete download is ever cached."""
    url, digest = split_digest(location)
    ending = re.sub(r"[^\w.-]", "_", url.split("?")[0].rsplit("/", 1)[-1])[-60:]
    name = f"{hashlib.sha256(url.encode()).hexdigest()[:16]}-{ending}"
    folder = cache_folder()
    cache = pooch.Pooch(folder, "", {name: digest}, {name: url}, retry_if_failed=_RETRIES)
    pooch.get_logger().setLevel(logging.WARNING)  # it would print past our own logging
    with explain_write_errors(folder / name):
        try:
            cache.fetch(name, downloader=_download)
        except (_TemporaryError, _PermanentError) as error:
            raise UserError(f"cannot download {url}: {error}. {_WAY_OUT}") from error
        except ValueError as error:
            raise UserError(
                f"{url} does not have the digest that is stated for it. {error} Check the address "
                "and the digest."
            ) from error
        except PermissionError as error:
            raise UserError(
                f"cannot use the cache in {folder}: permission denied. Set MINDSEQ_CACHE to "
                "another folder."
            ) from error
    return folder / name


def _download(url: str, output_file: str, _cache: pooch.Pooch) -> None:
    """Make one attempt for pooch.

    pooch's own downloader is not used. It ignores the system's certificates, retries a 404, and
    with urllib3 1.x accepts a body that is cut short.
    """
    logger.info("Downloading %s", url)
    os.unlink(output_file)  # only its owner could read that file, and a cache may be shared
    with open(output_file, "xb") as stream:
        stream.writelines(_read_blocks(url))
        stream.flush()
        os.fsync(stream.fileno())


def _read_blocks(url: str) -> Iterator[bytes]:
    try:
        quoted = urllib.parse.quote(url, safe="%/:=&?~#+!$,;'@()*[]")
        with (
            urllib.request.urlopen(quoted, timeout=_TIMEOUT_SECONDS) as response,
            ProgressBar("Downloading", "bytes", response.length) as progress,
        ):
            while block := response.read(_BLOCK_SIZE):
                yield block
                progress.advance(len(block))
            if response.length:  # what the server promised and did not send
                raise OSError(f"the connection closed {response.length} bytes early")
    except (OSError, ValueError, http.client.HTTPException) as error:
        if _is_permanent(error):
            raise _PermanentError(error) from error
        logger.info("The download failed: %s.", error)
        raise _TemporaryError(error) from error


def _is_permanent(error: Exception) -> bool:
    if isinstance(error, urllib.error.HTTPError):
        is_server_error = error.code >= HTTPStatus.INTERNAL_SERVER_ERROR
        return not is_server_error and error.code not in _TEMPORARY_CLIENT_ERRORS
    return isinstance(error, (ValueError, http.client.InvalidURL))
