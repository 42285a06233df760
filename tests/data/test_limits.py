"""Input past a stated limit is refused by a process that has little memory and time."""

import gzip
import resource
import subprocess
import sys

import pytest

from tests.data.corpora import as_tmx, read
from tests.helpers import environment
from transformer import load_config
from transformer.utils.text_files import MAX_LINE_LENGTH

MEGABYTE_OF_TEXT = gzip.compress(b"a" * 10**6)


def endless(start):
    """Four gigabytes with no line end, in four megabytes."""
    return gzip.compress(start.encode()) + MEGABYTE_OF_TEXT * 4000


def doubling(first, next_one):
    return "\n".join([first, *(next_one.format(at + 1, at) for at in range(40))])


def tmx_with(entities, text="&e40;"):
    return as_tmx([("X", "y")], f"<!DOCTYPE tmx [{entities}]>").replace("X", text)


CASES = {
    "line": ("tsv", lambda: endless("a\tb\n"), "line 2: over the limit of 1,000,000"),
    "cell": ("csv", lambda: 'a,b\n"' + "x\n" * 2 * 10**6, "line 2: not valid CSV"),
    "json nesting": ("jsonl", lambda: '{"a":' * 100_000, "line 1: not a JSON object"),
    "xml text": ("tmx", lambda: endless("<tmx><tu><tuv><seg>"), "1,000,000"),
    "xml tag": ("tmx", lambda: endless('<tmx a="'), "1,000,000"),
    "xml nesting": ("tmx", lambda: "<tmx>" * 10**5, "100 deep"),
    "nested entities": (
        "tmx",
        lambda: tmx_with(doubling('<!ENTITY e0 "ha">', '<!ENTITY e{0} "&e{1};&e{1};">')),
        "e1 holds a file, markup or other entities",
    ),
    "file entity": ("tmx", lambda: tmx_with('<!ENTITY e40 SYSTEM "a">'), "holds a file"),
    "long entity": ("tmx", lambda: tmx_with(f'<!ENTITY e40 "{"a" * 999}">'), "256"),
    "config size": (None, lambda: "# padding\n" * 10**6, "256,000"),
    "config nesting": (None, lambda: "seed: " + "[" * 10**5, "20 deep"),
    "aliases": (None, lambda: doubling("a0: &a0 [x]", "a{0}: &a{0} [*a{1}, *a{1}]"), "50,000"),
    "merges": (
        None,
        lambda: doubling("a0: &a0 {x: 1}", "a{0}: &a{0} {{<<: [*a{1}, *a{1}]}}"),
        "limit",
    ),
    "alias chain": (None, lambda: doubling("a0: &a0 [x]", "a{0}: &a{0} [*a{1}]"), "20 deep"),
    "alias loop": (None, lambda: "seed: &a [*a]", "20 deep"),
}


def cap():
    resource.setrlimit(resource.RLIMIT_DATA, (500 << 20,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (10, 10))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_refusal_under_a_cap(tmp_path, case):
    key, make, message = CASES[case]
    content = make()
    (tmp_path / "a").write_bytes(content if isinstance(content, bytes) else content.encode())
    flags = ["--set", f"data.train.a.{key}=a"] if key else ["--config", "a"]
    done = subprocess.run(
        [sys.executable, "-m", "transformer", "prepare", *flags],
        cwd=tmp_path,
        env=environment(OPENBLAS_NUM_THREADS="1"),
        preexec_fn=cap,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and message in done.stderr, done.stderr[-500:]


def test_what_is_within_the_limits_is_read(tmp_path):
    longest = "长" * (MAX_LINE_LENGTH - 2)
    (tmp_path / "a").write_bytes(f"\ufeff{longest}\tb\r\n".encode())
    assert read(tmp_path, tsv="a") == [(longest, "b")]
    corpora = "".join(f"    c{at}: {{<<: *usual, tsv: f{at}}}\n" for at in range(1000))
    (tmp_path / "c.yaml").write_text(
        "data:\n  train:\n    c: &usual {tsv: f, weight: 2}\n" + corpora
    )
    assert load_config(tmp_path / "c.yaml").data.train["c999"].weight == 2
