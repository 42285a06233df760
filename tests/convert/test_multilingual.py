"""Tests NLLB, M2M100, mBART-50, mT5 and UMT5 against transformers."""

import functools
import json
import shutil

import ctranslate2
import numpy as np
import pytest
import transformers

from tests.convert.hub_models import largest_logit_difference
from tests.convert.multilingual_models import (
    BUILDERS,
    LANGUAGES,
    MultilingualReference,
    build,
    hard_lines,
)
from tests.helpers import write_lines
from transformer import Translator, UserError, load_config, train
from transformer.cli.main import main
from transformer.convert.open_model import open_any_model
from transformer.data.sample_task import sample_pairs
from transformer.decoding.engines.model_engine import ModelEngine, load_transformer
from transformer.runtime.backend import Backend

PAIRS = [*[pair for pair in sample_pairs("test") if len(pair[1]) < 36][:4], ("We.", "Wir.")]
PAIRS.append(("One", "eins"))
SOURCES, TARGETS = map(list, zip(*PAIRS))
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


def families(*usual):
    """Return all families as test parameters. Only those in `usual` are not exhaustive."""
    return [pytest.param(name, marks=() if name in usual else exhaustive) for name in BUILDERS]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("multilingual")
    return functools.cache(lambda family: build(family, root / family))


def english_to_german(family):
    return {"source_language": "en", "target_language": "de"} if family in LANGUAGES else {}


def assert_same_ids(folder, family):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    source, target = open_any_model(folder).card.tokenizers.with_languages("en", "de")
    if family in LANGUAGES:
        tokenizer.src_lang, tokenizer.tgt_lang = LANGUAGES[family]
    lines = hard_lines()
    expected = tokenizer(lines).input_ids
    assert dict(zip(lines, source.sentences(lines))) == dict(zip(lines, expected))
    assert target.sentences(lines) == tokenizer(text_target=lines).input_ids
    assert list(map(target.decode, expected)) == tokenizer.decode(expected, True)


@slow
@pytest.mark.parametrize("family", BUILDERS)
def test_ids_are_those_of_transformers_in_each_form_of_the_tokenizer(folder_of, family, tmp_path):
    folder = folder_of(family)
    assert_same_ids(folder, family)
    for name in ("config.json", "model.safetensors"):
        shutil.copy(folder / name, tmp_path)
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path)
    assert_same_ids(tmp_path, family)


@slow
@pytest.mark.parametrize("family", BUILDERS)
def test_scores_and_search_are_those_of_transformers(folder_of, family):
    reference = MultilingualReference(folder_of(family), LANGUAGES.get(family))
    translator = Translator.load(folder_of(family), **english_to_german(family))
    scores = reference.scores(PAIRS)
    assert translator.score(SOURCES, TARGETS) == pytest.approx(scores, abs=1e-3)
    for beam in (1, 3):
        expected = [reference.generate(text, num_beams=beam) for text in SOURCES]
        assert translator.translate(SOURCES, beam, batch_size=4) == expected
    assert len(set(expected)) > 1
    int8 = Translator.load(folder_of(family), precision="int8", **english_to_german(family))
    int8_scores = int8.score(SOURCES, TARGETS)
    assert int8_scores == pytest.approx(scores, rel=0.03)
    assert int8_scores != pytest.approx(scores, abs=1e-3)


@slow
@pytest.mark.parametrize("family", families("umt5"))
def test_the_packed_and_the_cached_graphs_match_transformers(folder_of, family):
    reference = MultilingualReference(folder_of(family), LANGUAGES.get(family))
    stored = open_any_model(folder_of(family))
    model = load_transformer(stored, Backend())
    bos_id = stored.card.tokenizers.target.bos_id
    ids = [reference.ids(*pair) for pair in PAIRS]
    assert largest_logit_difference(model, bos_id, reference, ids, 48) < 1e-3
    translator = Translator(ModelEngine(model, bos_id), stored.card)
    expected = [reference.generate(text, num_beams=3) for text in SOURCES]
    assert translator.translate(SOURCES, 3, **english_to_german(family)) == expected


@slow
@pytest.mark.parametrize("family", BUILDERS)
def test_an_import_and_an_export_give_the_same_model(folder_of, family, tmp_path):
    imported, exported = tmp_path / "imported", tmp_path / "exported"
    assert main(["import", str(folder_of(family)), f"--output={imported}"]) == 0
    flags = ["--source-language=de", "--target-language=French"] if family in LANGUAGES else []
    command = ["export", f"--model={imported}", "--format=hf", f"--output={exported}", *flags]
    assert main(command) == 0
    card = open_any_model(exported).card
    languages = (card.source_language, card.target_language) if flags else None
    before = MultilingualReference(folder_of(family), languages)
    after = MultilingualReference(exported)  # The export's own defaults give the languages.
    assert type(after.model) is type(before.model)
    assert not any(after.loading_info.values())
    ids = before.ids(*PAIRS[0])
    assert after.ids(*PAIRS[0]) == ids
    np.testing.assert_allclose(after.logits(*ids), before.logits(*ids), atol=1e-5)
    expected = before.generate(SOURCES[0])
    assert [after.generate(SOURCES[0])] == [expected]
    assert Translator.load(exported).translate(SOURCES[:1]) == [expected]
    assert after.generate(SOURCES[0], num_beams=3) == before.generate(SOURCES[0], num_beams=3)
    assert_same_ids(exported, family)
    assert after.tokenizer(hard_lines()).input_ids == before.tokenizer(hard_lines()).input_ids


