"""Tests Llama, Mistral, Qwen2 and Qwen3 against transformers."""

import json
import shutil

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.convert.hub_models import TransformersReference, largest_logit_difference
from tests.convert.llama_models import (
    CONFIGS,
    END_IDS,
    LLAMA3,
    VOCAB_SIZE,
    YARN,
    build,
    hard_lines,
    write_llama_tokenizer,
)
from tests.convert.test_huggingface import PAIRS, SOURCES, edit_config
from tests.helpers import assert_same_weights, write_lines
from transformer import Translator, UserError, load_config, train
from transformer.cli.main import main
from transformer.convert.open_model import open_any_model
from transformer.decoding.engines.model_engine import ModelEngine, load_transformer
from transformer.model.positions import rotary_frequencies
from transformer.runtime.backend import Backend

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Qwen3's model has the most features, so only its graphs are compiled by default.
FAMILIES_WITH_GRAPHS = [
    name if name == "qwen3" else pytest.param(name, marks=pytest.mark.exhaustive)
    for name in CONFIGS
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("llama")
    return {family: build(family, root / family) for family in CONFIGS}


def edited(folder, tmp_path, **changes):
    copy = shutil.copytree(folder, tmp_path / "edited")
    edit_config(**changes)(copy)
    return copy


def expected_outputs(reference, beam, **options):
    """Return the texts that transformers generates, without the token that ends each of them."""
    outputs = []
    for text in SOURCES:
        inputs = reference.tokenizer(text, return_tensors="pt")
        (ids,) = reference.model.generate(**inputs, num_beams=beam, **options).tolist()
        new_ids = [token for token in ids[inputs.input_ids.shape[1] :] if token not in END_IDS]
        outputs.append(reference.tokenizer.decode(new_ids, skip_special_tokens=True))
    return outputs


def assert_same_ids(name):
    lines = hard_lines()
    expected = transformers.AutoTokenizer.from_pretrained(name)
    source, target = open_any_model(name).card.tokenizers
    ids = source.sentences(lines)
    assert ids == expected(lines).input_ids
    ids = [[token for token in line if token not in target.eos_ids] for line in ids]
    assert list(map(target.decode, ids)) == [
        expected.decode(line, skip_special_tokens=True) for line in ids
    ]


@pytest.mark.parametrize("family", CONFIGS)
def test_the_token_ids_are_those_of_transformers(folders, family):
    assert_same_ids(folders[family])


@pytest.mark.parametrize("settings", [{"legacy": True}, {"add_prefix_space": False}])
def test_the_space_settings_of_llamas_tokenizer_apply(folders, tmp_path, settings):
    folder = edited(folders["llama"], tmp_path)
    write_llama_tokenizer(folder, **settings)
    assert_same_ids(folder)


def test_the_class_of_a_smollm_tokenizer_overrides_its_file(folders, tmp_path):
    folder = edited(folders["llama"], tmp_path)
    splitters = tokenizers.pre_tokenizers
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(["a  1 12 ①"] * 2, 300, show_progress=False)
    backend.pre_tokenizer = splitters.Sequence([splitters.Digits(True), splitters.ByteLevel(False)])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "GPT2Tokenizer", "bos_token": None, "eos_token": None})
    )
    text = "a  1 12 ①"
    expected = transformers.AutoTokenizer.from_pretrained(folder).encode(text)
    assert open_any_model(folder).card.tokenizers.source.encode(text) == expected
    assert backend.encode(text).ids != expected


def test_a_padding_id_beyond_the_vocabulary_does_not_damage_an_import(folders, tmp_path):
    folder = edited(folders["llama"], tmp_path, pad_token_id=VOCAB_SIZE)
    assert main(["import", str(folder), f"--output={tmp_path / 'imported'}"]) == 0
    assert open_any_model(tmp_path / "imported").card.tokenizers.target.pad_id is None


@pytest.mark.parametrize("family", CONFIGS)
def test_scores_and_searches_are_those_of_transformers(folders, family):
    reference = TransformersReference(folders[family])
    translator = Translator.load(folders[family])
    scores = reference.scores(PAIRS)
    assert translator.score(*zip(*PAIRS)) == pytest.approx(scores, abs=1e-3)
    for beam in (1, 3):
        assert translator.translate(SOURCES, beam, 4) == expected_outputs(reference, beam)
    int8_scores = Translator.load(folders[family], precision="int8").score(*zip(*PAIRS))
    assert int8_scores == pytest.approx(scores, rel=0.03)
    assert int8_scores != pytest.approx(scores, abs=1e-3)


def test_every_end_token_ends_a_search_but_not_before_the_minimum_length(folders):
    reference = TransformersReference(folders["qwen2"])
    translator = Translator.load(folders["qwen2"])
    for beam in (1, 2):
        expected = expected_outputs(reference, beam, min_new_tokens=9)
        assert translator.translate(SOURCES, beam, min_length=9) == expected
    greedy = translator.translate(SOURCES, 1)
    assert greedy != expected_outputs(reference, 1, eos_token_id=END_IDS[0])
    assert translator.translate(SOURCES, top_k=1) == greedy


