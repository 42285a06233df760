"""The code_evaluation task, and the files and keys of LLM Foundry's suites."""

import itertools
import json

import pytest

from tests.convert.hub_models import TransformersReference, build
from tests.helpers import write_lines
from tests.text.chat.chat_models import build_chat_model
from transformer import UserError, load_config
from transformer.cli.main import main
from transformer.evaluation.code_evaluation.task import pass_at_k
from transformer.evaluation.in_context import Prompter

DOUBLE = {
    "prompt": "def double(x):\n",
    "entry_point": "double",
    "test": "def check(candidate):\n    assert candidate(4) == 8\n",
}
JOIN = {
    "prompt": "def join(a, b):\n",
    "entry_point": "join",
    "test_inputs": ["('x', 'y')"],
    "test_outputs": ["'x , y'"],
}
TASKS = """
icl_tasks:
- label: python
  dataset_uri: eval/data/python.jsonl
  icl_task_type: code_evaluation
  num_beams: 3
  pass_at_k: [1, 2]
  metric_names: [InContextLearningCodeEvalAccuracy]
- {label: cpp, dataset_uri: eval/data/cpp.jsonl, icl_task_type: code_evaluation}
"""
GAUNTLET = """
eval_gauntlet:
  averages: {core: [programming, other_languages, retired]}
  categories:
  - {name: programming, benchmarks: [{name: python, num_fewshot: 0, random_baseline: 0.0}]}
  - {name: other_languages, benchmarks: [{name: cpp, num_fewshot: 0}]}
  - {name: knowledge, benchmarks: [{name: absent, num_fewshot: 10}]}
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = build("gpt2", tmp_path_factory.mktemp("gpt2"))
    (folder / "tokenizer_config.json").write_text('{"clean_up_tokenization_spaces": true}')
    return folder


@pytest.fixture
def foundry(tmp_path, monkeypatch):
    """Work in a folder that is laid out like LLM Foundry's `scripts`."""
    monkeypatch.chdir(tmp_path)
    for name in ("data", "yamls"):
        (tmp_path / "eval" / name).mkdir(parents=True)
    write_lines(tmp_path / "eval/data/python.jsonl", map(json.dumps, [DOUBLE, JOIN]))
    write_lines(tmp_path / "eval/data/cpp.jsonl", [json.dumps({**DOUBLE, "language": "c++"})])
    (tmp_path / "eval/yamls/tasks.yaml").write_text(TASKS)
    (tmp_path / "eval/yamls/gauntlet.yaml").write_text(GAUNTLET)
    return tmp_path


def evaluate(model, folder, task, *, extra=""):
    """Run one task on the Python problems, and return its examples."""
    task = {"name": "code_evaluation", "jsonl": "eval/data/python.jsonl", **task}
    (folder / "suite.yaml").write_text(f"tasks: {json.dumps({'only': task})}\n{extra}")
    flags = ["--suite", "suite.yaml", "--output", "out.jsonl", "--allow-code-execution"]
    assert main(["eval", "--model", str(model), *flags]) == 0
    return [json.loads(line) for line in (folder / "out.jsonl").read_text().splitlines()]


def test_pass_at_k_is_the_share_of_subsets_that_hold_a_pass():
    for passed, k in itertools.product(range(7), range(1, 7)):
        subsets = list(itertools.combinations(range(6), k))
        expected = sum(min(subset) < passed for subset in subsets) / len(subsets)
        assert pass_at_k(6, passed, k) == pytest.approx(expected)


