"""The options of corpora, cleaning and tokenizers. `docs/data.md` explains them."""

from typing import Annotated, Any, Literal, Optional, Union

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from transformer.config.fields import Count, Integer, Number, Positive, Section
from transformer.text_files import check_encoding

ROW_ALIGNMENT = 16  # the NPU's matrix unit works on blocks of 16
MAX_LENGTH = 16384
SPLITS = ("train", "valid", "test")
SINGLE_FILE_FORMATS = ("tsv", "csv", "jsonl", "parquet", "tmx", "mindrecord")
PATH_KEYS = ("source", "target", *SINGLE_FILE_FORMATS)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _one_or_more_texts(value: Any) -> Any:
    if not value or not all(type(one) in (str, int) and one != "" for one in as_list(value)):
        raise ValueError("should be a name or a list of names")
    return value


def _columns(value: Any) -> Any:
    if not isinstance(value, list) or len(value) < 2 or not all(map(_is_column, value)):
        raise ValueError("should list a source and a target column, as in [en, de] or [2, 3]")
    if len(set(value)) < len(value):
        raise ValueError("should name each column once")
    return value


def _is_column(value: Any) -> bool:
    return (type(value) is int and value > 0) or (type(value) is str and bool(value.strip()))


def _encodings(value: Union[str, list[str]]) -> Union[str, list[str]]:
    for name in as_list(value):
        check_encoding(name)
    return value


def check_tag(tag: str) -> str:
    if tag.split() != [tag] or len(tag) > 100:
        raise ValueError("should be one short word, such as <2zh>")
    return tag


Texts = Annotated[Union[str, list[str]], BeforeValidator(_one_or_more_texts)]
Switch = Literal["auto", True, False]


class Corpus(Section):
    source: Optional[str] = None
    target: Optional[Texts] = None  # several are the references of a test set
    tsv: Optional[str] = None
    csv: Optional[str] = None
    jsonl: Optional[str] = None
    parquet: Optional[str] = None
    tmx: Optional[str] = None
    mindrecord: Optional[str] = None
    columns: Optional[Annotated[list[Union[int, str]], BeforeValidator(_columns)]] = None
    header: Switch = "auto"
    delimiter: Literal["auto", "comma", "semicolon", "tab", "pipe"] = "auto"
    encoding: Optional[Annotated[Texts, AfterValidator(_encodings)]] = None
    weight: Annotated[Positive, Field(le=1000)] = 1.0
    tag: Optional[Annotated[str, AfterValidator(check_tag)]] = None

    @model_validator(mode="after")
    def _names_one_form(self) -> "Corpus":
        given = [key for key in PATH_KEYS if getattr(self, key)]
        if given != ["source", "target"] and (len(given) != 1 or given[0] in ("source", "target")):
            raise ValueError(
                f"needs either both source and target, or one of {', '.join(SINGLE_FILE_FORMATS)}"
            )
        form = self.format
        has_no_meaning = {
            "columns": self.columns and form in ("text", "mindrecord"),
            "header": self.header != "auto" and form not in ("tsv", "csv"),
            "delimiter": self.delimiter != "auto" and form != "csv",
            "encoding": self.encoding and form in ("parquet", "mindrecord"),
        }
        for key in filter(has_no_meaning.get, has_no_meaning):
            raise ValueError(f"is in the format {form}, which takes no {key}")
        if len(as_list(self.encoding)) not in (0, 1, len(self.locations)):
            raise ValueError("needs one encoding, or one for each of its files")
        return self

    @property
    def format(self) -> str:
        return next((key for key in SINGLE_FILE_FORMATS if getattr(self, key)), "text")

    @property
    def locations(self) -> list[tuple[str, str]]:
        """Each path, pattern or URL, with its key."""
        return [(key, one) for key in PATH_KEYS for one in as_list(getattr(self, key)) if one]