@pytest.mark.exhaustive
def test_a_stored_repetition_penalty_counts_the_prompt(folders, tmp_path):
    """The instruction-tuned Qwen2.5 models store such a penalty."""
    folder = edited(folders["qwen2"], tmp_path)
    path = folder / "generation_config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "repetition_penalty": 0.5}))
    reference, translator = TransformersReference(folder), Translator.load(folder)
    for beam in (1, 3):
        assert translator.translate(SOURCES, beam) == expected_outputs(reference, beam)
    assert translator.translate(SOURCES) != translator.translate(SOURCES, repetition_penalty=1)


def test_training_appends_the_end_token_that_the_tokenizer_names(folders, tmp_path):
    folder = edited(folders["qwen3"], tmp_path, eos_token_id=[0, 2], pad_token_id=-1)
    (folder / "generation_config.json").unlink()
    target = open_any_model(folder).card.tokenizers.target
    assert (target.closing, target.eos_ids, target.pad_id) == ([2], (2, 0), None)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES_WITH_GRAPHS)
def test_the_graphs_give_the_logits_and_searches_of_transformers(folders, family):
    stored = open_any_model(folders[family])
    reference = TransformersReference(folders[family])
    model = load_transformer(stored, Backend())
    bos_id = stored.card.tokenizers.target.bos_id
    ids = [reference.ids(*pair) for pair in PAIRS]
    assert largest_logit_difference(model, bos_id, reference, ids, 64) < 1e-3
    translator = Translator(ModelEngine(model, bos_id), stored.card)
    assert translator.translate(SOURCES, 3) == expected_outputs(reference, 3)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", ["--format=onnx", "--form=steps", "--form=search"])
def test_an_export_searches_as_transformers_does(folders, tmp_path, flags):
    arguments = [f"--model={folders['qwen3']}", f"--output={tmp_path}", "--beam=3", flags]
    assert main(["export", *arguments]) == 0
    expected = expected_outputs(TransformersReference(folders["qwen3"]), 3)
    assert Translator.load(tmp_path).translate(SOURCES) == expected


@pytest.mark.slow
@pytest.mark.exhaustive
def test_two_tensor_ranks_give_the_results_of_transformers(folders):
    # The models share their ranks for as long as one of them is loaded.
    translators = {name: Translator.load(folders[name], tensor_parallel=2) for name in CONFIGS}
    for family, translator in translators.items():
        reference = TransformersReference(folders[family])
        assert translator.score(*zip(*PAIRS)) == pytest.approx(reference.scores(PAIRS), abs=1e-3)
        for beam in (1, 3):
            assert translator.translate(SOURCES, beam) == expected_outputs(reference, beam)


@pytest.mark.parametrize(
    ("family", "dtype", "weight_type"),
    [
        ("llama", torch.bfloat16, "bf16"),
        ("mistral", torch.float32, "fp32"),
        ("qwen2", torch.float16, "fp16"),
        ("qwen3", torch.bfloat16, "bf16"),
    ],
)
def test_an_import_and_export_keep_the_family_the_type_and_the_results(
    tmp_path, family, dtype, weight_type
):
    original = build(family, tmp_path / "original", dtype)
    imported, exported = tmp_path / "imported", tmp_path / "exported"
    assert main(["import", str(original), f"--output={imported}"]) == 0
    assert main(["export", f"--model={imported}", "--format=hf", f"--output={exported}"]) == 0
    models = [open_any_model(folder) for folder in (original, imported, exported)]
    assert [model.weight_type for model in models] == [weight_type] * 3
    assert models[1].description["format_version"] == 3
    assert models[2].card.spec == models[0].card.spec
    assert_same_weights(dict(models[2].read_weights()), dict(models[0].read_weights()))
    assert transformers.AutoConfig.from_pretrained(exported).dtype == dtype
    before, after = TransformersReference(original), TransformersReference(exported)
    assert type(after.model) is type(before.model) and not any(after.loading_info.values())
    assert after.tokenizer(hard_lines()).input_ids == before.tokenizer(hard_lines()).input_ids
    ids = before.ids(*PAIRS[0])
    np.testing.assert_allclose(after.logits(*ids), before.logits(*ids), atol=1e-5)
    assert after.model.generation_config.eos_token_id == END_IDS
    for beam in (1, 3):
        expected = before.generate(SOURCES[0], num_beams=beam)
        assert after.generate(SOURCES[0], num_beams=beam) == expected
    scores = Translator.load(imported).score(*zip(*PAIRS))
    assert scores == pytest.approx(before.scores(PAIRS), abs=1e-3)


