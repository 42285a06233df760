"""A test set's BLEU, chrF and TER, with confidence intervals and a paired test of two models."""

from __future__ import annotations

from transformer.config.data import DataConfig
from transformer.config.evaluation import TranslationTaskConfig
from transformer.data.corpus import CorpusReader
from transformer.decoding.options import search_options
from transformer.errors import UserError
from transformer.evaluation.metrics import bootstrapped_scores, language_and_tokenizer
from transformer.evaluation.outputs import references_of
from transformer.evaluation.task import Outcome
from transformer.model.folder import ModelCard
from transformer.text.lines import on_one_line
from transformer.translator import Translator


class TranslationTask:
    def __init__(
        self, label: str, options: TranslationTaskConfig, card: ModelCard, data: DataConfig
    ) -> None:
        self._options = options
        self._language, self._tokenizer = language_and_tokenizer(options, data, card)
        data = data.model_copy(update={"target_language": self._language})
        reader = CorpusReader(label, options, data, f"evaluation.tasks.{label}.", card.tokenizers)
        self._examples, self.files = reader.examples(), reader.files
        if not self._examples:
            raise UserError(f"evaluation.tasks.{label}: {reader.files[0]} is empty.")
        search_options(card, **options.decoding)  # only to check

    def run(self, shots: int, model: Translator, baseline: Translator | None) -> Outcome:
        options, sources = self._options, [example[0] for example in self._examples]
        outputs = [
            list(map(on_one_line, one.translate(sources, **options.decoding)))
            for one in filter(None, (model, baseline))
        ]
        references = references_of(model, self._examples)
        scores = bootstrapped_scores(
            outputs, references, self._language, options.metrics, options.resamples, self._tokenizer
        )
        firsts = [one[options.metrics[0]] / 100 for one in (scores, scores.get("baseline")) if one]
        keys = ("source", "references", "translation", "baseline")
        examples = [dict(zip(keys, one)) for one in zip(sources, references, *outputs)]
        merits = [max(1 - one, 0) if options.metrics[0] == "ter" else one for one in firsts]
        return Outcome({**scores, "sentences": len(sources)}, merits, 0.0, examples)
