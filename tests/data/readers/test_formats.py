"""Every corpus format, encoding and compression gives the same pairs."""

import bz2
import codecs
import csv
import gzip
import json
import lzma

import pytest
from backports import zstd
from hypothesis import given
from hypothesis import strategies as st

from tests.data.corpora import (
    as_csv,
    as_jsonl,
    as_lines,
    as_tmx,
    as_tsv,
    open_corpus,
    prepare,
    read,
    write_parquet,
)
from transformer import UserError
from transformer.data.sample_task import sample_pairs

PAIRS = [
    ('"Hello," he said; twice.', "„Hallo“, sagte er."),
    ("a < b & c", '5" Rohr'),
    ("c\u2028d e\x85f", "你好，世界？🙂"),
    ("007", "1e5"),
    *sample_pairs("train")[:40],
]
FILES = {
    "text": {"source": as_lines(en for en, _ in PAIRS), "target": as_lines(de for _, de in PAIRS)},
    "tsv": {"tsv": as_tsv(PAIRS)},
    "csv": {"csv": as_csv([("en", "de"), *PAIRS])},
    "csv with a title": {
        "csv": as_csv([("Pairs, May",), (), ("ID", "German", "English")], delimiter=";")
        + as_csv([(row, de, en) for row, (en, de) in enumerate(PAIRS)], delimiter=";")
    },
    "tsv saved as csv": {"tsv": as_csv(PAIRS, delimiter=";")},
    "jsonl": {"jsonl": as_jsonl(PAIRS)},
    "tmx": {"tmx": as_tmx(PAIRS)},
}
FILE_VARIANTS = {
    "plain": lambda text: text.encode(),
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no last newline": lambda text: text[:-1].encode(),
    "blank end": lambda text: (text + "\n \n" * (len(text) % 3 + 1)).encode(),
    "gb18030": lambda text: text.encode("gb18030"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "zstd": lambda text: zstd.compress(text[:99].encode()) + zstd.compress(text[99:].encode()),
}
LANGUAGES = {"source_language": "en", "target_language": "de"}


def fingerprint(folder, **corpus):
    settings = [f"data.{key}={value}" for key, value in LANGUAGES.items()]
    data = prepare(folder, f"data.train.a={json.dumps(corpus)}", *settings)
    return data.fingerprint, data.tokenizers.target.serialized, data.held_out


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    (folder / "a").write_text(as_tsv(PAIRS))
    return fingerprint(folder, tsv="a")


@pytest.mark.parametrize("variant", FILE_VARIANTS)
@pytest.mark.parametrize("file_format", FILES)
def test_every_format_and_way_of_saving_gives_the_same_ids(
    tmp_path, expected, file_format, variant
):
    for key, text in FILES[file_format].items():
        (tmp_path / key).write_bytes(FILE_VARIANTS[variant](text))
    corpus = {key: key for key in FILES[file_format]} | {
        "encoding": variant if variant == "gb18030" else None
    }
    assert read(tmp_path, data=LANGUAGES, **corpus) == PAIRS
    assert fingerprint(tmp_path, **corpus) == expected


@pytest.mark.parametrize("compression", ["none", "snappy", "zstd"])
@pytest.mark.parametrize(
    "as_record",
    [
        lambda en, de: {"id": 1, "translation": {"de": de, "en": en}},
        lambda en, de: {"target": de, "source": en},
    ],
)
def test_parquet_gives_the_same_ids(tmp_path, expected, as_record, compression):
    records = [as_record(*pair) for pair in PAIRS]
    write_parquet(tmp_path / "a", records, compression=compression, row_group_size=7)
    assert fingerprint(tmp_path, parquet="a") == expected


def test_a_pattern_reads_shards_in_numeric_order(tmp_path, expected):
    folder = tmp_path / "a [b]"
    folder.mkdir()
    for index in range(11):
        for side, lines in zip(("en", "de"), zip(*PAIRS[4 * index : 4 * index + 4])):
            (folder / f"part{index}.{side}").write_text(as_lines(lines))
    corpus = {"source": "a [b]/*.en", "target": "a [b]/*.de"}
    assert fingerprint(tmp_path, **corpus) == expected
    (folder / "part3.de").rename(folder / "part33.de")
    with pytest.raises(UserError, match=r"do not pair up by name: .*part3\.en and .*part4\.de"):
        read(tmp_path, **corpus)
    with pytest.raises(UserError, match="matches no file"):
        read(tmp_path, tsv="*.tsv")


def texts(excluded):
    """Return a Hypothesis strategy for texts that contain none of the `excluded` characters."""
    letters = st.characters(codec="utf-8", exclude_characters="\0\ufeff" + excluded)
    special = [character for character in '",;\t\r\n<&\\ ' if character not in excluded]
    text = st.text(letters | st.sampled_from(special))
    return text.map(lambda middle: f"x{middle}y")


NOT_XML = "".join(map(chr, [*range(9), 11, 12, 13, *range(14, 32), 0xFDD0, 0xFFFE, 0xFFFF]))


@pytest.mark.parametrize(
    ("key", "write", "excluded"),
    [
        ("tsv", as_tsv, "\t\n"),
        ("csv", lambda pairs: as_csv([("en", "de"), *pairs]), "\r"),
        ("csv", lambda pairs: as_csv([("en", "de"), *pairs], delimiter=";"), "\r"),
        ("csv", lambda pairs: as_csv([("en", "de"), *pairs], quoting=csv.QUOTE_ALL), "\n"),
        ("jsonl", as_jsonl, ""),
        ("jsonl", lambda pairs: as_jsonl(pairs, ensure_ascii=True), ""),
        ("tmx", as_tmx, NOT_XML),
    ],
)
def test_no_pair_is_lost_changed_or_misaligned(tmp_path, key, write, excluded):
    @given(st.lists(st.tuples(texts(excluded), texts(excluded)), min_size=1, max_size=5))
    def check(pairs):
        (tmp_path / "a").write_bytes(write(pairs).encode())
        assert read(tmp_path, data=LANGUAGES, **{key: "a"}) == pairs

    check()


def test_tsv_has_no_quoting(tmp_path):
    rows = [('"open', 'shut"', "CC BY"), ('"Hi."', '"Say ""no"""', ""), ("x", "", "")]
    (tmp_path / "a").write_text(as_tsv(rows))
    reader = open_corpus(tmp_path, tsv="a")
    assert reader.examples() == [row[:2] for row in rows]
    assert "data.train.a.csv" in "".join(reader.warnings)
    assert read(tmp_path, tsv="a", columns=[3, 1])[0] == ("CC BY", '"open')


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("one,eins\n", {}),
        ("sep=;\none;eins\n", {}),
        ("Numbers\n\none,eins\n,\n", {}),
        ("Exported,today\nby,me\nsource,target\none, eins\n", {}),
        ("Target text\tSource text\neins\tone\n", {}),
        ("原文,译文\none,eins\n", {}),
        (",en,de\n0,one,eins\n", {}),
        ("id,Sentence,Translation,Remarks\n1,one,eins,good\n", {}),
        ("No,English,German\n1,one,eins\n", {}),
        (",0,1\n0,one,eins\n", {}),
        ("序号,甲,乙\n1,one,eins\n", {}),
        ("one;eins\n", {}),
        ("Numbers,\n,\none,eins\n", {}),
        ("Mine,Yours\none,eins\n", {"header": True}),
        ("A report\nyours;x;MINE \neins;;one\n", {"columns": ["mine", "yours"]}),
        ("x|eins|one\n", {"columns": [3, 2]}),
    ],
)
def test_csv_titles_and_headers_are_skipped(tmp_path, text, settings):
    (tmp_path / "a").write_text(text)
    assert read(tmp_path, csv="a", **settings) == [("one", "eins")]


