"""Read and write the chat template and the instruction of a Hugging Face folder."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from transformer.convert.huggingface.json_files import Settings, read_json
from transformer.convert.huggingface.tokenizer_files import TOKENIZER_CONFIG
from transformer.text.chat.chat_format import ChatFormat
from transformer.text.tokenizers.base import Tokenizer
from transformer.text.tokenizers.huggingface import HubTokenizer
from transformer.utils.errors import UserError

logger = logging.getLogger(__name__)

_TEMPLATE_FILE = "chat_template.jinja"
_USER_FIELDS = {"uses_template", "instruction", "system_prompt"}


def read_chat_format(
    folders: Sequence[Path], mindseq_settings: Settings, tokenizer: Tokenizer, origin: str
) -> ChatFormat:
    """Return the format with the template of the first of `folders` that has one."""
    try:
        fields: Settings = {}
        for folder in folders:
            if not fields and isinstance(tokenizer, HubTokenizer):
                fields = _read_template_fields(folder, tokenizer)
        chat = ChatFormat(**{**fields, **mindseq_settings.get("chat", {})})
    except (OSError, UnicodeError, KeyError, TypeError, ValidationError) as error:
        reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
        raise UserError(f"{origin}: its chat template cannot be read ({reason}).") from None
    return chat if chat.template else chat.model_copy(update={"uses_template": False})


def _read_template_fields(folder: Path, tokenizer: HubTokenizer) -> Settings:
    """Return the fields of `ChatFormat` for the folder's template, or none if it has none."""
    settings = {
        **read_json(folder / "special_tokens_map.json", required=False),
        **read_json(folder / TOKENIZER_CONFIG, required=False),
    }
    template = settings.get("chat_template")
    if (folder / _TEMPLATE_FILE).is_file():
        template = (folder / _TEMPLATE_FILE).read_text("utf-8")
    elif isinstance(template, list):  # The others of several templates are for tools or documents.
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    if not template:
        return {}
    special_tokens = {
        key: token["content"] if isinstance(token, dict) else token
        for key, token in settings.items()
        if key.endswith("_token") and isinstance(token, (str, dict))
    }
    return {
        "template": template,
        "special_tokens": special_tokens,
        "end_of_turn_id": _end_of_turn_id(template, special_tokens, tokenizer),
        "uses_template": True,
    }


def _end_of_turn_id(template: str, special_tokens: Settings, tokenizer: HubTokenizer) -> int | None:
    """Return the end token that the template writes, if that is not the model's first one."""
    eos_token = special_tokens.get("eos_token", "") if "eos_token" in template else ""
    tokens = {token: tokenizer.backend.id_to_token(token) for token in tokenizer.eos_ids}
    written = [token for token, text in tokens.items() if text and text in template + eos_token]
    # A template may write several. Llama 3 has one for calls of tools, and its eos_token for turns.
    written.sort(key=lambda token: tokens[token] != special_tokens.get("eos_token"))
    return written[0] if written and written[0] != tokenizer.eos_id else None


def tokenizer_config_keys(chat: ChatFormat) -> Settings:
    """Return the template and its variables, for tokenizer_config.json."""
    return {**chat.special_tokens, "chat_template": chat.template} if chat.template else {}


def mindseq_config_keys(chat: ChatFormat) -> Settings:
    """Return the settings that only mindseq reads, for its section of config.json."""
    return {"chat": chat.model_dump(include=_USER_FIELDS)} if chat.describe() else {}


def warn_about_unused_settings(chat: ChatFormat) -> None:
    for name, text in (("instruction", chat.instruction), ("system prompt", chat.system_prompt)):
        if text:
            logger.warning(
                "transformers does not add the model's %s. When you use this export in "
                "transformers, add it yourself: %r.",
                name,
                text,
            )
