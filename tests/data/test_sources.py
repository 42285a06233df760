"""Where corpora come from: URLs and the sample task."""

import gzip
import http.server
import threading

import pytest

from tests.data.corpora import read
from transformer import UserError
from transformer.data.download import cache_folder
from transformer.data.sample_task import sample_pairs


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    files = {"/raw/a.en.gz": gzip.compress(b"one\ntwo\n"), "/raw/a%20b.de": b"eins\nzwei\n"}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.path)
            if self.path not in files:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", str(len(files[self.path]) + server.missing_bytes))
            self.end_headers()
            self.wfile.write(files[self.path])

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.missing_bytes = [], 0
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
    server.missing_bytes = 5
    with pytest.raises(UserError, match="5 bytes early"):
        read(server.root, tsv="a b.de")
    assert {path.name for path in cache_folder().iterdir()} <= {"kernels"}


def test_the_sample_splits_share_no_sentence():
    sources = [source for split in ("train", "valid", "test") for source, _ in sample_pairs(split)]
    assert len(set(sources)) == len(sources)
    assert ("We meet at half past twelve.", "Wir treffen uns um halb eins.") in sample_pairs(
        "train"
    )