def test_completions_are_cut_tested_and_combined(model, foundry, monkeypatch, capsys):
    completions = [
        ["    return 2 * x\nprint(undefined)", "    return x", "    exit(0)"],
        ["    return a + ' , ' + b", "    return f'{a} , {b}'", "    return ("],
    ]
    monkeypatch.setattr(
        Prompter,
        "generate",
        lambda self, *_, **__: [self.target.encode_many(texts) for texts in completions],
    )
    command = ["eval", "--model", str(model), "--suite", "eval/yamls/tasks.yaml"]
    command += ["--gauntlet", "eval/yamls/gauntlet.yaml"]
    assert main(command) == 2
    assert "--allow-code-execution" in capsys.readouterr().err

    assert main([*command, "--allow-code-execution", "--json"]) == 0
    printed = capsys.readouterr()
    scores = json.loads(printed.out)
    assert scores["tasks"] == {
        "python/0-shot": pytest.approx({"pass@1": 0.5, "pass@2": 5 / 6, "examples": 2})
    }
    assert scores["gauntlet"] == pytest.approx({"programming": 0.5, "core": 0.5, "overall": 0.5})
    for left_out in ("'c++'", "category other_languages", "category knowledge", "retired"):
        assert left_out in printed.err
    assert main([*command, "--allow-code-execution"]) == 0
    assert "python/0-shot: pass@1 0.500  pass@2 0.833  (2 examples)" in capsys.readouterr().out


def test_the_code_of_a_chat_model_is_taken_from_its_code_block(foundry, monkeypatch):
    helper = "import math\n\ndef twice(x):\n    return 2 * x\n\n"
    problem = {**DOUBLE, "prompt": helper + DOUBLE["prompt"]}
    write_lines(foundry / "eval/data/python.jsonl", [json.dumps(problem)])
    answers = [
        "Sure!\n```python\nimport os\n\ndef double(x):\n    return twice(x)\n```\nIt doubles x.",
        "```\n    return math.floor(2 * x)",
        "def double(x):\n    return x + x",
        "```python\ndef double(x):\n    return x\n```",
    ]
    monkeypatch.setattr(
        Prompter, "generate", lambda self, *_, **__: [self.target.encode_many(answers)]
    )
    task = {"chat": True, "generations_per_sample": len(answers)}
    (example,) = evaluate(build_chat_model(foundry / "model"), foundry, task)
    assert example["outcomes"] == ["passed", "passed", "passed", "AssertionError"]


def test_one_generation_is_greedy_and_several_are_seeded_samples(model, foundry):
    reference = TransformersReference(model)
    reference.tokenizer.clean_up_tokenization_spaces = False
    for example in evaluate(model, foundry, {"max_length": 5}):
        expected = reference.generate(example["prompt"], max_new_tokens=5, no_repeat_ngram_size=0)
        assert example["outputs"] == [expected]
    task = {"generations_per_sample": 3, "temperature": 2, "max_length": 5, "batch_size": 1}
    (first,), (second,) = (
        evaluate(model, foundry, task, extra="icl_subset_num_batches: 1") for _ in range(2)
    )
    assert first == second and len(set(first["outputs"])) == 3


def test_max_seq_len_cuts_the_start_of_a_prompt(model, foundry):
    records = [
        {"context": f"{start} one two three four five six seven", "continuation": "one"}
        for start in ("Monday", "It is nine")
    ]
    write_lines(foundry / "words.jsonl", map(json.dumps, records))
    for limit, distinct_scores in ((6, 1), (4096, 2)):
        task = {"name": "language_modeling", "jsonl": "words.jsonl", "max_seq_len": limit}
        examples = evaluate(model, foundry, task)
        assert len({round(row["log_likelihood"], 3) for row in examples}) == distinct_scores


def test_a_suite_names_task_and_gauntlet_files(foundry):
    suite = foundry / "eval/yamls/suite.yaml"
    suite.write_text("icl_tasks: eval/yamls/tasks.yaml\neval_gauntlet: gauntlet.yaml")
    evaluation = load_config(suite).evaluation
    assert evaluation.tasks["python"].jsonl == str(foundry / "eval/data/python.jsonl")
    assert len(evaluation.gauntlet.categories) == 3
    suite.write_text("icl_tasks: gauntlet.yaml")
    with pytest.raises(UserError, match=r"gauntlet\.yaml should define the tasks"):
        load_config(suite)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("pass_at_k=4", "at least 4 for pass@4"),
        ("metric_names=[InContextLearningLMAccuracy]", "computes only InContextLearningCodeEval"),
    ],
)
def test_a_score_that_cannot_be_computed_is_refused(foundry, setting, message):
    with pytest.raises(UserError, match=message):
        load_config("eval/yamls/tasks.yaml", [f"tasks.python.{setting}"])
