"""The options of a search. A model carries its own as defaults."""

from typing import Annotated, Any, Literal, Optional

from pydantic import Field, model_validator

from transformer.config.fields import Count, Integer, Number, Positive, Section

MAX_BEAM = 256
SAMPLING_KEYS = ("samples", "temperature", "top_k", "top_p", "seed")


class DecodingConfig(Section):
    # Hypotheses for each sentence; 1 is greedy search. It has no part in sampling.
    beam: Annotated[Count, Field(le=MAX_BEAM)] = 4
    length_penalty: Annotated[Number, Field(le=10)] = 1.0  # w in log-probability / length^w.
    # The length in that penalty: `gnmt` is (5 + tokens) / 6, and `plain` is the tokens.
    length_measure: Literal["gnmt", "plain"] = "gnmt"
    early_stopping: bool = False  # Stop once `beam` have ended, though a better one may follow.
    max_length: Optional[Count] = None  # The most output tokens; by default `model.max_positions`.
    min_length: Integer = 0  # Tokens before the end token.
    no_repeat_ngram: Integer = 0  # No run of this many tokens occurs twice. A prompt counts too.
    # Above 1, a token that has occurred is less likely. As in transformers, it acts on the logit,
    # but in a search with several beams on the log-probability.
    repetition_penalty: Annotated[Positive, Field(ge=0.01, le=100)] = 1.0
    forced_first_id: Optional[Integer] = None  # The first token. A forced one counts as certain.
    forced_end: bool = False  # Force an end token at `max_length`.
    banned_ids: list[Integer] = Field(default=[])  # Never written, like our own special ids.
    sample: bool = False  # Draw each token at random.
    # How many are drawn and ranked. By default those that are asked for, or 16 with `mbr`.
    samples: Optional[Annotated[Count, Field(le=MAX_BEAM)]] = None
    temperature: Annotated[Positive, Field(ge=1e-3, le=1e3)] = 1.0  # Divides the logits.
    top_k: Integer = 0  # Draw from this many likeliest tokens; 0 is all.
    top_p: Annotated[Positive, Field(le=1)] = 1.0  # Then from the fewest that make up this share.
    seed: Optional[Integer] = None  # With a line's number, it fixes the draws; else they are new.
    mbr: bool = False  # Rank the hypotheses by their mean chrF against all of them.
    batch_size: Count = 32  # Sentences at a time.

    @model_validator(mode="after")
    def _sampling_keys_need_sampling(self) -> "DecodingConfig":
        for key in () if self.sample else SAMPLING_KEYS:
            if getattr(self, key) != DecodingConfig.model_fields[key].default:
                raise ValueError(f"decoding.{key} needs decoding.sample: true")
        return self

    def with_keys(self, given: dict[str, Any]) -> "DecodingConfig":
        """`sample: false` sets our options of sampling aside."""
        own = self.model_dump(exclude=set(SAMPLING_KEYS) if given.get("sample") is False else None)
        return DecodingConfig.model_validate({**own, **given})

    def with_options(self, given: dict[str, Any]) -> "DecodingConfig":
        """For flags and keywords, where giving an option of sampling asks for it."""
        implied = {"sample": True} if given.keys() & set(SAMPLING_KEYS) else {}
        return self.with_keys({**implied, **given})
