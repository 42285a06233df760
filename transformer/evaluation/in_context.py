"""In-context learning tasks, with the prompts and the scoring rules of LLM Foundry.

A model with an encoder gets the prompt as its source, and the continuation as its target. This
module does not import MindSpore.
"""

from __future__ import annotations

import copy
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
from transformer.config.sections.evaluation import InContextConfig
from transformer.data.find_files import find_shards
from transformer.decoding.options import SearchOptions
from transformer.decoding.search.batching import search
from transformer.evaluation import task_files
from transformer.evaluation.tags import tag_of
from transformer.evaluation.task import TaskResult
from transformer.model.saved_model import ModelCard
from transformer.text.chat.chat_format import ChatOptions
from transformer.text.chat.prompts import PromptEncoder
from transformer.translation.translator import Translator
from transformer.utils.errors import NotANumberError, UserError

logger = logging.getLogger(__name__)

_PUNCTUATION = re.compile(f"[{re.escape(string.punctuation)}‘’´]")
# With a chain of thought, the model may write this many tokens more than the longest answer has.
_EXTRA_REASONING_TOKENS = 10

EncodedPair = tuple[list[int], list[int]]  # These are the ids of a prompt and of its continuation.


def _prompt_encoder(card: ModelCard, label: str, options: InContextConfig) -> PromptEncoder:
    """Return an encoder that adds no instruction, and the template only if the task asks for it."""
    if card.languages:
        card.check_languages_are_set()
    if options.chat and not card.chat.template:
        raise UserError(
            f"evaluation.tasks.{label}.chat is true, but the model has no chat template. "
            "Remove that key."
        )
    chat = card.chat.with_options(ChatOptions(chat=options.chat, instruction=""))
    return PromptEncoder(card.tokenizers, chat)


class Prompter:
    """Encodes prompts for a model, and scores or generates their continuations."""

    def __init__(self, translator: Translator, label: str, options: InContextConfig) -> None:
        self._translator = translator
        self._spec = translator.card.spec
        self.target = translator.card.tokenizers.target
        self._encoder = _prompt_encoder(translator.card, label, options)
        self._tags = translator.card.tags
        self._label = label
        self._batch_size = options.batch_size
        model_positions = self._spec.max_positions
        self.max_positions = min(options.max_seq_len or model_positions, model_positions)
        self.truncated_count = 0
        # A tokenizer like GPT-2's treats the space before a word as part of that word, and adds no
        # space itself. With such a tokenizer, a continuation must start with a space.
        continues_prompt = not (self._spec.has_encoder or options.chat)
        self._adds_space = continues_prompt and len(self.target.encode(" a")) == 1

    def encode_continuation(self, text: str) -> list[int]:
        if self._adds_space:
            text = " " + text
        return [*self.target.opening, *self.target.encode(text)]

    def encode_prompt(self, text: str, continuation_length: int) -> list[int]:
        """Return the ids of a prompt, truncated so that the model can also take the continuation.

        Truncation removes the start of the text, where the few-shot examples are. It keeps the
        start token, the model's prefix and a tag.
        """
        limit = self.max_positions
        head, tail = self._encoder.frame(tag_of(text, self._tags))
        max_length = limit if self._spec.has_encoder else limit + 1 - continuation_length
        if continuation_length > limit or max_length <= len(head) + len(tail):
            raise UserError(
                f"evaluation.tasks.{self._label}: an answer has {continuation_length} tokens, "
                f"which is too long for a model that takes at most {limit} tokens."
                + (" Raise max_seq_len." if limit < self._spec.max_positions else "")
            )
        ids = self._encoder.sources([text])[0]
        if len(ids) <= max_length:
            return ids
        self.truncated_count += 1
        return ids[: len(head)] + ids[len(head) - max_length :]

    def encode_pair(self, prompt: str, continuation: str) -> EncodedPair:
        ids = self.encode_continuation(continuation) or [self.target.eos_id]
        return self.encode_prompt(prompt, len(ids)), ids

    def log_likelihoods(self, pairs: Sequence[EncodedPair]) -> list[float]:
        """Return the log-probability of each continuation, given its prompt."""
        engine = self._translator.scoring_engine()
        log_probs: list[float] = []
        for start in range(0, len(pairs), self._batch_size):
            prompts, continuations = zip(*pairs[start : start + self._batch_size])
            log_probs.extend(engine.score(list(prompts), list(continuations)))
        if np.isnan(log_probs).any():
            raise FloatingPointError("the model's output is not a number (NaN)")
        return log_probs

    def generate_greedy(self, prompts: Sequence[list[int]], length: int) -> list[list[int]]:
        """Generate up to `length` ids for each prompt. The model's decoding options are ignored."""
        return [best for (best,) in self.generate(prompts, length, 1)]

    def generate(
        self, prompts: Sequence[list[int]], length: int, count: int, **sampling: Any
    ) -> list[list[list[int]]]:
        """Generate `count` outputs for each prompt. `sampling` has keys of `DecodingConfig`."""
        window = None if self._spec.has_encoder else self.max_positions
        options = SearchOptions(
            beam=count,
            max_length=min(length, self.max_positions),
            length_penalty=0.0,
            batch_size=self._batch_size,
            bos_id=self.target.bos_id,
            eos_id=self.target.eos_id,
            other_eos_ids=self.target.other_eos_ids,
            early_stopping=True,
            prompt_window=window,
            **sampling,
        )
        return [
            [hypothesis.ids for hypothesis in hypotheses]
            for hypotheses in search(self._translator.searcher, prompts, options)
        ]

    def decode_verbatim(self, prompt: list[int], output: list[int]) -> str:
        """Return the text of `output` with all of its spaces, which matter in code."""
        tokenizer: Any = copy.copy(self.target)
        tokenizer.tidies_spaces = False
        # Some tokenizers drop the first space of a text, so the output is decoded after its prompt.
        context = [] if self._spec.has_encoder else prompt
        return str(tokenizer.decode([*context, *output])[len(tokenizer.decode(context)) :])


