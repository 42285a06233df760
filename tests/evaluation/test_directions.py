"""Tests of test sets with tags, several directions or blank references, and of long prompts."""

import dataclasses
import json
import shutil
from types import SimpleNamespace

import pytest
import sacrebleu

from tests.helpers import ROOT, tiny_config, write_lines
from transformer import Translator
from transformer.cli.main import main
from transformer.config.sections.evaluation import SchemaConfig
from transformer.evaluation.in_context import Prompter
from transformer.evaluation.model_outputs import ModelOutputs, run_model
from transformer.model.saved_model import open_model, save_model
from transformer.training.callbacks.early_stopping import EarlyStopping

STORED_RUN = ROOT / "tests/fixtures/format_1/run"
ENGLISH = [f"I bought {count} red apples today." for count in range(2, 6)]
CHINESE = [f"我今天买了{count}个红苹果。" for count in range(2, 6)]
INTO_CHINESE = [text.replace("红", "绿") for text in CHINESE]
INTO_ENGLISH = [text.replace("today", "yesterday") for text in ENGLISH]
CHINESE_BLEU = sacrebleu.corpus_bleu(INTO_CHINESE, [CHINESE], tokenize="zh")
ENGLISH_BLEU = sacrebleu.corpus_bleu(INTO_ENGLISH, [ENGLISH])


def two_way_pairs(tags=("<2zh> ", "<2en> ")):
    forward = [(tags[0] + source, target) for source, target in zip(ENGLISH, CHINESE)]
    return forward + [(tags[1] + source, target) for source, target in zip(CHINESE, ENGLISH)]


@pytest.fixture
def translate_calls(monkeypatch, tmp_path):
    """Replace every model with a lookup table. Return a list of the sources of each call."""
    calls = []
    table = dict(zip([*ENGLISH, *CHINESE], [*INTO_CHINESE, *INTO_ENGLISH]))

    def translate(self, sources, **_):
        calls.append(list(sources))
        return [table.get(source.split("> ")[-1], "") for source in sources]

    def score(self, sources, targets):
        """Give each English token a loss of 1, and each Chinese token a loss of 2."""
        return [
            -len(self.encode(text, "target")) * (1.0 if text.isascii() else 2.0) for text in targets
        ]

    monkeypatch.setattr(Translator, "translate", translate)
    monkeypatch.setattr(Translator, "score", score)
    monkeypatch.chdir(tmp_path)
    return calls


def save_model_with(folder, tags=(), language=None):
    stored = open_model(STORED_RUN)
    spec = stored.card.spec.model_copy(update={"max_positions": 200})
    card = dataclasses.replace(stored.card, spec=spec, tags=tags, target_language=language)
    folder.mkdir(exist_ok=True)
    save_model(folder, card, stored.read_weights())
    return str(folder)


def write_pairs(path, pairs):
    return str(write_lines(path, map("\t".join, pairs)))


def evaluate(capsys, *arguments):
    status = main(["eval", *arguments, "--json"])
    output, errors = capsys.readouterr()
    assert status == 0, errors
    return json.loads(output), errors


@pytest.mark.parametrize("language", [None, "zh", "en"])
def test_a_held_out_set_gets_scores_for_each_tag(translate_calls, tmp_path, capsys, language):
    run = shutil.copytree(STORED_RUN, tmp_path / "run")
    save_model_with(run / "model", ("<2en>", "<2zh>"), language)
    index = json.loads((run / "data/data.json").read_text())
    index["held_out"]["valid"] = two_way_pairs()
    (run / "data/data.json").write_text(json.dumps(index))

    scores, _ = evaluate(capsys, "--model", str(run))
    chinese, english = (scores["directions"][tag] for tag in ("<2zh>", "<2en>"))
    assert (chinese["bleu"], english["bleu"]) == (CHINESE_BLEU.score, ENGLISH_BLEU.score)
    assert (chinese["loss"], english["loss"], english["sentences"]) == (2, 1, 4)
    counts = [
        [sum(pair) for pair in zip(getattr(CHINESE_BLEU, key), getattr(ENGLISH_BLEU, key))]
        for key in ("counts", "totals")
    ]
    assert scores["bleu"] == pytest.approx(sacrebleu.BLEU.compute_bleu(*counts, 1, 1).score)
    assert "tok:13a+zh" in scores["signature"] and scores["sentences"] == 8
    assert main(["eval", "--model", str(run)]) == 0
    assert f"  <2zh>: BLEU {CHINESE_BLEU.score:.2f}" in capsys.readouterr().out