@pytest.mark.parametrize(
    "names", ["text_zh,text_en", "Chinese (Simplified),English", "中文句子,英文句子", "zh,en-GB"]
)
def test_columns_chosen_by_language_apply_to_later_shards_with_no_header(tmp_path, names):
    (tmp_path / "a0").write_text(f"id,{names}\n1,一,one\n")
    (tmp_path / "a1").write_text("2,二,two\n")
    languages = {"source_language": "en", "target_language": "zh-CN"}
    assert read(tmp_path, data=languages, csv="a*") == [("one", "一"), ("two", "二")]
    with pytest.raises(UserError, match="en to de"):
        read(tmp_path, data=LANGUAGES, csv="a*")


def test_fields_are_found_in_later_records_and_a_missing_language_is_refused(tmp_path):
    (tmp_path / "a").write_text('{"translation": {"en": "x"}, "url": "u"}\n' + as_jsonl(PAIRS))
    assert read(tmp_path, data=LANGUAGES, jsonl="a") == [("x", ""), *PAIRS]
    with pytest.raises(UserError, match="en to zh"):
        read(tmp_path, data=LANGUAGES | {"target_language": "zh"}, jsonl="a")


@pytest.mark.parametrize(
    ("text", "corpus", "warning"),
    [
        ("a\tb\nName:\tJo\tName: Jo\nc\td\n", {}, "line 2: a third column"),
        ("1\ta\t5\tb\n2\tc\t6\td\n", {}, "column 1 is read as text"),
        ("1\ta\n2\tb\n3\tc\n", {}, "column 1 is read as text, but holds only numbers"),
        ("key\ttarget\nmenu.open\tAuf\n", {"header": True}, "is called 'key'"),
        ('a\tb\n"c\td"\te\nf\tg\n', {}, "line 2: a cell in quotes holds a tab"),
        ('a\tb\tx\n"c\td"\te\t\nf\tg\tx\n', {}, "line 2: a cell in quotes holds a tab"),
        ("a\tb\tx\nc\td\te\tx\nf\tg\tx\n", {}, "line 2: 4 columns, where the table has 3"),
        ("a,b\nc,d\n", {}, "read as CSV"),
        ("Hi\t你好\n", {"encoding": "gb18030"}, "seems to be UTF-8"),
    ],
)
def test_a_file_that_is_probably_misread_gets_a_warning(tmp_path, text, corpus, warning):
    (tmp_path / "a").write_text(text)
    warnings = []
    open_corpus(tmp_path, tsv="a", **corpus).examples(warnings.append)
    assert len(warnings) == 1 and warning in warnings[0]


