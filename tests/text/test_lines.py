"""Tests of reading lines from single files and from parallel files."""

import bz2
import codecs
import gzip
import io
import lzma

import pytest
from backports import zstd
from hypothesis import given
from hypothesis import strategies as st

from transformer import UserError
from transformer.text.lines import iter_parallel, replace_line_breaks
from transformer.utils import text_files
from transformer.utils.text_files import (
    BAD_BYTES,
    UTF_8,
    TextEncoding,
    iter_lines,
    iter_stream_line_groups,
)

LINES = ["a\rb", "c\u2028d", "", "e\x85f\x0c", " grüße 鹰 "]
TEXT = "\n".join(LINES) + "\n"


def read_lines(path, encoding=UTF_8):
    return list(iter_lines(path, encoding))


def read_parallel(folder, source, target):
    (folder / "a").write_bytes(source.encode())
    (folder / "b").write_bytes(target.encode())
    warnings = []
    return list(iter_parallel([folder / "a", folder / "b"], [UTF_8] * 2, warnings.append)), warnings


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT[:-1].encode(),
        TEXT.replace("\n", "\r\n").encode(),
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.encode("utf-16"),
        codecs.BOM_UTF16_BE + TEXT.replace("\n", "\r\n").encode("utf-16-be"),
        TEXT.encode("utf-32"),
    ],
)
def test_only_a_newline_ends_a_line_however_the_file_was_saved(tmp_path, content, compress):
    (tmp_path / "text").write_bytes(compress(content))
    assert read_lines(tmp_path / "text") == LINES


@pytest.mark.parametrize(
    ("content", "lines"),
    [(b"a\rb\r", ["a", "b"]), (b"", []), (codecs.BOM_UTF8, []), (b"\n", [""]), (b"a", ["a"])],
)
def test_empty_and_very_short_files_are_read(tmp_path, content, lines):
    (tmp_path / "text").write_bytes(content)
    assert read_lines(tmp_path / "text") == lines


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("ok\ngrüße\n".encode("cp1252"), "line 2: not UTF-8"),
        ("no mark\n".encode("utf-16-le"), "line 1: not UTF-8"),
        (gzip.compress(TEXT.encode() * 50)[:-12], "gzip data is damaged"),
        (bz2.compress(TEXT.encode() * 50)[:-12], "bzip2 data is damaged"),
        (lzma.compress(TEXT.encode() * 50)[:-12], "xz data is damaged"),
        (zstd.compress(TEXT.encode() * 50)[:-2], "zstd data is damaged"),
    ],
    ids=["cp1252", "utf-16", "gzip", "bzip2", "xz", "zstd"],  # gzip data includes a timestamp.
)
def test_undecodable_files_are_refused(tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_lines(tmp_path / "text")


@pytest.mark.parametrize(("sources", "targets"), [(3, 2), (2, 3), (0, 4)])
def test_the_error_for_unequal_files_names_both_line_counts(tmp_path, sources, targets):
    with pytest.raises(UserError, match=f"/a has {sources} lines but .*/b has {targets}"):
        read_parallel(tmp_path, "x\n" * sources, "y\n" * targets + "\n" * 5)


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_stray_line_breaks_do_not_shift_a_side(tmp_path, ending):
    source, target = (
        text.replace("\n", ending) for text in ("a\rb\nc\u2028d\ne\x85f\n", "x\ny\nz\n")
    )
    assert read_parallel(tmp_path, source, target) == (
        [("a\rb", "x"), ("c\u2028d", "y"), ("e\x85f", "z")],
        [],
    )


def test_a_blank_last_line_does_not_hide_a_missing_line(tmp_path):
    pairs, warnings = read_parallel(tmp_path, "a\nc\n\n", "A\nB\nC\n")
    assert len(pairs) == 3 and "/a is blank from line 3 on" in warnings[0]


class ChunkedStream(io.BytesIO):
    """A stream that returns only `chunk_size` bytes for each read."""

    def read1(self, size):
        return self.read(self.chunk_size)


@given(
    st.lists(st.text("aB\r\x85 鹰🙂").map(lambda text: text.rstrip("\r")), min_size=1),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([bytes, bz2.compress]),
    st.integers(1, 9),
)
def test_lines_do_not_depend_on_how_the_bytes_arrive(lines, encoding, ending, compress, chunk_size):
    stream = ChunkedStream(compress((ending.join(lines) + ending).encode(encoding)))
    stream.chunk_size = chunk_size
    assert [line for group in iter_stream_line_groups(stream, "") for line in group] == lines


def test_a_large_file_may_end_its_lines_with_carriage_returns(monkeypatch):
    monkeypatch.setattr(text_files, "MAX_LINE_LENGTH", 20)

    def read(content):
        stream = ChunkedStream(content)
        stream.chunk_size = 7
        return [line for group in iter_stream_line_groups(stream, "") for line in group]

    assert read(b"ab\r" * 99) == ["ab"] * 99
    for content in (b"ab\r" * 99 + b"\n", b"a\n" + b"ab\r" * 99, b"ab\r" * 99 + b"c" * 21):
        with pytest.raises(UserError, match="over the limit"):
            read(content)


@pytest.mark.parametrize("broken", [b"\x81", b"\x81\x30", b"\x81\x30\x81", b"\xff"])
@pytest.mark.parametrize("after", ["", "a\n", "好的\n"])
def test_a_broken_character_does_not_swallow_its_line_end(tmp_path, broken, after):
    (tmp_path / "a").write_bytes("你\n".encode("gbk") + broken + b"\n" + after.encode("gbk"))
    first, second, *rest = read_lines(tmp_path / "a", TextEncoding("gb18030", marks_bad_bytes=True))
    assert (first, BAD_BYTES in second, rest) == ("你", True, after.split())


def test_every_kind_of_line_break_becomes_a_space():
    everything = "".join(map(chr, range(0x3000)))
    assert len(replace_line_breaks(everything).splitlines()) == 1
    assert replace_line_breaks("a\r\nb\u2028c\td") == "a b c\td"
