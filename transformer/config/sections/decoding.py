"""The decoding options. Every model stores a set of them as its defaults.

Each option is declared only here. The keywords of `Translator` are the fields of `DecodingConfig`.
A field that is marked with `Exposed` is also a command-line flag and a field of `POST /translate`.
"""

import typing
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, Optional

from pydantic import Field, model_validator
from pydantic.fields import FieldInfo

from transformer.config.fields import Count, Integer, Number, Positive, Section

MAX_BEAM = 256
SAMPLING_KEYS = ("samples", "temperature", "top_k", "top_p", "seed")


@dataclass(frozen=True)
class Exposed:
    """Marks a field of `DecodingConfig` as a command-line flag and a field of HTTP requests."""

    help: str  # This is shown by `--help` and in the OpenAPI description.
    metavar: str = "N"  # This stands for the flag's value in `--help`.
    in_http: bool = True


class DecodingConfig(Section):
    """These keys control how the output is generated. A model stores them as its defaults."""

    # The number of hypotheses kept for each sentence. 1 is greedy search. Sampling does not use it.
    beam: Annotated[
        Count, Field(le=MAX_BEAM), Exposed("Set the beam size. A beam of 1 is greedy search.")
    ] = 4
    # The maximum number of output tokens. The default is `model.max_positions`.
    max_length: Annotated[Optional[Count], Exposed("Generate at most this many tokens.")] = None
    # The minimum number of output tokens before the end token.
    min_length: Annotated[Integer, Exposed("Generate at least this many tokens.")] = 0
    # The exponent w in the score of a hypothesis, which is log-probability / length^w.
    length_penalty: Annotated[
        Number,
        Field(le=10),
        Exposed("Set the length penalty. A higher value gives longer outputs.", "W"),
    ] = 1.0
    # How the length penalty measures length: `gnmt` uses (5 + tokens) / 6, and `plain` uses the
    # number of tokens.
    length_measure: Literal["gnmt", "plain"] = "gnmt"
    # Stop as soon as `beam` hypotheses have ended, even if a better hypothesis could still follow.
    early_stopping: bool = False
    # No n-gram of this many tokens may occur twice. The n-grams of a prompt also count.
    no_repeat_ngram: Annotated[Integer, Exposed("Never repeat an n-gram of this many tokens.")] = 0
    # A value above 1 makes a token less likely if it has already occurred. As in transformers, the
    # penalty applies to the logit, or to the log-probability if the beam is larger than 1.
    repetition_penalty: Annotated[
        Positive,
        Field(ge=0.01, le=100),
        Exposed("A value above 1 makes a token less likely if it has already occurred.", "P"),
    ] = 1.0
    # The id that every output must start with. A forced token counts as having probability 1.
    forced_first_id: Optional[Integer] = None
    # Force the end token when an output reaches `max_length`.
    forced_end: bool = False
    # The ids that are never generated. mindseq's special ids are banned in the same way.
    banned_ids: list[Integer] = Field(default=[])
    # In beam search, rescale the probabilities to add up to 1 after tokens have been banned or
    # penalised. This is slower, because the search then reads the whole vocabulary at each step.
    renormalize: bool = False
    # Sample each token at random instead of using beam search.
    sample: Annotated[
        bool, Exposed("Sample each token at random. Any other sampling option also turns this on.")
    ] = False
    # The number of outputs that are sampled and ranked. The default is `n_best`, or 16 with `mbr`.
    samples: Annotated[
        Optional[Count],
        Field(le=MAX_BEAM),
        Exposed(
            "Sample and rank this many outputs. The default is the n-best size, or 16 with MBR."
        ),
    ] = None
    # The logits are divided by this value before sampling.
    temperature: Annotated[
        Positive,
        Field(ge=1e-3, le=1e3),
        Exposed("Divide the logits by this value before sampling.", "T"),
    ] = 1.0
    # Sample only from this many of the most likely tokens. 0 means all tokens.
    top_k: Annotated[
        Integer, Exposed("Sample only from this many of the most likely tokens.", "K")
    ] = 0
    # After `top_k`, sample only from the most likely tokens whose probabilities add up to this
    # value.
    top_p: Annotated[
        Positive,
        Field(le=1),
        Exposed("Sample only from the most likely tokens that add up to this probability.", "P"),
    ] = 1.0
    # The seed and the line number together determine the samples of a line. Without a seed, the
    # samples differ every time.
    seed: Annotated[
        Optional[Integer], Exposed("Set the random seed, so that sampling is reproducible.")
    ] = None
    # Use minimum Bayes risk (MBR) decoding: rank each hypothesis by its mean chrF against all the
    # hypotheses.
    mbr: Annotated[
        bool, Exposed("Choose the hypothesis that agrees most with the others, measured by chrF.")
    ] = False
    # The number of sentences that are decoded together.
    batch_size: Annotated[Count, Exposed("Decode this many sentences together.", in_http=False)] = (
        32
    )

    @model_validator(mode="after")
    def _sampling_keys_need_sampling(self) -> "DecodingConfig":
        if not self.sample:
            for key in SAMPLING_KEYS:
                if getattr(self, key) != DecodingConfig.model_fields[key].default:
                    raise ValueError(f"decoding.{key} needs decoding.sample: true")
        return self

    def with_keys(self, overrides: dict[str, Any]) -> "DecodingConfig":
        """Return a copy with `overrides` applied, which are the `decoding` keys of a config.

        `sample: false` also resets the other sampling options to their defaults.
        """
        reset_keys = set(SAMPLING_KEYS) if overrides.get("sample") is False else None
        return DecodingConfig.model_validate({**self.model_dump(exclude=reset_keys), **overrides})

    def with_options(self, overrides: dict[str, Any]) -> "DecodingConfig":
        """Return a copy with flags or keywords applied. Any sampling option turns sampling on."""
        implied = {"sample": True} if overrides.keys() & set(SAMPLING_KEYS) else {}
        return self.with_keys({**implied, **overrides})


class ExposedOption(NamedTuple):
    """Everything that is needed to make a flag or an HTTP field from a decoding option."""

    value_type: type  # This is bool, int or float.
    bounds: dict[str, float]  # The keys are Pydantic's: ge, gt, le and lt.
    help: str
    metavar: str
    in_http: bool


def exposed_options() -> dict[str, ExposedOption]:
    """Return the fields of `DecodingConfig` that are marked with `Exposed`, by name."""
    options = {}
    for name, field in DecodingConfig.model_fields.items():
        parts = [*_flatten_annotation(field.annotation), *field.metadata]
        marker = next((part for part in parts if isinstance(part, Exposed)), None)
        if marker is None:
            continue
        value_type = next(part for part in parts if part in (bool, int, float))
        bounds = {
            key: getattr(part, key)
            for part in parts
            for key in ("ge", "gt", "le", "lt")
            if hasattr(part, key)
        }
        options[name] = ExposedOption(
            value_type, bounds, marker.help, marker.metavar, marker.in_http
        )
    return options


def _flatten_annotation(annotation: Any) -> Iterator[Any]:
    """Yield the plain types and the constraints inside `Optional` and `Annotated`."""
    if isinstance(annotation, FieldInfo):
        yield from annotation.metadata
    elif arguments := typing.get_args(annotation):
        for argument in arguments:
            yield from _flatten_annotation(argument)
    else:
        yield annotation
