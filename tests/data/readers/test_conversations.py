"""Instruction records and chat records, from the file to the labels of a batch."""

import json
import random

import pytest

from tests.data.corpora import as_lines, prepare, read, stored_pairs, write_parquet
from tests.text.chat.chat_models import build_chat_model, messages, raw_text
from transformer import UserError, load_config
from transformer.convert.open_model import open_any_model
from transformer.data.corpus import open_split
from transformer.data.packing import build_batch
from transformer.data.prepare.preparation import Preparation
from transformer.data.prepare.survey import survey_corpora
from transformer.training.train import prepare_run

CHAT = [{"role": "system", "content": "Be brief."}, *messages("Hi", "Ho", "Add.\n1 2", "3")]
SHARE_GPT_ROLES = {"system": "system", "user": "human", "assistant": "gpt"}
RECORDS = [
    {"messages": CHAT, "id": "a"},
    {
        "messages": [
            {**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in CHAT
        ]
    },
    {
        "conversations": [
            {"from": SHARE_GPT_ROLES[turn["role"]], "value": turn["content"]} for turn in CHAT
        ]
    },
    {
        "system": "Be brief.",
        "history": [["Hi", "Ho"]],
        "instruction": "Add.",
        "input": "1 2",
        "output": "3",
    },
]


def write_jsonl(folder, records):
    (folder / "a.jsonl").write_text(as_lines(map(json.dumps, records)))


@pytest.mark.parametrize("record", RECORDS)
def test_every_form_gives_the_same_messages(tmp_path, record):
    write_jsonl(tmp_path, [record])
    write_parquet(tmp_path / "a.parquet", [record])
    for corpus in ({"jsonl": "a.jsonl"}, {"parquet": "a.parquet"}):
        ((source, target),) = read(tmp_path, **corpus)
        assert (source.messages, target) == (CHAT[:-1], "3")


def test_a_model_without_a_template_reads_plain_text(tmp_path):
    records = [
        {"instruction": "Say it in German.", "input": "Red box.", "output": "Rote Kiste."},
        {"instruction": "Say it in German: Red hat.", "input": "", "output": "Roter Hut."},
        {"messages": messages("Hi", "An answer may be very much longer than its request is.")},
        {"messages": messages("Hi", "Ho", "Bye", "Ciao")},
        {"messages": messages("Nobody answers.")},
    ]
    write_jsonl(tmp_path, records)
    (tmp_path / "valid.tsv").write_text("one\teins\n")
    data = prepare(tmp_path, "data={train: {a: {jsonl: a.jsonl}}, valid: {b: {tsv: valid.tsv}}}")
    assert [source for source, _ in stored_pairs(data)] == [
        "Say it in German. Red box.",
        "Say it in German: Red hat.",
        "Hi",
        "user: Hi assistant: Ho user: Bye",
    ]
    assert data.report()["dropped"] == {"empty": 1}


def test_named_columns_and_a_conversation_id_still_give_pairs(tmp_path):
    write_jsonl(tmp_path, [{"instruction": "a", "input": "b", "output": "c"}])
    assert read(tmp_path, jsonl="a.jsonl", columns=["input", "output"]) == [("b", "c")]
    write_jsonl(tmp_path, [{"conversation": 7, "source": "b", "target": "c"}])
    assert read(tmp_path, jsonl="a.jsonl") == [("b", "c")]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [{"role": "tool", "content": "a"}]}, "the role 'tool'"),
        ({"messages": CHAT, "tools": [{}]}, "the use of tools"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "not text"),
        ({"messages": ["a"]}, "should be an object"),
        ({"messages": "a"}, "should be a list"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "each item of the history"),
        ({"instruction": "a\ud800", "output": "b"}, ""),
    ],
)
def test_a_bad_record_is_refused_with_its_line(tmp_path, record, message):
    write_jsonl(tmp_path, [RECORDS[0], record])
    with pytest.raises(UserError, match=f"line 2.*{message}"):
        read(tmp_path, jsonl="a.jsonl")


def test_packed_rows_have_labels_only_in_the_turns_of_the_assistant(tmp_path):
    model = build_chat_model(tmp_path / "model")
    write_jsonl(tmp_path, [{"messages": messages(f"Q{n}", "Ho", "And?", "Bye")} for n in range(4)])
    settings = [f"finetune.model={model}", "data.train.a.jsonl=a.jsonl", f"run_dir={tmp_path}/run"]
    data = prepare_run(load_config("base.yaml", [f"data.root={tmp_path}", *settings]))
    card = open_any_model(model).card
    batch = build_batch([[0, 1], [2]], data.sources, data.targets, (2, 160), 0, True)
    is_label = batch.target_eos_mask > 0
    assert raw_text(card, batch.target_eos_ids[is_label]) == "Ho<|end|>Bye<|end|>" * 3
    assert is_label.sum() == data.label_counts.sum()
    assert (batch.target_eos_mask[is_label] == batch.target_sos_mask[is_label]).all()
    assert batch.target_sos_ids.min() == 0
    ((held_out, _),) = data.held_out["valid"]
    assert held_out.messages[1:] == messages("", "Ho", "And?")[1:]
    changed = load_config(
        "base.yaml", [f"data.root={tmp_path}", *settings, "data.system_prompt=Hi"]
    )
    assert prepare_run(changed).fingerprint != data.fingerprint


def test_min_length_counts_the_text_of_a_record_and_not_the_template(tmp_path):
    system = {"role": "system", "content": ""}
    requests = ["x", *(f"x y z {number}" for number in range(3))]
    write_jsonl(tmp_path, [{"messages": [system, *messages(text, "x y z")]} for text in requests])
    (tmp_path / "valid.tsv").write_text("one\teins\n")
    settings = [
        f"finetune.model={build_chat_model(tmp_path / 'model')}",
        f"run_dir={tmp_path}/run",
        f"data.root={tmp_path}",
        "data={train: {a: {jsonl: a.jsonl}}, valid: {b: {tsv: valid.tsv}}, clean: {min_length: 3}}",
        "data.system_prompt=This system prompt is much longer than any of the records.",
    ]
    report = prepare_run(load_config("base.yaml", settings)).report()
    assert report["dropped"] == {"too_short": 1}


def test_the_source_of_an_encoder_has_no_marked_answers(tmp_path):
    card = open_any_model(build_chat_model(tmp_path / "model")).card
    write_jsonl(tmp_path, [{"messages": messages(f"Q{n}", "Ho", "And?", "Bye")} for n in range(4)])
    config = load_config("base.yaml", [f"data.root={tmp_path}", "data.train.a.jsonl=a.jsonl"])
    data = Preparation(config, tmp_path / "data", 1, card.tokenizers, card.chat).finish()
    assert config.model.encoder_layers and min(data.sources[0]) >= 0


@pytest.mark.parametrize(("field", "warning_count"), [("input", 1), ("instruction", 0)])
def test_only_translations_are_checked_for_shifted_lines(tmp_path, field, warning_count):
    texts = ["a" * length for length in random.Random(0).choices(range(5, 200), k=2001)]
    pairs = [*zip(texts[:1000], texts), *zip(texts[1000:], texts[1001:])]
    write_jsonl(tmp_path, [{field: source, "output": target} for source, target in pairs])
    config = load_config("base.yaml", [f"data.root={tmp_path}", "data.train.a.jsonl=a.jsonl"])
    warnings = survey_corpora(config, open_split(config.data, "train")).warnings
    assert sum("shifted" in warning for warning in warnings) == warning_count