class InContextTask:
    """The base class of the in-context tasks. It builds few-shot prompts and averages results."""

    record_class: ClassVar[type[task_files.Record]]

    def __init__(self, label: str, options: Any, card: ModelCard, data: DataConfig) -> None:
        self._label = label
        self.options = options
        _prompt_encoder(card, label, options)  # This reports a mistake before any task runs.
        shards = find_shards(Corpus(jsonl=options.jsonl), data.root, f"evaluation.tasks.{label}.")
        self.files = [file for (file,) in shards]
        self._all_records = task_files.read_records(
            self.files, self.record_class, options.has_categories
        )
        self._indices_by_category: dict[str, list[int]] = defaultdict(list)
        for index, record in enumerate(self._all_records):
            category = record.category if options.has_categories else ""
            self._indices_by_category[category].append(index)
        # Only these records are asked. The few-shot examples come from all records.
        subset_size = options.subset_batches and options.subset_batches * options.batch_size
        self._asked_indices = sorted(
            index
            for indices in self._indices_by_category.values()
            for index in indices[:subset_size]
        )
        self._records = [self._all_records[index] for index in self._asked_indices]
        available_shots = min(map(len, self._indices_by_category.values())) - 1
        if available_shots < max(options.shots):
            logger.warning(
                "Some questions of the task %s get only %d few-shot examples, because the task or "
                "their category has too few examples. Add examples, or lower num_fewshot.",
                label,
                available_shots,
            )

    def question_and_answer(self, record: Any) -> tuple[str, str]:
        """Return the question of a record and its correct answer, for use as a few-shot example."""
        raise NotImplementedError

    def evaluate(self, prompter: Prompter, preambles: list[str]) -> list[dict[str, Any]]:
        """Return a result for each record, with `correct` and the model's output or scores.

        `preambles[n]` is the text that comes before the question of record n.
        """
        raise NotImplementedError

    def random_baseline(self, record: Any) -> float:
        """Return the probability that a random guess answers the record correctly."""
        return 0.0

    def metric_of(self, example: dict[str, Any], metric: str) -> float:
        """Return the value of a metric for one result of `evaluate`."""
        return float(example["correct"])

    def run(self, shots: int, model: Translator, baseline: Translator | None) -> TaskResult:
        examples = self._evaluate_model(model, shots)
        scores = self._scores(examples)
        main_metric = self.options.metrics[0]
        main_scores = [scores[main_metric]]
        if baseline:
            scores["baseline"] = self._scores(self._evaluate_model(baseline, shots))
            main_scores.append(scores["baseline"][main_metric])
        random_baselines = [self.random_baseline(record) for record in self._records]
        random_baseline = fmean(self._mean_by_category(random_baselines).values())
        return TaskResult(scores, main_scores, random_baseline, examples)

    def format_prompt(self, preamble: str, question: str) -> str:
        """Append `question` to `preamble`, with the delimiters of the task."""
        options = self.options
        before = preamble + options.example_delimiter if preamble else ""
        return f"{before}{options.question_prelimiter}{question}{options.continuation_delimiter}"

    def _evaluate_model(self, model: Translator, shots: int) -> list[dict[str, Any]]:
        prompter = Prompter(model, self._label, self.options)
        try:
            examples = self.evaluate(prompter, self._preambles(shots))
        except FloatingPointError as error:
            raise NotANumberError(
                f"{error}. If the model runs in fp16, try another --precision."
            ) from error
        if prompter.truncated_count:
            logger.warning(
                "%s: %d prompts are too long for the model, so the start of each is removed.",
                self._label,
                prompter.truncated_count,
            )
        return examples

    def _preambles(self, shots: int) -> list[str]:
        """Return the text before each question: `prompt_string` and the few-shot examples."""
        rng = random.Random(self.options.fewshot_random_seed)
        preambles = [""] * len(self._all_records)
        for indices in self._indices_by_category.values():
            other_count = len(indices) - 1
            for position, index in enumerate(indices):
                text = self.options.prompt_string
                for drawn in rng.sample(range(other_count), min(shots, other_count)):
                    # Skip the record itself, so that a prompt never shows the answer.
                    shot_index = indices[drawn if drawn < position else drawn + 1]
                    question, answer = self.question_and_answer(self._all_records[shot_index])
                    text = self.format_prompt(text, question) + answer
                preambles[index] = text
        return [preambles[index] for index in self._asked_indices]

    def _mean_by_category(self, values: Sequence[float]) -> dict[str, float]:
        value_by_index = dict(zip(self._asked_indices, values))
        return {
            name: fmean(value_by_index[index] for index in indices if index in value_by_index)
            for name, indices in self._indices_by_category.items()
        }

    def _scores(self, examples: list[dict[str, Any]]) -> dict[str, Any]:
        by_category = {
            metric: self._mean_by_category(
                [self.metric_of(example, metric) for example in examples]
            )
            for metric in self.options.metrics
        }
        scores: dict[str, Any] = {
            metric: fmean(means.values()) for metric, means in by_category.items()
        }
        scores["examples"] = len(examples)
        if self.options.has_categories:
            scores["categories"] = by_category[self.options.metrics[0]]
        return scores


