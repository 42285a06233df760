"""In-context tasks, as LLM Foundry poses and judges them. No MindSpore.

A model with an encoder gets the prompt as its source, and the continuation as its target.
"""

from __future__ import annotations

import logging
import random
import re
import string
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any, ClassVar

import numpy as np

from transformer.config.sections.data import Corpus, DataConfig
from transformer.data.find_files import find_shards
from transformer.decoding.search.batching import search
from transformer.decoding.search.logits_processors import SearchOptions
from transformer.evaluation import task_files
from transformer.evaluation.tags import tag_of
from transformer.evaluation.task import Outcome
from transformer.model.saved_model import ModelCard
from transformer.translation.translator import Translator
from transformer.utils.errors import NotANumberError, UserError

logger = logging.getLogger(__name__)

_PUNCTUATION = re.compile(f"[{re.escape(string.punctuation)}‘’´]")
_ROOM_TO_THINK = 10  # tokens beyond the longest chain of thought

Pair = tuple[list[int], list[int]]  # a prompt and its continuation


class _Prompter:
    """A model, asked in ids."""

    def __init__(self, translator: Translator, label: str, batch_size: int) -> None:
        self._engine, self._spec = translator.engine, translator.card.spec
        self._source, self.target = translator.card.tokenizers
        self._tags = translator.card.tags
        self._label, self._batch_size, self.cut = label, batch_size, 0
        # Such a tokenizer takes a word's space as part of the word, and adds none by itself.
        self._adds_space = not self._spec.has_encoder and len(self.target.encode(" a")) == 1

    def continuation(self, text: str) -> list[int]:
        return [*self.target.opening, *self.target.encode(" " * self._adds_space + text)]

    def prompt(self, text: str, continuation: int) -> list[int]:
        """A prompt that is too long loses the start of its text, where the solved examples are.

        The start token, the model's prefix and a tag stay before what is left.
        """
        limit, overhead = self._spec.max_positions, self._source.overhead(tag_of(text, self._tags))
        room = limit if self._spec.has_encoder else limit + 1 - continuation
        if continuation > limit or room <= overhead:
            raise UserError(
                f"evaluation.tasks.{self._label}: an answer has {continuation} tokens, and the "
                f"model takes at most {limit}."
            )
        ids = self._source.sentences([text])[0]
        self.cut += len(ids) > room
        kept = overhead - len(self._source.closing)
        return ids if len(ids) <= room else ids[:kept] + ids[kept - room :]

    def pair(self, prompt: str, continuation: str) -> Pair:
        ids = self.continuation(continuation) or [self.target.eos_id]
        return self.prompt(prompt, len(ids)), ids

    def log_likelihoods(self, pairs: Sequence[Pair]) -> list[float]:
        batches = (
            pairs[at : at + self._batch_size] for at in range(0, len(pairs), self._batch_size)
        )
        found = [one for batch in batches for one in self._engine.score(*map(list, zip(*batch)))]
        if np.isnan(found).any():
            raise FloatingPointError("the model's output is not a number")
        return found

    def greedy(self, prompts: Sequence[list[int]], length: int) -> list[list[int]]:
        """With none of the model's own decoding options."""
        window = None if self._spec.has_encoder else self._spec.max_positions
        ends = (self.target.bos_id, self.target.eos_id)
        options = SearchOptions(
            1, length, 0.0, self._batch_size, *ends, early_stopping=True, prompt_window=window
        )
        return [best.ids for (best,) in search(self._engine, prompts, options)]


class _InContext:
    record: ClassVar[type[task_files.Record]]

    def __init__(self, label: str, options: Any, card: ModelCard, data: DataConfig) -> None:
        self._label, self.options = label, options
        shards = find_shards(Corpus(jsonl=options.jsonl), data.root, f"evaluation.tasks.{label}.")
        self.files = [file for (file,) in shards]
        self._records = task_files.read_records(self.files, self.record, options.has_categories)
        self._categories: dict[str, list[int]] = defaultdict(list)
        for at, record in enumerate(self._records):
            self._categories[record.category if options.has_categories else ""].append(at)
        if (fewest := min(map(len, self._categories.values()))) <= max(options.shots):
            logger.warning(
                "%s has only %d other examples to show before some question.", label, fewest - 1
            )

    def solved(self, record: Any) -> tuple[str, str]:
        """Its question and its right answer."""
        raise NotImplementedError

    def judge(self, model: _Prompter, preambles: list[str]) -> list[dict[str, Any]]:
        """For each record, whether the model is `correct`, and how that came."""
        raise NotImplementedError

    def chance(self, record: Any) -> float:
        return 0.0

    def run(self, shots: int, model: Translator, baseline: Translator | None) -> Outcome:
        examples = self._ask(model, shots)
        scores = self._scores(examples)
        if baseline:
            scores["baseline"] = self._scores(self._ask(baseline, shots))
        chance = fmean(self._by_category(list(map(self.chance, self._records))).values())
        merits = [one["accuracy"] for one in (scores, scores.get("baseline")) if one]
        return Outcome(scores, merits, chance, examples)

    def posed(self, preamble: str, question: str) -> str:
        options = self.options
        before = preamble + options.example_delimiter if preamble else ""
        return f"{before}{options.question_prelimiter}{question}{options.continuation_delimiter}"

    def _ask(self, model: Translator, shots: int) -> list[dict[str, Any]]:
        prompter = _Prompter(model, self._label, self.options.batch_size)
        try:
            examples = self.judge(prompter, self._preambles(shots))
        except FloatingPointError as error:
            raise NotANumberError(
                f"{error}. If it runs in fp16, try another --precision."
            ) from error
        if prompter.cut:
            logger.warning(
                "%s: %d prompts are too long, and lose their start.", self._label, prompter.cut
            )
        return examples

    def _preambles(self, shots: int) -> list[str]:
        dice, preambles = random.Random(self.options.fewshot_random_seed), [""] * len(self._records)
        for members in self._categories.values():
            for place, at in enumerate(members):
                text = self.options.prompt_string
                for other in dice.sample(range(len(members) - 1), min(shots, len(members) - 1)):
                    question, answer = self.solved(self._records[members[other + (other >= place)]])
                    text = self.posed(text, question) + answer
                preambles[at] = text
        return preambles

    def _by_category(self, values: Sequence[float]) -> dict[str, float]:
        return {
            name: fmean(values[at] for at in members) for name, members in self._categories.items()
        }

    def _scores(self, examples: list[dict[str, Any]]) -> dict[str, Any]:
        accuracies = self._by_category([one["correct"] for one in examples])
        scores = {"accuracy": fmean(accuracies.values()), "examples": len(examples)}
        return {**scores, "categories": accuracies} if self.options.has_categories else scores


