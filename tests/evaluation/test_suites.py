"""Translation against sacreBLEU, in-context tasks against transformers, and the gauntlet."""

import json
import math

import pytest
import sacrebleu
import torch
from sacrebleu.significance import PairedTest

from tests.convert.hub_models import Theirs
from tests.helpers import write_lines
from transformer import Translator, load_config
from transformer.cli.main import main
from transformer.data.sample_task import sample_pairs
from transformer.evaluation.gauntlet import gauntlet_scores
from transformer.evaluation.metrics import bootstrapped_scores
from transformer.evaluation.task import Outcome

FILES = {
    "words": [
        {"context": "The United States of", "continuation": "America"},
        {"context": "Monday, Tuesday,", "continuation": "Wednesday, Thursday"},
        {"context": "My favourite dish is ", "continuation": " pickled herring"},
    ],
    "choices": [
        {
            "query": "The capital of France is",
            "choices": ["Paris", "a large potato", "Rome"],
            "gold": 0,
            "category": "places",
        },
        {"query": "Rome is in", "choices": ["the soup", "Italy"], "gold": 1, "category": "places"},
        {
            "query": "A cat is",
            "choices": ["an animal", "a number"],
            "gold": 0,
            "category": "things",
        },
        {"query": "Snow is", "choices": ["white", "hot and dry"], "gold": 1, "category": "things"},
        {"query": "Two and two make", "choices": [4, 7], "gold": 0.0, "category": "things"},
    ],
    "contexts": [
        {
            "context_options": ["The fish", "The piano"],
            "continuation": "swam in the sea.",
            "gold": 0,
        },
        {"context_options": ["The stone", "The bird"], "continuation": "sang a song.", "gold": 1},
    ],
    "questions": [
        {
            "context": "What is the capital of France?",
            "answer": "Paris",
            "aliases": ["the city of Paris"],
        },
        {"context": "What colour is grass?", "answer": "green", "aliases": []},
        {"context": "Is fire cold?", "answer": "no"},
    ],
}
# As LLM Foundry's users write it.
SUITE = """
icl_tasks:
- {label: words, icl_task_type: language_modeling, dataset_uri: words.jsonl, num_fewshot: [0, 2]}
- label: choices
  icl_task_type: multiple_choice
  dataset_uri: choices.jsonl
  num_fewshot: [0, 1]
  has_categories: true
  prompt_string: Finish the sentence.
  example_delimiter: "\\n\\n"
- {label: contexts, icl_task_type: schema, dataset_uri: contexts.jsonl, num_fewshot: 1}
- label: questions
  icl_task_type: generation_task_with_answers
  dataset_uri: questions.jsonl
  num_fewshot: [2]
  question_prelimiter: "Q: "
  continuation_delimiter: "\\nA: "
eval_gauntlet:
  weighting: EQUAL
  categories:
  - name: language
    benchmarks: [{name: words, num_fewshot: 0, random_baseline: 0}, {name: contexts}]
  - name: knowledge
    weight: 3
    benchmarks: [{name: choices, num_fewshot: 1, random_baseline: 0.25}]
"""


@pytest.fixture
def suite(tmp_path):
    for name, records in FILES.items():
        write_lines(tmp_path / f"{name}.jsonl", map(json.dumps, records))
    (tmp_path / "suite.yaml").write_text(SUITE)
    return tmp_path / "suite.yaml"


@torch.no_grad()
def judged_by(theirs, prompt, answer):
    """The answer's log-likelihood, its length, and whether each of its tokens is the likeliest."""
    has_encoder, given = theirs.model.config.is_encoder_decoder, theirs.tokenizer.encode(prompt)
    ids = theirs.tokenizer.encode(" " * (not has_encoder) + answer, add_special_tokens=False)
    if has_encoder:
        logits = theirs.model(torch.tensor([given]), labels=torch.tensor([ids])).logits[0]
    else:
        logits = theirs.model(torch.tensor([given + ids])).logits[0, len(given) - 1 : -1]
    log_likelihood = logits.log_softmax(1)[range(len(ids)), ids].sum().item()
    return log_likelihood, len(ids), logits.argmax(1).tolist() == ids


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["openai-community/gpt2", pytest.param("google/flan-t5-small", marks=pytest.mark.exhaustive)],
)
def test_log_likelihoods_and_choices_are_those_of_transformers(name, suite, capsys):
    output, theirs = suite.with_name("examples.jsonl"), Theirs(name)
    assert (
        main(["eval", "--model", name, "--suite", str(suite), "--json", "--output", str(output)])
        == 0
    )
    results, examples = json.loads(capsys.readouterr().out), {}
    for example in map(json.loads, output.read_text().splitlines()):
        examples.setdefault(example["task"], []).append(example)

    assert examples["words/0-shot"][2]["prompt"] == "My favourite dish is"
    assert examples["contexts/1-shot"][0]["prompt"].startswith("The bird sang a song.\nThe ")
    assert (
        examples["choices/1-shot"][1]["prompt"]
        == "Finish the sentence.\n\nThe capital of France is Paris\n\nRome is in"
    )
    *shown, asked = examples["questions/2-shot"][2]["prompt"].split("\nQ: ")
    assert asked == "Is fire cold?\nA:" and sorted(one[-5:] for one in shown) == ["Paris", "green"]

    for task, found in examples.items():
        for record, example in zip(FILES[task.split("/")[0]], found):
            prompt = example["prompt"]
            if task.startswith("words"):
                expected, _, is_greedy = judged_by(theirs, prompt, record["continuation"].strip())
                assert example["log_likelihood"] == pytest.approx(expected, abs=1e-3)
                assert example["correct"] == is_greedy
            elif task.startswith("questions"):
                assert example["output"] == theirs.generate(prompt, max_new_tokens=4, num_beams=1)
                assert example["correct"] == example["output"].strip().lower().startswith(
                    record["answer"].lower()
                )
            else:
                pairs = [(prompt, str(choice)) for choice in record.get("choices", ())]
                for context in record.get("context_options", ()):
                    pairs.append((f"{prompt.splitlines()[0]}\n{context}", record["continuation"]))
                judged = [judged_by(theirs, *pair) for pair in pairs]
                assert example["log_likelihoods"] == pytest.approx(
                    [one[0] for one in judged], abs=1e-3
                )
                assert judged[example["choice"]] == max(judged, key=lambda one: one[0] / one[1])
                assert example["correct"] == (example["choice"] == record["gold"])
    right = {task: [one["correct"] for one in found] for task, found in examples.items()}
    assert {one for own in right.values() for one in own} == {True, False}
    choices = (sum(right["choices/1-shot"][:2]) / 2 + sum(right["choices/1-shot"][2:]) / 3) / 2
    assert results["tasks"]["choices/1-shot"]["accuracy"] == pytest.approx(choices)
    language = (sum(right["words/0-shot"]) / 3 + sum(right["contexts/1-shot"]) - 1) / 2
    knowledge = (choices - 0.25) / 0.75
    overall = (language + 3 * knowledge) / 4
    assert results["gauntlet"] == pytest.approx(
        {"language": language, "knowledge": knowledge, "overall": overall}
    )