@pytest.mark.parametrize(
    ("key", "text", "side"),
    [
        ("csv", "id,de\n1,eins\n2,zwei\n", "source"),
        ("tsv", "ID\ttarget\nseg-7\teins\nseg-3\tzwei\n", "source"),
        ("csv", ",text\n0,eins\n1,zwei\n", "source"),
        ("csv", "en,id\none,10\ntwo,20\n", "target"),
    ],
)
def test_an_id_column_is_refused_as_source_or_target(tmp_path, key, text, side):
    (tmp_path / "a").write_text(text)
    with pytest.raises(UserError, match=rf"no {side} column.*holds ids.*data\.train\.a\.columns"):
        read(tmp_path, header=True, **{key: "a"})
    assert len(read(tmp_path, header=True, columns=[1, 2], **{key: "a"})) == 2


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("id,de\nAda 2 anjing.,Da sind 2 Hunde.\n", ("Ada 2 anjing.", "Da sind 2 Hunde.")),
        ("number,words\n17,seventeen\n3,three\n", ("17", "seventeen")),
    ],
)
def test_columns_called_id_or_number_are_accepted_if_they_hold_no_ids(tmp_path, text, first):
    (tmp_path / "a").write_text(text)
    assert read(tmp_path, csv="a")[0] == first


def test_a_pair_is_never_skipped_as_a_header_without_a_warning(tmp_path):
    pairs = [("English", "Englisch"), ("German", "Deutsch"), ("English", "Deutsch")]
    (tmp_path / "a").write_text(as_tsv(pairs))
    assert read(tmp_path, tsv="a") == pairs
    (tmp_path / "a").write_text("no\tes\nx\ty\n")
    reader = open_corpus(tmp_path, tsv="a")
    assert reader.examples() == [("x", "y")]
    assert "line 1 is taken for a title or header" in "".join(reader.warnings)
    assert read(tmp_path, tsv="a", header=False) == [("no", "es"), ("x", "y")]


