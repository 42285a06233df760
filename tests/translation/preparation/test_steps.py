"""The steps of text preparation, around a model that reverses the order of the words."""

import re

import numpy as np
import pytest

from tests.translation.preparation.scripted import TOKENIZER, Scripted, reverse
from transformer.translation.lines import Line
from transformer.translation.preparation.checks import check_output


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("  The dog.  The bike.\tThe boy.", "  Hund der.  Fahrrad der.\tJunge der."),
        ("Red dog\nRed bike\n\nthe boy", "Hund rote\nFahrrad rote\n\nJunge der"),
        ("red dog\nsees bike", "Fahrrad\nsieht Hund rote"),
        ("2. red dog", "2. Hund rote"),
        ("THE RED DOG sees", "sieht Hund rote der"),
        ("RED DOG {name}", "{name} HUND ROTE"),
        ("the <b>dog</b> sees red bike.", "Fahrrad rote sieht <b>Hund</b> der."),
        ("the <a x='1'>red <i>dog</i></a> sees", "sieht <a x='1'><i>Hund</i> rote</a> der"),
        ("<b>the {x}</b> sees %1$s", "%1$s sieht <b>{x} der</b>"),
        ("<b>Red dog. Sees. The</b> Rex.", "<b>Hund rote. sieht. Rex der</b>."),
        ("red dog {a}/{b} sees", "sieht {a}/{b} Hund rote"),
        ("red dog 😀 sees the bike", "Fahrrad der sieht Hund 😀 rote"),
        ("red H<sub>2</sub>O and the dog", "Hund der und H<sub>2</sub>O rote"),
        ("see https://a.org/x_(y), dog", "Hund https://a.org/x_(y) see"),
        ("red <b>dog</b>\nsees", "sieht <b>Hund</b>\nrote"),
        ("red\n<b>dog</b> sees", "sieht\n<b>Hund</b> rote"),
        (r"Red dog\nRed bike\n", r"Hund rote\nFahrrad rote\n"),
        (r"red dog\nsees bike", r"Fahrrad\nsieht Hund rote"),
        ("  -r, --red   the dog", "  -r, --red   Hund der"),
        ("{0}", "{0}"),
        ("12345 ---", "12345 ---"),
    ],
)
def test_a_line_is_translated_in_its_own_form(source, expected):
    model = Scripted()
    assert model(source) == expected
    assert len(model.batches) == 1 and not model.checks(source)


@pytest.mark.parametrize(
    "text",
    [
        *("a 50% discount", "a 5%discount", "a < b > c", "if a<b and c>d", "pay $5", "a {b c} d"),
        *("R&D; yes", "`one' or `two'", "he/she/it", "wait--no", "we are #1", "note:this"),
        *("don&#39;t go", "a dog&rsquo;s bike", "a dog &apos;s bike", "l&apos; eau qu&apos; il a"),
    ],
)
def test_ordinary_symbols_reach_the_model(text):
    model = Scripted()
    model(text)
    assert model.batches == [[text]]


@pytest.mark.parametrize(
    ("source", "outputs", "expected"),
    [
        ("你好。再见！", ["Hello.", "Bye!"], "Hello. Bye!"),
        ("Hello. Bye!", ["你好。", "再见！"], "你好。再见！"),
        ("他说：“你好。”再见！", ["He said hello.", "Bye!"], "He said hello. Bye!"),
        ("你好!再见!", ["Hello!", "Bye!"], "Hello! Bye!"),
        ("He said hello. Bye!", ["他说：“你好。”", "再见！"], "他说：“你好。”再见！"),
        ("こんにちは。さようなら。", ["你好。", "再见。"], "你好。再见。"),
        ("كيف حالك؟ أنا بخير.", ["How are you?", "Fine."], "How are you? Fine."),
    ],
)
def test_sentences_are_joined_as_the_target_script_does(source, outputs, expected):
    remaining = iter(outputs)
    assert Scripted(lambda _: next(remaining))(source) == expected


@pytest.mark.parametrize(
    "placeholder",
    [
        *("%n", "%L2", "%'d", "%v", "%+05.1f", "%(a.b)-9s", "%1$#@files@", "$t(a.b)", "$(HOME)"),
        *(r"\(name)", "$COUNT$", "{ $user }", ":name", "@name", "<Enter>", "<your name>"),
        *(r"C:\new\notes.txt", r"\\host\tmp", "/etc/a.conf", "get_name()", "--dry-run"),
        *("&copy;", "&apos;", "&#39;"),
    ],
)
def test_the_syntax_of_software_strings_stands_for_a_word(placeholder):
    model = Scripted()
    assert model(f"the dog sees {placeholder}.") == f"{placeholder} sieht Hund der."
    assert model.batches == [["the dog sees 13."]]