def test_the_gauntlets_weightings(suite):
    outcomes = {
        "words": {0: Outcome({}, [0.4, 0], 0.0, [{}] * 4)},
        "contexts": {1: Outcome({}, [0.8, 1], 0.5, [{}] * 16)},
        "choices": {1: Outcome({}, [1.0, 0], 0.5, [{}])},
    }
    for settings, language in {
        "weighting: SAMPLE_SZ": (4 * 0.4 + 16 * 0.6) / 20,
        "weighting: log_sample_sz, rescale_accuracy: false": (2 * 0.4 + 4 * 0.3) / 6,
        "subtract_random_baseline: false": 0.6,
    }.items():
        config = load_config(suite, [f"gauntlet={{{settings}, averages: {{core: [language]}}}}"])
        scores = gauntlet_scores(config.evaluation.gauntlet, outcomes)
        assert scores["language"] == scores["core"] == pytest.approx(language)
    assert gauntlet_scores(config.evaluation.gauntlet, outcomes, 1)["language"] == 0.5


@pytest.mark.slow
def test_intervals_and_the_paired_test_are_sacrebleus(trained_run, tmp_path, capsys):
    pairs = sample_pairs("test")[:120]  # two at a time, which no model has learnt
    sources, targets = (
        [f"{a[side]} {b[side]}" for a, b in zip(pairs[::2], pairs[1::2])] for side in (0, 1)
    )
    files = [
        write_lines(tmp_path / name, lines)
        for name, lines in (("a.en", sources), ("a.de", targets))
    ]
    (suite := tmp_path / "suite.yaml").write_text(
        "tasks: {mine: {name: translation, source: a.en, target: a.de}}"
    )
    assert (
        main(["average", f"--run-dir={trained_run}", "--last=2", f"--output={tmp_path / 'mean'}"])
        == 0
    )
    models = ["eval", "--model", str(trained_run), "--baseline", str(tmp_path / "mean"), "--beam=1"]
    outputs = [
        (name, Translator.load(name).translate(sources, 1))
        for name in (str(tmp_path / "mean"), str(trained_run))
    ]
    metrics = {"BLEU": sacrebleu.BLEU(), "chrF2": sacrebleu.CHRF(), "TER": sacrebleu.TER()}
    _, expected = PairedTest(outputs, metrics, [list(targets)], "bs")()
    for flags in (["--suite", suite], ["--source", files[0], "--reference", files[1]]):
        capsys.readouterr()
        assert main([*models, *map(str, flags), "--json"]) == 0
        found = json.loads(capsys.readouterr().out)
        found = found["tasks"]["mine"] if "tasks" in found else found
        for ours, theirs in zip(("bleu", "chrf", "ter"), metrics):
            baseline, model = expected[theirs]
            assert (found[ours], found["baseline"][ours]) == (
                model.score,
                baseline.score,
            ) and model.score != baseline.score
            assert (found["confidence"][ours], found["p_value"][ours]) == pytest.approx(
                (model.ci, model.p_value)
            )
    assert main([*models, "--suite", str(suite)]) == 0
    assert "(p = " in capsys.readouterr().out
    references = [[target] for target in targets]
    alone, twice = (
        bootstrapped_scores([outputs[1][1]] * count, references, "de") for count in (1, 2)
    )
    assert math.isclose(alone["confidence"]["bleu"], found["confidence"]["bleu"], rel_tol=1e-6)
    assert set(twice["p_value"].values()) == {1.0}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "line 2 is not JSON"),
        ("[1]", "line 2 should be one object"),
        ('{"query": "a", "gold": 0, "category": "c"}', "line 2 has no choices"),
        ('{"query": "a", "choices": ["a", "b"], "gold": 2}', "options are 0 to 1"),
        ('{"query": "a", "choices": ["a", " "], "gold": 0}', "line 2: choices.1"),
        ('{"query": "a", "choices": ["a", "b"], "gold": 0}', "line 2 has no category"),
    ],
)
def test_a_faulty_example_is_named_before_anything_runs(suite, trained_run, capsys, line, message):
    write_lines(suite.with_name("choices.jsonl"), [json.dumps(FILES["choices"][0]), line])
    assert main(["eval", "--model", str(trained_run), "--suite", str(suite)]) == 2
    errors = capsys.readouterr().err
    assert message in errors and "Evaluating" not in errors