@slow
@exhaustive
@pytest.mark.parametrize("family", ["nllb", "m2m100", "mbart50", "mt5"])
def test_ctranslate2_converts_an_export(folder_of, family, tmp_path):
    exported = tmp_path / "exported"
    assert (
        main(["export", f"--model={folder_of(family)}", "--format=hf", f"--output={exported}"]) == 0
    )
    converter = ctranslate2.converters.TransformersConverter(str(exported))
    assert ctranslate2.contains_model(converter.convert(str(tmp_path / "ct2")))


@slow
@exhaustive
@pytest.mark.parametrize(
    ("family", "flag"),
    [("umt5", "--format=mindir"), ("umt5", "--format=onnx"), ("nllb", "--format=mindir")],
)
def test_exported_graphs_translate_as_transformers_does(folder_of, family, flag, tmp_path):
    assert main(["export", f"--model={folder_of(family)}", f"--output={tmp_path}", flag]) == 0
    reference = MultilingualReference(folder_of(family), LANGUAGES.get(family))
    translations = Translator.load(tmp_path).translate(SOURCES, **english_to_german(family))
    assert translations == list(map(reference.generate, SOURCES))


@slow
@exhaustive
def test_two_tensor_ranks_match_transformers(folder_of):
    # The models share their ranks for as long as one of them is loaded.
    translators = {
        family: Translator.load(folder_of(family), tensor_parallel=2, **english_to_german(family))
        for family in BUILDERS
    }
    for family, translator in translators.items():
        reference = MultilingualReference(folder_of(family), LANGUAGES.get(family))
        scores = reference.scores(PAIRS)
        assert translator.score(SOURCES, TARGETS) == pytest.approx(scores, abs=1e-3), family
        for beam in (1, 3):
            expected = [reference.generate(text, num_beams=beam) for text in SOURCES]
            assert translator.translate(SOURCES, beam) == expected, family


@slow
@exhaustive
@pytest.mark.parametrize("family", BUILDERS)
def test_a_fine_tuned_model_is_exported_as_its_family(folder_of, family, tmp_path):
    pairs = write_lines(tmp_path / "train.tsv", map("\t".join, PAIRS))
    valid = write_lines(tmp_path / "valid.tsv", ["two\tzwei"])
    settings = [
        f"finetune.model={folder_of(family)}",
        f"data={{train: {{a: {{tsv: {pairs}}}}}, valid: {{a: {{tsv: {valid}}}}}}}",
        *(f"data.{key}={code}" for key, code in english_to_german(family).items()),
        "training={tokens_per_update: 256, max_updates: 8, schedule: {warmup: 1}}",
        "training.optimizer.learning_rate=0.01",
        f"run_dir={tmp_path / 'run'}",
    ]
    run = train(load_config("base.yaml", settings))
    assert main(["export", f"--model={run}", "--format=hf", f"--output={tmp_path / 'hf'}"]) == 0
    before = MultilingualReference(folder_of(family), LANGUAGES.get(family))
    after = MultilingualReference(tmp_path / "hf")
    assert type(after.model) is type(before.model)
    translator = Translator.load(run)
    scores = translator.score(SOURCES, TARGETS)
    assert scores == pytest.approx(after.scores(PAIRS), abs=1e-3)
    assert sum(scores) > 0.9 * sum(before.scores(PAIRS))
    assert translator.translate(SOURCES) == list(map(after.generate, SOURCES))


def copy_with_settings(folder, copy, **settings):
    shutil.copytree(folder, copy)
    path = copy / "tokenizer_config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **settings}))
    return copy


@slow
@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("nllb", {"legacy_behaviour": True}, "legacy_behaviour is true"),
        (
            "nllb",
            {"additional_special_tokens": [], "added_tokens_decoder": {}},
            "list no language tokens",
        ),
        ("mbart50", {"tokenizer_class": "MBartTokenizer", "language_codes": None}, "mBART-25"),
    ],
)
def test_an_unsupported_tokenizer_is_refused(folder_of, family, settings, message, tmp_path):
    with pytest.raises(UserError, match=message):
        open_any_model(copy_with_settings(folder_of(family), tmp_path / "copy", **settings))


@slow
def test_a_language_that_a_user_added_to_nllb_is_known(folder_of, tmp_path):
    folder = copy_with_settings(folder_of("nllb"), tmp_path / "copy")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["tyv_Cyrl"])
    tokenizer.save_pretrained(folder)
    card = open_any_model(folder).card.with_languages("en", "Tuvinian")
    assert card.decoding.forced_first_id == tokenizer.convert_tokens_to_ids("tyv_Cyrl")
    assert len(card.languages) == 203
