"""The `code_evaluation` task: the model completes Python functions, and their tests are run."""

from __future__ import annotations

import math
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from transformer.config.sections.data import DataConfig
from transformer.evaluation.code_evaluation.sandbox import PASSED, Limits, open_sandbox
from transformer.evaluation.in_context import InContextTask, Prompter
from transformer.evaluation.task import UnsupportedTask
from transformer.evaluation.task_files import CodeProblem
from transformer.model.saved_model import ModelCard
from transformer.runtime.chips import cpu_threads
from transformer.utils.errors import UserError

# As in LLM Foundry, a function ends before the next line that is not indented.
_FUNCTION_END = re.compile(r"\n[A-Za-z0-9#`]")
_CODE_BLOCK = re.compile(r"```[^\n]*\n(.*?)(?:```|\Z)", re.DOTALL)
_MAX_PARALLEL_PROGRAMS = 4  # Each of them may use its whole memory limit.


def pass_at_k(generations: int, passed: int, k: int) -> float:
    """Return the chance that `k` of the generations, drawn without replacement, include a pass."""
    return 1 - math.comb(generations - passed, k) / math.comb(generations, k)


def completion_of(output: str, is_chat: bool) -> str:
    """Return the code in a model's output. A chat model writes it in a Markdown code block."""
    if not is_chat:
        return _FUNCTION_END.split(output)[0]
    block = _CODE_BLOCK.search(output)
    return block[1] if block else output


def program_with_tests(problem: CodeProblem, completion: str) -> str:
    """Return a program that runs to its end only if `completion` solves the problem."""
    if problem.has_check:
        tests = [problem.test, f"check({problem.entry_point})"]
    else:
        tests = [
            f"assert {problem.entry_point}(*{arguments}) == ({expected})"
            for arguments, expected in zip(problem.test_inputs, problem.test_outputs)
        ]
    # A completion that writes the whole function again replaces its start in the prompt.
    definition = re.compile(rf"^def {re.escape(problem.entry_point)}\(", re.MULTILINE)
    start = definition.split(problem.prompt)[0] if definition.search(completion) else problem.prompt
    return "\n".join([start + completion, *tests, ""])


class CodeEvaluation(InContextTask):
    """A generation is correct if it passes all tests of its problem."""

    record_class = CodeProblem

    def __init__(self, label: str, options: Any, card: ModelCard, data: DataConfig) -> None:
        super().__init__(label, options, card, data)
        if languages := {record.language for record in self._all_records} - {"python"}:
            raise UnsupportedTask(
                f"the task {label} has problems in {min(languages)[:40]!r}, and only Python can "
                "be run"
            )
        if any(options.shots) and not all(
            record.canonical_solution for record in self._all_records
        ):
            raise UserError(
                f"evaluation.tasks.{label}: few-shot examples need a canonical_solution in each "
                "problem. Add the solutions, or set num_fewshot to 0."
            )
        self._sandbox = open_sandbox(Limits(options.timeout, options.memory_megabytes))

    def question_and_answer(self, record: Any) -> tuple[str, str]:
        return record.prompt, record.canonical_solution

    def evaluate(self, prompter: Prompter, preambles: list[str]) -> list[dict[str, Any]]:
        options = self.options
        count = options.generations_per_sample
        texts = [
            self.format_prompt(preamble, record.prompt)
            for preamble, record in zip(preambles, self._records)
        ]
        # A long output may take only half of the positions away from the prompt.
        reserved_length = min(options.max_length, prompter.max_positions // 2)
        prompts = [prompter.encode_prompt(text, reserved_length) for text in texts]
        sampling = options.model_dump(include={"temperature", "top_p", "seed"})
        outputs = prompter.generate(
            prompts,
            options.max_length,
            count,
            **({"sample": True, **sampling} if count > 1 else {}),
        )
        completions = [
            [completion_of(prompter.decode_verbatim(prompt, ids), options.chat) for ids in samples]
            for prompt, samples in zip(prompts, outputs)
        ]
        return [
            {
                "task_id": record.task_id,
                "prompt": text,
                "outputs": samples,
                "outcomes": outcomes,
                **{
                    metric: pass_at_k(count, outcomes.count(PASSED), k)
                    for metric, k in zip(options.metrics, options.pass_at_k)
                },
            }
            for record, text, samples, outcomes in zip(
                self._records, texts, completions, self._run_tests(completions)
            )
        ]

    def metric_of(self, example: dict[str, Any], metric: str) -> float:
        return float(example[metric])

    def _run_tests(self, completions: list[list[str]]) -> list[list[str]]:
        """Return the outcome of each completion of each problem. Equal programs run only once."""
        programs = [
            [program_with_tests(record, completion) for completion in samples]
            for record, samples in zip(self._records, completions)
        ]
        distinct = list(dict.fromkeys(program for samples in programs for program in samples))
        with ThreadPoolExecutor(min(cpu_threads(), _MAX_PARALLEL_PROGRAMS), "code") as threads:
            outcomes = dict(zip(distinct, threads.map(self._sandbox.run, distinct)))
        return [[outcomes[program] for program in samples] for samples in programs]
