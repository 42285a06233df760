"""The `Translator`, which tokenizes text, runs the search or the scorer, and returns text."""

from __future__ import annotations

import copy
import functools
import logging
import os
from collections.abc import Generator, Iterable, Sequence
from typing import Any, NamedTuple, Union

from transformer.convert.open_model import open_any_model
from transformer.data.corpus import tagged
from transformer.decoding.engines.base import Engine, Searcher
from transformer.decoding.options import SearchOptions, search_options
from transformer.decoding.search.batching import search
from transformer.decoding.search.requests import SearchRequest
from transformer.model.saved_model import ModelCard, StoredModel
from transformer.text.chat.conversation import Conversation
from transformer.text.line_warnings import LineProblem, line_warnings
from transformer.text.lines import is_blank, without_line_end
from transformer.translation.answers import (
    EMPTY_ANSWER,
    Answer,
    Translation,
    explain_nan,
    rank_hypotheses,
)
from transformer.translation.argument_checks import (
    as_chat_options,
    as_integer,
    as_languages,
    as_models,
    as_texts,
    check_option_types,
    check_text,
)
from transformer.translation.open_engine import shared_card
from transformer.translation.reloading import LoadArguments, load_models, reload_models
from transformer.translation.streaming import stream_translation
from transformer.translation.tensor_parallel.engines import open_on_ranks
from transformer.utils.errors import UserError

logger = logging.getLogger(__name__)

Model = Union[str, os.PathLike, StoredModel]


class _Call(NamedTuple):
    """The checked arguments of one translation."""

    texts: list[str]
    requests: list[SearchRequest | None]
    options: SearchOptions
    first_line_number: int


