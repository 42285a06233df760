"""Test the warnings about keys that have no effect because of another key."""

import pytest

from tests.helpers import tiny_config
from transformer import UserError
from transformer.config.ignored_keys import check_ignored_keys

CHRF_TASK = "{name: translation, tsv: a, metrics: [chrf], bleu_tokenizer: zh}"


@pytest.mark.parametrize(
    ("override", "key"),
    [
        ("training.clip={name: none, limit: 5}", "training.clip.limit"),
        ("training={precision: fp32, loss_scale: {window: 5}}", "training.loss_scale"),
        ("training.optimizer={name: adam, decay_by: schedule}", "training.optimizer.decay_by"),
        ("training.schedule={warmup: 0, starts_at_zero: true}", "training.schedule.starts_at_zero"),
        ("data.clean={length_ratio: false, max_ratio: 2}", "data.clean.max_ratio"),
        ("runtime.profile.first_update=9000", "runtime.profile"),
        ("evaluation.every=5", "evaluation.every"),
        (f"tasks.a={CHRF_TASK}", "evaluation.tasks.a.bleu_tokenizer"),
        (
            "tasks.a={name: schema, jsonl: a, fewshot_random_seed: 2}",
            "evaluation.tasks.a.fewshot_random_seed",
        ),
    ],
)
def test_an_ignored_key_is_named_in_a_warning(caplog, override, key):
    check_ignored_keys(tiny_config(override))
    assert [message.partition(" has no effect")[0] for message in caplog.messages] == [key]


def test_inherited_defaults_get_no_warning(caplog):
    check_ignored_keys(tiny_config("training.clip.name=none", "data.clean.length_ratio=false"))
    assert not caplog.messages


def test_a_fused_step_that_does_not_exist_is_refused_without_a_device():
    with pytest.raises(UserError, match="adafactor has no fused step"):
        check_ignored_keys(tiny_config("runtime.optimizer=fused", "training.optimizer=adafactor"))
