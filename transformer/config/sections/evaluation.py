"""The options of an evaluation suite: its tasks, and the gauntlet that sums them up."""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Optional

from pydantic import BeforeValidator, Field, field_validator, model_validator

from transformer.config.fields import Count, Fraction, Integer, Names, Positive, Section
from transformer.config.lengths import PositiveLength
from transformer.config.registry import PartConfig, built_by, kind, several_of
from transformer.config.sections.data import BleuTokenizer, Corpus, as_list
from transformer.config.sections.decoding import DecodingConfig

Metric = Literal["bleu", "chrf", "ter"]


@kind("task")
class TaskConfig(PartConfig):
    spellings: ClassVar = {"icl_task_type": "name", "dataset_uri": "jsonl"}

    @property
    def shots(self) -> list[int]:
        return [0]


@built_by("evaluation.translation_task:TranslationTask")
class TranslationTaskConfig(TaskConfig, Corpus):
    """A test set, with the keys of any corpus."""

    name: str = "translation"
    metrics: list[Metric] = Field(default=["bleu", "chrf", "ter"], min_length=1)  # From sacreBLEU.
    target_language: Optional[str] = None  # Picks the tokenizers; by default the model's.
    bleu_tokenizer: Optional[BleuTokenizer] = None  # In place of that language's.
    resamples: Annotated[Count, Field(ge=100, le=10000)] = 1000  # For intervals and p-values.
    decoding: dict[str, Any] = Field(default={})  # Keys of `decoding`, over the model's own.

    @field_validator("decoding")
    @classmethod
    def _is_decoding(cls, given: dict[str, Any]) -> dict[str, Any]:
        checked = DecodingConfig.model_validate({"sample": True, **given})
        return {key: None if given[key] is None else getattr(checked, key) for key in given}

    @model_validator(mode="after")
    def _has_no_weight(self) -> "TranslationTaskConfig":
        if self.weight != 1:
            raise ValueError("takes its weight in the gauntlet, not here")
        return self


class InContextConfig(TaskConfig):
    spellings: ClassVar = {**TaskConfig.spellings, "prelimiter": "question_prelimiter"}

    jsonl: str  # The examples, in LLM Foundry's format.
    # The task runs once for each of these numbers of solved examples before the question.
    num_fewshot: Annotated[list[Integer], BeforeValidator(as_list), Field(min_length=1)] = Field(
        default=[0]
    )
    prompt_string: str = ""  # Before everything.
    example_delimiter: str = "\n"  # Between examples.
    question_prelimiter: str = ""  # Before each question.
    continuation_delimiter: str = " "  # Between a question and its answer.
    has_categories: bool = False  # Score each `category` apart, and the task as their mean.
    fewshot_random_seed: Integer = 1234  # Picks the solved examples, from the file itself.
    batch_size: Count = 8  # Examples that the model is given at a time.

    @property
    def shots(self) -> list[int]:
        return list(dict.fromkeys(self.num_fewshot))


@built_by("evaluation.in_context:LanguageModelling", "language_modelling")
class LanguageModellingConfig(InContextConfig):
    """`context`, `continuation`: right if each token of the latter is the likeliest."""

    name: str = "language_modeling"


@built_by("evaluation.in_context:MultipleChoice")
class MultipleChoiceConfig(InContextConfig):
    """`query`, `choices`, `gold`: the choice with the best mean log-probability a token."""

    name: str = "multiple_choice"


@built_by("evaluation.in_context:Schema")
class SchemaConfig(InContextConfig):
    """`context_options`, `continuation`, `gold`: the context that makes the latter likeliest."""

    name: str = "schema"


@built_by("evaluation.in_context:QuestionAnswering", "generation_task_with_answers")
class QuestionAnsweringConfig(InContextConfig):
    """`context`, `answer`, `aliases`: right if the greedy output starts with one of them."""

    name: str = "question_answering"
    do_normalization: bool = True  # Compare without case, punctuation and English articles.
    cot_delimiter: str = ""  # Between an example's `chain_of_thought` and its answer.
    early_stopping_criteria: Optional[Names] = None  # The output is cut at any of these texts.
    max_length: Optional[Count] = None  # Tokens; by default enough for the longest answer.


if TYPE_CHECKING:
    Tasks = dict[str, TaskConfig]
else:
    Tasks = several_of(TaskConfig)


class Benchmark(Section):
    name: str  # A task's label. A translation counts by its first metric, over 100.
    num_fewshot: Optional[Integer] = None  # Needed if the task has several.
    random_baseline: Optional[Fraction] = None  # By default the accuracy of guessing.
    weight: Positive = 1.0  # In its category, times that from `weighting`.


class Category(Section):
    name: str  # Of its score.
    benchmarks: list[Benchmark] = Field(min_length=1)  # Its score is their weighted mean.
    weight: Positive = 1.0  # In the overall score.


class GauntletConfig(Section):
    categories: list[Category] = Field(min_length=1)  # Each gets one score.
    # A task counts once, by its number of examples, or by the binary logarithm of that.
    weighting: Annotated[
        Literal["equal", "sample_sz", "log_sample_sz"],
        BeforeValidator(lambda one: str(one).lower()),
    ] = "equal"
    subtract_random_baseline: bool = True  # So that guessing scores 0.
    rescale_accuracy: bool = True  # After that, so that all right scores 1.
    averages: dict[str, Names] = Field(default={})  # Further scores, each over some categories.

    @model_validator(mode="after")
    def _names_are_sound(self) -> "GauntletConfig":
        names = [category.name for category in self.categories]
        if len({*names, *self.averages, "overall"}) <= len(names) + len(self.averages):
            raise ValueError("needs a different name for each score, and none called overall")
        for unknown in {name for some in self.averages.values() for name in some} - set(names):
            raise ValueError(f"has no category {unknown!r}, only {', '.join(names)}")
        return self


class EvaluationConfig(Section):
    spellings: ClassVar = {"icl_tasks": "tasks", "eval_gauntlet": "gauntlet"}

    # By label, or a list in which each has a `label`.
    tasks: Tasks = Field(default={})
    gauntlet: Optional[GauntletConfig] = None  # Sums the tasks up.
    # In training, the suite runs in the first validation after each of these, and in the last one.
    # By default it runs in every one.
    every: Optional[PositiveLength] = None

    @model_validator(mode="after")
    def _gauntlet_names_tasks(self) -> "EvaluationConfig":
        for category in self.gauntlet.categories if self.gauntlet else ():
            for one in category.benchmarks:
                if one.name not in self.tasks:
                    known = ", ".join(self.tasks) or "none"
                    raise ValueError(f"has no task {one.name!r} for its gauntlet, only {known}")
                shots = self.tasks[one.name].shots
                if one.num_fewshot not in [*shots, *[None] * (len(shots) == 1)]:
                    raise ValueError(
                        f"needs a num_fewshot of {shots} for {one.name} in its gauntlet"
                    )
        return self