@pytest.mark.parametrize("flags", [["--tsv", "both.tsv"], ["--suite", "suite.yaml"]])
def test_untagged_directions_are_split_by_script_and_each_gets_a_paired_test(
    translate_calls, tmp_path, capsys, flags
):
    write_pairs(tmp_path / "both.tsv", two_way_pairs(("", "")))
    write_lines(tmp_path / "suite.yaml", ["tasks: {both: {name: translation, tsv: both.tsv}}"])
    model = save_model_with(tmp_path / "model")
    scores, _ = evaluate(capsys, "--model", model, "--baseline", model, *flags)
    scores = scores["tasks"]["both"] if "tasks" in scores else scores
    chinese, english = (scores["directions"][name] for name in ("Latin-Chinese", "Chinese-Latin"))
    assert chinese["bleu"] == chinese["baseline"]["bleu"] == pytest.approx(CHINESE_BLEU.score)
    assert english["bleu"] == pytest.approx(ENGLISH_BLEU.score)
    assert min(english["ter"], chinese["ter"]) < scores["ter"] < max(english["ter"], chinese["ter"])
    assert scores["p_value"]["bleu"] == chinese["p_value"]["bleu"] == 1


@pytest.mark.parametrize(
    ("language", "pairs", "flags", "tokenizer"),
    [
        ("zh", list(zip(CHINESE, ENGLISH)), [], "13a"),
        ("en", list(zip(ENGLISH, CHINESE)), [], "zh"),
        ("zh", list(zip(CHINESE, ENGLISH)), ["--target-language=zh"], "zh"),
        ("zh", [("Run it.", "运行 kubectl rollout restart deployment")], [], "zh"),
        ("zh", [*zip(ENGLISH, CHINESE), ("OK", "OK"), (CHINESE[0], ENGLISH[0])], [], "zh"),
    ],
)
def test_the_bleu_tokenizer_follows_the_references_unless_a_language_is_given(
    translate_calls, tmp_path, capsys, language, pairs, flags, tokenizer
):
    model = save_model_with(tmp_path / "model", (), language)
    file = tmp_path / "test.tsv"
    scores, _ = evaluate(capsys, "--model", model, "--tsv", write_pairs(file, pairs), *flags)
    assert f"|tok:{tokenizer}|" in scores["signature"] and "directions" not in scores


def test_validation_joins_the_outputs_of_all_ranks_and_scores_each_direction(
    translate_calls, tmp_path
):
    translator = Translator.load(save_model_with(tmp_path / "model", ("<2en>", "<2zh>")))
    rank_outputs = [
        json.dumps(run_model(translator, two_way_pairs()[rank::3])) for rank in range(3)
    ]
    scores = ModelOutputs.join(
        [ModelOutputs(*json.loads(outputs)) for outputs in rank_outputs]
    ).scores("en", None, True)
    assert scores["directions"]["<2zh>"]["bleu"] == CHINESE_BLEU.score

    from transformer.evaluation.directions import direction_metrics, non_default_bleu_tokenizers

    assert direction_metrics(scores["directions"])["valid/<2en>/bleu"] == ENGLISH_BLEU.score
    assert non_default_bleu_tokenizers(translator.card, two_way_pairs()) == ["13a", "zh"]
    assert non_default_bleu_tokenizers(translator.card, two_way_pairs()[:4]) == []


def test_tags_of_a_single_language_keep_the_score_of_the_whole_set(translate_calls, tmp_path):
    translator = Translator.load(save_model_with(tmp_path / "model", ("<bt>",)))
    examples = [(f"<bt> {ENGLISH[0]}", CHINESE[0]), *zip(ENGLISH[1:], CHINESE[1:])]
    scores = run_model(translator, examples).scores("zh", None, True)
    assert scores["bleu"] == CHINESE_BLEU.score
    assert list(scores["directions"]) == ["<bt>", "untagged"]


