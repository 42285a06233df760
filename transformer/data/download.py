"""Corpora by URL, fetched once into a cache."""

from __future__ import annotations

import hashlib
import http.client
import logging
import re
import urllib.parse
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from transformer.errors import UserError
from transformer.files import atomic_file, cache_folder

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 60


def fetch(url: str) -> Path:
    """The cached copy of `url`. Only a complete download is ever cached."""
    name = re.sub(r"[^\w.-]", "_", url.split("?")[0].rsplit("/", 1)[-1])[-60:]
    path = cache_folder() / f"{hashlib.sha256(url.encode()).hexdigest()[:16]}-{name}"
    if not path.is_file():
        logger.info("Downloading %s", url)
        with atomic_file(path) as stream:
            for block in _blocks(url):
                stream.write(block)
    return path


def _blocks(url: str) -> Iterator[bytes]:
    try:
        quoted = urllib.parse.quote(url, safe="%/:=&?~#+!$,;'@()*[]")
        with urllib.request.urlopen(quoted, timeout=_TIMEOUT_SECONDS) as response:
            while block := response.read(1 << 20):
                yield block
            if response.length:  # what the server promised and did not send
                raise OSError(f"the connection closed {response.length} bytes early")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise UserError(
            f"cannot download {url}: {error}. Check the address, or fetch the files another way "
            "and pass --set data.root=FOLDER."
        ) from error
