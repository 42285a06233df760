"""The options of each kind of tokenizer."""

from typing import Annotated, Literal, Optional

from pydantic import Field, model_validator

from transformer.config.fields import Count
from transformer.config.registry import PartConfig, built_by, kind

Size = Annotated[Count, Field(ge=5, le=2**24)]  # SentencePiece hangs near 2**31


@kind("tokenizer", default="sentencepiece")
class TokenizerConfig(PartConfig):
    # Pieces to learn; lowered if the corpus cannot fill it. A given `model` has its own size.
    vocab_size: Size = 8000
    model: Optional[str] = None  # A tokenizer that you have.
    joint: bool = True  # `false` gives each side its own vocabulary and embedding table.
    source_vocab_size: Optional[Size] = None  # When not joint; by default `vocab_size`.
    source_model: Optional[str] = None  # The source's, when not joint.
    # Fold traditional characters to simplified; needs the extra `opencc`. The model keeps this
    # setting. If targets are folded, so are the references in validation and `eval`.
    simplify_chinese: Literal[False, True, "source", "target"] = False
    # The most pairs to learn from, and fewer if they average over 400 characters. The sample is
    # seeded and follows the corpora's weights.
    sample_pairs: Count = 200_000
    vocab: Optional[str] = None  # ModelZoo's list of pieces, in place of SentencePiece.
    codes: Optional[str] = None  # Its BPE codes.

    @model_validator(mode="after")
    def _fits_together(self) -> "TokenizerConfig":
        for key in ("source_vocab_size", "source_model"):
            if self.joint and getattr(self, key):
                raise ValueError(f"tokenizer.{key} needs tokenizer.joint: false")
        if self.vocab and (self.model or not self.joint):
            raise ValueError("tokenizer.vocab serves both sides, and replaces tokenizer.model")
        if self.codes and not self.vocab:
            raise ValueError("tokenizer.codes needs tokenizer.vocab")
        if self.name != "sentencepiece":
            for key in ("model", "source_model")[: 2 - self.joint]:
                if not getattr(self, key):
                    raise ValueError(f"tokenizer.name is {self.name}, which needs tokenizer.{key}")
        return self

    def simplifies(self, side: str) -> bool:
        return self.simplify_chinese in (True, side)


@built_by("text.tokenizers.sentence_piece:SentencePiece")
class SentencePieceConfig(TokenizerConfig):
    """Learnt from the corpus, unless `model` names a `.model` file.

    That file's normalisation holds, and it gets start and end ids if it has none.
    """

    name: str = "sentencepiece"
    algorithm: Literal["bpe", "unigram"] = "bpe"  # Of the learning.
    byte_fallback: bool = True  # Spell unseen characters in bytes, so that none is lost.

    @model_validator(mode="after")
    def _has_something_to_learn(self) -> "SentencePieceConfig":
        is_given = self.vocab or (self.model and (self.joint or self.source_model))
        for key in ("algorithm", "byte_fallback") if is_given else ():
            if getattr(self, key) != SentencePieceConfig.model_fields[key].default:
                raise ValueError(f"tokenizer.{key} has no use, as the tokenizer is given")
        return self


@built_by("text.tokenizers.huggingface:ChosenHubTokenizer")
class HuggingFaceTokenizerConfig(TokenizerConfig):
    """`model` is a `tokenizer.json`, a folder with one, or a Hugging Face name. Needs `hub`.

    It gets `<s>` and `</s>` if it lacks them, and a special token that is typed stays text.
    """

    name: str = "huggingface"


@built_by("text.tokenizers.tiktoken:Tiktoken")
class TiktokenConfig(TokenizerConfig):
    """`model` is a file of ranks, or an encoding such as `cl100k_base`. Needs `tiktoken`.

    The ranks are stored with the model, and a start and an end id follow them.
    """

    name: str = "tiktoken"
    # How a file of ranks splits words: a regular expression, or the encoding whose one to take. By
    # default that is the encoding that the file is named after, or else GPT-2's.
    pattern: Optional[str] = None
