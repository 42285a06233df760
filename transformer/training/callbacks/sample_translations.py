"""The callback that translates a few sample sentences during training."""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from transformer.data.corpus import Example
from transformer.data.corpus_languages import languages_of
from transformer.evaluation.language_groups import map_by_languages
from transformer.text.line_warnings import expecting_cut_outputs
from transformer.training.callbacks.base import PeriodicCallback, Row
from transformer.translation.translator import Translator
from transformer.utils.errors import RunError

if TYPE_CHECKING:
    from transformer.training.callbacks.run_view import Run

logger = logging.getLogger(__name__)

_DEFAULT_SAMPLE_COUNT = 3


class SampleTranslations(PeriodicCallback):
    """Translate a few sentences with the current weights, and log the translations."""

    def on_log(self, run: Run, row: Row) -> None:
        if self.claim_if_due(run):
            run.on_leader(lambda: self._log_translations(run))

    def _log_translations(self, run: Run) -> None:
        examples: Sequence[Example]
        if self.options.sources:
            examples = [(source,) for source in self.options.sources]
        else:
            examples = run.validation_examples[:_DEFAULT_SAMPLE_COUNT]
        sources = [example[0] for example in examples]
        languages = list(map(languages_of, examples))
        if self.options.sources:  # These sentences count as a part of the first validation set.
            languages = [languages_of(run.validation_examples[0])] * len(sources)
        try:
            with run.translator() as translator, expecting_cut_outputs():
                translate = functools.partial(
                    Translator.translate, max_length=self.options.max_length
                )
                outputs = map_by_languages(translator, languages, translate, sources)
        except RunError as error:
            logger.warning("The sample sentences could not be translated: %s", error)
            return
        for source, output in zip(sources, outputs):
            # %r escapes control characters, so that the text cannot send commands to a terminal.
            logger.info("%r -> %r", source, output)
        run.log_samples(self.options.name, examples, outputs)
