"""The options of corpora and their cleaning. `docs/data.md` explains them."""

from typing import Annotated, Any, Literal, Optional, Union

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from transformer.config.fields import Count, Integer, Number, Positive, Section
from transformer.utils.text_files import check_encoding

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
    source: Optional[str] = None  # Parallel text: a path, a pattern for shards, or a URL.
    target: Optional[Texts] = None  # Its translations. Several are a test set's references.
    tsv: Optional[str] = None  # Cells between tabs, with no quoting.
    csv: Optional[str] = None  # As spreadsheets save it.
    jsonl: Optional[str] = None  # A record on each line.
    parquet: Optional[str] = None  # Needs the extra `parquet`.
    tmx: Optional[str] = None  # A translation memory.
    mindrecord: Optional[str] = None  # The prefix of ModelZoo's files.
    # Names, or numbers from 1: the source, then the references.
    columns: Optional[Annotated[list[Union[int, str]], BeforeValidator(_columns)]] = None
    header: Switch = "auto"  # Whether the first row of a TSV or CSV file names its columns.
    delimiter: Literal["auto", "comma", "semicolon", "tab", "pipe"] = "auto"  # Of a CSV file.
    # Such as `gb18030`, or one for each file. By default UTF-8, or what a byte order mark says.
    encoding: Optional[Annotated[Texts, AfterValidator(_encodings)]] = None
    weight: Annotated[Positive, Field(le=1000)] = 1.0  # How often an epoch shows each pair.
    tag: Optional[Annotated[str, AfterValidator(check_tag)]] = None  # One word before each source.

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

    strip: bool = True  # Remove each side's outer white space.
    empty: bool = True  # Drop a pair with a blank side. One with two always goes.
    copies: Switch = "auto"  # Drop a pair whose sides are the same, apart from case.
    # Drop a pair if a side is not in the script that most of its corpus has on that side.
    wrong_script: Switch = "auto"
    overlap: Switch = "auto"  # Drop a pair that also stands in a validation or test set.
    # Drop a pair that came before with the same tag. It stays in the corpus of most weight.
    duplicates: bool = True
    min_length: Integer = 0  # Drop a pair if a side has fewer pieces.
    # Drop a pair if a side has over `max_ratio` times the other's pieces.
    length_ratio: Switch = "auto"
    max_ratio: Annotated[Number, Field(gt=1)] = 3.0  # Fewer than 4 pieces count as 4.


BleuTokenizer = Literal["none", "13a", "intl", "zh", "char"]


class HoldOutConfig(Section):
    valid: Optional[Count] = None  # Sources; by default 5% of them, at most 1,000.
    test: Integer = 0  # Sources, which `eval` then scores.


class DataConfig(Section):
    root: Optional[str] = None  # The folder or URL that corpus paths count from.
    train: dict[str, Corpus] = Field(default={})  # Corpora by name; with none, the sample task.
    valid: dict[str, Corpus] = Field(default={})  # With none, a slice of `train` is held out.
    test: dict[str, Corpus] = Field(default={})  # What `eval` scores.
    hold_out: HoldOutConfig = HoldOutConfig()  # Slices of `train`.
    source_language: Optional[str] = None  # Such as `en`: picks the source among named columns.
    # Picks the target, and BLEU's tokenizer, which is otherwise guessed from the script.
    target_language: Optional[str] = None
    # BLEU's tokenizer, whatever the language: `none` is for text that is tokenized already. It is
    # stored with the model.
    bleu_tokenizer: Optional[BleuTokenizer] = None
    source_prefix: Optional[str] = None  # Put before each source, and stored with the model.
    bad_bytes: Literal["refuse", "drop"] = "refuse"  # For training pairs that do not decode.
    clean: CleaningConfig = CleaningConfig()  # Which training pairs are left out.
    # Tokens a side, with tag and end token. Longer pairs are left out.
    max_length: Annotated[Count, Field(ge=2, le=MAX_LENGTH)] = 256
    # Pairs are packed into rows this long, a multiple of 16. By default the data decides.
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
