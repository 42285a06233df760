"""`finetune.add_tokens` and `finetune.layers`, compared with transformers."""

import numpy as np
import pytest
import torch

from tests.convert import llama_models, multilingual_models
from tests.convert.hub_models import TEXTS, TransformersReference, build, train_sentence_piece
from tests.helpers import write_lines
from transformer import Translator, UserError, load_config, train
from transformer.cli.main import main
from transformer.convert.huggingface.sentence_piece_to_json import from_sentence_piece
from transformer.convert.huggingface.writing import export_huggingface
from transformer.convert.open_model import open_any_model
from transformer.convert.starting_model import adopt_starting_model, open_starting_model
from transformer.data.prepared import PreparedData
from transformer.text.tokenizers.huggingface import HubTokenizer, open_tokenizer_json
from transformer.text.tokenizers.new_tokens import with_new_tokens
from transformer.text.tokenizers.sentence_piece import SentencePiece

TOKENS = ["<2zh>", "Müller", "好好"]
SENTENCE = "<2zh> one Müller two好好three"
PAIRS = [(f"ten £{'e' * count}", f"zehn 你好{'e' * count}n") for count in range(1, 21)]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: build(name, tmp_path_factory.mktemp(name)) for name in ("t5", "marian", "gpt2")}


def config_from(start, tmp_path, *overrides):
    corpus = tmp_path / "a.tsv"
    write_lines(corpus, map("\t".join, PAIRS))
    settings = [f"finetune.model={start}", f"data.train.a.tsv={corpus}"]
    return load_config("base.yaml", [*settings, f"run_dir={tmp_path / 'run'}", *overrides])


def exported(stored, folder):
    export_huggingface(stored.card, stored.read_weights(), folder)
    return TransformersReference(folder)


@pytest.mark.parametrize(
    ("family", "tokens", "text"),
    [
        *((family, TOKENS, SENTENCE) for family in ("t5", "marian", "gpt2")),
        *((family, "auto", PAIRS[2][1]) for family in ("t5", "marian")),
    ],
)
def test_new_tokens_are_written_exactly_and_change_no_old_logit(
    folders, tmp_path, family, tokens, text
):
    config = config_from(folders[family], tmp_path, f"finetune.add_tokens={tokens}")
    stored = open_starting_model(config)
    before, after = TransformersReference(folders[family]), exported(stored, tmp_path / "hf")
    source, target = stored.card.tokenizers
    assert target.decode(target.encode(text)) == text
    source_ids, target_ids = after.ids(text, text)
    assert [source_ids, target_ids] == source.sentences([text]) + target.sentences([text])
    assert after.tokenizer.decode(target_ids, skip_special_tokens=True) == text
    assert open_any_model(tmp_path / "hf").card.tokenizers.target.encode(text) == target.encode(
        text
    )

    pair = before.ids(*TEXTS[:2])
    assert after.ids(*TEXTS[:2]) == pair
    old_size = len(before.tokenizer)
    old, new = before.logits(*pair), after.logits(*pair)
    np.testing.assert_allclose(new[:, :old_size], old[:, :old_size], atol=1e-4)
    new_logits = new[:, old_size : len(after.tokenizer)]
    assert (new_logits.max(axis=1) <= old.max(axis=1)).all()
    assert len(set(new_logits[0])) == new_logits.shape[1] >= 3