def test_tmx_drops_markup_and_uses_the_declared_encoding_and_entities(tmp_path):
    prolog = '<?xml version="1.0" encoding="GBK"?>'
    prolog += '<!DOCTYPE tmx SYSTEM "tmx14.dtd" [<!ENTITY us "我们">]>'
    text = as_tmx([("ONE", "TWO"), ("alone", "X")], prolog)
    text = text.replace("ONE", "a <bpt>&lt;b></bpt><hi>bold</hi><ept>&lt;/b></ept>&nbsp;one")
    text = text.replace("TWO", "&us;好").replace('de-DE"><seg>X', 'fr"><seg>X')
    (tmp_path / "a").write_bytes(text.encode("gbk"))
    assert read(tmp_path, tmx="a", columns=["en", "de"]) == [
        ("a bold\xa0one", "我们好"),
        ("alone", ""),
    ]
    (tmp_path / "a").write_text(as_tmx(PAIRS))
    assert read(tmp_path, tmx="a") == PAIRS  # by the header's source language


def test_a_test_set_may_have_several_references(tmp_path):
    for name in ("s", "r1", "r2"):
        (tmp_path / name).write_text(f"{name}\n")
    (tmp_path / "a").write_text("r2\ts\tr1\n")
    assert read(tmp_path, "test", source="s", target=["r1", "r2"]) == [("s", "r1", "r2")]
    assert read(tmp_path, "test", tsv="a", columns=[2, 3, 1]) == [("s", "r1", "r2")]


@pytest.mark.parametrize(
    ("content", "corpus", "message"),
    [
        ("a\tb\nc,d\n", {"tsv": "a"}, "line 2: no tab"),
        ("a b\nc\td\n", {"tsv": "a"}, "line 1: no tab"),
        ("a,b\nc d\n", {"tsv": "a"}, r"line 1: no tab.*data\.train\.a\.csv"),
        ("en,de\na,b\nYes, sir,Ja\n", {"csv": "a"}, "line 3: 3 cell"),
        ('a,b\nc,d\n"e,f\ng,h\n', {"csv": "a"}, "line 3: not valid CSV"),
        ("en,de\na,b\n", {"csv": "a", "columns": ["en", "fr"]}, "'en', 'de'"),
        (as_jsonl(PAIRS), {"jsonl": "a"}, r"'translation.de', 'translation.en'.*\.columns"),
        ('{"source": "a", "target": "b"}\n{"sou', {"jsonl": "a"}, "line 2: not a JSON object"),
        ('{"source": "a", "target": ["b"]}', {"jsonl": "a"}, "target should be text"),
        ('{"source": "\\ud800", "target": "b"}', {"jsonl": "a"}, "line 1: not UTF-8"),
        (as_tmx(PAIRS)[:-30], {"tmx": "a"}, "line 46: not valid XML"),
        (as_tmx(PAIRS), {"tmx": "a", "columns": ["en", "zh"]}, "'de-de', 'en-us'"),
        ("<html/>", {"tmx": "a"}, "not TMX"),
        ("text", {"parquet": "a"}, "not a valid Parquet file"),
        ("PK\x03\x04", {"csv": "a"}, "ZIP archive"),
        ("a", {"source": "a", "target": "gone"}, r"data\.train\.a\.target: .*gone does not exist"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_errors_name_the_line_or_key_and_the_cause(tmp_path, content, corpus, message):
    (tmp_path / "a").write_text(content)
    with pytest.raises(UserError, match=message):
        read(tmp_path, **corpus)


@pytest.mark.parametrize("file_format", FILES)
def test_bytes_that_do_not_decode_are_refused_or_dropped_with_their_pair(tmp_path, file_format):
    for key, text in FILES[file_format].items():
        (tmp_path / key).write_bytes(text.encode().replace(b"Rohr", b"R\xf6hre"))
    corpus = {key: key for key in FILES[file_format]}
    with pytest.raises(UserError, match=r"line [2-5]: not UTF-8.*train\.a\.encoding.*bad_bytes"):
        read(tmp_path, data=LANGUAGES, **corpus)
    settings = ["data.bad_bytes=drop", "data.target_language=de", "data.clean.wrong_script=false"]
    report = prepare(tmp_path, f"data.train.a={json.dumps(corpus)}", *settings).report()
    assert (report["read"], report["dropped"]["undecodable"]) == (len(PAIRS), 1)


def test_source_and_target_may_have_different_encodings(tmp_path):
    (tmp_path / "en").write_text("“Hi”\nBye\n")
    (tmp_path / "zh").write_bytes("你好\n再见\n".encode("gbk"))
    pairs = read(tmp_path, source="en", target="zh", encoding=["utf-8", "gbk"])
    assert pairs == [("“Hi”", "你好"), ("Bye", "再见")]
