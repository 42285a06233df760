"""Tests that the pieces of a growing output join to its whole text, for each kind of tokenizer."""

import base64
import json
import random

import pytest
import tokenizers
from tiktoken_ext.openai_public import r50k_pat_str
from tokenizers import decoders, models

from tests.translation.tiny_models import tiny_tokenizer
from transformer import RunError
from transformer.text.tokenizers.huggingface import HubTokenizer, MarianTokenizer
from transformer.text.tokenizers.incremental import IncrementalDecoder
from transformer.text.tokenizers.modelzoo import ModelZooTokenizer
from transformer.text.tokenizers.tiktoken import Tiktoken

# The clean-up of spaces removes a space before most of these, but only when they are complete.
FRAGMENTS = ["a", "word", ".", ",", "'", "n", "t", "s", "v", "e", "r", "n't", "'ve", "'r"]
CHARACTERS = ["ä", "鹰", "🙂", "\u3000", "\ufffd"]
BYTES = sorted({byte for character in CHARACTERS for byte in character.encode()})
BYTE_PIECES = [f"<0x{byte:02X}>" for byte in BYTES]
MARKED_PIECES = ["▁", *FRAGMENTS, *(f"▁{fragment}" for fragment in FRAGMENTS), *BYTE_PIECES]


def pretrained(kind, serialized, size):
    special_ids = {"pad_id": None, "unk_id": 1, "bos_id": 0, "eos_id": 0}
    options = {"opening": [], "closing": [0], "tidies_spaces": True}
    return kind(serialized, size=size, special_ids=special_ids, **options)


def hub(pieces, decoder, pre_tokenizer=None):
    vocabulary = {piece: token for token, piece in enumerate(["</s>", "<unk>", *pieces])}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    backend.add_special_tokens(["</s>", "<unk>"])
    backend.decoder = decoder
    if pre_tokenizer:
        backend.pre_tokenizer = pre_tokenizer
    # The last id of the model is not in the tokenizer, as in T5.
    return pretrained(HubTokenizer, backend.to_str().encode(), len(vocabulary) + 1)


def byte_level():
    byte_splitter = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    ((alphabet, _),) = byte_splitter.pre_tokenize_str("".join(CHARACTERS) + " \n")
    pieces = {*alphabet, *FRAGMENTS, *(f"Ġ{fragment}" for fragment in FRAGMENTS)}
    return hub(sorted(pieces), decoders.ByteLevel(), byte_splitter)


def byte_fallback():
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    return hub(MARKED_PIECES, decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)]))


def marian():
    vocabulary = {piece: token for token, piece in enumerate(["</s>", "<unk>", *MARKED_PIECES])}
    serialized = MarianTokenizer.serialize(tiny_tokenizer().serialized, vocabulary)
    return pretrained(MarianTokenizer, serialized, len(vocabulary))


def modelzoo():
    pieces = ["<unk>", "<s>", "</s>", "@", "@@", "@@@", "a", "a@@", "word", "word@@", "鹰@@", "."]
    content = {"size": len(pieces), "pieces": pieces, "merges": [], "word_end_is_apart": False}
    return ModelZooTokenizer(json.dumps(content).encode())


def tiktoken(folder):
    pieces = [*(bytes([byte]) for byte in range(256)), b" word", "鹰".encode()[:2]]
    lines = [base64.b64encode(piece) + b" %d" % rank for rank, piece in enumerate(pieces)]
    (folder / "ranks").write_bytes(b"\n".join(lines))
    options = type("Options", (), {"pattern": r50k_pat_str})
    return Tiktoken.open(str(folder / "ranks"), options, False)


BUILDERS = {
    "sentencepiece": tiny_tokenizer,
    "byte level": byte_level,
    "byte fallback": byte_fallback,
    "metaspace": lambda: hub(MARKED_PIECES, decoders.Metaspace()),
    "word piece": lambda: hub([*FRAGMENTS, "##t", "##'", "do"], decoders.WordPiece()),
    "word suffix": lambda: hub(
        [*FRAGMENTS, *(f"{fragment}</w>" for fragment in FRAGMENTS)], decoders.BPEDecoder()
    ),
    "marian": marian,
    "modelzoo": modelzoo,
}


@pytest.fixture(params=[*BUILDERS, "tiktoken"])
def tokenizer(request, tmp_path):
    return tiktoken(tmp_path) if request.param == "tiktoken" else BUILDERS[request.param]()


def random_ids(tokenizer, generator, count):
    """Mix single ids with the ids of whole characters. Each output uses only a few of both."""
    groups = [[generator.randrange(tokenizer.vocab_size)] for _ in range(generator.randint(1, 12))]
    groups += map(tokenizer.encode, generator.sample(CHARACTERS, generator.randint(0, 2)))
    return [token for group in generator.choices(groups, k=count) for token in group]


def test_the_pieces_of_random_ids_join_to_the_text_wherever_the_output_ends(tokenizer):
    generator = random.Random(0)
    for _ in range(120):
        ids = random_ids(tokenizer, generator, 70)
        decoder = IncrementalDecoder(tokenizer)
        streamed = ""
        end = 0
        while end < len(ids):
            end += generator.choice([1, 1, 1, 2, 5])
            streamed += decoder.advance(ids[:end])
            text = tokenizer.decode(ids[:end])
            assert streamed + decoder.finish(text) == text, ids[:end]


def test_the_text_comes_early_and_the_work_for_each_id_is_bounded(tokenizer, monkeypatch):
    ids = [*tokenizer.encode("a 鹰🙂"), *tokenizer.encode("a word")] * 300
    text = tokenizer.decode(ids)
    window_sizes = []
    decode_settled = tokenizer.decode_settled

    def record(window):
        window_sizes.append(len(window))
        return decode_settled(window)

    monkeypatch.setattr(tokenizer, "decode_settled", record)
    decoder = IncrementalDecoder(tokenizer)
    streamed = "".join(decoder.advance(ids[: end + 1]) for end in range(len(ids)))
    assert text.startswith(streamed) and len(streamed) > len(text) - 10 > 500
    assert max(window_sizes) < 64


def test_a_final_text_that_contradicts_the_pieces_is_an_error():
    decoder = IncrementalDecoder(tiny_tokenizer())
    assert decoder.advance(tiny_tokenizer().encode("We meet")) == "We meet"
    with pytest.raises(RunError, match="does not begin with"):
        decoder.finish("We met")
