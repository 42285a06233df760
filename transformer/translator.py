"""Text in, text out, over any engine."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Union

from transformer.data.corpus import tagged
from transformer.decoding.consensus import mean_agreements
from transformer.decoding.engine import Engine
from transformer.decoding.options import search_options
from transformer.decoding.rules import Hypothesis, Request, SearchOptions
from transformer.decoding.search import search
from transformer.decoding.whole_search import WholeSearch
from transformer.errors import RunError, UserError
from transformer.formats.engines import open_engine, shared_card
from transformer.formats.opening import open_any
from transformer.model.folder import ModelCard, StoredModel
from transformer.text.lines import is_blank
from transformer.text.tokenizer import Tokenizer
from transformer.text_files import MAX_LINE_LENGTH

logger = logging.getLogger(__name__)

Model = Union[str, os.PathLike, StoredModel]


class Translation(NamedTuple):
    text: str
    score: float  # which ranks them: the log-probability after the length penalty, or MBR's chrF
    log_prob: float


class Translator:
    """Translates and scores text. An option left as None takes the model's own default."""

    def __init__(self, engine: Engine, card: ModelCard) -> None:
        self.engine, self.card = engine, card

    @classmethod
    def load(
        cls,
        model: Model | Sequence[Model],
        device: str = "auto",
        precision: str = "auto",
        *,
        source_prefix: str | None = None,
    ) -> Translator:
        """Open a model, run or export folder, or a Hugging Face folder or name.

        A list of them is an ensemble. `source_prefix` is put before each source, in place of
        the model's own.
        """
        given: Any = model if isinstance(model, (list, tuple)) else [model]
        models = [
            (one if isinstance(one, StoredModel) else open_any(one)).with_prefix(source_prefix)
            for one in given
        ]
        card = shared_card(models)
        return cls(open_engine(models, device, precision), card)

    def translate(
        self,
        sources: Iterable[str],
        beam: int | None = None,
        batch_size: int | None = None,
        max_length: int | None = None,
        length_penalty: float | None = None,
        **options: Any,
    ) -> list[str]:
        """One translation for each line, of at most `max_length` tokens. Blank gives empty.

        `options` are those of `translate_n_best`.
        """
        found = self.translate_n_best(
            sources, 1, beam, batch_size, max_length, length_penalty, **options
        )
        return [translations[0].text for translations in found]

    def translate_n_best(
        self,
        sources: Iterable[str],
        n_best: int,
        beam: int | None = None,
        batch_size: int | None = None,
        max_length: int | None = None,
        length_penalty: float | None = None,
        *,
        tag: str | None = None,
        target_prefix: str | Iterable[str] | None = None,
        first_line_number: int = 1,
        **options: Any,
    ) -> list[list[Translation]]:
        """Up to `n_best` translations for each line, best first.

        `options` are any other keys of `decoding`, such as `temperature` or `mbr`. `tag` is one
        that the model was trained with. Each output starts with `target_prefix`, which may be a
        list with one for each line. A line that is longer than the model takes is cut, with a
        warning that gives its number.
        """
        limits = {"batch_size": batch_size, "max_length": max_length}
        chosen = search_options(
            self.card, n_best, beam, length_penalty=length_penalty, **limits, **options
        )
        requests = self.requests(sources, tag, target_prefix, chosen, first_line_number)
        for cut in (one for one in requests if one and one.cut_from):
            message = "line %d has %d tokens, over the model's limit, and is cut to %d."
            logger.warning(message, cut.number, cut.cut_from, len(cut.source))
        return self.answer(requests, n_best, chosen)

    def score(
        self, sources: Iterable[str], targets: Iterable[str], *, tag: str | None = None
    ) -> list[float]:
        """The natural log-probability of each target with its end token, given its source."""
        source_ids = [self.encode(text) for text in self._tagged(sources, tag)]
        target_ids = [self.encode(text, "target") for text in as_texts(targets)]
        if len(source_ids) != len(target_ids):
            raise UserError(f"there are {len(source_ids)} sources but {len(target_ids)} targets.")
        limit = self.card.spec.max_positions
        for number, pair in enumerate(zip(source_ids, target_ids), start=1):
            if (longest := self.card.spec.positions_of(*map(len, pair))) > limit:
                raise UserError(
                    f"line {number} has {longest} tokens, and the model takes at most {limit}. "
                    "Shorten or remove that pair."
                )
        return self.engine.score(source_ids, target_ids)

    def encode(self, text: str, side: str = "source") -> list[int]:
        """The ids that the model sees for `text`, with prefix and special ids."""
        tokenizer: Tokenizer = getattr(self.card.tokenizers, side)
        return tokenizer.sentences([text])[0]

    def requests(
        self,
        sources: Iterable[str],
        tag: str | None,
        target_prefix: str | Iterable[str] | None,
        options: SearchOptions,
        first_line_number: int = 1,
    ) -> list[Request | None]:
        """What is searched for each line, or None if it is blank."""
        texts = self._tagged(sources, tag)
        is_one_for_all = target_prefix is None or isinstance(target_prefix, str)
        prefixes = as_texts([target_prefix or ""] * len(texts) if is_one_for_all else target_prefix)
        if len(prefixes) != len(texts):
            raise UserError(f"there are {len(texts)} lines but {len(prefixes)} target prefixes.")
        numbered = enumerate(zip(texts, prefixes), start=first_line_number)
        return [
            None if is_blank(pair[0]) else self._request(*pair, number, options)
            for number, pair in numbered
        ]

    def _tagged(self, sources: Iterable[str], tag: str | None) -> list[str]:
        self.card.check_tag(tag)
        return [tagged(tag, text) for text in as_texts(sources)]

    def _request(
        self, text: str, target_prefix: str, number: int, options: SearchOptions
    ) -> Request:
        ids, limit, target = (
            self.encode(text),
            self.card.spec.max_positions,
            self.card.tokenizers.target,
        )
        ids, cut_from = (self._cut(ids, options), len(ids)) if len(ids) > limit else (ids, 0)
        if is_blank(target_prefix):
            return Request(ids, (), number, cut_from)
        prefix = [*target.opening, *target.encode(target_prefix.rstrip(" "))]
        room = min(
            options.max_length, limit if self.card.spec.has_encoder else limit + 1 - len(ids)
        )
        if len(prefix) >= room or target.eos_id in prefix:
            raise UserError(
                f"the target prefix of line {number} has {len(prefix)} tokens, and must have fewer "
                f"than {room} and no end token. Shorten it, or raise max_length."
            )
        return Request(ids, prefix, number, cut_from)

    def answer(
        self, requests: Sequence[Request | None], n_best: int, options: SearchOptions
    ) -> list[list[Translation]]:
        if isinstance(self.engine, WholeSearch):
            self.engine.check(options, n_best)
        try:
            found = iter(search(self.engine, list(filter(None, requests)), options))
        except FloatingPointError as error:
            raise RunError(f"{error}. If it runs in fp16, try another --precision.") from error
        return [
            self._ranked(next(found), n_best, options) if one else [Translation("", 0.0, 0.0)]
            for one in requests
        ]

    def _ranked(
        self, found: list[Hypothesis], n_best: int, options: SearchOptions
    ) -> list[Translation]:
        if not found:
            raise UserError("the decoding options forbid every token. Loosen them.")
        decode = self.card.tokenizers.target.decode
        needed = found if options.mbr else found[:n_best]
        ranked = [Translation(decode(one.ids), one.score, one.log_prob) for one in needed]
        if options.mbr:
            agreements = mean_agreements([one.text for one in ranked])
            ranked = [one._replace(score=chrf) for one, chrf in zip(ranked, agreements)]
            ranked.sort(key=lambda one: -one.score)
        return ranked[:n_best]

    def _cut(self, ids: list[int], options: SearchOptions) -> list[int]:
        """A source keeps its start. A prompt keeps its end, and leaves room for the output."""
        limit, closing = self.card.spec.max_positions, self.card.tokenizers.source.closing
        if self.card.spec.has_encoder:
            return [*ids[: limit - len(closing)], *closing]
        return ids[min(options.max_length, limit // 2) - limit :]


def as_texts(lines: Any) -> list[str]:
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