@pytest.mark.parametrize(
    ("source", "seen"),
    [
        ("你好$name再见", "你好13再见"),
        ("见www.a.cn吧", "见13吧"),
        ("زر https://a.org، ثم", "زر 13، ثم"),
    ],
)
def test_a_placeholder_is_found_beside_chinese_and_arabic(source, seen):
    model = Scripted(str)
    assert model(source) == source and model.batches == [[seen]]


@pytest.mark.parametrize("split_sentences", [True, False])
def test_an_icu_message_keeps_its_syntax_and_each_case_is_translated(split_sentences):
    message = "{} {{g, select, a {{{}}} other {{{{n, plural, offset:1 =0 {{{}}} other {{{}}}}}}}}}"
    model = Scripted(split_sentences=split_sentences)
    output = model(message.format("the boy", "red dog", "{name} sees", "red bike #"))
    assert output == message.format("Junge der", "Hund rote", "sieht {name}", "# Fahrrad rote")


@pytest.mark.parametrize("piece", ["dog {x} ", "<b>dog</b> ", "bike ", "dog" + " " * 2000 + "<br>"])
def test_markup_and_terms_never_reach_a_model_in_a_line_that_it_would_cut(piece):
    model = Scripted(str, positions=60, split_sentences=False, glossary={"bike": None})
    assert model(piece * 30) == piece * 30
    assert max(map(len, model.batches[0])) < 60


def test_an_overlong_sentence_is_split_and_loses_no_word():
    model = Scripted(str.upper, positions=60)
    source = ", ".join(f"the dog sees bike {letter}" for letter in "abcdefghijklm")
    assert model(source) == source.upper()
    assert max(map(len, model.batches[0])) < 60


def test_each_sentence_gets_the_tag_and_the_language_token_of_its_line():
    model = Scripted()
    assert model("<2de> >>deu<< Red dog. Red bike.") == "Hund rote. Fahrrad rote."
    assert model.batches == [["<2de> >>deu<< Red dog.", "<2de> >>deu<< Red bike."]]


def test_a_step_that_is_off_leaves_its_text_to_the_model():
    model = Scripted(split_sentences=False, protect=False, recase=False, glossary={"x": "y"})
    model("THE {DOG}. THE <B>BIKE</B>.")
    assert model.batches == [["THE {DOG}. THE <B>BIKE</B>."]]


def test_unnumbered_placeholders_keep_their_order():
    model = Scripted()
    assert model("%s sees %d") == "%s sieht %d"
    assert model.checks("%s sees %d") == [("placeholder", "%s"), ("placeholder", "%d")]


def test_a_placeholder_that_the_model_drops_is_forced_and_reported():
    model = Scripted(lambda _: "der Hund.")
    assert model("the dog {name}.") == "der {name} Hund."
    assert model.checks("the dog {name}.") == [("placeholder", "{name}")]


def test_an_escaped_apostrophe_that_the_model_writes_is_kept():
    model = Scripted(lambda _: "l&apos; homme voit 13")
    assert model("the man sees {name}") == "l&apos; homme voit {name}"


def test_a_name_stands_in_if_the_model_drops_numbers():
    model = Scripted(lambda text: reverse(re.sub(r"\d", "", text)))
    assert model("{name} sees the dog") == "Hund der sieht {name}"


def test_a_model_that_cannot_score_places_tags_by_position():
    model = Scripted(lambda _: "aaa bbb ccc", score=None)
    assert model("the <b>red</b> dog") == "aaa <b>bbb</b> ccc"
    assert model.checks("the <b>red</b> dog") == [("tag", "<b>red")]


def test_a_model_that_cannot_score_gets_a_stand_in_for_a_term():
    for model in (reverse, lambda text: reverse(re.sub(r"\d", "", text))):
        scripted = Scripted(model, score=None, glossary={"bike": "Velo", "Red Dog": None})
        assert scripted("the bike sees Red Dog") == "Red Dog sieht Velo der"
        assert not scripted.checks("the bike sees Red Dog")


@pytest.mark.parametrize(("output", "expected"), [("إلى ١٣", "إلى {n}"), ("１３号室", "{n}号室")])
def test_a_stand_in_is_found_in_the_digits_of_any_script(output, expected):
    assert Scripted(lambda _: output)("to {n}") == expected


def test_a_brace_of_the_model_does_not_break_a_message():
    assert Scripted(lambda _: "a } b")("{n, plural, other {dog}}") == "{n, plural, other {a b}}"


