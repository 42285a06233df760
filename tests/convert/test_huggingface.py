"""Tests the import and export of every family against transformers and CTranslate2."""

import json
import shutil

import ctranslate2
import numpy as np
import pytest
import safetensors.numpy
import torch

from tests.convert.hub_models import (
    BUILDERS,
    TransformersReference,
    build,
    largest_logit_difference,
)
from tests.helpers import assert_same_weights, mindseq, snapshot, write_lines
from transformer import Translator, UserError
from transformer.cli.main import main
from transformer.convert.huggingface.sentence_piece_to_json import from_sentence_piece
from transformer.convert.huggingface.writing import choose_family
from transformer.convert.open_model import open_any_model
from transformer.data.sample_task import sample_pairs
from transformer.decoding.engines.model_engine import ModelEngine, load_transformer
from transformer.model.saved_model import ModelCard
from transformer.runtime.backend import Backend
from transformer.text.tokenizers.huggingface import open_tokenizer_json
from transformer.text.tokenizers.sentence_piece import train_sentence_piece
from transformer.utils import hub

SHORT_PAIRS = [pair for pair in sample_pairs("test") if len(pair[1]) < 42][:8]
PAIRS = [*SHORT_PAIRS, ("We.", "Wir."), ("One", "eins")]
SOURCES = [source for source, _ in PAIRS]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    return {family: build(family, root / family) for family in BUILDERS}


def check_against_transformers(name, sources, pairs, **options):
    """Assert that the ids, the logits and the translations equal those of transformers."""
    stored = open_any_model(name)
    reference = TransformersReference(name)
    model = load_transformer(stored, Backend())
    bos_id = stored.card.tokenizers.target.bos_id
    shapes = {key: weight.shape for key, weight in model.named_weights().items()}
    assert shapes == model.spec.weight_shapes()
    translator = Translator.load(stored)
    graph_translator = Translator(ModelEngine(model, bos_id), stored.card)
    ids = [
        (translator.encode(source), translator.encode(target, "target")) for source, target in pairs
    ]
    assert ids == [reference.ids(*pair) for pair in pairs]
    assert largest_logit_difference(model, bos_id, reference, ids, 48) < 1e-3
    for beam in (1, 3):
        length_limit = {"max_new_tokens": options["max_length"]} if options else {}
        expected = [reference.generate(text, num_beams=beam, **length_limit) for text in sources]
        assert translator.translate(sources, beam, batch_size=4, **options) == expected
        assert len(set(expected)) > 1
    assert graph_translator.translate(sources, 3, batch_size=4, **options) == expected
    return translator, reference, ids


@pytest.mark.slow
@pytest.mark.parametrize("family", BUILDERS)
def test_logits_and_search_are_those_of_transformers(folders, family):
    check_against_transformers(folders[family], SOURCES, PAIRS)


@pytest.mark.slow
def test_t5_small_from_the_hub_matches_transformers():
    prompts = [f"translate English to German: {source}" for source in SOURCES[:4]]
    pairs = list(zip(prompts, (target for _, target in PAIRS)))
    check_against_transformers("google-t5/t5-small", prompts, pairs, max_length=16)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["t5", "marian"])
def test_a_mindir_export_keeps_the_tokenizer_and_the_defaults(folders, family, tmp_path):
    assert main(["export", f"--model={folders[family]}", f"--output={tmp_path}"]) == 0
    reference = TransformersReference(folders[family])
    assert Translator.load(tmp_path).translate(SOURCES) == list(map(reference.generate, SOURCES))


@pytest.mark.slow
def test_prompts_are_scored_exported_and_cut_at_their_start(folders, tmp_path, caplog):
    reference = TransformersReference(folders["gpt2"])
    assert main(["export", "--model", str(folders["gpt2"]), "--output", str(tmp_path / "e")]) == 0
    exported = Translator.load(tmp_path / "e")
    expected = [
        torch.tensor(reference.logits(*ids)).log_softmax(1)[range(len(ids[1])), ids[1]].sum().item()
        for ids in (reference.ids(*pair) for pair in PAIRS)
    ]
    for translator in (exported, Translator.load(folders["gpt2"])):
        assert translator.score(*zip(*PAIRS)) == pytest.approx(expected, abs=1e-3)
    # A prompt of 45 tokens can get four more in 48 positions, whatever else is in the batch.
    nearly_full, overlong = "We" + " at" * 44, "We" + " at" * 99
    assert exported.translate([SOURCES[0], nearly_full, overlong]) == [
        reference.generate(SOURCES[0]),
        reference.generate(nearly_full, max_new_tokens=4),
        reference.generate(" at" * 39),
    ]
    assert "line 3 has 100 tokens" in caplog.text


