"""Test loading a config: YAML values, `extends`, overrides, paths and error messages."""

import codecs

import pytest

from tests.helpers import ROOT
from transformer import UserError, load_config
from transformer.config.schema import Config
from transformer.config.yaml_files import dump_yaml, parse_yaml


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(text, name="mine.yaml"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        return path

    return write


@pytest.mark.parametrize(
    "recipe", sorted((ROOT / "config").glob("*.yaml")), ids=lambda path: path.stem
)
def test_each_recipe_loads_and_has_a_separate_run_folder(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load_config(recipe)
    assert config.run_dir == str(tmp_path / "runs" / recipe.stem)
    assert config.data.is_sample == (recipe.stem == "base")


def test_every_value_in_the_base_config_has_a_comment():
    lines = (ROOT / "config/base.yaml").read_text().splitlines()
    assert [line for line in lines if ": " in line and "#" not in line] == []


def test_scientific_notation_is_a_number(write):
    path = write("training: {max_updates: 1e3, optimizer: {learning_rate: 1e-4}}")
    assert load_config(path).training.optimizer.learning_rate == 0.0001
    assert load_config(path).training.max_updates == 1000
    override = "training.optimizer.learning_rate=2e-4"
    assert load_config(path, [override]).training.optimizer.learning_rate == 0.0002


def test_words_and_dates_stay_text(write):
    data = load_config(write("data: {target_language: no, test: {2016: {tsv: 2016-01-01}}}")).data
    assert data.target_language == "no"
    assert data.test["2016"].tsv.endswith("/2016-01-01")


@pytest.mark.parametrize(
    "content", [codecs.BOM_UTF8 + b"seed: 7\r\n", "seed: 7\n".encode("utf-16")]
)
def test_a_config_with_a_byte_order_mark_loads(write, content):
    path = write("")
    path.write_bytes(content)
    assert load_config(path).seed == 7


def test_extends_merges_maps_and_null_removes(write):
    write(
        "model: {heads: 8, dropout: 0.3}\ndata: {train: {a: {tsv: a}, b: {tsv: b}}}", "parent.yaml"
    )
    child = write("extends: parent.yaml\nmodel: {dropout: null}\ndata: {train: {a: null}}")
    config = load_config(child, ["model.ffn_size=64"])
    assert (config.model.heads, config.model.dropout, config.model.ffn_size) == (8, 0.1, 64)
    assert list(config.data.train) == ["b"]


def test_an_override_can_replace_a_map_by_nulling_it_first(write):
    path = write("data: {train: {old: {tsv: a}}}")
    overrides = ["data.train=null", "data.train.new.source=a", "data.train.new.target=b"]
    assert list(load_config(path, overrides).data.train) == ["new"]


def test_changing_the_name_of_a_part_discards_its_inherited_options(write):
    path = write("extends: base.yaml\ntraining: {optimizer: {weight_decay: 0.5}}")
    muon = load_config(path, ["training.optimizer.name=muon"]).training.optimizer
    assert (muon.learning_rate, muon.weight_decay) == (0.005, 0.1)
    before_the_name = ["training.optimizer.learning_rate=0.02", "training.optimizer.name=adam"]
    assert load_config(path, before_the_name).training.optimizer.learning_rate == 0.02
    assert (
        load_config(path, ["training.optimizer.name=adamw"]).training.optimizer.weight_decay == 0.5
    )


def test_a_part_without_a_name_is_the_default_part(write):
    path = write("training: {optimizer: {learning_rate: 0.5}}")
    assert (
        load_config(path, ["training.optimizer.name=muon"]).training.optimizer.learning_rate
        == 0.005
    )


def test_paths_are_relative_to_the_file_that_contains_them(write, tmp_path):
    write("run_dir: out\ndata: {train: {a: {source: a.en, target: a.de}}}", "sub/parent.yaml")
    child = write("extends: sub/parent.yaml")
    config = load_config(child, ["data.train.a.target=b #1: x.de"])
    assert config.run_dir == str(tmp_path / "sub/out")
    assert config.data.train["a"].source == str(tmp_path / "sub/a.en")
    assert config.data.train["a"].target == str(tmp_path / "b #1: x.de")
    rooted = load_config(child, ["data.root=corpora"]).data
    assert (rooted.root, rooted.train["a"].source) == (str(tmp_path / "corpora"), "a.en")


def test_a_resolved_config_reads_back_the_same(write):
    config = load_config(ROOT / "config/multi30k.yaml", ["data.target_language='1e5'"])
    assert (
        Config.model_validate(parse_yaml(dump_yaml(config.model_dump(mode="json")), "")) == config
    )


@pytest.mark.parametrize(
    ("text", "fragments"),
    [
        ("model: {hiden_size: 4}", ["mine.yaml", "model.hiden_size", "'model.hidden_size'"]),
        ("trainig: null", ["trainig", "'training'"]),
        ("training: {optimizer: {rate: null}}", ["training.optimizer.rate"]),
        ("dropout: 0.2", ["'model.dropout'"]),
        ("data: {train: {a: {sorce: x, target: y}}}", ["'data.train.a.source'"]),
        ("data: {train: {a: {source: x}}}", ["data.train.a", "target"]),
        ("data: {train: {source: x, target: y}}", ["data.train", "a name for each corpus"]),
        (
            "training: {optimizer: {learning_rate: fast}}",
            ["training.optimizer.learning_rate", "fast"],
        ),
        ("training: {optimizer: {name: sgd}}", ["training.optimizer.name", "muon"]),
        ("training: {optimizer: {name: adam, momentum: 0.5}}", ["optimizer.momentum"]),
        ("training: {max_updates: true}", ["training.max_updates", "number"]),
        ("model: {heads: 3}", ["model.heads (3)", "model.hidden_size (128)"]),
        ("training: {optimizer: {betas: [0.9]}}", ["training.optimizer.betas has too few"]),
        ("seed: !!int ''", ["mine.yaml"]),
        ("seed: !!bool x", ["mine.yaml"]),
        ("data: {train: {a: {source: x, target: [y, z]}}}", ["data.train.a has several targets"]),
        ("data: {train: {a: {tsv: x, delimiter: comma}}}", ["data.train.a", "no delimiter"]),
        ("data: {train: {a: {tsv: x, columns: [0, 1]}}}", ["data.train.a.columns"]),
        ("data: {train: {a: {tsv: x, encoding: gbq}}}", ["data.train.a.encoding", "gbq"]),
        ("data: {train: {a: {tsv: x, tag: a b}}}", ["data.train.a.tag", "one short word"]),
        ("data: {valid: {a: {tsv: x, weight: 2}}}", ["data.valid.a.weight"]),
        ("tokenizer: {source_vocab_size: 99}", ["tokenizer.joint"]),
        ("{tokenizer: {joint: false}, model: {share_embeddings: true}}", ["tokenizer.joint"]),
        ("model: 5", ["model", "map"]),
        ("data: 5", ["data", "map"]),
        ("data: {row_length: 20}", ["data.row_length", "16"]),
        ("device: npu", ["device", "ascend"]),
        ("seed: 1\nmodel: {heads: 4\n", ["mine.yaml, line", "YAML"]),
        ("seed: 1\nseed: 2", ["line 2", "twice"]),
        ("- 1", ["map"]),
        ("a: &a {b: *a}", ["mine.yaml"]),
        ("extends: mine.yaml", ["cycle"]),
        ("extends: gone.yaml", ["mine.yaml", "gone.yaml"]),
    ],
)
def test_the_error_message_names_the_mistake(write, text, fragments):
    with pytest.raises(UserError) as error:
        load_config(write(text))
    assert [fragment for fragment in fragments if fragment not in str(error.value)] == []


def test_the_error_message_names_the_file_or_override(write):
    write("model: {heds: 2}", "parent.yaml")
    with pytest.raises(UserError, match=r"parent\.yaml: unknown key"):
        load_config(write("extends: parent.yaml"))
    with pytest.raises(UserError, match="--set: seed"):
        load_config(write(""), ["seed=x"])
    with pytest.raises(UserError, match="key=value"):
        load_config(write(""), ["seed"])


@pytest.mark.parametrize(
    "key",
    [
        "tokenizer.vocab_size",
        "training.tokens_per_update",
        "training.pairs_per_update",
        "training.pairs_per_batch",
    ],
)
def test_a_size_that_would_hang_is_refused(write, key):
    with pytest.raises(UserError, match=f"{key} should be less than or equal to"):
        load_config(write(""), [f"{key}=2e9"])


@pytest.mark.parametrize("path", [None, 3, b"base.yaml", {"seed": 1}, "a\0b"])
def test_a_path_of_a_wrong_type_is_refused(path):
    with pytest.raises(UserError, match="path of a YAML file"):
        load_config(path)


@pytest.mark.parametrize("overrides", [None, "seed=2", {"seed": 2}, [("seed", 2)], 3])
def test_overrides_of_a_wrong_type_are_refused(write, overrides):
    with pytest.raises(UserError, match="list of strings"):
        load_config(write(""), overrides)
