"""Every family, in and out, against transformers and CTranslate2."""

import json
import shutil

import ctranslate2
import numpy as np
import pytest
import safetensors.numpy
import torch

from tests.convert.hub_models import BUILDERS, Theirs, build, largest_logit_difference
from tests.helpers import assert_same_weights, mindseq, snapshot, write_lines
from transformer import Translator, UserError
from transformer.cli.main import main
from transformer.convert.huggingface.tokenizer_json import from_sentence_piece
from transformer.convert.huggingface.writing import choose_family
from transformer.convert.open_model import open_any_model
from transformer.data.sample_task import sample_pairs
from transformer.decoding.engines.model_engine import ModelEngine, load_transformer
from transformer.model.saved_model import ModelCard
from transformer.runtime.backend import Backend
from transformer.text.tokenizers.huggingface import open_tokenizer_json
from transformer.text.tokenizers.sentence_piece import train_sentence_piece
from transformer.utils import hub

SHORT = [pair for pair in sample_pairs("test") if len(pair[1]) < 42][:8]
PAIRS = [*SHORT, ("We.", "Wir."), ("One", "eins")]
SOURCES = [source for source, _ in PAIRS]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    return {family: build(family, root / family) for family in BUILDERS}


def check_against_transformers(name, sources, pairs, **options):
    stored, theirs = open_any_model(name), Theirs(name)
    model, bos_id = load_transformer(stored, Backend()), stored.card.tokenizers.target.bos_id
    assert {
        key: one.shape for key, one in model.named_weights().items()
    } == model.spec.weight_shapes()
    translator = Translator.load(stored)
    by_graphs = Translator(ModelEngine(model, bos_id), stored.card)
    ids = [
        (translator.encode(source), translator.encode(target, "target")) for source, target in pairs
    ]
    assert ids == [theirs.ids(*pair) for pair in pairs]
    assert largest_logit_difference(model, bos_id, theirs, ids, 48) < 1e-3
    for beam in (1, 3):
        longest = {"max_new_tokens": options["max_length"]} if options else {}
        expected = [theirs.generate(text, num_beams=beam, **longest) for text in sources]
        assert translator.translate(sources, beam, batch_size=4, **options) == expected
        assert len(set(expected)) > 1
    assert by_graphs.translate(sources, 3, batch_size=4, **options) == expected
    return translator, theirs, ids


@pytest.mark.slow
@pytest.mark.parametrize("family", BUILDERS)
def test_logits_and_search_are_those_of_transformers(folders, family):
    check_against_transformers(folders[family], SOURCES, PAIRS)


@pytest.mark.slow
def test_t5_small_by_its_name():
    prompts = [f"translate English to German: {source}" for source in SOURCES[:4]]
    pairs = list(zip(prompts, (target for _, target in PAIRS)))
    check_against_transformers("google-t5/t5-small", prompts, pairs, max_length=16)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["t5", "marian"])
def test_a_mindir_export_keeps_the_tokenizer_and_the_defaults(folders, family, tmp_path):
    assert main(["export", f"--model={folders[family]}", f"--output={tmp_path}"]) == 0
    theirs = Theirs(folders[family])
    assert Translator.load(tmp_path).translate(SOURCES) == list(map(theirs.generate, SOURCES))


@pytest.mark.slow
def test_prompts_are_scored_exported_and_cut_at_their_start(folders, tmp_path, caplog):
    theirs = Theirs(folders["gpt2"])
    assert main(["export", "--model", str(folders["gpt2"]), "--output", str(tmp_path / "e")]) == 0
    exported = Translator.load(tmp_path / "e")
    expected = [
        torch.tensor(theirs.logits(*ids)).log_softmax(1)[range(len(ids[1])), ids[1]].sum().item()
        for ids in (theirs.ids(*pair) for pair in PAIRS)
    ]
    for translator in (exported, Translator.load(folders["gpt2"])):
        assert translator.score(*zip(*PAIRS)) == pytest.approx(expected, abs=1e-3)
    # 45 of the 48 positions leave room for four tokens, whatever the neighbour has.
    nearly_full, overlong = "We" + " at" * 44, "We" + " at" * 99
    assert exported.translate([SOURCES[0], nearly_full, overlong]) == [
        theirs.generate(SOURCES[0]),
        theirs.generate(nearly_full, max_new_tokens=4),
        theirs.generate(" at" * 39),
    ]
    assert "line 3 has 100 tokens" in caplog.text


