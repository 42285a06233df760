"""Test corpus downloads, file digests and the built-in sample task."""

import gzip
import hashlib
import http.server
import logging
import threading
import time

import pytest

from tests.data.corpora import read
from tests.helpers import write_lines
from transformer import UserError
from transformer.config.sections.data import Corpus, DataConfig
from transformer.data.corpus import CorpusReader
from transformer.data.sample_task import sample_pairs
from transformer.utils import progress_bar
from transformer.utils.files import cache_folder

TABLE = b"one\teins\n"
DIGEST = hashlib.sha256(TABLE).hexdigest()


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    files = {"/raw/a.en.gz": gzip.compress(b"one\ntwo\n"), "/raw/a%20b.de": b"eins\nzwei\n"}
    files["/raw/a.tsv"] = TABLE
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # do not wait between attempts

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.path)
            if self.path not in files:
                return self.send_error(404)
            failure = server.failures.pop(0) if server.failures else None
            if failure == "hang up":
                return None
            if isinstance(failure, int):
                return self.send_error(failure)
            self.send_response(200)
            self.send_header("Content-Length", str(len(files[self.path]) + server.missing_bytes))
            self.end_headers()
            self.wfile.write(files[self.path][: 3 if failure == "cut" else None])

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        server.missing_bytes = 0
        server.failures = []
        server.root = f"http://127.0.0.1:{server.server_port}/raw/"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_url_is_fetched_once(server):
    for _ in range(2):
        pairs = read(server.root, source="a.en.gz", target="a b.de")
        assert pairs == [("one", "eins"), ("two", "zwei")]
    assert len(server.requests) == 2


def test_a_failed_download_leaves_nothing_in_the_cache(server):
    with pytest.raises(UserError, match=r"gone\.tsv.*404"):
        read(server.root, tsv="gone.tsv")
    assert len(server.requests) == 1  # a 404 is not retried
    server.missing_bytes = 5
    with pytest.raises(UserError, match="5 bytes early"):
        read(server.root, tsv="a b.de")
    assert {path.name for path in cache_folder().iterdir()} <= {"kernels"}


@pytest.mark.parametrize("failures", [[503, "cut", "hang up"], [429]])
def test_a_download_is_retried(server, failures):
    server.failures = list(failures)
    assert read(server.root, tsv="a.tsv") == [("one", "eins")]
    assert len(server.requests) == len(failures) + 1


def test_a_download_shows_its_progress(server, monkeypatch, caplog):
    monkeypatch.setattr(progress_bar, "_SECONDS_BETWEEN_LINES", -1)
    with caplog.at_level(logging.INFO):
        read(server.root, tsv="a.tsv")
    assert "Downloading: 9 of 9 bytes" in caplog.messages


def test_a_download_with_the_wrong_digest_is_refused(server):
    with pytest.raises(UserError, match=f"does not have the digest.*{DIGEST}"):
        read(server.root, tsv=f"a.tsv#sha256={'0' * 64}")
    assert {path.name for path in cache_folder().iterdir()} <= {"kernels"}
    with pytest.raises(UserError, match="64 hexadecimal digits"):
        read(server.root, tsv="a.tsv#sha256=abc")


def test_a_cached_file_keeps_its_name_and_is_replaced_if_its_digest_differs(server):
    url = f"{server.root}a.tsv"
    cached = cache_folder() / f"{hashlib.sha256(url.encode()).hexdigest()[:16]}-a.tsv"
    cached.write_bytes(b"two\tzwei\n")
    mode = cached.stat().st_mode
    assert read(server.root, tsv=url) == [("two", "zwei")]
    for _ in range(2):
        assert read(server.root, tsv=f"{url}#sha256={DIGEST.upper()}") == [("one", "eins")]
    assert (server.requests, cached.read_bytes()) == (["/raw/a.tsv"], TABLE)
    assert cached.stat().st_mode == mode


def test_a_digest_is_checked_for_a_local_file_too(tmp_path):
    (tmp_path / "a.tsv").write_bytes(TABLE)
    assert read(tmp_path, tsv=f"a.tsv#sha256={DIGEST}") == [("one", "eins")]
    with pytest.raises(UserError, match=f"has the sha256 digest {DIGEST}, but 0+ is expected"):
        read(tmp_path, tsv=f"a.tsv#sha256={'0' * 64}")


def test_the_sample_splits_share_no_sentence():
    sources = [source for split in ("train", "valid", "test") for source, _ in sample_pairs(split)]
    assert len(set(sources)) == len(sources)
    pair = ("We meet at half past twelve.", "Wir treffen uns um halb eins.")
    assert pair in sample_pairs("train")


def test_invisible_text_is_read_and_tagged_as_in_the_first_release(tmp_path):
    """A run of that release resumes only if its corpus gives the same digest and ids."""
    path = write_lines(tmp_path / "a.tsv", ["a cat\t一只猫", "\u200b\t\u200b"])
    corpus = Corpus(tsv=str(path), tag="<zh>", header=False)
    examples = CorpusReader("a", corpus, DataConfig(), "data.train.a.", None).examples()
    assert examples == [("<zh> a cat", "一只猫"), ("<zh> \u200b", "\u200b")]
