"""The tokenizer's files in a Hugging Face folder."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from transformer.convert.huggingface.tokenizer_json import from_sentence_piece
from transformer.model.spec import ModelSpec
from transformer.text.tokenizers.huggingface import (
    ChosenHubTokenizer,
    HubTokenizer,
    MarianTokenizer,
    open_tokenizer_json,
)
from transformer.text.tokenizers.pair import SIDES, Tokenizers
from transformer.text.tokenizers.sentence_piece import SentencePiece
from transformer.utils.errors import UserError
from transformer.utils.extras import import_extra
from transformer.utils.files import write_bytes, write_json

_JSON, _SETTINGS = "tokenizer.json", "tokenizer_config.json"
_VOCABULARIES = ("vocab.json", "target_vocab.json")
TOKENIZER_FILES = (_JSON, *_VOCABULARIES, "source.spm", "target.spm")  # those that we may write


def read_json(path: Path, required: bool = True) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it holds no JSON object")
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is missing or damaged ({error}). Fetch it again.") from error
    return content


def read_tokenizers(
    folder: Path, spec: ModelSpec, model: dict[str, Any], origin: str
) -> Tokenizers:
    """`model` holds the settings of the model and of its generation."""
    settings = read_json(folder / _SETTINGS, required=False)
    ends = model.get("eos_token_id")
    eos_id = ends[0] if isinstance(ends, list) and ends else ends
    starts = ("decoder_start_token_id", "pad_token_id") if spec.has_encoder else ("bos_token_id",)
    bos_id = next((model[key] for key in starts if model.get(key) is not None), eos_id)
    for key, token in (("eos_token_id", eos_id), (starts[0], bos_id)):
        if type(token) is not int or not 0 <= token < spec.vocab_size:
            raise UserError(
                f"{origin}: {key} should be an id below {spec.vocab_size}, not {token}."
            )
    special = {"pad_id": model.get("pad_token_id"), "bos_id": bos_id, "eos_id": eos_id}
    try:
        shared = {"tidies_spaces": settings.get("clean_up_tokenization_spaces") is True}
        sizes = (spec.source_vocab_size or spec.vocab_size, spec.vocab_size)
        if (folder / "source.spm").exists():
            sides = _marian_sides(folder, bool(settings.get("separate_vocabs")), special)
        else:
            sides = _json_sides(_tokenizer_json(folder, spec, settings), settings, spec, special)
        return Tokenizers(
            *(kind(**own, **shared, size=size) for (kind, own), size in zip(sides, sizes))
        )
    except UserError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"the tokenizer of {origin} cannot be used ({error}). Save it "
            "into that folder with transformers: AutoTokenizer.from_pretrained(NAME)"
            ".save_pretrained(FOLDER)."
        ) from error


def write_tokenizers(folder: Path, tokenizers: Tokenizers, limit: int, pad_id: int | None) -> None:
    source, target = tokenizers
    settings: dict[str, Any] = {
        "model_max_length": limit,
        "clean_up_tokenization_spaces": getattr(target, "tidies_spaces", False),
        "model_input_names": ["input_ids", "attention_mask"],
    }
    if isinstance(source, MarianTokenizer) and isinstance(target, MarianTokenizer):
        is_separate = source.vocabulary != target.vocabulary
        for side, name, tokenizer in zip(SIDES, _VOCABULARIES, (source, target)):
            write_bytes(folder / f"{side}.spm", tokenizer.sentence_piece)
            if tokenizer is source or is_separate:
                write_json(folder / name, tokenizer.vocabulary)
        settings.update(tokenizer_class="MarianTokenizer", separate_vocabs=is_separate)
    else:
        serialized = (
            from_sentence_piece(source) if isinstance(source, SentencePiece) else source.serialized
        )
        write_bytes(folder / _JSON, serialized)
        spell = open_tokenizer_json(serialized).id_to_token
        ids = {
            "bos": [*target.opening, target.bos_id][0],
            "eos": target.eos_id,
            "unk": target.eos_id if target.unk_id is None else target.unk_id,
            "pad": target.eos_id if pad_id is None else pad_id,
        }
        settings.update({f"{name}_token": spell(token) for name, token in ids.items()})
        # This class takes the file as it is. Ours keep a typed </s> as text.
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        settings["split_special_tokens"] = isinstance(source, (SentencePiece, ChosenHubTokenizer))
    write_json(folder / _SETTINGS, settings)


def _marian_sides(folder: Path, is_separate: bool, special: dict[str, Any]) -> list[Any]:
    sides = []
    for side, name in zip(SIDES, _VOCABULARIES if is_separate else _VOCABULARIES[:1] * 2):
        vocabulary = read_json(folder / name)
        options = {
            "serialized": MarianTokenizer.serialize(
                (folder / f"{side}.spm").read_bytes(), vocabulary
            ),
            "special_ids": {**special, "unk_id": vocabulary["<unk>"]},
            "opening": [],
            "closing": [special["eos_id"]],
        }
        sides.append((MarianTokenizer, options))
    return sides


def _json_sides(
    serialized: bytes, settings: dict[str, Any], spec: ModelSpec, special: dict[str, Any]
) -> list[Any]:
    backend = open_tokenizer_json(serialized)
    probe = backend.encode("a")  # shows what the file puts around a text
    start = probe.special_tokens_mask.index(0) if 0 in probe.special_tokens_mask else 0
    end = start + probe.special_tokens_mask.count(0)
    unknown = settings.get("unk_token") or "<unk>"
    unknown = unknown["content"] if isinstance(unknown, dict) else unknown
    unk_id = backend.token_to_id(unknown)  # GPT-2 has none, and names its end token for it
    options = {
        "serialized": serialized,
        "special_ids": {**special, "unk_id": None if unk_id == special["eos_id"] else unk_id},
    }
    source = {**options, "opening": probe.ids[:start], "closing": probe.ids[end:]}
    target = {
        **options,
        "opening": probe.ids[:start] * spec.has_encoder,
        "closing": [special["eos_id"]],
    }
    return [(HubTokenizer, source), (HubTokenizer, target)]


def _tokenizer_json(folder: Path, spec: ModelSpec, settings: dict[str, Any]) -> bytes:
    """The file, or else what transformers would make of the older files."""
    is_t5 = spec.positions == "relative"
    if (folder / _JSON).exists():
        content = read_json(folder / _JSON)
        splitter = content.get("pre_tokenizer") or {}
        if not (is_t5 and splitter.get("type") == "Metaspace"):
            return (folder / _JSON).read_bytes()
        # As transformers does for every T5. Flan's file alone would keep a space at the end.
        steps = [{"type": "WhitespaceSplit"}, splitter]
        content["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
        return json.dumps(content, ensure_ascii=False).encode()
    if is_t5 and (folder / "spiece.model").exists():
        own = SentencePiece((folder / "spiece.model").read_bytes())
        backend = open_tokenizer_json(from_sentence_piece(own, adds_start=False))
        sentinels = reversed(range(settings.get("extra_ids", 100)))
        backend.add_special_tokens([f"<extra_id_{at}>" for at in sentinels])
    else:
        backend = _byte_pairs(folder, spec, bool(settings.get("add_prefix_space")))
    _add_tokens(backend, folder, settings)
    return str(backend.to_str()).encode()


def _byte_pairs(folder: Path, spec: ModelSpec, adds_space: bool) -> Any:
    files = (folder / _VOCABULARIES[0], folder / "merges.txt")
    if not files[1].exists():
        raise ValueError(f"there is no {_JSON}")
    library, vocabulary = import_extra("tokenizers", "hub", "a tokenizer"), read_json(files[0])
    try:
        backend = library.ByteLevelBPETokenizer(*map(str, files), add_prefix_space=adds_space)
    except Exception as error:  # the library raises no class of its own
        raise ValueError(str(error)) from error
    marks = ("<s>", "</s>", "<pad>", "<unk>", "<mask>", "<|endoftext|>")
    backend.add_special_tokens([mark for mark in marks if mark in vocabulary])
    if spec.has_encoder:
        ends = [(mark, vocabulary[mark]) for mark in ("</s>", "<s>")]
        backend.post_processor = library.processors.RobertaProcessing(*ends, add_prefix_space=False)
    return backend


def _add_tokens(backend: Any, folder: Path, settings: dict[str, Any]) -> None:
    library = import_extra("tokenizers", "hub", "a tokenizer")
    listed = read_json(folder / "added_tokens.json", required=False)
    added = {at: {"content": text} for text, at in listed.items()}
    added.update({int(at): one for at, one in settings.get("added_tokens_decoder", {}).items()})
    for at, token in sorted(added.items()):
        if backend.token_to_id(token["content"]) is None:
            options = {key: bool(token.get(key)) for key in ("special", "lstrip", "rstrip")}
            backend.add_tokens([library.AddedToken(token["content"], normalized=False, **options)])
        if backend.token_to_id(token["content"]) != at:
            raise ValueError(f"its added token {token['content']!r} does not get the id {at}")
