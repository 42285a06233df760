"""How `eval` gives languages, instructions and chat templates to its models."""

import json

import pytest

from tests.helpers import write_lines
from tests.text.chat.chat_models import build_chat_model
from transformer import Translator
from transformer.cli.main import main

INSTRUCTION = "From {source_language} into {target_language}: {source}"
TRANSLATION = {"name": "translation", "source": "a", "target": "b", "decoding": {"max_length": 6}}
CHOICE = {"name": "multiple_choice", "jsonl": "choice.jsonl"}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build_chat_model(tmp_path / "chat")
    build_chat_model(tmp_path / "plain", template=None)
    assert main(["import", "chat", "--output", "translator", "--instruction", INSTRUCTION]) == 0
    write_lines(tmp_path / "a", ["one two"])
    write_lines(tmp_path / "b", ["eins zwei"])
    question = {"query": "one", "choices": ["two", "nine"], "gold": 0}
    write_lines(tmp_path / "choice.jsonl", [json.dumps(question)])


def run_suite(folder, model, tasks, *flags, **keys):
    (folder / "suite.yaml").write_text(json.dumps({"tasks": tasks, **keys}))
    return main(["eval", "--model", model, "--suite", "suite.yaml", "--output", "out", *flags])


def translation(target_language):
    translator = Translator.load("translator", "cpu", source_language="en")
    (text,) = translator.translate(["one two"], max_length=6, target_language=target_language)
    return text.split()


@pytest.mark.parametrize(
    ("model", "baseline", "key"),
    [("translator", "plain", "translation"), ("plain", "translator", "baseline")],
)
def test_only_one_of_two_models_needs_to_take_the_languages(tmp_path, model, baseline, key):
    flags = ["--source-language", "en", "--target-language", "de", "--baseline", baseline]
    assert run_suite(tmp_path, model, {"news": TRANSLATION}, *flags) == 0
    assert json.loads((tmp_path / "out").read_text())[key].split() == translation("de")


def test_the_model_is_told_the_languages_of_the_suite_file(tmp_path):
    data = {"source_language": "en", "target_language": "fr"}
    assert run_suite(tmp_path, "translator", {"news": TRANSLATION}, data=data) == 0
    assert json.loads((tmp_path / "out").read_text())["translation"].split() == translation("fr")


@pytest.mark.parametrize(
    ("flag", "chat", "status"),
    [
        ("--chat", False, 2),
        ("--no-chat", True, 2),
        ("--no-chat", False, 0),
        ("--instruction=Say {source}", True, 2),
        ("--system-prompt=Hi", False, 2),
        ("--system-prompt=Hi", True, 0),
    ],
)
def test_a_chat_flag_that_no_task_follows_is_refused(tmp_path, capsys, flag, chat, status):
    assert run_suite(tmp_path, "chat", {"choice": {**CHOICE, "chat": chat}}, flag) == status
    assert ("set `chat: true` in a task" in capsys.readouterr().err) == bool(status)


def test_a_missing_template_is_reported_before_any_task_runs(tmp_path, capsys):
    tasks = {"news": TRANSLATION, "choice": {**CHOICE, "chat": True}}
    assert run_suite(tmp_path, "plain", tasks) == 2
    errors = capsys.readouterr().err
    assert "has no chat template" in errors and "Evaluating" not in errors
