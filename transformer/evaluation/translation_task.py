"""The `translation` task of an evaluation suite."""

from __future__ import annotations

from functools import partial

from transformer.config.sections.data import DataConfig
from transformer.config.sections.evaluation import TranslationTaskConfig
from transformer.data.corpus import CorpusReader
from transformer.data.corpus_languages import check_languages_are_used, languages_of
from transformer.decoding.options import search_options
from transformer.evaluation.directions import find_directions, scores_by_direction
from transformer.evaluation.metrics import bootstrapped_scores, language_and_tokenizer
from transformer.evaluation.model_outputs import normalised_references, translations
from transformer.evaluation.references import warn_about_blank_references
from transformer.evaluation.tags import tag_of
from transformer.evaluation.task import TaskResult
from transformer.model.saved_model import ModelCard
from transformer.translation.translator import Translator
from transformer.utils.errors import UserError


class TranslationTask:
    """Scores a test set with BLEU, chrF and TER, each with a confidence interval.

    With a baseline model, it also runs a paired significance test.
    """

    def __init__(
        self, label: str, options: TranslationTaskConfig, card: ModelCard, data: DataConfig
    ) -> None:
        self._options = options
        self._language, self._tokenizer = language_and_tokenizer(options, data, card)
        data = data.model_copy(update={"target_language": self._language})
        prefix = f"evaluation.tasks.{label}."
        check_languages_are_used(options, prefix, card.takes_language, is_scored=True)
        card.with_usable_languages(
            options.source_language, options.target_language
        ).check_languages_are_set()
        reader = CorpusReader(label, options, data, prefix, card.tokenizers)
        self._examples = reader.examples()
        self.files = reader.files
        if not self._examples:
            raise UserError(f"evaluation.tasks.{label}: {reader.files[0]} is empty.")
        warn_about_blank_references(f"evaluation.tasks.{label}", self._examples)
        search_options(card, **options.decoding)  # This raises an error if an option is invalid.

    def run(self, shots: int, model: Translator, baseline: Translator | None) -> TaskResult:
        options = self._options
        sources = [example[0] for example in self._examples]
        languages = list(map(languages_of, self._examples))
        tags = {*model.card.tags, *filter(None, [options.tag])}
        outputs = [
            translations(translator, sources, tags, role, options.decoding, languages)
            for role, translator in (("model", model), ("baseline", baseline))
            if translator
        ]
        references = normalised_references(model, self._examples)
        directions = find_directions(
            sources,
            [tag_of(source, tags) for source in sources],
            references,
            self._language,
            self._tokenizer,
            is_language_stated=bool(options.target_language),
        )
        score = partial(bootstrapped_scores, names=options.metrics, resamples=options.resamples)
        scores = scores_by_direction(score, outputs, references, directions)
        main_metric = options.metrics[0]
        main_scores = [scores[main_metric] / 100]
        if baseline:
            main_scores.append(scores["baseline"][main_metric] / 100)
        if main_metric == "ter":  # TER is an error rate, but a higher main score must be better.
            main_scores = [max(1 - error_rate, 0) for error_rate in main_scores]
        keys = ("source", "references", "translation", "baseline")
        examples = [dict(zip(keys, values)) for values in zip(sources, references, *outputs)]
        return TaskResult({**scores, "sentences": len(sources)}, main_scores, 0.0, examples)