@pytest.mark.parametrize("family", BUILDERS)
def test_an_import_and_export_give_the_same_model_and_ctranslate2_converts_it(
    folders, family, tmp_path
):
    imported = tmp_path / "imported"
    exported = tmp_path / "exported"
    assert main(["import", str(folders[family]), "--output", str(imported)]) == 0
    assert (
        main(["export", "--model", str(imported), "--format", "hf", "--output", str(exported)]) == 0
    )
    before, after = TransformersReference(folders[family]), TransformersReference(exported)
    assert type(after.model) is type(before.model) and not any(after.loading_info.values())
    ids = before.ids(*PAIRS[0])
    assert after.ids(*PAIRS[0]) == ids
    np.testing.assert_allclose(after.logits(*ids), before.logits(*ids), atol=1e-5)
    assert after.generate(SOURCES[0]) == before.generate(SOURCES[0])
    assert open_any_model(exported).card.describe() == open_any_model(imported).card.describe()
    assert ctranslate2.contains_model(convert_to_ctranslate2(exported, tmp_path))


def convert_to_ctranslate2(folder, tmp_path):
    return ctranslate2.converters.TransformersConverter(str(folder)).convert(str(tmp_path / "ct2"))


def test_a_model_trained_by_mindseq_is_exported_as_pegasus(trained_run, translator, tmp_path):
    exported = tmp_path / "exported"
    assert (
        main(["export", "--model", str(trained_run), "--format=hf", "--output", str(exported)]) == 0
    )
    reference = TransformersReference(exported)
    expected = translator.translate(SOURCES, beam=1)
    assert type(reference.model).__name__.startswith("Pegasus") and not any(
        reference.loading_info.values()
    )
    assert [reference.generate(text, num_beams=1) for text in SOURCES] == expected
    tokenizer = reference.tokenizer
    pieces = [
        tokenizer.convert_ids_to_tokens(tokenizer.encode(text)) for text in SHORT_PAIRS[0][:1]
    ]
    (result,) = ctranslate2.Translator(convert_to_ctranslate2(exported, tmp_path)).translate_batch(
        pieces, beam_size=1
    )
    assert tokenizer.decode(tokenizer.convert_tokens_to_ids(result.hypotheses[0])) == expected[0]


@pytest.mark.parametrize("algorithm", ["bpe", "unigram"])
def test_sentence_piece_gives_the_same_ids_as_a_tokenizer_json(algorithm):
    lines = [text for pair in sample_pairs("valid") for text in pair]
    original = train_sentence_piece(lines, 400, algorithm, tags=["<2de>"])
    converted = open_tokenizer_json(from_sentence_piece(original))
    converted.encode_special_tokens = True
    texts = [
        *(text for pair in PAIRS for text in pair),
        "<2de> We  meet\t鹰🙂 ",
        "a <s>b</s> <0x41>",
    ]
    assert [converted.encode(text).ids for text in texts] == original.sentences(texts)
    assert [converted.decode(ids) for ids in original.sentences(texts)] == texts


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        ({"norm": "rms"}, "model.norm is rms"),
        ({"positions": "learned"}, "model.positions is learned"),
        ({"share_embeddings": False}, "model.share_embeddings"),
        ({"norm_position": "post"}, "model.norm_position is post"),
    ],
)
def test_the_error_names_the_field_that_fits_no_family(trained_run, change, expected_message):
    card = open_any_model(trained_run).card
    with pytest.raises(UserError, match=expected_message):
        choose_family(
            ModelCard(card.spec.model_copy(update=change), card.tokenizers, card.decoding, None)
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sharded_16_bit_weights_are_read(folders, tmp_path, dtype):
    sharded = build("gpt2", tmp_path / "a", dtype, max_shard_size="20KB")
    assert len(list(sharded.glob("model-*.safetensors"))) > 2
    whole = open_any_model(folders["gpt2"]).read_weights()
    rounded = {name: torch.tensor(whole[name]).to(dtype).float().numpy() for name in whole}
    assert_same_weights(dict(open_any_model(sharded).read_weights()), rounded)


def test_a_language_code_is_one_token_of_marian(folders):
    text = ">>de<< We meet ☃."
    expected = TransformersReference(folders["marian"]).tokenizer(text).input_ids
    assert open_any_model(folders["marian"]).card.tokenizers.source.sentences([text]) == [expected]


def edit_tensors(change):
    def edit(folder):
        tensors = safetensors.numpy.load_file(folder / "model.safetensors")
        change(tensors)
        safetensors.numpy.save_file(tensors, folder / "model.safetensors")

    return edit


def edit_config(**changes):
    def edit(folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({**config, **changes}))

    return edit


FC1 = "model.decoder.layers.1.fc1.weight"


@pytest.mark.parametrize(
    ("edit", "expected_message"),
    [
        (edit_tensors(lambda tensors: tensors.pop(FC1)), r"layers\.1\.fc1\.weight is missing"),
        (edit_tensors(lambda tensors: tensors.update(extra=tensors[FC1])), "extra does not belong"),
        (
            edit_tensors(lambda tensors: tensors.update({FC1: tensors[FC1][:3]})),
            r"fc1\.weight has the shape",
        ),
        (edit_config(model_type="mamba", architectures=["MambaForCausalLM"]), "MambaForCausalLM"),
        (edit_config(architectures=["BartForSequenceClassification"]), "SequenceClassification"),
        (edit_config(decoder_ffn_dim=64), "decoder_ffn_dim is 64"),
        (edit_config(activation_function="mish"), "mish"),
        (edit_config(d_model="wide"), "d_model"),
        (
            lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"),
            r"pytorch_model\.bin is missing or damaged",
        ),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"\x09" + bytes(99)), "damaged"),
        (lambda folder: (folder / "merges.txt").unlink(), "no tokenizer.json"),
    ],
)
def test_the_error_names_what_is_wrong_with_a_folder(folders, tmp_path, edit, expected_message):
    folder = shutil.copytree(folders["bart"], tmp_path / "model")
    edit(folder)
    with pytest.raises(UserError, match=expected_message):
        open_any_model(folder)


