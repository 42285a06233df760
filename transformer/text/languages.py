"""Recognise the names that files and configs use for languages."""

from __future__ import annotations

import re

# Each group between two "|" lists the names of one language, starting with its two-letter code.
_LANGUAGE_NAMES = """
    ar ara arabic|bg bul bulgarian|bn ben bengali|bo bod tibetan 藏文|cs ces cze czech|da dan danish
    |de deu ger german deutsch 德文 德语|el ell greek|en eng english englisch 英文 英语 英語
    |es spa spanish español 西班牙语|et est estonian|fa fas persian|fi fin finnish
    |fr fra fre french français 法文 法语|he heb hebrew|hi hin hindi|hr hrv croatian
    |hu hun hungarian|id ind indonesian|it ita italian italiano|ja jpn jp japanese 日文 日语 日本語
    |kk kaz kazakh|km khm khmer|ko kor korean 韩文 韩语 한국어|lo lao|lt lit lithuanian
    |lv lav latvian|mn mon mongolian|ms msa malay|my mya burmese|nl nld dutch|no nor nb norwegian
    |pl pol polish|pt por portuguese|ro ron romanian|ru rus russian русский 俄文 俄语|sk slk slovak
    |sl slv slovenian|sr srp serbian|sv swe swedish|sw swa swahili|ta tam tamil|th tha thai
    |tr tur turkish|ug uig uyghur|uk ukr ukrainian|ur urd urdu|vi vie vietnamese
    |zh zho chi cmn yue cn chinese mandarin 中文 汉语 漢語 简体中文 繁體中文
"""
_CODE_BY_NAME = {
    name: group.split()[0] for group in _LANGUAGE_NAMES.split("|") for name in group.split()
}
NLLB_CODE = re.compile(r"[a-z]{3}_[A-Z][a-z]{3}")  # a language and a script, as in deu_Latn
# A name may be nested, as in translation.en. A script or a region may follow, as in zh-Hans-CN.
_LABEL = re.compile(r"(?:\w+\.)?([^\W_]+)(?:[-_](?:[a-z]{2}|[a-z]{4}|[0-9]{3})){0,2}")


def language_of(name: str) -> str | None:
    """Return the two-letter code for a name such as `zh-CN`, `cmn` or `Chinese`.

    Return None if the name is unknown.
    """
    match = _LABEL.fullmatch(name.strip().casefold())
    return _CODE_BY_NAME.get(match[1]) if match else None
