"""A conversation, in a form that can be used wherever a source text is expected."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

Message = Mapping[str, str]  # It has the keys "role" and "content".


class Conversation(str):
    """The messages that come before an answer.

    As a string, it is the plain text that a model without a chat template reads. The messages are
    an attribute, so no text that a user types can be mistaken for them.
    """

    messages: Sequence[Message]

    @classmethod
    def of(cls, messages: Sequence[Message], plain_text: str | None = None) -> Conversation:
        conversation = cls(_as_plain_text(messages) if plain_text is None else plain_text)
        conversation.messages = messages
        return conversation

    def with_prefix(self, prefix: str) -> Conversation:
        """Return the conversation with `prefix` before its last message and its plain text."""
        return self._with_last_message(lambda text: prefix + text)

    def removeprefix(self, prefix: str) -> Conversation:
        """Undo `with_prefix`, and keep the messages."""
        return self._with_last_message(lambda text: text.removeprefix(prefix))

    def _with_last_message(self, change: Callable[[str], str]) -> Conversation:
        last = [{**turn, "content": change(turn["content"])} for turn in self.messages[-1:]]
        return Conversation.of([*self.messages[:-1], *last], change(str(self)))


def _as_plain_text(messages: Sequence[Message]) -> str:
    """Join the messages with spaces. Their roles are named only if the assistant has spoken."""
    if any(message["role"] == "assistant" for message in messages):
        return " ".join(f"{message['role']}: {message['content']}" for message in messages)
    return " ".join(message["content"] for message in messages if message["content"])
