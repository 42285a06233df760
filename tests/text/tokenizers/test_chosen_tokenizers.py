"""Tests of the Hugging Face and tiktoken tokenizers that a config names, against the libraries."""

import base64

import pytest
import tiktoken
import tokenizers
from tiktoken_ext.openai_public import r50k_pat_str

from tests.helpers import TINY_RUN
from transformer import Translator, UserError, load_config, train
from transformer.data.prepare.vocabulary import named_tokenizers
from transformer.data.sample_task import sample_pairs
from transformer.text.tokenizers.pair import Tokenizers

LINES = [text for pair in sample_pairs("valid") for text in pair]
TEXTS = [*LINES[:20], "use <s>old</s> or <|endoftext|>", " 鹰🙂\t12345 It's ", ""]
RANKS = {
    piece: rank
    for rank, piece in enumerate(
        [*(bytes([byte]) for byte in range(256)), b"en", b"er", b" t", b"34", b"ten"]
    )
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizers")
    byte_pairs = tokenizers.ByteLevelBPETokenizer()
    byte_pairs.train_from_iterator(LINES, 400, show_progress=False)
    byte_pairs.save(str(folder / "tokenizer.json"))
    lines = [base64.b64encode(piece) + b" %d" % rank for piece, rank in RANKS.items()]
    (folder / "custom.tiktoken").write_bytes(b"\xef\xbb\xbf" + b"\r\n".join(lines))
    return {"huggingface": folder / "tokenizer.json", "tiktoken": folder / "custom.tiktoken"}


def config_with(name, file, *overrides):
    return load_config(
        "base.yaml", [*TINY_RUN, f"tokenizer.name={name}", f"tokenizer.model={file}", *overrides]
    )


@pytest.mark.parametrize("name", ["huggingface", "tiktoken"])
def test_a_saved_tokenizer_gives_the_ids_of_the_library_and_decodes_them(files, name, tmp_path):
    original = named_tokenizers(config_with(name, files[name]))
    original.save(tmp_path)
    loaded = Tokenizers.load(tmp_path, original.describe()).target
    if name == "tiktoken":
        encode = tiktoken.Encoding(
            "a", pat_str=r50k_pat_str, mergeable_ranks=RANKS, special_tokens={}
        ).encode
    else:
        reference = tokenizers.Tokenizer.from_file(str(files[name]))
        encode = lambda text: reference.encode(text).ids  # noqa: E731
    assert loaded.sentences(TEXTS) == [[*encode(text), loaded.eos_id] for text in TEXTS]
    assert list(map(loaded.decode, loaded.sentences(TEXTS))) == TEXTS
    assert {loaded.bos_id, loaded.eos_id} == {loaded.vocab_size - 2, loaded.vocab_size - 1}


def test_the_pattern_may_be_the_name_of_an_encoding(files):
    with_pattern = named_tokenizers(
        config_with("tiktoken", files["tiktoken"], "tokenizer.pattern=cl100k_base")
    )
    # This pattern splits a number into groups of three digits.
    assert RANKS[b"34"] not in with_pattern.target.encode("12345")
    assert RANKS[b"34"] in named_tokenizers(
        config_with("tiktoken", files["tiktoken"])
    ).target.encode("12345")


@pytest.mark.parametrize(
    ("name", "content", "overrides", "message"),
    [
        ("tiktoken", b"YQ== 0\n", [], "single bytes"),
        ("tiktoken", b"YQ== 0\nno rank", [], "line 2"),
        ("tiktoken", None, ["tokenizer.pattern='('"], "no tiktoken tokenizer"),
        ("tiktoken", None, ["tokenizer.pattern=a"], "skips some characters"),
        ("tiktoken", None, ["tokenizer.algorithm=bpe"], "unknown key"),
        ("huggingface", b"{}", [], "no huggingface tokenizer"),
    ],
)
def test_an_invalid_file_or_option_is_refused(files, tmp_path, name, content, overrides, message):
    (file := tmp_path / "file").write_bytes(content or files[name].read_bytes())
    with pytest.raises(UserError, match=message):
        named_tokenizers(config_with(name, file, *overrides))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param("huggingface", marks=pytest.mark.exhaustive), "tiktoken"]
)
def test_a_trained_model_does_not_need_the_original_tokenizer_file(files, name, tmp_path):
    (file := tmp_path / files[name].name).write_bytes(files[name].read_bytes())
    settings = [f"run_dir={tmp_path / 'run'}", "training.max_updates=2", "data.max_length=96"]
    if name == "huggingface":
        settings.append("callbacks=[huggingface_folder]")
    model = train(config_with(name, file, *settings))
    assert train(load_config(model.parent / "config.yaml")) == model
    file.unlink()
    for folder in (model, *model.parent.glob("snapshots/*-hf")):
        assert Translator.load(folder).encode(LINES[0]) == Translator.load(model).encode(LINES[0])
    assert Translator.load(model).card.tokenizers.target.kind.startswith(name)
