"""Input that exceeds a documented limit is refused quickly and with little memory."""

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


def endless_line(start):
    """Return 4 MB of gzip data that expands to `start` and then 4 GB with no line end."""
    return gzip.compress(start.encode()) + MEGABYTE_OF_TEXT * 4000


def chained_definitions(first, template):
    """Return `first` and 40 more definitions, each of which refers to the previous one."""
    return "\n".join([first, *(template.format(level + 1, level) for level in range(40))])


def tmx_with(entities, text="&e40;"):
    return as_tmx([("X", "y")], f"<!DOCTYPE tmx [{entities}]>").replace("X", text)


CASES = {
    "line": ("tsv", lambda: endless_line("a\tb\n"), "line 2: over the limit of 1,000,000"),
    "cell": ("csv", lambda: 'a,b\n"' + "x\n" * 2 * 10**6, "line 2: not valid CSV"),
    "json nesting": ("jsonl", lambda: '{"a":' * 100_000, "line 1: not a JSON object"),
    "xml text": ("tmx", lambda: endless_line("<tmx><tu><tuv><seg>"), "1,000,000"),
    "xml tag": ("tmx", lambda: endless_line('<tmx a="'), "1,000,000"),
    "xml nesting": ("tmx", lambda: "<tmx>" * 10**5, "100 levels deep"),
    "nested entities": (
        "tmx",
        lambda: tmx_with(chained_definitions('<!ENTITY e0 "ha">', '<!ENTITY e{0} "&e{1};&e{1};">')),
        "e1 holds a file, markup or other entities",
    ),
    "file entity": ("tmx", lambda: tmx_with('<!ENTITY e40 SYSTEM "a">'), "holds a file"),
    "long entity": ("tmx", lambda: tmx_with(f'<!ENTITY e40 "{"a" * 999}">'), "256"),
    "config size": (None, lambda: "# padding\n" * 10**6, "256,000"),
    "config nesting": (None, lambda: "seed: " + "[" * 10**5, "20 levels deep"),
    "aliases": (
        None,
        lambda: chained_definitions("a0: &a0 [x]", "a{0}: &a{0} [*a{1}, *a{1}]"),
        "50,000",
    ),
    "merges": (
        None,
        lambda: chained_definitions("a0: &a0 {x: 1}", "a{0}: &a{0} {{<<: [*a{1}, *a{1}]}}"),
        "limit",
    ),
    "alias chain": (
        None,
        lambda: chained_definitions("a0: &a0 [x]", "a{0}: &a{0} [*a{1}]"),
        "20 levels deep",
    ),
    "alias loop": (None, lambda: "seed: &a [*a]", "20 levels deep"),
}


def limit_memory_and_time():
    resource.setrlimit(resource.RLIMIT_DATA, (500 << 20,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (10, 10))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_input_over_a_limit_is_refused_with_little_memory_and_time(tmp_path, case):
    key, make_content, message = CASES[case]
    content = make_content()
    (tmp_path / "a").write_bytes(content if isinstance(content, bytes) else content.encode())
    flags = ["--set", f"data.train.a.{key}=a"] if key else ["--config", "a"]
    process = subprocess.run(
        [sys.executable, "-m", "transformer", "prepare", *flags],
        cwd=tmp_path,
        env=environment(OPENBLAS_NUM_THREADS="1"),
        preexec_fn=limit_memory_and_time,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 2 and message in process.stderr, process.stderr[-500:]


def test_input_within_the_limits_is_read(tmp_path):
    longest = "长" * (MAX_LINE_LENGTH - 2)
    (tmp_path / "a").write_bytes(f"\ufeff{longest}\tb\r\n".encode())
    assert read(tmp_path, tsv="a") == [(longest, "b")]
    corpora = "".join(f"    c{index}: {{<<: *usual, tsv: f{index}}}\n" for index in range(1000))
    (tmp_path / "c.yaml").write_text(
        "data:\n  train:\n    c: &usual {tsv: f, weight: 2}\n" + corpora
    )
    assert load_config(tmp_path / "c.yaml").data.train["c999"].weight == 2