class Translator:
    """Translates and scores text. An option that is None takes the model's default."""

    _load_arguments: LoadArguments | None = None  # None if the weights did not come from files
    _has_ranks = False

    def __init__(self, searcher: Searcher, card: ModelCard) -> None:
        self.searcher = searcher
        self.card = card

    # Only an unpickled Translator reaches these two properties. It loads its model at first use,
    # because an error during unpickling would break or hang a process pool. The caller would
    # never see that error.
    @functools.cached_property
    def searcher(self) -> Searcher:
        return reload_models(self._load_arguments).searcher

    @functools.cached_property
    def card(self) -> ModelCard:
        return reload_models(self._load_arguments).card

    @property
    def can_score(self) -> bool:
        """Whether `score` works. It does not work for an export with `--form search`."""
        return self.searcher.as_engine() is not None

    def scoring_engine(self) -> Engine:
        """Return the engine that scores token ids. Raise a UserError if the model cannot score."""
        engine = self.searcher.as_engine()
        if engine is None:
            raise UserError(
                "an export with --form search cannot score text. Use the original model, or "
                "export it with --form steps."
            )
        return engine

    def __getstate__(self) -> dict[str, Any]:
        if self._has_ranks:
            raise UserError(
                "a Translator with tensor_parallel cannot be sent to another process, because its "
                "ranks belong to this process. Use it from several threads instead."
            )
        if self._load_arguments is None:
            raise UserError(
                "this Translator uses weights that are only in memory, such as those of a run in "
                "progress, so it cannot be sent to another process. Use it in this process, or "
                "send a Translator that comes from Translator.load."
            )
        return {"_load_arguments": self._load_arguments}

    def __copy__(self) -> Translator:
        """Return a copy that shares the loaded model. The default copy would load it again."""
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
        source_language: str | None = None,
        target_language: str | None = None,
        chat: bool | None = None,
        instruction: str | None = None,
        system_prompt: str | None = None,
        cache_megabytes: int | None = None,
        tensor_parallel: int = 1,
    ) -> Translator:
        """Load a model folder, a run folder, an export, or a Hugging Face folder or name.

        A list of models is loaded as an ensemble. `source_prefix` is put before each source, and
        replaces the prefix that is stored with the model. `cache_megabytes` limits the KV cache.
        The languages are the defaults for a multilingual model. Each call may give other ones.
        `chat`, `instruction` and `system_prompt` replace the model's settings; see docs/chat.md.

        With `tensor_parallel` above 1, that many processes split the model and the KV cache. They
        end when no Translator uses them any more.
        """
        members = as_models(model)
        check_text("device", device)
        check_text("precision", precision)
        if source_prefix is not None:
            check_text("source_prefix", source_prefix)
        if cache_megabytes is not None:
            cache_megabytes = as_integer("cache_megabytes", cache_megabytes, smallest=1)
        tensor_parallel = as_integer("tensor_parallel", tensor_parallel, smallest=1)
        languages = as_languages(source_language, target_language)
        chat_options = as_chat_options(chat, instruction, system_prompt)
        models = []
        for member in members:
            stored = member if isinstance(member, StoredModel) else open_any_model(member)
            stored = stored.with_prefix(source_prefix).with_chat(chat_options)
            models.append(stored.with_languages(*languages))
        if tensor_parallel > 1:
            card = shared_card(models)
            translator = cls(open_on_ranks(models, device, precision, tensor_parallel), card)
            translator._has_ranks = True
            if cache_megabytes is not None:
                translator.searcher.limit_cache(cache_megabytes)
            return translator
        loaded = load_models(models, device, precision, cache_megabytes)
        translator = cls(loaded.searcher, loaded.card)
        translator._load_arguments = loaded.arguments
        return translator

    def for_languages(self, source: str | None, target: str | None) -> Translator:
        """Return a Translator for other languages that shares the loaded model.

        None keeps the current language. Only the original can be sent to another process.
        """
        if source is None and target is None:
            return self
        return self._with_card(self.card.with_languages(*as_languages(source, target)))

    def _for_call(self, source: str | None, target: str | None, chat: bool | None) -> Translator:
        """Return a Translator with the languages and the `chat` switch of one call."""
        translator = self.for_languages(source, target)
        if chat is None:
            return translator
        return self._with_card(translator.card.with_chat(as_chat_options(chat)))

    def _with_card(self, card: ModelCard) -> Translator:
        translator = copy.copy(self)
        translator.searcher = self.searcher
        translator.card = card
        translator._load_arguments = None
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
        """Return one translation for each line. A blank line gives an empty string.

        A translation has at most `max_length` tokens. `translate_n_best` explains `options`.
        """
        if "n_best" in options:
            raise UserError("translate takes no n_best. Call translate_n_best instead.")
        results = self.translate_n_best(
            sources, 1, beam, batch_size, max_length, length_penalty, **options
        )
        return [translations[0].text for translations in results]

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
        source_language: str | None = None,
        target_language: str | None = None,
        chat: bool | None = None,
        first_line_number: int = 1,
        **options: Any,
    ) -> list[list[Translation]]:
        """Return up to `n_best` translations for each line, best first.

        `options` may be any other keys of the `decoding` config, such as `temperature` or `mbr`.
        `tag` must be a tag that the model was trained with. Each output starts with
        `target_prefix`, which is either one string or a list with a string for each line.

        A source that is too long for the model is cut, and so is an output that reaches
        `max_length`. A warning gives the line number, counted from `first_line_number`.
        """
        n_best = as_integer("n_best", n_best, smallest=1)
        options.update(
            beam=beam, batch_size=batch_size, max_length=max_length, length_penalty=length_penalty
        )
        translator = self._for_call(source_language, target_language, chat)
        call = translator._prepare(sources, n_best, tag, target_prefix, first_line_number, options)
        with explain_nan():
            results = iter(search(self.searcher, list(filter(None, call.requests)), call.options))
        tokenizer = self.card.tokenizers.target
        answers = [
            rank_hypotheses(tokenizer, request, next(results), n_best, call.options)
            if request
            else EMPTY_ANSWER
            for request in call.requests
        ]
        self._warn_about_outputs(call, answers)
        return [list(answer.translations) for answer in answers]

    def stream(self, source: str, **options: Any) -> Generator[str, None, None]:
        """Translate one text, and yield each piece of the output as soon as it is certain.

        The pieces join to the result of `translate([source], **options)`, and none is empty.
        Closing the generator stops the search and frees its part of the KV cache.
        """
        check_text("source", source)
        if "n_best" in options:
            raise UserError("stream takes no n_best. Call translate_n_best instead.")
        tag, target_prefix = options.pop("tag", None), options.pop("target_prefix", None)
        line_number = options.pop("first_line_number", 1)
        languages = options.pop("source_language", None), options.pop("target_language", None)
        call = self._for_call(*languages, options.pop("chat", None))._prepare(
            [source], 1, tag, target_prefix, line_number, options
        )
        return stream_translation(
            self.searcher,
            self.card.tokenizers.target,
            call.requests[0],
            call.options,
            on_answer=lambda answer: self._warn_about_outputs(call, [answer]),
        )

    def score(
        self,
        sources: Iterable[str],
        targets: Iterable[str],
        *,
        tag: str | None = None,
        source_language: str | None = None,
        target_language: str | None = None,
        chat: bool | None = None,
    ) -> list[float]:
        """Return the natural log-probability of each target and its end token, given its source."""
        self._check_tag(tag)
        encode = self._for_call(source_language, target_language, chat).encode
        source_ids = [encode(text, tag=tag) for text in as_texts("sources", sources)]
        target_ids = [encode(text, "target") for text in as_texts("targets", targets)]
        if len(source_ids) != len(target_ids):
            raise UserError(f"there are {len(source_ids)} sources but {len(target_ids)} targets.")
        limit = self.card.spec.max_positions
        for line_number, (source, target) in enumerate(zip(source_ids, target_ids), start=1):
            length = self.card.spec.positions_needed(len(source), len(target))
            if length > limit:
                raise UserError(
                    f"line {line_number} has {length} tokens, but the model takes at most {limit}."
                    f"{self.card.spec.length_limit_reason} Shorten or remove that pair."
                )
        return self.scoring_engine().score(source_ids, target_ids)

    def encode(self, text: str, side: str = "source", tag: str | None = None) -> list[int]:
        """Return the ids that the model sees for `text`, with the prefix, tag and special ids."""
        self.card.check_languages_are_set()
        if side == "source":
            return self.card.prompt_encoder.sources([tagged(*self._split_tag(tag, text))])[0]
        return self.card.prompt_encoder.targets([self._trim(text)])[0]

    def requests(
        self,
        sources: Iterable[str],
        tag: str | None,
        target_prefix: str | Iterable[str] | None,
        options: SearchOptions,
        first_line_number: int = 1,
    ) -> list[SearchRequest | None]:
        """Return a search request for each line, or None for a line with nothing to translate."""
        self._check_tag(tag)
        self.card.check_languages_are_set()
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
            self._build_request(*self._split_tag(tag, text), prefix, line_number, options)
            for line_number, (text, prefix) in enumerate(
                zip(texts, prefixes), start=first_line_number
            )
        ]

    def _prepare(
        self,
        sources: Iterable[str],
        n_best: int,
        tag: str | None,
        target_prefix: str | Iterable[str] | None,
        first_line_number: int,
        overrides: dict[str, Any],
    ) -> _Call:
        """Check the arguments of a translation, tokenize its lines, and warn about cut sources."""
        first_line_number = as_integer("first_line_number", first_line_number, smallest=0)
        check_option_types(overrides)
        options = search_options(self.card, n_best, **overrides)
        texts = as_texts("sources", sources, first_line_number)
        requests = self.requests(texts, tag, target_prefix, options, first_line_number)
        if reason := self.searcher.unsupported_reason(options, n_best):
            raise UserError(reason)
        for request in requests:
            if request and request.cut_from:
                logger.warning(
                    "line %d has %d tokens, which is over the model's limit, so it is cut to %d "
                    "tokens.",
                    request.line_number,
                    request.cut_from,
                    len(request.source),
                )
        return _Call(texts, requests, options, first_line_number)

    def _warn_about_outputs(self, call: _Call, answers: list[Answer]) -> None:
        with line_warnings() as warnings:
            lines = enumerate(zip(call.texts, call.requests, answers), call.first_line_number)
            for line_number, (text, request, answer) in lines:
                if request and answer.is_cut:
                    message = self._describe_cut_output(request, call.options)
                    warnings.warn(LineProblem.CUT_OUTPUT, line_number, message)
                elif not request and not is_blank(text):
                    message = (
                        f"the model's tokenizer removes all text of line {line_number}, so the "
                        "output for that line is empty."
                    )
                    warnings.warn(LineProblem.NO_TOKENS, line_number, message)

    def _check_tag(self, tag: str | None) -> None:
        if tag is not None:
            check_text("tag", tag)
        self.card.check_tag(tag)

    def _trim(self, text: str) -> str:
        """Remove the leading and trailing white space that the model did not see in training."""
        if self.card.strips_text:
            return without_line_end(text).strip()
        # A line end is part of the text only if a decoder-only model continues that text.
        is_continued = not (self.card.spec.has_encoder or self.card.chat.is_active)
        return text if is_continued else without_line_end(text)

    def _split_tag(self, tag: str | None, source: str) -> tuple[str | None, str]:
        """Return the tag and the trimmed text of a source.

        A source from a test set already starts with its tag. If `tag` is not set, a known tag at
        the start of `source` is split off.
        """
        if isinstance(source, Conversation):
            return tag, source
        if not tag:
            for known_tag in sorted(self.card.tags, key=len, reverse=True):
                if source.startswith(f"{known_tag} ") and not is_blank(source[len(known_tag) :]):
                    return known_tag, self._trim(source[len(known_tag) + 1 :])
        return tag, self._trim(source)

    def _build_request(
        self,
        tag: str | None,
        text: str,
        target_prefix: str,
        line_number: int,
        options: SearchOptions,
    ) -> SearchRequest | None:
        """Tokenize one line and its target prefix, and cut the line if it is too long."""
        source, target = self.card.tokenizers
        if is_blank(text) or source.removes_all_text(text):  # The model would invent a sentence.
            return None
        ids = self.card.prompt_encoder.sources([tagged(tag, text)])[0]
        cut_from = 0
        if len(ids) > self.card.spec.max_positions:
            cut_from = len(ids)
            ids = self._cut_source(ids, tag, text, line_number, options)
        if is_blank(target_prefix):
            return SearchRequest(ids, (), line_number, cut_from)
        prefix = self.card.prompt_encoder.answer_text(self._trim(target_prefix).rstrip(" "))
        if options.forced_first_id is None:
            prefix = [*target.opening, *prefix]
        elif prefix[:1] != [options.forced_first_id]:
            # The forced token replaces the first opening token, as it does without a prefix.
            prefix = [options.forced_first_id, *target.opening[1:], *prefix]
        limit = options.output_limit(ids)
        if len(prefix) >= limit or not set(target.eos_ids).isdisjoint(prefix):
            raise UserError(
                f"the target prefix of line {line_number} has {len(prefix)} tokens. It must have "
                f"fewer than {limit} tokens and must not contain the end token. Shorten the "
                "prefix, or raise max_length."
            )
        return SearchRequest(ids, prefix, line_number, cut_from)

    def _cut_source(
        self, ids: list[int], tag: str | None, text: str, line_number: int, options: SearchOptions
    ) -> list[int]:
        """Shorten a source that is too long for the model.

        For a model with an encoder, the end of the source is removed. For a decoder-only model, the
        beginning is removed, and space is left for the output. The start token, the source prefix
        and the tag are always kept, and so are an instruction and a chat template.
        """
        spec = self.card.spec
        if spec.length_limit_reason:
            raise UserError(
                f"line {line_number} has {len(ids)} tokens, but the model takes at most "
                f"{spec.max_positions}.{spec.length_limit_reason} Shorten that line."
            )
        kept_length = spec.max_positions
        if not spec.has_encoder:
            kept_length -= min(options.max_length, kept_length // 2)
        head, tail = self.card.prompt_encoder.frame(tag, text)
        if len(head) + len(tail) >= kept_length:
            added_text = "source prefix and the tag"
            if self.card.chat.is_active:
                added_text = "instruction, the system prompt and the chat template"
            raise UserError(
                f"line {line_number} must be cut to {kept_length} tokens, but the {added_text} "
                "leave no room for its text. Shorten them or the line."
            )
        if spec.has_encoder:
            return [*ids[: kept_length - len(tail)], *tail]
        return [*head, *ids[len(head) - kept_length :]]

    def _describe_cut_output(self, request: SearchRequest, options: SearchOptions) -> str:
        limit = options.output_limit(request.source)
        longest = self.card.spec.max_positions
        if not self.card.spec.has_encoder:
            longest += 1 - len(request.source)
        if limit == longest:
            advice = f"This is the model's length limit.{self.card.spec.length_limit_reason}"
        else:
            advice = self.searcher.max_length_advice
        return f"the output of line {request.line_number} is cut at {limit} tokens. {advice}"
