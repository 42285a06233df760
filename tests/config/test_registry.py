"""Test choosing built-in parts by name, and registering new parts."""

import pytest

from tests.helpers import tiny_config
from transformer import Callback, Options, Tokenizer, UserError, load_config, register
from transformer.config.registry import builder_of
from transformer.data.prepare.vocabulary import named_tokenizers
from transformer.text.tokenizers.pair import Tokenizers


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("training.optimizer.name=mun", "'adafactor'.*did you mean 'muon'"),
        ("model.relative_buckets=8", "needs model.positions: relative"),
        ("tokenizer={model: a.model, algorithm: unigram}", "algorithm has no effect"),
        ("decoding={min_length: 50, max_length: 10}", "min_length is greater than"),
        ("training.schedule.name=[a]", "one of 'constant', 'linear', 'cosine'"),
        ("callbacks=[speed]", r"callbacks\.speed\.name should be one of 'lr_monitor'"),
        ("loggers.wandb.projekt=a", r"Did you mean 'loggers\.wandb\.project'"),
        ("callbacks.speed_monitor.windw=3", r"'callbacks\.speed_monitor\.window'"),
        ("callbacks.layer_freezing={}", "needs match"),
        ("tokenizer.name=tiktoken", "needs tokenizer.model"),
        ("gauntlet.categories=[{name: a, benchmarks: [{name: b}]}]", "no task 'b'"),
        ("plugins=[missing.py]", "missing.py fails with FileNotFoundError"),
    ],
)
def test_the_error_message_says_how_to_fix_the_setting(setting, message):
    with pytest.raises(UserError, match=message):
        tiny_config(setting)


def test_maps_of_parts_merge_and_lists_replace(tmp_path):
    first = "extends: base.yaml\ncallbacks: [lr_monitor, {name: early_stopper, patience: 3}]\n"
    (tmp_path / "first.yaml").write_text(first + "training: {optimizer: {lr: 0.5}}")
    merged = load_config(
        tmp_path / "first.yaml", ["callbacks={lr_monitor: null, early_stopper: {min_delta: 1}}"]
    )
    ((label, options),) = merged.callbacks.items()
    assert (label, options.name, options.patience, options.min_delta) == (
        "early_stopper",
        "early_stopping",
        3,
        1,
    )
    assert merged.training.optimizer.learning_rate == 0.5
    replaced = load_config(
        tmp_path / "first.yaml", ["callbacks=[time_left]", "training.optimizer.learning_rate=0.25"]
    )
    assert list(replaced.callbacks) == ["time_left"]
    assert replaced.training.optimizer.learning_rate == 0.25
    assert type(merged).model_validate(merged.model_dump(mode="json")) == merged


def test_a_logger_with_no_value_is_refused(tmp_path):
    (tmp_path / "bare.yaml").write_text("extends: base.yaml\nloggers:\n  tensorboard:\n")
    with pytest.raises(UserError, match=r"write 'tensorboard: \{\}'"):
        load_config(tmp_path / "bare.yaml")


def test_a_part_is_loaded_from_an_entry_point(tmp_path, monkeypatch):
    (tmp_path / "their_parts.py").write_text(
        "import transformer\n"
        "class Bell(transformer.Callback):\n"
        "    class Options(transformer.Options):\n"
        "        rings: int = 1\n"
    )
    (info := tmp_path / "their_parts-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: their-parts\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[mindseq.callbacks]\nbell = their_parts:Bell\nbroken = no_such:Part\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    options = tiny_config("callbacks.bell.rings=3").callbacks["bell"]
    assert (builder_of(options).__name__, options.rings) == ("Bell", 3)
    for setting, message in {
        "bell.rings=loud": "valid integer",
        "bel={}": "mean 'bell'",
        "broken={}": "no_such",
    }.items():
        with pytest.raises(UserError, match=message):
            tiny_config(f"callbacks.{setting}")


def test_register_refuses_a_used_name_and_an_unknown_kind():
    with pytest.raises(UserError, match="already"):
        register("callback", "lr_monitor")(Callback)
    with pytest.raises(UserError, match="cannot be of the kind 'calback'"):
        register("calback", "a")


def test_a_users_tokenizer_is_stored_and_opened_under_its_name(tmp_path):
    @register("tokenizer", "letters")
    class Letters(Tokenizer):
        class Options(Options):
            pass

        def __init__(self, serialized, *args, **options):
            super().__init__(serialized, *args, **options)
            self.letters = serialized.decode()
            self.bos_id, self.eos_id, self.vocab_size = range(
                len(self.letters), len(self.letters) + 3
            )
            self.closing = [self.eos_id]

        def encode_many(self, texts, threads=1):
            return [list(map(self.letters.index, text)) for text in texts]

        def decode(self, ids):
            return "".join(
                self.letters[token_id] for token_id in ids if token_id < len(self.letters)
            )

    (tmp_path / "letters.txt").write_text("abc")
    tokenizers = named_tokenizers(
        tiny_config("tokenizer.name=letters", f"tokenizer.model={tmp_path}/letters.txt")
    )
    tokenizers.save(tmp_path / "model")
    assert Tokenizers.load(tmp_path / "model", tokenizers.describe()).source.sentences(["cab"]) == [
        [2, 0, 1, 4]
    ]
    unknown = {side: {**entry, "kind": "runes"} for side, entry in tokenizers.describe().items()}
    with pytest.raises(UserError, match="'runes', which is not registered"):
        Tokenizers.load(tmp_path / "model", unknown)


@pytest.mark.parametrize(
    ("name", "part", "message"),
    [
        (None, object, "should be a string"),
        (["mine"], object, "should be a string"),
        ("mine", 3, "should decorate a class"),
        ("mine", type("Mine", (), {"Options": {"every": 3}}), "Mine.Options should be a subclass"),
        ("mine", type("Mine", (), {"Options": dict}), "Mine.Options should be a subclass"),
    ],
)
def test_register_refuses_arguments_of_a_wrong_type(name, part, message):
    with pytest.raises(UserError, match=message):
        register("callback", name)(part)