class LanguageModelling(_InContext):
    record = task_files.Continuation

    def solved(self, record: Any) -> tuple[str, str]:
        return record.context, record.continuation

    def judge(self, model: _Prompter, preambles: list[str]) -> list[dict[str, Any]]:
        texts = [
            self.posed(before, one.context).rstrip()
            for before, one in zip(preambles, self._records)
        ]
        pairs = [model.pair(text, one.continuation) for text, one in zip(texts, self._records)]
        outputs = model.greedy([prompt for prompt, _ in pairs], max(len(ids) for _, ids in pairs))
        return [
            {"prompt": text, "log_likelihood": log_prob, "correct": output[: len(ids)] == ids}
            for text, (_, ids), log_prob, output in zip(
                texts, pairs, model.log_likelihoods(pairs), outputs
            )
        ]


class MultipleChoice(_InContext):
    record: ClassVar[type[task_files.Record]] = task_files.MultipleChoiceQuestion

    def alternatives(self, record: Any) -> list[tuple[str, str]]:
        return [(record.query, choice) for choice in record.choices]

    def solved(self, record: Any) -> tuple[str, str]:
        return self.alternatives(record)[int(record.gold)]

    def chance(self, record: Any) -> float:
        return 1 / len(self.alternatives(record))

    def judge(self, model: _Prompter, preambles: list[str]) -> list[dict[str, Any]]:
        posed = [
            [
                (self.posed(before, question).rstrip(), answer)
                for question, answer in self.alternatives(one)
            ]
            for before, one in zip(preambles, self._records)
        ]
        pairs = [[model.pair(*texts) for texts in own] for own in posed]
        found = iter(model.log_likelihoods([pair for own in pairs for pair in own]))
        examples = []
        for record, texts, own in zip(self._records, posed, pairs):
            log_probs = [next(found) for _ in own]
            choice = int(np.argmax([one / len(ids) for one, (_, ids) in zip(log_probs, own)]))
            details = {"prompt": texts[choice][0], "log_likelihoods": log_probs, "choice": choice}
            examples.append({**details, "correct": choice == record.gold})
        return examples


class Schema(MultipleChoice):
    record = task_files.SchemaQuestion

    def alternatives(self, record: Any) -> list[tuple[str, str]]:
        return [(context, record.continuation) for context in record.context_options]


class QuestionAnswering(_InContext):
    record = task_files.OpenQuestion

    def solved(self, record: Any) -> tuple[str, str]:
        return record.context, self._after_thought(record, record.answer)

    def judge(self, model: _Prompter, preambles: list[str]) -> list[dict[str, Any]]:
        options, records = self.options, self._records
        written = (
            self._after_thought(one, answer)
            for one in records
            for answer in (one.answer, *one.aliases)
        )
        longest = max(len(model.continuation(text)) for text in written)
        length = options.max_length or longest + _ROOM_TO_THINK * bool(options.cot_delimiter)
        texts = [
            self.posed(before, one.context).rstrip() for before, one in zip(preambles, records)
        ]
        outputs = model.greedy([model.prompt(text, length) for text in texts], length)
        return [
            {"prompt": text, "output": output, "correct": self._is_right(output, record)}
            for text, output, record in zip(texts, map(model.target.decode, outputs), records)
        ]

    def _after_thought(self, record: Any, answer: str) -> str:
        thought = record.chain_of_thought
        return f"{thought}{self.options.cot_delimiter}{answer}" if thought else answer

    def _is_right(self, output: str, record: Any) -> bool:
        options = self.options
        for stop in filter(None, options.early_stopping_criteria or ()):
            output = output.partition(stop)[0]
        output = output.rpartition(options.cot_delimiter)[2] if options.cot_delimiter else output
        for answer in filter(None, (record.answer, *record.aliases)):
            # An answer such as "A" is nothing once it is normalised, and all starts with nothing.
            tidy = _normalised if options.do_normalization and _normalised(answer) else str.strip
            if tidy(output).startswith(tidy(answer)):
                return True
        return False


def _normalised(text: str) -> str:
    words = _PUNCTUATION.sub(" ", text.lower()).split()
    return " ".join(word for word in words if word not in ("a", "an", "the"))