class LanguageModelling(InContextTask):
    """An example is correct if the model's greedy output starts with the continuation."""

    record_class = task_files.Continuation

    def question_and_answer(self, record: Any) -> tuple[str, str]:
        return record.context, record.continuation

    def evaluate(self, prompter: Prompter, preambles: list[str]) -> list[dict[str, Any]]:
        texts = [
            self.format_prompt(preamble, record.context).rstrip()
            for preamble, record in zip(preambles, self._records)
        ]
        pairs = [
            prompter.encode_pair(text, record.continuation)
            for text, record in zip(texts, self._records)
        ]
        outputs = prompter.generate_greedy(
            [prompt for prompt, _ in pairs], max(len(ids) for _, ids in pairs)
        )
        return [
            {"prompt": text, "log_likelihood": log_prob, "correct": output[: len(ids)] == ids}
            for text, (_, ids), log_prob, output in zip(
                texts, pairs, prompter.log_likelihoods(pairs), outputs
            )
        ]


class MultipleChoice(InContextTask):
    """The model chooses the answer with the highest mean log-probability per token."""

    record_class: ClassVar[type[task_files.Record]] = task_files.MultipleChoiceQuestion

    def candidates(self, record: Any) -> list[tuple[str, str]]:
        """Return the prompt text and the continuation of each option of the record."""
        return [(record.query, choice) for choice in record.choices]

    def question_and_answer(self, record: Any) -> tuple[str, str]:
        return self.candidates(record)[int(record.gold)]

    def random_baseline(self, record: Any) -> float:
        return 1 / len(self.candidates(record))

    def evaluate(self, prompter: Prompter, preambles: list[str]) -> list[dict[str, Any]]:
        texts_by_record = [
            [
                (self.format_prompt(preamble, question).rstrip(), answer)
                for question, answer in self.candidates(record)
            ]
            for preamble, record in zip(preambles, self._records)
        ]
        pairs_by_record = [
            [prompter.encode_pair(prompt, answer) for prompt, answer in texts]
            for texts in texts_by_record
        ]
        all_pairs = [pair for pairs in pairs_by_record for pair in pairs]
        all_log_probs = iter(prompter.log_likelihoods(all_pairs))
        examples = []
        for record, texts, pairs in zip(self._records, texts_by_record, pairs_by_record):
            log_probs = [next(all_log_probs) for _ in pairs]
            per_token = [log_prob / len(ids) for log_prob, (_, ids) in zip(log_probs, pairs)]
            choice = int(np.argmax(per_token))
            details = {"prompt": texts[choice][0], "log_likelihoods": log_probs, "choice": choice}
            examples.append({**details, "correct": choice == record.gold})
        return examples


