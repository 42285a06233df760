"""The tokenizer's files in a Hugging Face folder."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from transformer.errors import UserError
from transformer.extras import import_extra
from transformer.files import write_bytes, write_json
from transformer.formats.huggingface.tokenizer_json import from_sentence_piece
from transformer.model.spec import ModelSpec
from transformer.text.pretrained import HubTokenizer, MarianTokenizer, open_tokenizer_json
from transformer.text.sentence_piece import SentencePiece
from transformer.text.tokenizers import SIDES, Tokenizers

_JSON, _SETTINGS = "tokenizer.json", "tokenizer_config.json"
_VOCABULARIES = ("vocab.json", "target_vocab.json")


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
    try:
        ends = model.get("eos_token_id")
        eos_id = ends[0] if isinstance(ends, list) else ends
        starts = ("decoder_start_token_id", "pad_token_id") if spec.has_encoder else ()
        bos_id = next(
            model[key]
            for key in (*starts, "bos_token_id", "eos_token_id")
            if model.get(key) is not None
        )
        if not all(type(one) is int and 0 <= one < spec.vocab_size for one in (bos_id, eos_id)):
            raise ValueError(f"the start and end ids {bos_id} and {eos_id} are not in its table")
        special = {"pad_id": model.get("pad_token_id"), "bos_id": bos_id, "eos_id": eos_id}
        shared = {"tidies_spaces": settings.get("clean_up_tokenization_spaces") is True}
        sizes = (spec.source_vocab_size or spec.vocab_size, spec.vocab_size)
        if (folder / "source.spm").exists():
            sides = _marian_sides(folder, bool(settings.get("separate_vocabs")), special)
        else:
            sides = _json_sides(_tokenizer_json(folder, spec), settings, spec, special)
        return Tokenizers(
            *(kind(**own, **shared, size=size) for (kind, own), size in zip(sides, sizes))
        )
    except UserError:
        raise
    except (OSError, ValueError, KeyError, StopIteration) as error:
        raise UserError(
            f"the tokenizer of {origin} cannot be used ({error or 'no eos_token_id'}). Save it "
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
        settings["split_special_tokens"] = isinstance(source, SentencePiece)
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


def _tokenizer_json(folder: Path, spec: ModelSpec) -> bytes:
    """The file, or else what transformers would make of the older files."""
    if (folder / _JSON).exists():
        return (folder / _JSON).read_bytes()
    if (folder / "spiece.model").exists() and spec.positions == "relative":
        own = SentencePiece((folder / "spiece.model").read_bytes())
        backend = open_tokenizer_json(from_sentence_piece(own, adds_start=False))
        backend.add_special_tokens([f"<extra_id_{at}>" for at in reversed(range(100))])
        return str(backend.to_str()).encode()
    if not (folder / "merges.txt").exists():
        raise ValueError(f"there is no {_JSON}")
    library = import_extra("tokenizers", "hub", "a Hugging Face tokenizer")
    vocabulary = read_json(folder / _VOCABULARIES[0])
    try:
        backend = library.ByteLevelBPETokenizer(
            str(folder / _VOCABULARIES[0]), str(folder / "merges.txt")
        )
    except Exception as error:  # the library raises no class of its own
        raise ValueError(str(error)) from error
    marks = ("<s>", "</s>", "<pad>", "<unk>", "<mask>", "<|endoftext|>")
    backend.add_special_tokens([mark for mark in marks if mark in vocabulary])
    if spec.has_encoder:
        ends = [(mark, vocabulary[mark]) for mark in ("</s>", "<s>")]
        backend.post_processor = library.processors.RobertaProcessing(*ends, add_prefix_space=False)
    return str(backend.to_str()).encode()