def test_folders_from_older_releases_of_transformers_are_read(folders, tmp_path):
    """The cases are a model with no head, generation keys in config.json, and added_tokens.json."""
    folder = shutil.copytree(folders["bart"], tmp_path / "bart")
    edit_config(architectures=["BartModel"], num_beams=7, suppress_tokens=[9])(folder)
    assert open_any_model(folder).card.decoding == open_any_model(folders["bart"]).card.decoding
    (folder / "generation_config.json").unlink()
    assert open_any_model(folder).card.decoding.beam == 7

    folder = shutil.copytree(folders["t5"], tmp_path / "t5")
    (folder / "added_tokens.json").write_text('{"<sep>": 220}')
    text = "two<sep>one <extra_id_0> at. "
    expected = TransformersReference(folder).tokenizer(text).input_ids
    assert open_any_model(folder).card.tokenizers.source.sentences([text]) == [expected]


def test_an_export_fully_replaces_an_earlier_export_but_never_a_users_model(folders, tmp_path):
    def export(family):
        return main(["export", f"--model={folders[family]}", "--format=hf", f"--output={tmp_path}"])

    assert [export("marian"), export("gpt2")] == [0, 0]
    assert (
        open_any_model(tmp_path).card.describe() == open_any_model(folders["gpt2"]).card.describe()
    )
    TransformersReference(tmp_path).model.config.save_pretrained(tmp_path)
    assert export("gpt2") == 2
    before = snapshot(folders["bart"])
    folder = str(folders["bart"])
    assert main(["export", "--model", folder, "--format", "hf", "--output", folder]) == 2
    assert main(["import", folder, "--output", folder]) == 2
    assert snapshot(folders["bart"]) == before


def test_an_unknown_hub_name_is_an_error_and_no_code_is_downloaded(monkeypatch):
    def refuse(name, **_):
        raise OSError("404 Not Found")

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    with pytest.raises(UserError, match=r"nobody/nothing is not a model.*404"):
        open_any_model("nobody/nothing")
    assert not any(pattern.endswith((".py", ".bin", "*")) for pattern in hub.WEIGHTS_AND_TOKENIZER)


@pytest.mark.slow
def test_neither_pytorch_nor_a_repositorys_code_runs(folders, tmp_path):
    folder = shutil.copytree(folders["marian"], tmp_path / "model")
    edit_config(auto_map={"AutoConfig": "custom.Config"})(folder)
    for path in (folder / "custom.py", tmp_path / "torch.py", tmp_path / "transformers.py"):
        write_lines(path, [f"raise SystemExit('{path.name} was run')"])
    source = write_lines(tmp_path / "source", SOURCES[:2])
    flags = ["--source", source, "--reference", source, "--source-prefix", "We ", "--output", "out"]
    process = mindseq("eval", "--model", folder, *flags, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    reference = TransformersReference(folders["marian"])
    expected = [reference.generate(f"We {text}") for text in SOURCES[:2]]
    assert (tmp_path / "out").read_text().splitlines() == expected
