"""Test which training pairs are dropped or held out, and what the report says about them."""

import numpy as np
import pytest

from tests.data.corpora import as_tsv, prepare, prepare_pairs, stored_pairs
from tests.helpers import write_lines
from transformer import UserError
from transformer.data.prepare.report import describe
from transformer.data.sample_task import sample_pairs

CLEAN = sample_pairs("train")[:60]
VALID = sample_pairs("valid")[:5]
# For each reason in the report, this gives a pair that is dropped and a setting that keeps it.
BAD_PAIRS = {
    "empty": (("blank", " "), "data.clean.empty=false"),
    "copy": (("Same text.", "same text. "), "data.clean.copies=false"),
    "wrong_script": (("We meet.", "Мы встречаемся."), "data.clean.wrong_script=false"),
    "overlap": (VALID[2], "data.clean.overlap=false"),
    "duplicate": ((CLEAN[0][0] + " ", CLEAN[0][1]), "data.clean.duplicates=false"),
    "too_long": (("long " * 90, "lang " * 90), "data.max_length=400"),
    "length_ratio": (("We.", "Wir treffen uns " * 10), "data.clean.max_ratio=20"),
}


@pytest.fixture
def prepare_with_bad_pairs(tmp_path):
    (tmp_path / "valid.tsv").write_text(as_tsv(VALID))
    pairs = [*CLEAN, *(pair for pair, _ in BAD_PAIRS.values())]
    settings = ["data.valid.v.tsv=valid.tsv", "data.max_length=80"]
    return lambda *overrides: prepare_pairs(tmp_path, pairs, *settings, *overrides)


def test_each_kind_of_bad_pair_is_dropped_counted_and_reported_with_its_line(
    prepare_with_bad_pairs,
):
    data = prepare_with_bad_pairs()
    report = data.report()
    assert stored_pairs(data) == CLEAN
    assert (report["read"], report["kept"], report["dropped"]) == (
        67,
        60,
        dict.fromkeys(BAD_PAIRS, 1),
    )
    examples = report["corpora"]["a"]["examples"]
    assert [examples[reason][0]["line"] for reason in BAD_PAIRS] == list(range(61, 68))
    assert "a.tsv, line 63: 'We meet.' -> 'Мы встречаемся.'" in describe(report)
    lengths = [len(data.tokenizers.target.encode(target)) + 1 for _, target in CLEAN]
    assert report["lengths"]["target"]["tokens"] == sum(lengths)
    assert report["lengths"]["target"]["longest"] == max(lengths)
    rows = data.sampler(0).count_rows(1)
    assert report["row_fill"]["target"] == sum(lengths) / (rows * report["row_length"])


@pytest.mark.parametrize("reason", BAD_PAIRS)
def test_a_setting_turns_off_each_cleaning_step(prepare_with_bad_pairs, reason):
    assert prepare_with_bad_pairs(BAD_PAIRS[reason][1]).report()[
        "dropped"
    ].keys() == BAD_PAIRS.keys() - {reason}


def test_min_length_drops_short_pairs_and_strip_removes_outer_spaces(tmp_path):
    pairs = [*CLEAN, (" We meet at two. ", "Wir treffen uns. "), ("We", "Wir")]
    data = prepare_pairs(tmp_path, pairs, "data.clean.min_length=2")
    assert data.report()["dropped"] == {"too_short": 1}
    assert ("We meet at two.", "Wir treffen uns.") in stored_pairs(data) + data.held_out["valid"]
    data = prepare_pairs(tmp_path, pairs, "data.clean.strip=false")
    assert pairs[-2] in stored_pairs(data) + data.held_out["valid"]


