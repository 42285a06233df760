"""Text in, text out, over any engine."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Union

from transformer.convert.open_model import open_any_model
from transformer.data.corpus import tagged
from transformer.decoding.engines.base import Engine
from transformer.decoding.options import search_options
from transformer.decoding.search.batching import search
from transformer.decoding.search.logits_processors import Hypothesis, SearchOptions, SearchRequest
from transformer.decoding.search.mbr import mbr_scores
from transformer.export.whole_search import WholeSearch
from transformer.model.saved_model import ModelCard, StoredModel
from transformer.text.line_warnings import LineProblem, line_warnings
from transformer.text.lines import is_blank, without_line_end
from transformer.text.tokenizers.base import Tokenizer
from transformer.translation.argument_checks import (
    as_integer,
    as_models,
    as_texts,
    check_option_types,
    check_text,
)
from transformer.translation.reloading import LoadArguments, load_models, reload_models
from transformer.utils.errors import NotANumberError, UserError

logger = logging.getLogger(__name__)

Model = Union[str, os.PathLike, StoredModel]


class Translation(NamedTuple):
    text: str
    score: float  # which ranks them: the log-probability after the length penalty, or MBR's chrF
    log_prob: float


class Answer(NamedTuple):
    """The translations of a line, best first."""

    translations: list[Translation]
    is_cut: bool = False  # whether the limit on length ended any of them


class Translator:
    """Translates and scores text. An option left as None takes the model's own default."""

    _load_arguments: LoadArguments | None = None  # None if the weights did not come from files

    def __init__(self, engine: Engine, card: ModelCard) -> None:
        self.engine, self.card = engine, card

    # Only an unpickled Translator reaches these two. It loads its model at its first use, because
    # an error during unpickling would break or hang a process pool, and not reach the caller.
    @functools.cached_property
    def engine(self) -> Engine:
        return reload_models(self._load_arguments).engine

    @functools.cached_property
    def card(self) -> ModelCard:
        return reload_models(self._load_arguments).card

    def __getstate__(self) -> dict[str, Any]:
        if self._load_arguments is None:
            raise UserError(
                "this Translator uses weights that are only in memory, such as those of a run in "
                "progress, so it cannot be sent to another process. Use it in this process, or "
                "send one from Translator.load."
            )
        return {"_load_arguments": self._load_arguments}

    def __copy__(self) -> Translator:
        """Share the engine, which the default, through `__getstate__`, would load again."""
        copied = object.__new__(type(self))
        vars(copied).update(vars(self))
        return copied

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
        given = as_models(model)
        check_text("device", device)
        check_text("precision", precision)
        if source_prefix is not None:
            check_text("source_prefix", source_prefix)
        models = [
            (one if isinstance(one, StoredModel) else open_any_model(one)).with_prefix(
                source_prefix
            )
            for one in given
        ]
        loaded = load_models(models, device, precision)
        translator = cls(loaded.engine, loaded.card)
        translator._load_arguments = loaded.arguments
        return translator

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
        if "n_best" in options:
            raise UserError("translate takes no n_best. Call translate_n_best instead.")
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
        list with one for each line. A line that is longer than the model takes is cut, and so is
        an output at `max_length`. A warning gives the number of such a line.
        """
        n_best = as_integer("n_best", n_best, smallest=1)
        first_line_number = as_integer("first_line_number", first_line_number, smallest=0)
        options.update(
            beam=beam, batch_size=batch_size, max_length=max_length, length_penalty=length_penalty
        )
        check_option_types(options)
        chosen = search_options(self.card, n_best, **options)
        texts = as_texts("sources", sources, first_line_number)
        requests = self.requests(texts, tag, target_prefix, chosen, first_line_number)
        for cut in (one for one in requests if one and one.cut_from):
            message = "line %d has %d tokens, over the model's limit, and is cut to %d."
            logger.warning(message, cut.number, cut.cut_from, len(cut.source))
        answers = self.answer(requests, n_best, chosen)
        with line_warnings() as warnings:
            lines = enumerate(zip(texts, requests, answers), start=first_line_number)
            for number, (text, request, answer) in lines:
                if request and answer.is_cut:
                    message = self._describe_cut_output(request, chosen)
                    warnings.warn(LineProblem.CUT_OUTPUT, number, message)
                elif not request and not is_blank(text):
                    message = (
                        f"the model's tokenizer keeps nothing of line {number}, so its output is "
                        "empty."
                    )
                    warnings.warn(LineProblem.NO_TOKENS, number, message)
        return [answer.translations for answer in answers]

    def score(
        self, sources: Iterable[str], targets: Iterable[str], *, tag: str | None = None
    ) -> list[float]:
        """The natural log-probability of each target with its end token, given its source."""
        self._check_tag(tag)
        source_ids = [self.encode(text, tag=tag) for text in as_texts("sources", sources)]
        target_ids = [self.encode(text, "target") for text in as_texts("targets", targets)]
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

    def encode(self, text: str, side: str = "source", tag: str | None = None) -> list[int]:
        """The ids that the model sees for `text`, with prefix, tag and special ids."""
        tokenizer: Tokenizer = getattr(self.card.tokenizers, side)
        text = tagged(*self._tag_and_text(tag, text)) if side == "source" else self._trimmed(text)
        return tokenizer.sentences([text])[0]

    def requests(
        self,
        sources: Iterable[str],
        tag: str | None,
        target_prefix: str | Iterable[str] | None,
        options: SearchOptions,
        first_line_number: int = 1,
    ) -> list[SearchRequest | None]:
        """What is searched for each line, or None if it holds nothing to translate."""
        self._check_tag(tag)
        texts = as_texts("sources", sources, first_line_number)
        if target_prefix is None:
            prefixes = [""] * len(texts)
        elif isinstance(target_prefix, str):
            check_text("target_prefix", target_prefix)
            prefixes = [target_prefix] * len(texts)
        else:
            prefixes = as_texts("target_prefix", target_prefix, first_line_number)
        if len(prefixes) != len(texts):
            raise UserError(f"there are {len(texts)} lines but {len(prefixes)} target prefixes.")
        return [
            self._request(*self._tag_and_text(tag, text), prefix, number, options)
            for number, (text, prefix) in enumerate(zip(texts, prefixes), start=first_line_number)
        ]

    def _check_tag(self, tag: str | None) -> None:
        if tag is not None:
            check_text("tag", tag)
        self.card.check_tag(tag)

    def _trimmed(self, text: str) -> str:
        """Remove the outer white space that the model did not see in training."""
        if self.card.strips_text:
            return without_line_end(text).strip()
        # To a model with no encoder, a line end is a part of the text that it continues.
        return without_line_end(text) if self.card.spec.has_encoder else text

    def _tag_and_text(self, tag: str | None, source: str) -> tuple[str | None, str]:
        """The source of a test set already starts with its tag, which is taken off it here."""
        for known in () if tag else sorted(self.card.tags, key=len, reverse=True):
            if source.startswith(f"{known} ") and not is_blank(source[len(known) :]):
                return known, self._trimmed(source[len(known) + 1 :])
        return tag, self._trimmed(source)

    def _request(
        self, tag: str | None, text: str, target_prefix: str, number: int, options: SearchOptions
    ) -> SearchRequest | None:
        source, target = self.card.tokenizers
        if is_blank(text) or source.keeps_nothing_of(text):  # the model would invent a sentence
            return None
        ids, cut_from = source.sentences([tagged(tag, text)])[0], 0
        if len(ids) > self.card.spec.max_positions:
            ids, cut_from = self._cut(ids, tag, number, options), len(ids)
        if is_blank(target_prefix):
            return SearchRequest(ids, (), number, cut_from)
        prefix = target.encode(self._trimmed(target_prefix).rstrip(" "))
        if options.forced_first_id is None:
            prefix = [*target.opening, *prefix]
        elif prefix[:1] != [options.forced_first_id]:
            # The forced token takes the place of the tokenizer's first, as it does with no prefix.
            prefix = [options.forced_first_id, *target.opening[1:], *prefix]
        room = options.output_limit(ids)
        if len(prefix) >= room or target.eos_id in prefix:
            raise UserError(
                f"the target prefix of line {number} has {len(prefix)} tokens, and must have fewer "
                f"than {room} and no end token. Shorten it, or raise max_length."
            )
        return SearchRequest(ids, prefix, number, cut_from)

    def answer(
        self, requests: Sequence[SearchRequest | None], n_best: int, options: SearchOptions
    ) -> list[Answer]:
        if isinstance(self.engine, WholeSearch):
            self.engine.check(options, n_best)
        try:
            found = iter(search(self.engine, list(filter(None, requests)), options))
        except FloatingPointError as error:
            raise NotANumberError(
                f"{error}. If it runs in fp16, try another --precision."
            ) from error
        return [
            self._ranked(request, next(found), n_best, options)
            if request
            else Answer([Translation("", 0.0, 0.0)])
            for request in requests
        ]

    def _ranked(
        self, request: SearchRequest, found: list[Hypothesis], n_best: int, options: SearchOptions
    ) -> Answer:
        if not found:
            raise UserError("the decoding options forbid every token. Loosen them.")
        decode = self.card.tokenizers.target.decode
        needed = found if options.mbr else found[:n_best]
        texts = [decode(hypothesis.ids) for hypothesis in needed]
        scores = mbr_scores(texts) if options.mbr else [entry.score for entry in needed]
        best = sorted(range(len(needed)), key=lambda index: -scores[index])[:n_best]
        return Answer(
            [Translation(texts[index], scores[index], needed[index].log_prob) for index in best],
            any(options.is_cut(request.source, needed[index].ids) for index in best),
        )

    def _cut(
        self, ids: list[int], tag: str | None, number: int, options: SearchOptions
    ) -> list[int]:
        """A source keeps its start. A prompt keeps its end, and leaves room for the output.

        Both keep the start token, the prefix and the tag.
        """
        spec, tokenizer = self.card.spec, self.card.tokenizers.source
        kept = spec.max_positions
        if not spec.has_encoder:
            kept -= min(options.max_length, kept // 2)
        # The tokenizer joins a last space to the word that follows it.
        lead = tokenizer.encode((tokenizer.prefix + (tag or "")).rstrip(" "))
        head = [*tokenizer.opening, *lead]
        if len(head) + len(tokenizer.closing) >= kept:
            raise UserError(
                f"line {number} must be cut to {kept} tokens, and the source prefix and the tag "
                "leave no room for its text. Shorten the prefix or the line."
            )
        if spec.has_encoder:
            return [*ids[: kept - len(tokenizer.closing)], *tokenizer.closing]
        return [*head, *ids[len(head) - kept :]]

    def _describe_cut_output(self, request: SearchRequest, options: SearchOptions) -> str:
        limit = options.output_limit(request.source)
        longest = self.card.spec.max_positions
        if not self.card.spec.has_encoder:
            longest += 1 - len(request.source)
        if limit == longest:
            advice = "The model has no room for more."
        elif isinstance(self.engine, WholeSearch):
            advice = "Export the model again with a larger --max-length."
        else:
            advice = "Raise max_length (--max-length) to allow more."
        return f"the output of line {request.number} is cut at {limit} tokens. {advice}"
