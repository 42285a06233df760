"""Tests of BLEU and chrF, and of the choice of the BLEU tokenizer."""

import pytest
import sacrebleu

from transformer.config.sections.data import DataConfig
from transformer.evaluation.metrics import (
    bleu_tokenizer,
    corpus_scores,
    guess_language,
    language_and_tokenizer,
)
from transformer.text.tokenizers.sentence_piece import train_sentence_piece


def test_scores_equal_those_of_sacrebleu():
    hypotheses = ["Ein Hund läuft im Park.", "Zwei"]
    references = ["Ein Hund läuft im Gras.", "Drei"]
    scores = corpus_scores(hypotheses, [[reference] for reference in references])
    assert scores["bleu"] == sacrebleu.corpus_bleu(hypotheses, [references]).score > 0
    assert scores["chrf"] == sacrebleu.corpus_chrf(hypotheses, [references]).score
    assert "case:mixed" in scores["signature"] and "tok:13a" in scores["signature"]


def test_tokenized_text_is_split_only_at_spaces():
    hypotheses, references = ["a man &apos;s t-shirt is red ."], ["a man &apos;s t-shirt is blue ."]
    scores = corpus_scores(hypotheses, [references], "en", "none")
    assert scores["bleu"] == pytest.approx(100 * (6 / 7 * 4 / 6 * 3 / 5 * 2 / 4) ** 0.25)


def test_a_blank_reference_is_ignored_if_the_sentence_has_another():
    hypotheses = ["a b c d e", "f g h i j"]
    scores = corpus_scores(hypotheses, [["a b c d x", "y b c d e"], ["f g h i k", ""]])
    streams = [["a b c d x", "f g h i k"], ["y b c d e", None]]
    assert scores["bleu"] == sacrebleu.corpus_bleu(hypotheses, streams).score
    assert "nrefs:var" in scores["signature"]


def test_words_are_scored_and_not_their_pieces():
    tokenizer = train_sentence_piece(["un believ ab le story news"], 300)
    story, news = (tokenizer.encode(f"unbelievable {last}") for last in ("story", "news"))
    assert len(story) > 4
    assert corpus_scores([tokenizer.decode(story)], [[tokenizer.decode(news)]])["bleu"] == 0


@pytest.mark.parametrize("language", ["zh", "zh-Hans", "cmn", None])
def test_chinese_is_scored_by_character(language):
    scores = corpus_scores(["今天天气非常好"], [["今天天气非常棒"]], language)
    assert scores["bleu"] == pytest.approx(80.9, abs=0.05)
    assert "tok:zh" in scores["signature"]


@pytest.mark.parametrize(
    ("text", "language"),
    [
        ("今日はいい天気です", "ja"),
        ("날씨가 좋다", "ko"),
        ("อากาศดี", "th"),
        ("Er schrieb 好 hin.", None),
    ],
)
def test_the_language_is_guessed_from_the_script(text, language):
    assert guess_language([text]) == language
    assert (bleu_tokenizer(language) == "13a") == (language is None)


@pytest.mark.parametrize(
    ("requested", "expected"),
    [((None, None), ("de", "none")), (("zh", None), ("zh", None)), ((None, "13a"), ("de", "13a"))],
)
def test_a_requested_language_or_tokenizer_overrides_that_of_the_model(requested, expected):
    settings = [
        DataConfig(target_language=language, bleu_tokenizer=tokenizer)
        for language, tokenizer in (requested, ("de", "none"))
    ]
    assert language_and_tokenizer(settings[0], None, settings[1]) == expected