@pytest.mark.parametrize("family", BUILDERS)
def test_the_way_back_is_the_same_model_and_converts(folders, family, tmp_path):
    ours, back = tmp_path / "ours", tmp_path / "back"
    assert main(["import", str(folders[family]), "--output", str(ours)]) == 0
    assert main(["export", "--model", str(ours), "--format", "hf", "--output", str(back)]) == 0
    before, after = Theirs(folders[family]), Theirs(back)
    assert type(after.model) is type(before.model) and not any(after.loading.values())
    ids = before.ids(*PAIRS[0])
    assert after.ids(*PAIRS[0]) == ids
    np.testing.assert_allclose(after.logits(*ids), before.logits(*ids), atol=1e-5)
    assert after.generate(SOURCES[0]) == before.generate(SOURCES[0])
    assert open_any_model(back).card.describe() == open_any_model(ours).card.describe()
    assert ctranslate2.contains_model(convert(back, tmp_path))


def convert(folder, tmp_path):
    return ctranslate2.converters.TransformersConverter(str(folder)).convert(str(tmp_path / "ct2"))


def test_our_own_model_becomes_pegasus(trained_run, translator, tmp_path):
    back = tmp_path / "back"
    assert main(["export", "--model", str(trained_run), "--format=hf", "--output", str(back)]) == 0
    theirs, expected = Theirs(back), translator.translate(SOURCES, beam=1)
    assert type(theirs.model).__name__.startswith("Pegasus") and not any(theirs.loading.values())
    assert [theirs.generate(text, num_beams=1) for text in SOURCES] == expected
    tokenizer = theirs.tokenizer
    pieces = [tokenizer.convert_ids_to_tokens(tokenizer.encode(text)) for text in SHORT[0][:1]]
    (found,) = ctranslate2.Translator(convert(back, tmp_path)).translate_batch(pieces, beam_size=1)
    assert tokenizer.decode(tokenizer.convert_tokens_to_ids(found.hypotheses[0])) == expected[0]


@pytest.mark.parametrize("algorithm", ["bpe", "unigram"])
def test_our_tokenizer_gives_the_same_ids_in_their_form(algorithm):
    lines = [text for pair in sample_pairs("valid") for text in pair]
    ours = train_sentence_piece(lines, 400, algorithm, tags=["<2de>"])
    theirs = open_tokenizer_json(from_sentence_piece(ours))
    theirs.encode_special_tokens = True
    texts = [
        *(text for pair in PAIRS for text in pair),
        "<2de> We  meet\t鹰🙂 ",
        "a <s>b</s> <0x41>",
    ]
    assert [theirs.encode(text).ids for text in texts] == ours.sentences(texts)
    assert [theirs.decode(ids) for ids in ours.sentences(texts)] == texts


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"norm": "rms"}, "model.norm is rms"),
        ({"positions": "learned"}, "model.positions is learned"),
        ({"share_embeddings": False}, "model.share_embeddings"),
        ({"norm_position": "post"}, "model.norm_position is post"),
    ],
)
def test_a_model_that_nothing_fits_names_the_field(trained_run, change, named):
    card = open_any_model(trained_run).card
    with pytest.raises(UserError, match=named):
        choose_family(
            ModelCard(card.spec.model_copy(update=change), card.tokenizers, card.decoding, None)
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sharded_and_narrow_weights(folders, tmp_path, dtype):
    sharded = build("gpt2", tmp_path / "a", dtype, max_shard_size="20KB")
    assert len(list(sharded.glob("model-*.safetensors"))) > 2
    whole = open_any_model(folders["gpt2"]).read_weights()
    rounded = {name: torch.tensor(whole[name]).to(dtype).float().numpy() for name in whole}
    assert_same_weights(dict(open_any_model(sharded).read_weights()), rounded)


def test_a_language_code_is_one_token_of_marian(folders):
    text = ">>de<< We meet ☃."
    expected = Theirs(folders["marian"]).tokenizer(text).input_ids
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
    ("edit", "named"),
    [
        (edit_tensors(lambda all: all.pop(FC1)), r"layers\.1\.fc1\.weight is missing"),
        (edit_tensors(lambda all: all.update(extra=all[FC1])), "extra is not one of"),
        (edit_tensors(lambda all: all.update({FC1: all[FC1][:3]})), r"fc1\.weight has the shape"),
        (edit_config(model_type="llama", architectures=["LlamaForCausalLM"]), "LlamaForCausalLM"),
        (edit_config(architectures=["BartForSequenceClassification"]), "SequenceClassification"),
        (edit_config(decoder_ffn_dim=64), "decoder_ffn_dim is 64"),
        (edit_config(activation_function="mish"), "mish"),
        (edit_config(d_model="wide"), "d_model"),
        (lambda at: (at / "model.safetensors").rename(at / "pytorch_model.bin"), "save_pretrained"),
        (lambda at: (at / "model.safetensors").write_bytes(b"\x09" + bytes(99)), "damaged"),
        (lambda at: (at / "merges.txt").unlink(), "no tokenizer.json"),
    ],
)
def test_faults_are_named(folders, tmp_path, edit, named):
    folder = shutil.copytree(folders["bart"], tmp_path / "model")
    edit(folder)
    with pytest.raises(UserError, match=named):
        open_any_model(folder)


