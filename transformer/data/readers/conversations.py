"""Read instruction records and chat records. Each gives a conversation and its last answer."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import Any

from transformer.data.readers.context import ReaderContext
from transformer.text.chat.conversation import Conversation, Message
from transformer.utils.errors import UserError

LIST_FIELDS = ("messages", "conversations", "conversation")
_INPUT_FIELDS = ("input", "context")
_OUTPUT_FIELDS = ("output", "response")
_TOOL_FIELDS = ("tools", "tool_calls", "function_call")
CONVERSATION_FIELDS = (
    *(*LIST_FIELDS, *_INPUT_FIELDS, *_OUTPUT_FIELDS, *_TOOL_FIELDS),
    *("instruction", "system", "history"),
)
_MESSAGE_KEYS = {"role", "from", "content", "value"}
_ROLES = {
    **{role: role for role in ("system", "user", "assistant")},
    **{"developer": "system", "human": "user", "gpt": "assistant"},
}


def holds_conversations(names: Collection[str], context: ReaderContext) -> bool:
    """Return whether records with the fields `names` are chat records or instruction records."""
    has_instruction = "instruction" in names and any(name in names for name in _OUTPUT_FIELDS)
    has_messages = any(name in names for name in LIST_FIELDS)
    return not context.corpus.columns and (has_instruction or has_messages)


def read_conversation(
    record: dict[str, Any], path: Path, place: str, context: ReaderContext
) -> tuple[str, str]:
    """Return the conversation and its last answer, which is empty if the user spoke last.

    `place` names the record in messages, as in "line 3".
    """
    context.conversation_files.add(path)
    try:
        _refuse_tools(record)
        plain_text = None
        messages = [_message("system", record["system"])] if record.get("system") else []
        if (turns := _first(record, LIST_FIELDS)) is not None:
            messages += [_read_message(turn, path, context) for turn in _as_list(turns, "messages")]
        else:
            messages += _read_history(record.get("history") or [])
            request = [_text(record.get("instruction")), _text(_first(record, _INPUT_FIELDS))]
            request = list(filter(None, request))
            # In plain text, the parts stand on one line, as the input of `translate` does.
            plain_text = str(Conversation.of([*messages, _message("user", " ".join(request))]))
            messages.append(_message("user", "\n".join(request)))
            messages.append(_message("assistant", _first(record, _OUTPUT_FIELDS)))
    except ValueError as error:
        raise UserError(f"{path}, {place}: {error}. Correct or remove that record.") from None
    answer = messages.pop()["content"] if messages and messages[-1]["role"] == "assistant" else ""
    return Conversation.of(messages, plain_text), answer


def _first(record: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((record[name] for name in names if record.get(name) is not None), None)


def _refuse_tools(record: dict[str, Any]) -> None:
    for name in _TOOL_FIELDS:
        if record.get(name) not in (None, "", "[]", []):
            raise ValueError(f"it has {name}, but mindseq cannot train on the use of tools")


def _as_list(value: Any, name: str) -> list[Any]:
    if not isinstance(value, list):
        raise ValueError(f"the {name} should be a list, not {type(value).__name__}")
    return value


def _read_history(history: Any) -> list[Message]:
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in _as_list(history, "history")):
        raise ValueError("each item of the history should be a list of a request and an answer")
    return [_message(*turn) for pair in history for turn in zip(("user", "assistant"), pair)]


def _read_message(turn: Any, path: Path, context: ReaderContext) -> Message:
    if not isinstance(turn, dict):
        raise ValueError("each message should be an object with a role and a content")
    _refuse_tools(turn)
    role = str(_first(turn, ("role", "from")))
    if role not in _ROLES:
        raise ValueError(f"a message has the role {role[:40]!r}, not system, user or assistant")
    for key in sorted(turn.keys() - _MESSAGE_KEYS):
        if turn[key] is not None:
            context.warn(f"{path}: the field {key[:40]!r} of its messages is not used.")
    return _message(_ROLES[role], _first(turn, ("content", "value")))


def _message(role: str, content: Any) -> Message:
    return {"role": role, "content": _text(content)}


def _text(content: Any) -> str:
    """Return the text of a message. OpenAI's format may divide it into parts."""
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            raise ValueError("a message has a part that is not text, such as an image")
        return "".join(_text(part.get("text")) for part in content)
    if not isinstance(content, (str, type(None))):
        raise ValueError(f"a message should be text, not {type(content).__name__}")
    return content or ""