def test_short_chinese_targets_and_latin_names_in_chinese_are_kept(tmp_path):
    pairs = [
        (f"The government announced measurement {index}.", f"政府宣布{index}。")
        for index in range(40)
    ]
    good = [
        ("Use Microsoft Windows.", "用 Microsoft Windows。"),
        ("It is 好.", "是好。"),
        ("1.", "１"),
    ]
    bad = [("你好 Tom", "你好汤姆"), ("Good day.", "Guten Tag."), ("Thank you.", "ありがとう。")]
    report = prepare_pairs(tmp_path, pairs + good + bad, "tokenizer.vocab_size=800").report()
    assert report["dropped"] == {"wrong_script": 3}
    assert report["corpora"]["a"]["scripts"] == {"source": "Latin", "target": "Chinese"}


@pytest.mark.parametrize(
    ("step", "pairs", "settings"),
    [
        ("copies", [(source, source) for source, _ in CLEAN], []),
        ("overlap", CLEAN, ["data.test.t.tsv=a.tsv"]),
        (
            "length_ratio",
            [(source * 5, f"{2 * index}") for index, (source, _) in enumerate(CLEAN)],
            [],
        ),
    ],
)
def test_an_auto_step_is_turned_off_if_it_would_drop_most_of_a_corpus(
    tmp_path, step, pairs, settings
):
    report = prepare_pairs(tmp_path, pairs, *settings).report()
    assert report["dropped"] == {}
    assert f"data.clean.{step} would drop 100% of a" in report["warnings"][0]
    with pytest.raises(UserError, match="leaves no pair"):
        prepare_pairs(tmp_path, pairs, *settings, f"data.clean.{step}=true")


def test_held_out_slices_are_random_and_share_no_source_with_training(tmp_path):
    pairs = sorted(sample_pairs("train")[:400], key=lambda pair: len(pair[0]))
    pairs = [(source, target + end) for source, target in pairs for end in ("", "!")]
    data = prepare_pairs(tmp_path, pairs, "data.hold_out={valid: 50, test: 40}")
    parts = [data.held_out["valid"], data.held_out["test"], stored_pairs(data)]
    sources = [{source for source, _ in part} for part in parts]
    assert [len(part) for part in parts] == [50, 40, 620]
    assert [len(part) for part in sources] == [50, 40, 310] and len(set().union(*sources)) == 400
    for part in parts[:2]:
        assert 0.35 < np.mean([pairs.index(pair) for pair in part]) / len(pairs) < 0.65
    with pytest.raises(UserError, match=r"400 different sources.*hold out 400"):
        prepare_pairs(tmp_path, pairs, "data.hold_out.valid=400")


@pytest.mark.parametrize(
    ("count", "shift_line"), [(300, 150), (3000, 0), (3000, 700), (3000, 2500), (3000, None)]
)
def test_a_shifted_file_gets_a_warning_with_the_line(tmp_path, count, shift_line):
    rng = np.random.RandomState(0)
    words = rng.randint(2, 30, count)
    sources = [f"{index} " + "a " * length for index, length in enumerate(words)]
    targets = [
        f"{index} " + "b " * int(length * rng.uniform(0.7, 1.4))
        for index, length in enumerate(words)
    ]
    if shift_line is not None:
        targets.append(targets.pop(shift_line))
    write_lines(tmp_path / "s", sources)
    write_lines(tmp_path / "t", targets)
    warnings = prepare(tmp_path, "data.train.a={source: s, target: t}").report()["warnings"]
    lines = [int(warning.split("near line ")[1].split(".")[0]) for warning in warnings]
    assert lines == ([] if shift_line is None else [pytest.approx(shift_line, abs=15)])
    if shift_line:
        write_lines(tmp_path / "t", targets[:-1])
        with pytest.raises(UserError, match=f"{count} lines.*{count - 1}.*stop agreeing near line"):
            prepare(tmp_path, "data.train.a={source: s, target: t}")


def test_the_printed_report_escapes_control_characters(tmp_path):
    report = prepare_pairs(tmp_path, [*CLEAN, ("\x1b[2J\rgone", "")]).report()
    assert not {"\x1b", "\r"} & set(describe(report))
