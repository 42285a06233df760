"""Test sending a Translator to another process."""

import copy
import multiprocessing
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.export.variants import exported
from tests.translation.tiny_models import recording_translator, save_tiny_model, tiny_card
from transformer import Translator, UserError

LINES = ["We meet", " at 7 \n"]


def repickled(translator):
    return pickle.loads(pickle.dumps(translator))


def test_an_unpickled_translator_keeps_its_models_and_prefix_in_another_working_directory(
    tmp_path, monkeypatch
):
    for folder, scale in (("here/a", 1), ("here/b", 2), ("there/a", 3), ("there/b", 4)):
        (tmp_path / folder).mkdir(parents=True)
        save_tiny_model(tmp_path / folder, scale=scale)
    monkeypatch.chdir(tmp_path / "here")
    translator = Translator.load(["a", "b"], source_prefix="Go: ")
    monkeypatch.chdir(tmp_path / "there")
    assert repickled(repickled(translator)).score(LINES, LINES) == translator.score(LINES, LINES)
    assert (
        repickled(translator).searcher is repickled(translator).searcher
    )  # The model is loaded once.
    assert copy.copy(translator).searcher is translator.searcher


@pytest.mark.parametrize("change", [{"scale": 2}, {"strips_text": True}])
def test_an_unpickled_translator_refuses_a_folder_that_now_holds_another_model(tmp_path, change):
    translator = Translator.load(save_tiny_model(tmp_path))
    save_tiny_model(tmp_path, **change)
    received = repickled(translator)  # An error here would break a process pool.
    with pytest.raises(UserError, match="has changed since"):
        received.translate(LINES)
    shutil.rmtree(tmp_path)
    with pytest.raises(UserError, match="cannot open its model again"):
        received.score(LINES, LINES)


def test_weights_that_are_only_in_memory_are_not_repickled():
    with pytest.raises(UserError, match="only in memory"):
        pickle.dumps(recording_translator(tiny_card()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start_method", "flags"),
    [
        ("spawn", None),
        ("fork", None),
        ("spawn", "--format onnx"),
        ("spawn", "--format mindir"),
        pytest.param("spawn", "--form search", marks=pytest.mark.exhaustive),
    ],
)
def test_a_worker_gives_the_same_results(tmp_path, start_method, flags):
    (tmp_path / "model").mkdir()
    model = save_tiny_model(tmp_path / "model", strips_text=True)
    translator = Translator.load(exported(model, flags) if flags else model)
    expected = translator.translate_n_best([line.strip() for line in LINES], 1)
    with ProcessPoolExecutor(1, multiprocessing.get_context(start_method)) as pool:
        assert pool.submit(translator.translate_n_best, LINES, 1).result(300) == expected


@pytest.mark.slow
def test_a_forked_worker_refuses_a_graph_and_does_not_hang(tmp_path):
    (tmp_path / "model").mkdir()
    translator = Translator.load(exported(save_tiny_model(tmp_path / "model"), ""))
    with multiprocessing.get_context("fork").Pool(1) as pool:
        task = pool.apply_async(translator.translate, [LINES])
        with pytest.raises(UserError, match=r"forked process.*spawn"):
            task.get(60)