class Schema(MultipleChoice):
    """The model chooses the context after which the continuation is the most likely."""

    record_class = task_files.SchemaQuestion

    def candidates(self, record: Any) -> list[tuple[str, str]]:
        return [(context, record.continuation) for context in record.context_options]


class QuestionAnswering(InContextTask):
    """An example is correct if the model's greedy output starts with the answer or an alias."""

    record_class = task_files.OpenQuestion

    def question_and_answer(self, record: Any) -> tuple[str, str]:
        return record.context, self._with_chain_of_thought(record, record.answer)

    def evaluate(self, prompter: Prompter, preambles: list[str]) -> list[dict[str, Any]]:
        options = self.options
        records = self._records
        answers = (
            self._with_chain_of_thought(record, answer)
            for record in records
            for answer in (record.answer, *record.aliases)
        )
        longest = max(len(prompter.encode_continuation(text)) for text in answers)
        extra_tokens = _EXTRA_REASONING_TOKENS if options.cot_delimiter else 0
        length = options.max_length or longest + extra_tokens
        texts = [
            self.format_prompt(preamble, record.context).rstrip()
            for preamble, record in zip(preambles, records)
        ]
        outputs = prompter.generate_greedy(
            [prompter.encode_prompt(text, length) for text in texts], length
        )
        return [
            {"prompt": text, "output": output, "correct": self._is_correct(output, record)}
            for text, output, record in zip(texts, map(prompter.target.decode, outputs), records)
        ]

    def _with_chain_of_thought(self, record: Any, answer: str) -> str:
        """Put the record's chain of thought before `answer`, if the record has one."""
        thought = record.chain_of_thought
        return f"{thought}{self.options.cot_delimiter}{answer}" if thought else answer

    def _is_correct(self, output: str, record: Any) -> bool:
        options = self.options
        for stop in filter(None, options.early_stopping_criteria or ()):
            output = output.partition(stop)[0]
        output = output.rpartition(options.cot_delimiter)[2] if options.cot_delimiter else output
        for answer in filter(None, (record.answer, *record.aliases)):
            # Normalising turns an answer such as "A" into an empty string, which would match every
            # output. Such an answer is only stripped of white space.
            normalise = (
                _normalise_answer
                if options.do_normalization and _normalise_answer(answer)
                else str.strip
            )
            if normalise(output).startswith(normalise(answer)):
                return True
        return False


def _normalise_answer(text: str) -> str:
    """Convert `text` to lower case, and remove punctuation and English articles."""
    words = _PUNCTUATION.sub(" ", text.lower()).split()
    return " ".join(word for word in words if word not in ("a", "an", "the"))