@pytest.mark.parametrize(
    "scaling",
    [
        {"type": "linear", "factor": 3.0},
        {**LLAMA3, "original_max_position_embeddings": 8192},
        {"type": "yarn", "factor": 4.0},
        {**YARN, "original_max_position_embeddings": 4096, "truncate": False, "beta_fast": 16},
        {**YARN, "original_max_position_embeddings": 4096, "mscale": 2, "mscale_all_dim": 0.5},
        {**YARN, "attention_factor": 0.9, "beta_slow": 2},
    ],
)
def test_the_older_rope_keys_give_the_frequencies_of_transformers(folders, tmp_path, scaling):
    keys = {"rope_parameters": None, "rope_theta": 5e4, "max_position_embeddings": 16384}
    folder = edited(folders["qwen3"], tmp_path, rope_scaling=scaling, **keys)
    config = transformers.AutoConfig.from_pretrained(folder)
    frequencies, factor = ROPE_INIT_FUNCTIONS[config.rope_parameters["rope_type"]](config)
    spec = open_any_model(folder).card.spec
    np.testing.assert_allclose(rotary_frequencies(spec), frequencies, 1e-5)
    assert spec.rotary_scaling.attention_factor == pytest.approx(factor)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling has the type dynamic"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_parameters has the type longrope"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 2}}, "needs low_freq_factor"),
        ({"rope_parameters": {"full_attention": {}}}, "applies to all layers"),
        ({"rope_scaling": {"type": "linear", "factor": -1}}, "rotary_scaling cannot be used"),
        ({"rope_scaling": {**YARN, "factor": "two"}}, "wrong type"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config is .*gptq"),
        ({"num_key_value_heads": 4}, r"k_proj\.weight has the shape"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(folders, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        open_any_model(edited(folders["llama"], tmp_path, **changes))


@pytest.mark.parametrize(
    ("family", "changes"),
    [("mistral", {}), ("qwen2", {"use_sliding_window": True, "max_window_layers": 1})],
)
def test_a_sliding_window_limits_the_length(tmp_path, family, changes, caplog):
    folder = build(family, tmp_path / "model", sliding_window=16, **changes)
    translator = Translator.load(folder)
    expected = TransformersReference(folder).scores(PAIRS[-2:])
    assert translator.score(*zip(*PAIRS[-2:])) == pytest.approx(expected, abs=1e-3)
    with pytest.raises(UserError, match=r"at most 16\..*sliding_window"):
        translator.translate(["We" + " at" * 20])
    with pytest.raises(UserError, match="sliding_window"):
        translator.score(["We"], [" at" * 20])
    translator.translate(["We" + " at" * 10], min_length=10)
    assert "sliding_window" in caplog.text
    assert main(["export", f"--model={folder}", "--format=hf", f"--output={tmp_path / 'hf'}"]) == 0
    assert transformers.AutoConfig.from_pretrained(tmp_path / "hf").sliding_window == 16


def test_a_window_that_no_layer_uses_is_no_limit(folders, tmp_path):
    folder = edited(folders["qwen2"], tmp_path, sliding_window=16, layer_types=None)
    assert open_any_model(folder).card.spec.max_positions == 64


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["mistral", "qwen3"])
def test_a_fine_tuned_model_is_exported_as_its_family(folders, tmp_path, family):
    files = {
        side: str(write_lines(tmp_path / side, texts))
        for side, texts in zip(("source", "target"), zip(*PAIRS))
    }
    valid = {side: str(write_lines(tmp_path / f"valid.{side}", [side])) for side in files}
    settings = {
        "run_dir": str(tmp_path / "run"),
        "finetune": {"model": str(folders[family])},
        "data": {"train": {"pairs": files}, "valid": {"pairs": valid}},
        "training": {
            "max_updates": 8,
            "tokens_per_update": 256,
            "optimizer": {"name": "adamw", "learning_rate": 0.01},
            "schedule": {"warmup": 1},
        },
    }
    (tmp_path / "config.yaml").write_text(json.dumps(settings))
    run = train(load_config(tmp_path / "config.yaml"))
    assert main(["export", f"--model={run}", "--format=hf", f"--output={tmp_path / 'hf'}"]) == 0
    before, after = TransformersReference(folders[family]), TransformersReference(tmp_path / "hf")
    assert type(after.model) is type(before.model)
    assert after.model.generation_config.eos_token_id == END_IDS
    scores = Translator.load(run).score(*zip(*PAIRS))
    assert scores == pytest.approx(after.scores(PAIRS), abs=1e-3)
    assert sum(scores) > 0.9 * sum(before.scores(PAIRS))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_smollm2_gives_the_ids_and_scores_of_transformers():
    assert_same_ids(SMOLLM)
    stored = open_any_model(SMOLLM)
    assert stored.weight_type == "bf16"
    reference = TransformersReference(SMOLLM)
    ids = [reference.ids(*pair) for pair in PAIRS]
    scores = Translator.load(stored).scoring_engine().score(*zip(*ids))
    assert scores == pytest.approx(reference.scores(PAIRS), abs=1e-3)