class CleaningConfig(Section):
    """`auto` is on, except for a corpus that would lose most of its pairs to that step."""

    strip: bool = True
    empty: bool = True
    copies: Switch = "auto"
    wrong_script: Switch = "auto"
    overlap: Switch = "auto"
    duplicates: bool = True
    min_length: Integer = 0
    length_ratio: Switch = "auto"
    max_ratio: Annotated[Number, Field(gt=1)] = 3.0


class HoldOutConfig(Section):
    valid: Optional[Count] = None
    test: Integer = 0


class DataConfig(Section):
    root: Optional[str] = None
    train: dict[str, Corpus] = Field(default={})
    valid: dict[str, Corpus] = Field(default={})
    test: dict[str, Corpus] = Field(default={})
    hold_out: HoldOutConfig = HoldOutConfig()
    source_language: Optional[str] = None
    target_language: Optional[str] = None
    source_prefix: Optional[str] = None
    bad_bytes: Literal["refuse", "drop"] = "refuse"
    clean: CleaningConfig = CleaningConfig()
    max_length: Annotated[Count, Field(ge=2, le=MAX_LENGTH)] = 256
    row_length: Optional[Annotated[Count, Field(le=MAX_LENGTH, multiple_of=ROW_ALIGNMENT)]] = None

    @field_validator(*SPLITS, mode="before")
    @classmethod
    def _null_removes_a_corpus(cls, corpora: Any) -> Any:
        if not isinstance(corpora, dict):
            return corpora
        if any(isinstance(corpora.get(key), str) for key in PATH_KEYS):
            raise ValueError("needs a name for each corpus, as in {mine: {source: a, target: b}}")
        return {name: corpus for name, corpus in corpora.items() if corpus is not None}

    @model_validator(mode="after")
    def _fits_each_split(self) -> "DataConfig":
        for name, corpus in self.train.items():
            if len(corpus.columns or corpus.locations) > 2:
                raise ValueError(
                    f"data.train.{name} has several targets, which only valid and test sets can "
                    "have. Name shards with a pattern such as train.*.de"
                )
        for split in ("valid", "test"):
            for name, corpus in getattr(self, split).items():
                if corpus.weight != 1:
                    raise ValueError(f"data.{split}.{name}.weight: only training takes weights")
                if self.train and corpus.tag not in (None, *self.tags):
                    raise ValueError(f"data.{split}.{name}.tag is that of no training corpus")
        if self.hold_out.valid and (self.valid or self.is_sample):
            raise ValueError("data.hold_out.valid needs a data.train and no data.valid")
        if self.hold_out.test and (self.test or self.is_sample):
            raise ValueError("data.hold_out.test needs a data.train and no data.test")
        return self

    @property
    def is_sample(self) -> bool:
        return not self.train

    @property
    def tags(self) -> list[str]:
        return sorted({corpus.tag for corpus in self.train.values() if corpus.tag})


class TokenizerConfig(Section):
    vocab_size: Annotated[Count, Field(ge=5)] = 8000
    algorithm: Literal["bpe", "unigram"] = "bpe"
    byte_fallback: bool = True
    model: Optional[str] = None
    joint: bool = True
    source_vocab_size: Optional[Annotated[Count, Field(ge=5)]] = None
    source_model: Optional[str] = None
    simplify_chinese: Literal[False, True, "source", "target"] = False
    sample_pairs: Count = 200_000
    vocab: Optional[str] = None  # ModelZoo's: one piece a line
    codes: Optional[str] = None

    @model_validator(mode="after")
    def _source_keys_need_two_vocabularies(self) -> "TokenizerConfig":
        for key in ("source_vocab_size", "source_model"):
            if self.joint and getattr(self, key):
                raise ValueError(f"tokenizer.{key} needs tokenizer.joint: false")
        if self.vocab and (self.model or not self.joint):
            raise ValueError("tokenizer.vocab serves both sides, and replaces tokenizer.model")
        if self.codes and not self.vocab:
            raise ValueError("tokenizer.codes needs tokenizer.vocab")
        return self

    def simplifies(self, side: str) -> bool:
        return self.simplify_chinese in (True, side)
