"""The bodies of requests and answers, which the OpenAPI description is made from."""

# Pydantic evaluates these annotations, and Python 3.9 cannot evaluate `X | None`.

from typing import Optional, Union

from pydantic import BaseModel, ConfigDict, Field


class TranslationRequest(BaseModel):
    """An option that is left out takes the model's default."""

    model_config = ConfigDict(
        extra="forbid", strict=True, json_schema_extra={"examples": [{"texts": ["Good morning."]}]}
    )

    texts: list[str]
    tag: Optional[str] = Field(None, description="Put before each text, as a corpus's tag was.")
    target_prefix: Union[str, list[str], None] = Field(
        None, description="One, or one for each text."
    )
    n_best: Optional[int] = Field(None, description="Adds `n_best` to the answer.")
    beam: Optional[int] = None
    max_length: Optional[int] = None
    min_length: Optional[int] = None
    length_penalty: Optional[float] = None
    no_repeat_ngram: Optional[int] = None
    repetition_penalty: Optional[float] = None
    sample: Optional[bool] = None
    samples: Optional[int] = None
    temperature: Optional[float] = None
    top_k: Optional[int] = None
    top_p: Optional[float] = None
    seed: Optional[int] = None
    mbr: Optional[bool] = None


class Ranked(BaseModel):
    text: str
    score: float
    log_prob: float


class TranslationAnswer(BaseModel):
    translations: list[str]
    n_best: Optional[list[list[Ranked]]] = None
    cut: Optional[list[int]] = Field(
        None, description="The places, from 0, of texts that were too long."
    )
    cut_outputs: Optional[list[int]] = Field(
        None,
        description="The places, from 0, of texts with a translation that the length limit cut.",
    )


class Problem(BaseModel):
    detail: str
