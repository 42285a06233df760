"""Reads and writes the tokenizer files that are common to all Hugging Face families."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformer.convert.huggingface.json_files import Settings, read_json
from transformer.convert.huggingface.sentence_piece_to_json import from_sentence_piece
from transformer.model.spec import ModelSpec
from transformer.text.tokenizers.huggingface import (
    ChosenHubTokenizer,
    HubTokenizer,
    open_tokenizer_json,
)
from transformer.text.tokenizers.pair import Tokenizers
from transformer.text.tokenizers.sentence_piece import SentencePiece
from transformer.utils.extras import import_extra
from transformer.utils.files import write_bytes

TOKENIZER_JSON = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"

TOKEN_OPTIONS = ("special", "lstrip", "rstrip", "single_word")
_BYTE_LEVEL_SPECIAL_TOKENS = ("<s>", "</s>", "<pad>", "<unk>", "<mask>", "<|endoftext|>")


@dataclass(frozen=True)
class TokenizerFolder:
    """A folder with tokenizer files, and the facts about its model that a tokenizer needs.

    A *backend* is a `Tokenizer` of the `tokenizers` library.
    """

    path: Path
    spec: ModelSpec
    config: Settings  # This is the content of tokenizer_config.json.
    special_ids: Settings  # These are pad_id, bos_id and eos_id, from the model's config.

    @property
    def source_vocab_size(self) -> int:
        return self.spec.source_vocab_size or self.spec.vocab_size

    @property
    def tidies_spaces(self) -> bool:
        """Whether decoding removes the space before punctuation."""
        return self.config.get("clean_up_tokenization_spaces") is True

    def read_tokenizer_json(self) -> bytes:
        """Return tokenizer.json, with any added tokens that only the other files list."""
        content = read_json(self.path / TOKENIZER_JSON)
        serialized = (self.path / TOKENIZER_JSON).read_bytes()
        stored_texts = {token["content"] for token in content.get("added_tokens") or []}
        if all(token["content"] in stored_texts for token in self.listed_tokens().values()):
            return serialized
        backend = open_tokenizer_json(serialized)
        self.add_listed_tokens(backend)
        return str(backend.to_str()).encode()

    def listed_tokens(self) -> dict[int, Settings]:
        """Return the tokens listed in added_tokens.json and tokenizer_config.json, by their ids."""
        ids_by_text = read_json(self.path / "added_tokens.json", required=False)
        tokens_by_id = {token_id: {"content": text} for text, token_id in ids_by_text.items()}
        for token_id, token in self.config.get("added_tokens_decoder", {}).items():
            tokens_by_id[int(token_id)] = token
        # Older folders say only in these lists which tokens are special.
        special_tokens_map = read_json(self.path / "special_tokens_map.json", required=False)
        special_texts = {
            token["content"] if isinstance(token, dict) else token
            for settings in (self.config, special_tokens_map)
            for token in settings.get("additional_special_tokens") or []
        }
        return {
            token_id: {"special": token["content"] in special_texts, **token}
            for token_id, token in sorted(tokens_by_id.items())
        }

    def open_tokenizers(self, serialized: bytes) -> Tokenizers:
        """Make the source and target tokenizers from the content of a tokenizer.json."""
        backend = open_tokenizer_json(serialized)
        # Encoding any text shows which special tokens the file puts before and after it.
        probe = backend.encode("a")
        text_start = probe.special_tokens_mask.index(0) if 0 in probe.special_tokens_mask else 0
        text_end = text_start + probe.special_tokens_mask.count(0)
        opening = probe.ids[:text_start]

        special_ids = dict(self.special_ids)
        # Of several end tokens, training appends the one that the tokenizer names.
        named_eos_id = backend.token_to_id(self._token_text("eos_token") or "")
        if named_eos_id in special_ids.get("other_eos_ids", ()):
            others = {special_ids["eos_id"], *special_ids["other_eos_ids"]} - {named_eos_id}
            special_ids.update(eos_id=named_eos_id, other_eos_ids=sorted(others))
        eos_id = special_ids["eos_id"]
        unk_id = backend.token_to_id(self._token_text("unk_token") or "<unk>")
        if unk_id == eos_id:  # A tokenizer with no unknown token names its end token instead.
            unk_id = None

        common: Settings = {
            "special_ids": {**special_ids, "unk_id": unk_id},
            "tidies_spaces": self.tidies_spaces,
        }
        source = HubTokenizer(
            serialized,
            size=self.source_vocab_size,
            opening=opening,
            closing=probe.ids[text_end:],
            **common,
        )
        target = HubTokenizer(
            serialized,
            size=self.spec.vocab_size,
            opening=opening if self.spec.has_encoder else [],
            closing=[eos_id],
            **common,
        )
        return Tokenizers(source, target)

    def _token_text(self, key: str) -> str | None:
        """Return the text of a special token that tokenizer_config.json names."""
        token = self.config.get(key)
        return str(token["content"]) if isinstance(token, dict) else token

    def convert_byte_level_bpe(self) -> Any:
        """Build a `tokenizers.Tokenizer` from vocab.json and merges.txt, as transformers does."""
        vocabulary_file = self.path / "vocab.json"
        merges_file = self.path / "merges.txt"
        if not merges_file.exists():
            raise ValueError(f"there is no {TOKENIZER_JSON}")
        library = import_extra("tokenizers", "hub", "a tokenizer")
        vocabulary = read_json(vocabulary_file)
        try:
            backend = library.ByteLevelBPETokenizer(
                str(vocabulary_file),
                str(merges_file),
                add_prefix_space=bool(self.config.get("add_prefix_space")),
            )
        except Exception as error:  # The library raises plain Exceptions.
            raise ValueError(str(error)) from error
        backend.add_special_tokens(
            [token for token in _BYTE_LEVEL_SPECIAL_TOKENS if token in vocabulary]
        )
        if self.spec.has_encoder:
            backend.post_processor = library.processors.RobertaProcessing(
                ("</s>", vocabulary["</s>"]), ("<s>", vocabulary["<s>"]), add_prefix_space=False
            )
        return backend

    def add_listed_tokens(self, backend: Any) -> None:
        """Add to `backend` the tokens listed in added_tokens.json and tokenizer_config.json."""
        library = import_extra("tokenizers", "hub", "a tokenizer")
        added_ids = set(backend.get_added_tokens_decoder())
        for token_id, token in self.listed_tokens().items():
            text = token["content"]
            # A token that is already in the vocabulary must be added too, or it would be split.
            if backend.token_to_id(text) not in added_ids:
                options = {key: bool(token.get(key)) for key in TOKEN_OPTIONS}
                backend.add_tokens([library.AddedToken(text, normalized=False, **options)])
            if backend.token_to_id(text) != token_id:
                raise ValueError(f"its added token {text!r} does not get the id {token_id}")


def write_tokenizer_json(folder: Path, tokenizers: Tokenizers, pad_id: int | None) -> Settings:
    """Write tokenizer.json, and return the keys for tokenizer_config.json."""
    source, target = tokenizers
    if isinstance(source, SentencePiece):
        serialized = from_sentence_piece(source)
    else:
        serialized = source.serialized
    write_bytes(folder / TOKENIZER_JSON, serialized)
    id_to_token = open_tokenizer_json(serialized).id_to_token
    return {
        "bos_token": id_to_token(target.opening[0] if target.opening else target.bos_id),
        "eos_token": id_to_token(target.eos_id),
        "unk_token": id_to_token(target.eos_id if target.unk_id is None else target.unk_id),
        "pad_token": id_to_token(target.eos_id if pad_id is None else pad_id),
        # This class uses tokenizer.json without changing it.
        "tokenizer_class": "PreTrainedTokenizerFast",
        # The tokenizers that mindseq trains with treat a typed </s> as ordinary text.
        "split_special_tokens": isinstance(source, (SentencePiece, ChosenHubTokenizer)),
    }