@pytest.mark.parametrize("flags", [["--tsv=test.tsv", "--tag=<2zh>"], ["--suite=suite.yaml"]])
@pytest.mark.parametrize("role", ["model", "baseline"])
def test_a_model_gets_no_tag_that_it_was_not_trained_with(
    translate_calls, tmp_path, capsys, flags, role
):
    write_pairs(tmp_path / "test.tsv", zip(ENGLISH, CHINESE))
    task = "{name: translation, tsv: test.tsv, tag: <2zh>}"
    write_lines(tmp_path / "suite.yaml", [f"tasks: {{news: {task}}}"])
    step = 1 if role == "baseline" else -1
    models = [
        save_model_with(tmp_path / "tagged", ("<2zh>",)),
        save_model_with(tmp_path / "plain"),
    ][::step]
    _, errors = evaluate(capsys, "--model", models[0], "--baseline", models[1], *flags)
    assert translate_calls == [[f"<2zh> {source}" for source in ENGLISH], ENGLISH][::step]
    assert f"The {role} was not trained with the tag <2zh>, so it gets 4 sources" in errors


def test_a_tag_flag_that_no_model_has_is_refused(translate_calls, tmp_path, capsys):
    model = save_model_with(tmp_path / "model")
    file = write_pairs(tmp_path / "test.tsv", two_way_pairs())
    assert main(["eval", "--model", model, "--baseline", model, "--tsv", file, "--tag=<x>"]) == 2
    assert "not trained with the tag" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [["--source=a.zh", "--reference=a.en"], ["--suite=suite.yaml"]])
def test_blank_references_are_counted_in_a_warning(translate_calls, tmp_path, capsys, flags):
    write_lines(tmp_path / "a.zh", ["", *CHINESE])
    write_lines(tmp_path / "a.en", ["", ENGLISH[0], "", " ", ENGLISH[3]])
    task = "{name: translation, source: a.zh, target: a.en}"
    write_lines(tmp_path / "suite.yaml", [f"tasks: {{news: {task}}}"])
    _, errors = evaluate(capsys, "--model", save_model_with(tmp_path / "model"), *flags)
    assert "2 blank references in 5 sentences, the first in sentence 3" in errors


@pytest.mark.parametrize("encoder_layers", [0, 1])
@pytest.mark.parametrize("tag", ["", "<zh> "])
def test_a_truncated_prompt_keeps_the_start_token_the_prefix_and_the_tag(encoder_layers, tag):
    card = open_model(STORED_RUN).card
    source = card.tokenizers.source
    source.opening = [source.bos_id]
    spec = card.spec.model_copy(update={"encoder_layers": encoder_layers})
    model = SimpleNamespace(card=dataclasses.replace(card, spec=spec))
    text = tag + "red dogs " * 20 + "one cat"
    ids = Prompter(model, "task", SchemaConfig(jsonl="unread")).encode_prompt(text, 3)
    start = [source.bos_id, *source.encode(f"to {tag}".rstrip())]
    assert len(ids) == (16 if encoder_layers else 14)
    assert ids == start + source.sentences([text])[0][len(start) - len(ids) :]


def test_early_stopping_can_monitor_a_direction(caplog):
    config = tiny_config("callbacks.early_stopping={monitor: valid/<2zh>/loss, patience: 1}")
    callback = EarlyStopping(config.callbacks["early_stopping"])
    reasons = []
    callback.check(config, open_model(STORED_RUN).card)
    run = SimpleNamespace(update=1, stop=reasons.append)
    for loss in (2.0, 1.0, 1.5):
        assert not reasons
        callback.on_validation(run, {"bleu": 1.0, "valid/<2zh>/loss": loss})
    assert "has not improved on 1 " in reasons[0]
    callback.on_validation(run, {"bleu": 1.0, "valid/<2en>/loss": 1.0})
    assert "Choose among bleu, valid/<2en>/loss" in caplog.text
