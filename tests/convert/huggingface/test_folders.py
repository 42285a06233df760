"""Tests folders in the forms in which people save them, against transformers."""

import json
import shutil

import pytest
import safetensors.numpy
import transformers

from tests.convert.hub_models import TransformersReference, build
from tests.helpers import assert_same_weights
from transformer import Translator, UserError
from transformer.cli.main import main
from transformer.convert.huggingface.generation_config import (
    SETTINGS_WITHOUT_EFFECT,
    settings_in_model_config,
    to_decoding_config,
)
from transformer.convert.open_model import open_any_model
from transformer.data.sample_task import sample_pairs

SOURCES = [source for source, _ in sample_pairs("test") if len(source) < 36][:8]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    return {family: build(family, root / family) for family in ("t5", "marian", "gpt2")}


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def as_output_layer(name):
    return "lm_head.weight" if name.endswith(("shared.weight", "wte.weight")) else name


@pytest.mark.parametrize("family", ["t5", "marian", "gpt2"])
@pytest.mark.parametrize(
    "rename",
    [
        as_output_layer,
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module._orig_mod.{as_output_layer(name)}",
        lambda name: name.replace(".0.", ".0._checkpoint_wrapped_module._orig_mod."),
    ],
)
def test_other_names_of_the_tensors_give_the_same_model(folders, tmp_path, family, rename):
    shutil.copytree(folders[family], tmp_path, dirs_exist_ok=True)
    tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    renamed = {rename(name): tensor for name, tensor in tensors.items()}
    assert renamed.keys() != tensors.keys()
    safetensors.numpy.save_file(renamed, tmp_path / "model.safetensors")
    found, expected = open_any_model(tmp_path), open_any_model(folders[family])
    assert found.card.spec == expected.card.spec
    assert_same_weights(dict(found.read_weights()), dict(expected.read_weights()))


def test_the_error_says_which_folder_to_name(folders, tmp_path):
    for step in (900, 1000):
        shutil.copytree(folders["gpt2"], tmp_path / f"checkpoint-{step}")
    with pytest.raises(UserError, match=r"Name one of them: \S+checkpoint-1000, \S+checkpoint-900"):
        open_any_model(tmp_path)
    weights = tmp_path / "checkpoint-900/model.safetensors"
    with pytest.raises(UserError, match=r"Name its folder, \S+checkpoint-900"):
        open_any_model(weights)
    weights.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(UserError, match="git lfs pull"):
        open_any_model(weights.parent)
    weights.rename(weights.with_name("tf_model.h5"))
    with pytest.raises(UserError, match=r"neither model\.safetensors.*tf_model\.h5"):
        open_any_model(weights.parent)


def test_the_added_tokens_of_marian_are_read_written_and_exported(folders, tmp_path):
    folder = shutil.copytree(folders["marian"], tmp_path / "marian")
    reference = TransformersReference(folder)
    word = transformers.AddedToken("ox", single_word=True)
    reference.tokenizer.add_tokens(["Quux", "Quux two", word])
    reference.tokenizer.add_tokens(["<sep>"], special_tokens=True)
    reference.model.resize_token_embeddings(len(reference.tokenizer), mean_resizing=False)
    reference.tokenizer.save_pretrained(folder)
    reference.model.save_pretrained(folder)
    assert main(["import", str(folder), f"--output={tmp_path / 'ours'}"]) == 0
    assert main(["export", f"--model={tmp_path / 'ours'}", "--format=hf"]) == 0
    exported = tmp_path / "ours-export-hf"
    texts = ["Quux", "aQuuxb Quux two", ">>de<< We<sep> at </s>one", "an ox at", "QuuxQuux<pad>"]
    expected = reference.tokenizer(texts).input_ids
    assert transformers.AutoTokenizer.from_pretrained(exported)(texts).input_ids == expected
    output = reference.tokenizer(text_target="Quux eins<sep> ox Quux two").input_ids
    output_text = reference.tokenizer.decode(output, skip_special_tokens=True)
    for location in (folder, tmp_path / "ours", exported):
        source, target = open_any_model(location).card.tokenizers
        assert source.sentences(texts) == expected
        assert target.decode(output) == output_text


