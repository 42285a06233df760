"""`ModelSpec`, the complete description of a model's architecture."""

from typing import Optional

import numpy as np

from transformer.config.schema import Config
from transformer.config.sections.model import ModelConfig, Size, VocabularySize
from transformer.kernels.heads import AttentionHeads
from transformer.model.weight_table import WeightTable, build_weight_table
from transformer.utils.tensor_files import Shapes


class ModelSpec(ModelConfig):
    """The `model` section of a config, with the vocabulary sizes and the maximum length added."""

    vocab_size: VocabularySize
    source_vocab_size: Optional[VocabularySize] = None  # None if both sides share a vocabulary
    max_positions: Size  # the length of the longest sentence, including its end token

    @classmethod
    def from_config(cls, config: Config) -> "ModelSpec":
        return cls(
            **config.model.model_dump(exclude={"max_positions"}),
            vocab_size=config.tokenizer.vocab_size,
            source_vocab_size=config.tokenizer.source_vocab_size,
            max_positions=config.model.max_positions or config.data.max_length,
        )

    @property
    def has_encoder(self) -> bool:
        return self.encoder_layers > 0

    @property
    def output_table_name(self) -> str:
        """The name of the weight that the output projection multiplies."""
        return "target_embedding" if self.tie_output else "output_embedding"

    @property
    def token_weight_names(self) -> list[str]:
        """The names of the weights that have one row for each token."""
        is_present = {
            "target_embedding": True,
            "source_embedding": not self.share_embeddings,
            "output_embedding": not self.tie_output,
            "output_bias": self.output_bias,
        }
        return [name for name, present in is_present.items() if present]

    @property
    def final_norm(self) -> str:
        """The name of the norm whose result the output projection reads."""
        if self.norm_position == "pre":
            return "decoder.norm"
        return f"decoder.layers.{self.decoder_layers - 1}.feed_forward.norm"

    @property
    def attention_heads(self) -> AttentionHeads:
        group = self.heads // (self.kv_heads or self.heads)
        return AttentionHeads(self.heads, self.head_size, self.scale_attention, group)

    @property
    def length_limit_reason(self) -> str:
        """A sentence, after a space, that explains `max_positions`. It is empty for most models."""
        if self.sliding_window != self.max_positions:
            return ""
        return " mindseq does not implement attention beyond the model's sliding_window."

    def positions_needed(self, source_length: int, target_length: int) -> int:
        """Return how many positions a pair needs. The model has `max_positions` of them."""
        if self.has_encoder:
            return max(source_length, target_length)
        return source_length + target_length - 1

    def training_flops_per_token(self, sources: np.ndarray, targets: np.ndarray) -> float:
        """Return the matmul FLOPs per target token, for the forward and backward pass together.

        `sources` and `targets` hold the lengths of the pairs over which the mean is taken.
        """
        sources, targets = sources.astype(float), targets.astype(float)
        width = self.hidden_size
        query_width, key_width, _ = self.attention_heads.widths
        ffn_matrices = 3 if self.gated_ffn else 2
        # The counts below are multiply-adds. One multiply-add costs 6 FLOPs in training.
        per_token = width * (2 * query_width + 2 * key_width + ffn_matrices * self.ffn_size)
        decoder_lengths = targets if self.has_encoder else sources + targets - 1
        # Only half of the scores of a causal attention are counted.
        decoder_layer = decoder_lengths * (per_token + query_width * decoder_lengths)
        if self.has_encoder:
            decoder_layer += (
                2 * targets * query_width * (width + sources) + 2 * sources * width * key_width
            )
        encoder_layer = sources * (per_token + 2 * query_width * sources)
        all_layers = self.encoder_layers * encoder_layer + self.decoder_layers * decoder_layer
        return float(6 * (all_layers.sum() / targets.sum() + width * self.vocab_size))

    def weight_table(self) -> WeightTable:
        """Return the description of each weight of this model, without building the model."""
        return build_weight_table(
            self,
            self.attention_heads,
            vocab_size=self.vocab_size,
            source_vocab_size=self.source_vocab_size or self.vocab_size,
            max_positions=self.max_positions,
        )

    def weight_shapes(self) -> Shapes:
        """Return the shape of each weight in the weight table, by the weight's name."""
        return {name: info.shape for name, info in self.weight_table().items()}
