"""No validation or test pair is used for training, in any direction or with any tag."""

import json
import logging
import shutil

import pytest

from tests.data.corpora import as_tsv, config_for, prepare, stored_pairs
from transformer import UserError
from transformer.data.prepare.preparation import Preparation
from transformer.data.prepare.report import describe
from transformer.data.sample_task import sample_pairs

PAIRS = sample_pairs("train")[:100]
TWO_WAY = "data.train={a: {tsv: a, tag: <2de>}, b: {tsv: a, columns: [2, 1], tag: <2en>}}"
HOLD_OUT = "data.hold_out={valid: 30, test: 30}"
# The first release kept this many pairs with TWO_WAY and HOLD_OUT.
KEPT_BY_FIRST_RELEASE = 140


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "a").write_text(as_tsv(PAIRS))
    return tmp_path


def unordered(pairs):
    """Return the set of pairs without their tags and their direction."""
    return {frozenset((source.split(" ", 1)[1], target)) for source, target in pairs}


def reverse(pairs):
    return [pair[::-1] for pair in pairs]


def test_held_out_slices_share_no_pair_in_either_direction(folder):
    data = prepare(folder, TWO_WAY, HOLD_OUT)
    assert [len(data.held_out[split]) for split in ("valid", "test")] == [30, 30]
    parts = list(map(unordered, (*data.held_out.values(), stored_pairs(data))))
    assert sum(map(len, parts)) == len(set().union(*parts)) == len(PAIRS)
    assert len(stored_pairs(data)) == 2 * len(parts[2])
    assert "dropped: the reverse of a held-out pair" in describe(data.report())


def test_the_reverse_of_another_translation_of_a_held_out_source_is_left_out(folder):
    (folder / "a").write_text(as_tsv([(en, de + end) for en, de in PAIRS for end in ("", "!")]))
    data = prepare(folder, TWO_WAY, HOLD_OUT)
    sources = {source.split(" ", 1)[1] for part in data.held_out.values() for source, _ in part}
    assert not sources & set().union(*unordered(stored_pairs(data)))


@pytest.mark.parametrize("simplified_side", ["source", "target"])
def test_a_reverse_is_found_when_only_one_side_is_simplified(folder, simplified_side):
    (folder / "a").write_text(as_tsv([(f"Say {count}.", f"說{count}個") for count in range(100)]))
    data = prepare(folder, TWO_WAY, HOLD_OUT, f"tokenizer.simplify_chinese={simplified_side}")

    def numbers(pairs):
        return {"".join(filter(str.isdigit, target)) for _, target in pairs}

    held_out = numbers(data.held_out["valid"] + data.held_out["test"])
    assert held_out and not held_out & numbers(stored_pairs(data))


def test_too_few_pairs_for_both_directions_are_refused(folder):
    with pytest.raises(UserError, match="too few to hold out 190"):
        prepare(folder, TWO_WAY, "data.hold_out={valid: 20, test: 170}")


@pytest.mark.parametrize("split", ["valid", "test"])
@pytest.mark.parametrize(
    ("pairs", "tag"),
    [
        (PAIRS[:9], "<2de>"),
        (reverse(PAIRS[:9]), "<2de>"),
        ([(f"<2de> {source}", target) for source, target in PAIRS[:9]], "null"),
    ],
    ids=["forward", "reversed", "tag in the text"],
)
def test_a_named_set_is_left_out_in_both_directions(folder, split, pairs, tag):
    (folder / "set").write_text(as_tsv(pairs))
    data = prepare(folder, TWO_WAY, f"data.{split}.s={{tsv: set, tag: {tag}}}")
    assert data.report()["dropped"]["overlap"] == 18
    used = unordered(stored_pairs(data) + data.held_out["valid"])
    assert not used & set(map(frozenset, PAIRS[:9]))


def test_pairs_in_both_a_validation_and_a_test_set_get_a_warning(folder, caplog):
    (folder / "v").write_text(as_tsv(PAIRS[:9]))
    (folder / "t").write_text(as_tsv([PAIRS[0], *reverse(PAIRS[7:20])]))
    with caplog.at_level(logging.WARNING):
        prepare(folder, TWO_WAY, "data.valid.v.tsv=v", "data.test.t.tsv=t")
    assert "data.test.t shares 3 pair(s) with data.valid.v" in caplog.text


def prepare_like_first_release(folder):
    preparation = Preparation(config_for(folder, TWO_WAY, HOLD_OUT), folder / "data")
    data = preparation.finish(is_trained_on=True, trained_recipe=preparation.recipe)
    index = json.loads((folder / "data/data.json").read_text())
    del index["checksums"]
    (folder / "data/data.json").write_text(json.dumps(index))
    assert len(data.sources) == KEPT_BY_FIRST_RELEASE
    return data


@pytest.mark.parametrize("is_deleted", [False, True])
@pytest.mark.parametrize("is_first_release", [False, True])
def test_a_run_that_has_trained_gets_the_same_data(folder, caplog, is_first_release, is_deleted):
    before = (
        prepare_like_first_release(folder)
        if is_first_release
        else prepare(folder, TWO_WAY, HOLD_OUT)
    )
    if is_deleted:
        shutil.rmtree(folder / "data")
    caplog.clear()
    preparation = Preparation(config_for(folder, TWO_WAY, HOLD_OUT), folder / "data")
    after = preparation.finish(is_trained_on=True, trained_recipe=before.recipe)
    assert (after.fingerprint, after.recipe) == (before.fingerprint, before.recipe)
    assert after.held_out == before.held_out
    assert ("pairs with source and target swapped" in caplog.text) == is_first_release


def test_first_release_data_is_prepared_again_if_no_run_has_trained_on_it(folder):
    prepare_like_first_release(folder)
    assert prepare(folder, TWO_WAY, HOLD_OUT).report()["dropped"]["held_out_reversed"] > 0
