"""All that fixes a model's weights and their meaning."""

from typing import Optional

from transformer.config.fields import Count
from transformer.config.schema import Config, ModelConfig


class ModelSpec(ModelConfig):
    vocab_size: Count
    source_vocab_size: Optional[Count] = None  # if the source has a vocabulary of its own
    max_positions: Count  # the longest sentence, with its end token

    @classmethod
    def from_config(cls, config: Config) -> "ModelSpec":
        return cls(
            **config.model.model_dump(),
            vocab_size=config.tokenizer.vocab_size,
            source_vocab_size=config.tokenizer.source_vocab_size,
            max_positions=config.data.max_length,
        )
