"""Turn sources, conversations and answers into the token ids that a model reads and learns."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence

from transformer.config.instructions import fill_instruction
from transformer.text.chat.chat_format import ChatFormat
from transformer.text.chat.conversation import Conversation, Message
from transformer.text.chat.special_tokens import SPAN_MARK, SpecialTokenGuard
from transformer.text.chat.template import render_template
from transformer.text.language_codes import english_name
from transformer.text.tokenizers.huggingface import HubTokenizer
from transformer.text.tokenizers.pair import SIDES, Tokenizers
from transformer.utils.errors import UserError

_ANSWER_END = "\ud802"  # Valid Unicode has no lone surrogates, so no input contains this mark.

_guard_of = functools.lru_cache(maxsize=4)(SpecialTokenGuard)


class PromptEncoder:
    """Encodes the two sides of a pair. Without a template or an instruction, it only tokenizes.

    `languages` are the source and the target language, which the instruction may name.
    """

    def __init__(
        self,
        tokenizers: Tokenizers,
        chat: ChatFormat,
        languages: tuple[str | None, str | None] = (None, None),
    ) -> None:
        self._source, self._target = tokenizers
        self._chat = chat
        self._language_names = {}
        for side, language in zip(SIDES, languages):
            if not chat.names_language(side):
                continue
            if not language:
                raise UserError(
                    f"the instruction names the {side} language, but none is given. Give "
                    f"--{side}-language, or data.{side}_language in a config."
                )
            self._language_names[f"{side}_language"] = english_name(language)
        if chat.uses_template:
            if not isinstance(self._source, HubTokenizer):
                raise UserError("a chat template needs a model with a tokenizer.json.")
            self._guard = _guard_of(self._source)

    def sources(
        self, texts: Sequence[str], threads: int = 1, marks_answers: bool = False
    ) -> list[list[int]]:
        """Return the prompt of each text or `Conversation`. See `messages` for `marks_answers`."""
        if not self._chat.uses_template:
            if self._chat.instruction:
                texts = list(map(self._with_instruction, texts))
            return self._source.sentences(texts, threads)
        return [self.messages(self._as_messages(text), marks_answers) for text in texts]

    def targets(self, texts: Sequence[str], threads: int = 1) -> list[list[int]]:
        """Return the ids of each answer, with its end token."""
        if not self._chat.uses_template:
            return self._target.sentences(texts, threads)
        end_id = self._chat.end_of_turn_id
        closing = self._target.closing if end_id is None else [end_id]
        return [[*self.answer_text(text), *closing] for text in texts]

    def answer_text(self, text: str) -> list[int]:
        """Return the ids of an answer or of its start, without any special ids around them."""
        if not self._chat.uses_template:
            return self._target.encode(text)
        return self._guard.encode(self._guard.escape(text))[0]

    def messages(self, messages: Sequence[Message], marks_answers: bool = False) -> list[int]:
        """Return the ids of the messages in the chat template, up to the start of the answer.

        With `marks_answers`, each id in one of the assistant's turns is given as `~id`, which is
        negative. The token that ends such a turn is a part of it.
        """
        if self._chat.system_prompt and not (messages and messages[0]["role"] == "system"):
            messages = [{"role": "system", "content": self._chat.system_prompt}, *messages]
        escape = self._guard.escape
        escaped = [{key: escape(text) for key, text in message.items()} for message in messages]
        has_answers = marks_answers and any(map(_is_answer, escaped))
        text = self._render_with_spans(escaped) if has_answers else self._render(escaped)
        ids, answers = self._guard.encode(text)
        for answer in answers:  # Nothing comes before the first token that could predict it.
            for index in range(max(answer.start, 1), self._end_of_turn(ids, answer.stop)):
                ids[index] = ~ids[index]
        return ids or [self._source.bos_id]

    def frame(self, tag: str | None, source: str = "") -> tuple[list[int], list[int]]:
        """Return the ids that come before the text of every source, and those after it.

        If `source` is a `Conversation`, they include its own system message, and no instruction.
        """
        if not self._chat.is_active:
            # The tokenizer attaches a space to the next word, so a trailing space is not counted.
            prefix_and_tag = self._source.encode((self._source.prefix + (tag or "")).rstrip(" "))
            return [*self._source.opening, *prefix_and_tag], list(self._source.closing)
        texts = [f"{tag} {word}" if tag else word for word in ("a", "the")]
        if isinstance(source, Conversation):
            system = [message for message in source.messages[:1] if message["role"] == "system"]
            texts = [
                Conversation.of([*system, {"role": "user", "content": text}], text)
                for text in texts
            ]
        first, second = self.sources(texts)
        tail_start = len(first) - _common_length(first[::-1], second[::-1])
        return first[: _common_length(first, second)], first[tail_start:]

    def _with_instruction(self, text: str) -> str:
        if isinstance(text, Conversation) or not self._chat.instruction:
            return text
        return fill_instruction(self._chat.instruction, {**self._language_names, "source": text})

    def _as_messages(self, text: str) -> Sequence[Message]:
        if isinstance(text, Conversation):
            return text.with_prefix(self._source.prefix).messages
        return [{"role": "user", "content": self._source.prefix + self._with_instruction(text)}]

    def _render(self, messages: Sequence[Message]) -> str:
        # A translator's output must be only the translation. Qwen3's template has this switch.
        thinking = {"enable_thinking": False} if self._chat.instruction else {}
        return render_template(
            self._chat.template or "",
            messages,
            **{**self._chat.special_tokens, **thinking, "add_generation_prompt": True},
        )

    def _render_with_spans(self, messages: Sequence[Message]) -> str:
        """Render the messages, with a `SPAN_MARK` before and after each answer.

        A template may trim an answer or remove its start, such as the model's reasoning. So only
        the end is marked before rendering, and the start is found by comparing backwards.
        """
        answers = [message["content"].rstrip() for message in messages if _is_answer(message)]
        marked = [
            {**message, "content": _mark_end(message["content"])}
            if _is_answer(message)
            else message
            for message in messages
        ]
        *parts, rest = self._render(marked).split(_ANSWER_END)
        if len(parts) != len(answers) or "".join([*parts, rest]) != self._render(messages):
            raise UserError(
                "the model's chat template rewrites the assistant's earlier turns, so training "
                "cannot find them. Give each record only one turn of the assistant."
            )
        pieces = []
        for part, answer in zip(parts, answers):
            start = len(part) - _common_length(part[::-1], answer[::-1])
            pieces += [part[:start], part[start:]]
        return SPAN_MARK.join([*pieces, rest])

    def _end_of_turn(self, ids: list[int], answer_end: int) -> int:
        """Return the index after the special token that follows an answer, if there is one."""
        for index in range(answer_end, len(ids)):
            if ids[index] in self._guard.special_ids:
                return index + 1
            if self._source.decode([ids[index]]).strip():
                break
        return answer_end


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and bool(message["content"].strip())


def _mark_end(answer: str) -> str:
    end = len(answer.rstrip())
    return answer[:end] + _ANSWER_END + answer[end:]


def _common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the number of equal items at the start of two sequences."""
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))
