"""Text in, text out, over any engine."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable
from typing import NamedTuple

from pydantic import ValidationError

from transformer.config.messages import complaint
from transformer.config.schema import DecodingConfig
from transformer.decoding.cpu_engine import CpuEngine
from transformer.decoding.engine import Engine
from transformer.decoding.rules import SearchOptions
from transformer.decoding.search import search
from transformer.errors import RunError, UserError
from transformer.formats.opening import open_any
from transformer.model.folder import ModelCard, StoredModel
from transformer.runtime import native
from transformer.runtime.chips import check_device_request, is_sure_to_be_cpu
from transformer.text.lines import is_blank
from transformer.text.tokenizer import Tokenizer
from transformer.text_files import MAX_LINE_LENGTH

logger = logging.getLogger(__name__)


class Translation(NamedTuple):
    text: str
    score: float  # the log-probability after the length penalty; translations are ranked by it
    log_prob: float


class Translator:
    """Translates and scores text. An option left as None takes the model's own default."""

    def __init__(self, engine: Engine, card: ModelCard) -> None:
        self._engine, self.card = engine, card

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str] | StoredModel,
        device: str = "auto",
        precision: str = "auto",
        *,
        prefix: str | None = None,
    ) -> Translator:
        """Open a model, run or export folder, or a Hugging Face folder or name.

        `prefix` is put before each source, in place of the model's own.
        """
        stored = (model if isinstance(model, StoredModel) else open_any(model)).with_prefix(prefix)
        check_device_request(device, precision)
        exported_as = stored.description.get("precision")
        if stored.is_export and precision not in ("auto", exported_as):
            raise UserError(
                f"{stored.folder} was exported in {exported_as}, which is fixed. Leave out "
                f"--precision, or export again with --precision {precision}."
            )
        return cls(_open_engine(stored, device, precision), stored.card)

    def translate(
        self,
        lines: Iterable[str],
        beam: int | None = None,
        batch_size: int | None = None,
        max_length: int | None = None,
        length_penalty: float | None = None,
        *,
        min_length: int | None = None,
        no_repeat_ngram: int | None = None,
    ) -> list[str]:
        """One translation for each line, of at most `max_length` tokens. Blank gives empty."""
        found = self.translate_n_best(
            lines,
            1,
            beam,
            batch_size,
            max_length,
            length_penalty,
            min_length=min_length,
            no_repeat_ngram=no_repeat_ngram,
        )
        return [translations[0].text for translations in found]

    def translate_n_best(
        self,
        lines: Iterable[str],
        n_best: int,
        beam: int | None = None,
        batch_size: int | None = None,
        max_length: int | None = None,
        length_penalty: float | None = None,
        *,
        min_length: int | None = None,
        no_repeat_ngram: int | None = None,
        first_line_number: int = 1,
    ) -> list[list[Translation]]:
        """Up to `n_best` translations for each line, best first.

        A line that is longer than the model takes is cut, with a warning that gives its number.
        """
        options = search_options(
            self.card,
            n_best,
            beam,
            batch_size=batch_size,
            max_length=max_length,
            length_penalty=length_penalty,
            min_length=min_length,
            no_repeat_ngram=no_repeat_ngram,
        )
        texts, limit = _as_texts(lines), self.card.spec.max_positions
        sources: dict[int, list[int]] = {}
        for index, text in enumerate(texts):
            if not is_blank(text):
                ids = self.encode(text)
                sources[index] = ids if len(ids) <= limit else self._cut(ids, options)
                if len(ids) > limit:
                    message = "line %d has %d tokens, over the model's limit, and is cut to %d."
                    logger.warning(
                        message, first_line_number + index, len(ids), len(sources[index])
                    )
        try:
            found = search(self._engine, list(sources.values()), options)
        except FloatingPointError as error:
            raise RunError(f"{error}. If it runs in fp16, try another --precision.") from error
        results = [[Translation("", 0.0, 0.0)] for _ in texts]
        for index, hypotheses in zip(sources, found):
            results[index] = [
                Translation(self.card.tokenizers.target.decode(one.ids), one.score, one.log_prob)
                for one in hypotheses[:n_best]
            ]
        return results

    def score(self, sources: Iterable[str], targets: Iterable[str]) -> list[float]:
        """The natural log-probability of each target with its end token, given its source."""
        source_ids = [self.encode(text) for text in _as_texts(sources)]
        target_ids = [self.encode(text, "target") for text in _as_texts(targets)]
        if len(source_ids) != len(target_ids):
            raise UserError(f"there are {len(source_ids)} sources but {len(target_ids)} targets.")
        limit = self.card.spec.max_positions
        for number, pair in enumerate(zip(source_ids, target_ids), start=1):
            if (longest := self.card.spec.positions_of(*map(len, pair))) > limit:
                raise UserError(
                    f"line {number} has {longest} tokens, and the model takes at most {limit}. "
                    "Shorten or remove that pair."
                )
        return self._engine.score(source_ids, target_ids)

    def encode(self, text: str, side: str = "source") -> list[int]:
        """The ids that the model sees for `text`, with prefix and special ids."""
        tokenizer: Tokenizer = getattr(self.card.tokenizers, side)
        return tokenizer.sentences([text])[0]

    def _cut(self, ids: list[int], options: SearchOptions) -> list[int]:
        """A source keeps its start. A prompt keeps its end, and leaves room for the output."""
        limit, closing = self.card.spec.max_positions, self.card.tokenizers.source.closing
        if self.card.spec.has_encoder:
            return [*ids[: limit - len(closing)], *closing]
        return ids[min(options.max_length, limit // 2) - limit :]


def _open_engine(stored: StoredModel, device: str, precision: str) -> Engine:
    """MindSpore takes seconds to load, so it is loaded only if it is needed."""
    is_cpu, bos_id = is_sure_to_be_cpu(device), stored.card.tokenizers.target.bos_id
    if not is_cpu:
        from transformer.runtime.device import start_device

        is_cpu = start_device(device).name == "cpu"
    if is_cpu and precision in ("auto", "fp32") and not stored.is_export and not native.obstacle():
        return CpuEngine(stored.card.spec, stored.read_weights(), bos_id)

    from transformer.decoding.model_engine import ModelEngine, load_transformer
    from transformer.formats.mindir import load_mindir
    from transformer.runtime.backend import inference_backend
    from transformer.runtime.device import start_device

    start_device(device)
    if stored.is_export:
        return load_mindir(stored)
    return ModelEngine(load_transformer(stored, inference_backend(precision)), bos_id)


def search_options(
    card: ModelCard, n_best: int = 1, beam: int | None = None, **others: float | None
) -> SearchOptions:
    """The model's defaults with the given options over them, checked."""
    if n_best < 1:
        raise UserError(f"n_best should be at least 1, not {n_best}.")
    given = {
        "beam": max(card.decoding.beam, n_best) if beam is None else beam,
        **others,
    }
    try:
        chosen = {name: value for name, value in given.items() if value is not None}
        options = DecodingConfig.model_validate({**card.decoding.model_dump(), **chosen})
    except ValidationError as error:
        finding = error.errors()[0]
        problem = complaint(finding)
        raise UserError(f"{finding['loc'][0]} {problem}, not {finding['input']!r}.") from None
    if n_best > options.beam:
        raise UserError(f"the {n_best} best need a beam of at least {n_best}, not {options.beam}.")
    tokenizer, limit = card.tokenizers.target, card.spec.max_positions
    if (options.forced_first_id or 0) >= tokenizer.vocab_size:
        raise UserError(f"forced_first_id should be below {tokenizer.vocab_size}.")
    banned = {*tokenizer.never_written(), *options.banned_ids}
    return SearchOptions(
        **options.model_dump(exclude={"max_length", "banned_ids"}),
        max_length=min(options.max_length or limit, limit),
        bos_id=tokenizer.bos_id,
        eos_id=tokenizer.eos_id,
        banned_ids=tuple(token for token in banned if token is not None),
        prompt_window=None if card.spec.has_encoder else limit,
    )


def _as_texts(lines: Iterable[str]) -> list[str]:
    if isinstance(lines, (str, bytes)):
        raise UserError('expected a list of strings. For one sentence, pass ["the sentence"].')
    texts = list(lines)
    for number, text in enumerate(texts, start=1):
        if not isinstance(text, str):
            raise UserError(f"line {number} should be a string, not {type(text).__name__}.")
        if len(text) > MAX_LINE_LENGTH:
            raise UserError(f"line {number} is over the limit of {MAX_LINE_LENGTH:,} characters.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError(f"line {number} is not valid Unicode: {error.reason}.") from None
    return texts
