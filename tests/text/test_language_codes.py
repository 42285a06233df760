"""Tests the matching of languages to a model's codes, and their English names."""

import pytest

from transformer import UserError
from transformer.text.language_codes import english_name, match_language

NLLB = """
    ace_Arab ace_Latn aka_Latn arb_Arab ary_Arab deu_Latn eng_Latn jpn_Jpan kor_Hang nno_Latn
    nob_Latn nso_Latn pbt_Arab pes_Arab por_Latn prs_Arab swh_Latn tgl_Latn twi_Latn yue_Hant
    zho_Hans zho_Hant
"""
M2M100 = "ar de en fa ja ko no ns ps pt sw tl zh"
MBART_50 = "ar_AR de_DE en_XX fa_IR ja_XX ko_KR ps_AF pt_XX sw_KE tl_XX zh_CN"
SAME_LANGUAGES = [
    "ar ar_AR arb_Arab",
    "de de_DE deu_Latn",
    "en en_XX eng_Latn",
    "fa fa_IR pes_Arab",
    "ja ja_XX jpn_Jpan",
    "ko ko_KR kor_Hang",
    "ps ps_AF pbt_Arab",
    "sw sw_KE swh_Latn",
    "tl tl_XX tgl_Latn",
    "zh zh_CN zho_Hans",
]


@pytest.mark.parametrize("spellings", [codes.split() for codes in SAME_LANGUAGES])
def test_each_model_accepts_the_codes_of_the_others(spellings):
    for codes, expected in zip((M2M100, MBART_50, NLLB), spellings):
        assert {match_language(name, codes.split(), "") for name in spellings} == {expected}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *[(name, "deu_Latn") for name in ("German", "deu", "DE", "de-AT", "deu-latn", "德语")],
        ("zh-TW", "zho_Hant"),
        ("Traditional Chinese", "zho_Hant"),
        ("pt-BR", "por_Latn"),
        ("no", "nob_Latn"),
        ("ace", "ace_Latn"),
        ("twi", "twi_Latn"),
        ("prs", "prs_Arab"),
    ],
)
def test_other_names_find_a_language_of_nllb(name, expected):
    assert match_language(name, NLLB.split(), "") == expected


@pytest.mark.parametrize(
    ("name", "codes", "nearest"),
    [
        ("Germna", NLLB, r"deu_Latn \(German\)"),
        ("deu_Cyrl", NLLB, "deu_Latn"),
        ("zho_Hant", MBART_50, "zh_CN"),
        ("", M2M100, ""),
        pytest.param("x" * 10**6, M2M100, "", id="long"),
    ],
)
def test_an_unknown_language_lists_the_near_ones(name, codes, nearest):
    with pytest.raises(UserError, match=f"The nearest are: {nearest}") as error:
        match_language(name, codes.split(), "the target language")
    assert len(str(error.value)) < 300


def test_english_names():
    names = ["de", "deu_Latn", "zho_Hant", "pt-BR", "srp_Latn", "french"]
    assert list(map(english_name, names)) == [
        *("German", "German", "Traditional Chinese", "Brazilian Portuguese"),
        *("Serbian (Latin script)", "French"),
    ]
    with pytest.raises(UserError, match=r"nearest are: de \(German\)"):
        english_name("Germna")