@pytest.mark.parametrize("family", ["nllb", "m2m100"])
def test_a_multilingual_model_keeps_its_languages(tmp_path, caplog, family):
    folder = multilingual_models.build(family, tmp_path / family)
    settings = ["finetune.add_tokens=[<x>, 龘]", "data={source_language: en, target_language: de}"]
    stored = open_starting_model(config_from(folder, tmp_path, *settings))
    old, new = open_any_model(folder).card.tokenizers.source, stored.card.tokenizers.source
    assert new.language_ids == old.language_ids and new.encode_many(TEXTS) == old.encode_many(TEXTS)
    assert "adds or drops a space" in caplog.text
    text = "one <x> two龘three"
    reference = exported(stored, tmp_path / "hf")
    assert reference.tokenizer.encode(text, add_special_tokens=False) == new.encode(text)
    assert new.decode(new.encode(text)).replace(" ", "") == text.replace(" ", "")


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", [*llama_models.CONFIGS, *multilingual_models.BUILDERS])
def test_every_family_takes_new_tokens_and_fewer_layers(tmp_path, caplog, family):
    has_encoder = family in multilingual_models.BUILDERS
    if has_encoder:
        folder = multilingual_models.build(family, tmp_path / family)
    else:
        folder = llama_models.build(family, tmp_path / family, eos_token_id=2)
    choice = f"finetune={{add_tokens: {TOKENS}, layers: {{decoder: [1]}}}}"
    stored = open_starting_model(config_from(folder, tmp_path, choice))
    before, after = TransformersReference(folder), exported(stored, tmp_path / "hf")
    tokenizer = stored.card.tokenizers.target
    # The normalizer of Mistral's tokenizer puts the mark for a space before each new token.
    text = SENTENCE.replace("two", "two ") if family == "mistral" else SENTENCE
    ids = tokenizer.encode(text)
    assert after.tokenizer.encode(text, add_special_tokens=False) == ids
    assert set(after.tokenizer.convert_tokens_to_ids(TOKENS)) <= set(ids) - {tokenizer.unk_id}
    assert tokenizer.decode(ids).replace(" ", "") == text.replace(" ", "")
    assert tokenizer.decode(ids) == text or "adds or drops a space" in caplog.text

    decoder = before.model.get_decoder()
    if family == "mt5":  # All layers use the position bias that is stored in the first layer.
        first, second = (block.layer[0].SelfAttention for block in decoder.block)
        second.has_relative_attention_bias = True
        second.relative_attention_bias = first.relative_attention_bias
    del (decoder.block if family.endswith("t5") else decoder.layers)[0]
    before.model.config.use_cache = decoder.config.use_cache = False
    pair = [tokenizer.encode(text) + [tokenizer.eos_id] for text in TEXTS[:2]]
    old_size = min(after.tokenizer.convert_tokens_to_ids(TOKENS))
    old, new = before.logits(*pair), after.logits(*pair)
    np.testing.assert_allclose(new[:, :old_size], old[:, :old_size], atol=1e-4)


def test_a_listed_token_gets_the_id_of_transformers_and_the_mean_of_its_pieces(folders, tmp_path):
    stored = open_starting_model(
        config_from(folders["gpt2"], tmp_path, f"finetune.add_tokens={TOKENS}")
    )
    reference = TransformersReference(folders["gpt2"])
    pieces = reference.tokenizer.encode("Müller")
    reference.tokenizer.add_tokens(TOKENS)
    assert stored.card.tokenizers.target.encode(SENTENCE) == reference.tokenizer.encode(SENTENCE)
    expected = reference.model.transformer.wte.weight[pieces].mean(0).detach()
    np.testing.assert_allclose(stored.read_weights()["target_embedding"][401], expected, atol=1e-6)


@pytest.mark.parametrize("algorithm", ["bpe", "unigram"])
def test_a_sentence_piece_model_keeps_its_ids_and_converts(tmp_path, algorithm):
    train_sentence_piece(TEXTS, tmp_path / "m", vocab_size=100, model_type=algorithm, eos_id=-1)
    old = SentencePiece((tmp_path / "m").read_bytes())
    new, ids = with_new_tokens(old, [*TOKENS, "你", "e"])
    assert list(ids.values()) == list(range(old.vocab_size, old.vocab_size + 4))
    assert new.sentences(TEXTS) == old.sentences(TEXTS) and new.bos_id == old.bos_id
    text = f"{SENTENCE}你n"
    assert new.decode(new.encode(text)) == text
    assert (
        open_tokenizer_json(from_sentence_piece(new)).encode(text).ids == new.sentences([text])[0]
    )

    # In the tokenizer.json of the old model, the end token is an added token after the pieces.
    special_ids = {"pad_id": None, "unk_id": old.unk_id, "bos_id": old.bos_id, "eos_id": old.eos_id}
    options = {"special_ids": special_ids, "opening": [], "closing": [], "tidies_spaces": False}
    converted = HubTokenizer(from_sentence_piece(old), size=old.vocab_size, **options)
    grown, ids = with_new_tokens(converted, ["你"])
    assert ids == {"你": old.vocab_size} and grown.backend.token_to_id("<end>") == old.eos_id
    assert grown.decode(grown.encode("one你n")) == "one你n"