def test_older_folders(folders, tmp_path):
    """A bare model's label, generation keys that a newer file has replaced, and added tokens."""
    folder = shutil.copytree(folders["bart"], tmp_path / "bart")
    edit_config(architectures=["BartModel"], num_beams=7, suppress_tokens=[9])(folder)
    assert open_any_model(folder).card.decoding == open_any_model(folders["bart"]).card.decoding
    (folder / "generation_config.json").unlink()
    assert open_any_model(folder).card.decoding.beam == 7

    folder = shutil.copytree(folders["t5"], tmp_path / "t5")
    (folder / "added_tokens.json").write_text('{"<sep>": 220}')
    text = "two<sep>one <extra_id_0> at. "
    expected = Theirs(folder).tokenizer(text).input_ids
    assert open_any_model(folder).card.tokenizers.source.sentences([text]) == [expected]


def test_an_export_replaces_an_earlier_one_whole_but_never_a_users_model(folders, tmp_path):
    def export(family):
        return main(["export", f"--model={folders[family]}", "--format=hf", f"--output={tmp_path}"])

    assert [export("marian"), export("gpt2")] == [0, 0]
    assert (
        open_any_model(tmp_path).card.describe() == open_any_model(folders["gpt2"]).card.describe()
    )
    Theirs(tmp_path).model.config.save_pretrained(tmp_path)
    assert export("gpt2") == 2
    before, folder = snapshot(folders["bart"]), str(folders["bart"])
    assert main(["export", "--model", folder, "--format", "hf", "--output", folder]) == 2
    assert main(["import", folder, "--output", folder]) == 2
    assert snapshot(folders["bart"]) == before


def test_a_name_that_the_hub_lacks(monkeypatch):
    def refuse(name, **_):
        raise OSError("404 Not Found")

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    with pytest.raises(UserError, match=r"nobody/nothing is not a model.*404"):
        open_any_model("nobody/nothing")
    assert not any(pattern.endswith((".py", ".bin", "*")) for pattern in hub.WEIGHTS_AND_TOKENIZER)


@pytest.mark.slow
def test_neither_pytorch_nor_a_repositorys_code_runs(folders, tmp_path):
    folder = shutil.copytree(folders["marian"], tmp_path / "model")
    edit_config(auto_map={"AutoConfig": "own.Config"})(folder)
    for path in (folder / "own.py", tmp_path / "torch.py", tmp_path / "transformers.py"):
        write_lines(path, [f"raise SystemExit('{path.name} was run')"])
    source = write_lines(tmp_path / "source", SOURCES[:2])
    flags = ["--source", source, "--reference", source, "--source-prefix", "We ", "--output", "out"]
    done = mindseq("eval", "--model", folder, *flags, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    theirs = Theirs(folders["marian"])
    expected = [theirs.generate(f"We {text}") for text in SOURCES[:2]]
    assert (tmp_path / "out").read_text().splitlines() == expected