def test_a_token_that_tokenizer_json_lacks_is_added(folders, tmp_path):
    folder = shutil.copytree(folders["t5"], tmp_path / "t5")
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={"220": {"content": "Quux"}})
    expected = transformers.AutoTokenizer.from_pretrained(folder)("We Quux").input_ids
    assert 220 in expected
    assert open_any_model(folder).card.tokenizers.source.sentences(["We Quux"]) == [expected]


@pytest.mark.slow
def test_renormalized_beam_search_is_that_of_transformers(folders, tmp_path):
    folder = shutil.copytree(folders["marian"], tmp_path / "marian")
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors["final_logits_bias"][0, -1] = 5  # The banned padding token becomes likely.
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = {"renormalize_logits": True, "num_beams": 4, "no_repeat_ngram_size": 2}
    edit_json(folder / "generation_config.json", **settings, min_length=4)
    expected = list(map(TransformersReference(folder).generate, SOURCES))
    assert main(["import", str(folder), f"--output={tmp_path / 'ours'}"]) == 0
    translator = Translator.load(tmp_path / "ours")
    assert translator.translate(SOURCES) == expected
    assert translator.translate(SOURCES, renormalize=False) != expected
    assert main(["export", f"--model={tmp_path / 'ours'}", "--format=hf"]) == 0
    assert open_any_model(tmp_path / "ours-export-hf").card.decoding.renormalize


def test_each_setting_of_transformers_is_applied_or_named_in_a_warning(folders, caplog):
    spec = open_any_model(folders["marian"]).card.spec
    baseline = {"do_sample": True, "eos_token_id": 0}
    values = {"do_sample": False, "early_stopping": True, "top_p": 0.5}
    values.update(bad_words_ids=[[3]], suppress_tokens=[3])
    keys = {*vars(transformers.GenerationConfig()), "a_setting_of_a_later_release"}
    assert len(keys) > 50
    silent = set()
    for key in keys:
        caplog.clear()
        decoding = to_decoding_config({**baseline, key: values.get(key, 3)}, spec, "model")
        if decoding == to_decoding_config(baseline, spec, "model") and key not in caplog.text:
            silent.add(key)
    tokenizer_keys = {f"{name}_token_id" for name in ("bos", "eos", "pad", "decoder_start")}
    # The tokenizers get the special ids. Every kind of cache but a quantized one gives one output.
    assert silent == tokenizer_keys | {"cache_implementation"} | (SETTINGS_WITHOUT_EFFECT & keys)

    defaults = transformers.GenerationConfig._get_default_generation_params()
    assert defaults.keys() - settings_in_model_config(
        defaults
    ).keys() <= SETTINGS_WITHOUT_EFFECT | {
        key for key in defaults if "assistant" in key or "lookbehind" in key
    }
    caplog.clear()
    to_decoding_config(defaults, spec, "model")
    assert not caplog.text


@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        ("marian", {"early_stopping": "never"}, "early_stopping"),
        ("marian", {"do_sample": True, "num_beams": 2}, "num_beams"),
        ("marian", {"forced_eos_token_id": 5}, "forced_eos_token_id"),
        ("marian", {"bad_words_ids": [[4, 5]]}, "bad_words_ids"),
        ("gpt2", {"cache_implementation": "quantized"}, "cache_implementation"),
        ("gpt2", {"forced_bos_token_id": 5}, "forced_bos_token_id"),
        ("gpt2", {"min_length": 5}, "min_length"),
    ],
)
def test_a_value_that_is_not_applied_is_named(folders, tmp_path, caplog, family, settings, named):
    shutil.copytree(folders[family], tmp_path, dirs_exist_ok=True)
    open_any_model(tmp_path)
    assert "does not apply" not in caplog.text
    edit_json(tmp_path / "generation_config.json", **settings)
    open_any_model(tmp_path)
    assert named in caplog.text.partition("does not apply")[2]