def test_chosen_layers_give_the_logits_of_those_layers_in_transformers(folders, tmp_path):
    choice = "finetune.layers={encoder: [0, 0], decoder: [1]}"
    after = exported(
        open_starting_model(config_from(folders["marian"], tmp_path, choice)), tmp_path / "hf"
    )
    before = TransformersReference(folders["marian"])
    encoder, decoder = before.model.model.encoder, before.model.model.decoder
    encoder.layers, decoder.layers = encoder.layers + encoder.layers, decoder.layers[1:]
    pair = before.ids(*TEXTS[:2])
    np.testing.assert_allclose(after.logits(*pair), before.logits(*pair), atol=1e-4)


@pytest.mark.parametrize(
    ("family", "setting", "message"),
    [
        ("gpt2", "{layers: {decoder: [0, 2]}}", "has the layers 0 to 1"),
        ("gpt2", "{layers: {encoder: [0]}}", "has no encoder"),
        ("gpt2", "{add_tokens: word}", "should be auto, or a list"),
        ("gpt2", "{add_tokens: ['']}", "printable text"),
        ("gpt2", "{add_tokens: [word], freeze: ['*embedding']}", "could not be learned"),
        ("t5", "{add_tokens: [ﬁx]}", "cannot be one token"),
    ],
)
def test_an_impossible_change_is_refused(folders, tmp_path, family, setting, message):
    with pytest.raises(UserError, match=message):
        config = config_from(folders[family], tmp_path, f"finetune={setting}")
        adopt_starting_model(config, open_starting_model(config).card)


@pytest.mark.slow
def test_new_tokens_are_learned_under_lora_resumed_and_exported(folders, tmp_path):
    settings = [
        "finetune={add_tokens: auto, layers: {decoder: [1]}, lora: {rank: 2}}",
        "training={tokens_per_update: 256, max_updates: 3, schedule: {warmup: 1}}",
        "data={valid: {a: {tsv: " + str(tmp_path / "valid.tsv") + "}}}",
    ]
    write_lines(tmp_path / "valid.tsv", ["one £\t好你n"])
    run = train(config_from(folders["t5"], tmp_path, *settings)).parent
    train(load_config(run / "config.yaml", ["training.max_updates=6"]))
    with pytest.raises(UserError, match=r"cannot resume.*finetune\.add_tokens"):
        train(config_from(folders["t5"], tmp_path, *settings, "finetune.add_tokens=[x]"))
    start, trained = open_any_model(run / "start"), open_any_model(run)
    assert trained.card.spec.decoder_layers == 1
    new_id = PreparedData.open(run / "data").tokenizers.target.encode("你")[-1]
    rows = [model.read_weights()["target_embedding"][new_id] for model in (start, trained)]
    assert not np.array_equal(*rows)

    assert main(["export", "--model", str(run), "--format", "hf"]) == 0
    reference = TransformersReference(run / "export-hf")
    source, target = reference.ids("one £", "好你n")
    loss = torch.nn.functional.cross_entropy(
        reference.forward(source, target), torch.tensor(target)
    )
    assert trained.description["validation"]["valid_loss"] == pytest.approx(loss.item(), abs=1e-3)
    assert Translator.load(run).translate(["one £"]) == [reference.generate("one £")]