def test_a_long_number_is_protected_only_if_the_model_changes_it():
    assert Scripted(lambda _: "Zahle 1.299,50 $")("Pay $1,299.50") == "Zahle 1.299,50 $"
    garbling = Scripted(lambda text: text.replace("Pay", "Zahle").replace("299", "22"))
    assert garbling("Pay $1,299.50") == "Zahle $1,299.50"
    converting = Scripted({"150 million": "1.5亿", "13 million": "1300万"}.get)
    assert converting("150 million") == "1.5亿"
    assert converting.checks("150 million") == [("number", "150")]


@pytest.mark.parametrize(
    ("source", "glossary", "expected"),
    [
        ("the red bike sees", {"bike": "Velo"}, "sieht Velo rote der"),
        ("Bike and bikes", {"bike": "Velo"}, "bikes und Velo"),
        ("red ice cream sees", {"ice": "x", "ice cream": "kaltes Zeug"}, "sieht kaltes Zeug rote"),
        ("the Red Dog and bike", {"Red Dog": None}, "Fahrrad und Red Dog der"),
        ("the red dog", {"Dog": "Köter"}, "Hund rote der"),
        ("THE RED DOG", {"Dog": "Köter"}, "KÖTER ROTE DER"),
        ("the <b>bike</b> and red dog", {"bike": "Velo"}, "Hund rote und <b>Velo</b> der"),
        ("the bike", {"bike": "Fahrrad"}, "Fahrrad der"),
    ],
)
def test_a_term_takes_the_place_of_the_models_word(source, glossary, expected):
    model = Scripted(glossary=glossary)
    assert model(source) == expected and not model.checks(source)


def test_a_chinese_term_replaces_all_characters_of_the_models_word():
    def score(sources, targets):
        # Only the first character of 自行车 depends on the source, and the others follow from it.
        is_hidden = ["单车" not in TOKENIZER.decode(source) for source in sources]
        return [np.array([-1, -1, -9 if hidden else -1, 0, 0, -1, -1, 0]) for hidden in is_hidden]

    model = Scripted(lambda _: "我的自行车很好", score, glossary={"单车": "脚踏车"})
    assert model("我这单车不错") == "我的脚踏车很好"


def test_a_term_replaces_only_its_part_of_a_compound():
    def score(sources, targets):
        results = np.zeros((len(sources), len("ein Fahrradhelm") + 1))
        for row, text in zip(results, map(TOKENIZER.decode, sources)):
            row[[4, 11]] = [-9 * (word not in text) for word in ("bike", "helmet")]
        return list(results)

    for glossary, expected in ({"bike": "Velo"}, "Velo-Helm"), ({"helmet": "Hut"}, "Fahrrad-Hut"):
        model = Scripted(lambda _: "ein Fahrradhelm", score, glossary=glossary)
        assert model("a bike helmet") == f"ein {expected}"


def test_the_alignment_points_into_the_strings_with_their_markup():
    for source in ("The <b>red</b> dog {x}. The bike.", "the red dog"):
        answer = Scripted(aligns=True).answer(source)
        output = answer.translations[0].text
        pairs = [(source[slice(*left)], output[slice(*right)]) for left, right in answer.alignment]
        assert [reverse(word) for word, _ in pairs] == [word for _, word in pairs]
        assert len(pairs) == len(re.findall("(?i)the|red|dog|bike", source))


@pytest.mark.parametrize(
    ("source", "output", "expected"),
    [
        ("37 hats", "73 Hüte", [("number", "37")]),
        ("2 hats", "3 Hüte", [("number", "2")]),
        ("2 hats and 100 dogs", "zwei Hüte und 100 Hunde", []),
        ("1,299.50 on 2025-03-14", "1 299,50 am 14.3.2025", []),
        ("37 hats", "٣٧ قبعة", []),
        (
            "a man",
            "ein Mann, ein Mann, ein Mann, ein",
            [("repetition", "ein Mann, " * 2 + "ein Mann,")],
        ),
        ("a bus", "Bususususus", [("repetition", "ususususus")]),
        ("no, no, no, never", "nein, nein, nein, nie", []),
        ("a man", " ", [("empty", "a man")]),
    ],
)
def test_checks(source, output, expected):
    assert check_output(source, output) == expected


def test_a_heading_in_a_document_gets_no_full_stop():
    model = Scripted(lambda text: reverse(text.rstrip(".") + "."))
    results = model.pipeline.translate_segments([["red dog"], ["red dog."]], Line(""))
    assert [segment for segment, _ in results] == [["Hund rote"], ["Hund rote."]]
