"""Tests of training a SentencePiece tokenizer, and of its encoding and decoding."""

import logging

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from transformer import UserError
from transformer.text.tokenizers.sentence_piece import train_sentence_piece

CORPUS = ["use the old one here", "你好，世界？（是）", "use <s>old</s> or <pad> here"] * 20


@pytest.fixture(scope="module", params=["bpe", "unigram"])
def tokenizer(request):
    return train_sentence_piece(CORPUS, 8000, request.param)


@given(st.text(st.characters(codec="utf-8")) | st.text(" ▁\n\tue"))
@example("你好，世界？（是）")
@example("鹰 🙂")
@example("use <s>old</s> or <pad> here <unk>")
@example("  two  spaces\tand ▁ a▁b ▁")
def test_any_text_decodes_to_itself_and_gets_no_special_id(tokenizer, text):
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert not {tokenizer.pad_id, tokenizer.unk_id, tokenizer.bos_id, tokenizer.eos_id} & set(ids)


def test_a_vocab_size_that_is_too_large_is_lowered_and_logged(caplog):
    with caplog.at_level(logging.INFO):
        tokenizer = train_sentence_piece(CORPUS, 8000)
    assert tokenizer.vocab_size < 1000
    assert f"only {tokenizer.vocab_size} pieces" in caplog.text


def test_the_error_for_a_small_vocab_size_names_a_size_that_works():
    with pytest.raises(UserError, match=r"tokenizer\.vocab_size is 100") as error:
        train_sentence_piece(CORPUS, 100)
    needed = int(str(error.value).split("at least ")[1].split()[0])
    assert train_sentence_piece(CORPUS, needed).vocab_size == needed


def test_training_is_repeatable():
    assert (
        train_sentence_piece(CORPUS, 300).serialized == train_sentence_piece(CORPUS, 300).serialized
    )
