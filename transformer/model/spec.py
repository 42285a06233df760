"""All that fixes a model's weights and their meaning."""

from typing import Optional

import numpy as np

from transformer.config.schema import Config
from transformer.config.sections.model import ModelConfig, Size, VocabularySize
from transformer.kernels.heads import AttentionHeads
from transformer.utils.tensor_files import Shapes


class ModelSpec(ModelConfig):
    vocab_size: VocabularySize
    source_vocab_size: Optional[VocabularySize] = None  # if the source has a vocabulary of its own
    max_positions: Size  # the longest sentence, with its end token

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
    def attention_heads(self) -> AttentionHeads:
        return AttentionHeads(
            self.heads,
            self.head_size,
            self.scale_attention,
            self.heads // (self.kv_heads or self.heads),
        )

    def positions_of(self, source_length: int, target_length: int) -> int:
        """What a pair needs of `max_positions`."""
        return (
            max(source_length, target_length)
            if self.has_encoder
            else source_length + target_length - 1
        )

    def training_operations(self, sources: np.ndarray, targets: np.ndarray) -> float:
        """Of the matmuls, forward and backward, a target token of pairs with these lengths."""
        sources, targets = sources.astype(float), targets.astype(float)
        width, (heads, keys, _) = self.hidden_size, self.attention_heads.widths
        layer = width * (2 * heads + 2 * keys + (2 + self.gated_ffn) * self.ffn_size)
        read = targets if self.has_encoder else sources + targets - 1
        decoder = read * (layer + heads * read)  # half of a causal attention's scores count
        if self.has_encoder:
            decoder += 2 * targets * heads * (width + sources) + 2 * sources * width * keys
        encoder = sources * (layer + 2 * heads * sources)
        products = self.encoder_layers * encoder + self.decoder_layers * decoder
        return float(6 * (products.sum() / targets.sum() + width * self.vocab_size))

    def weight_shapes(self) -> Shapes:
        """Those of `Transformer`, by their stable names, worked out without MindSpore."""
        width = self.hidden_size
        shapes: Shapes = {"target_embedding": (self.vocab_size, width)}
        if not self.share_embeddings:
            shapes["source_embedding"] = (self.source_vocab_size or self.vocab_size, width)
        if not self.tie_output:
            shapes["output_embedding"] = (self.vocab_size, width)
        if self.output_bias:
            shapes["output_bias"] = (self.vocab_size,)
        for stack, depth in (("encoder", self.encoder_layers), ("decoder", self.decoder_layers)):
            if depth:
                own = self._stack_shapes(depth, stack == "decoder" and self.has_encoder)
                shapes.update({f"{stack}.{name}": shape for name, shape in own.items()})
        return shapes

    def _stack_shapes(self, depth: int, has_memory: bool) -> Shapes:
        width, inner, (heads, keys, _) = (
            self.hidden_size,
            self.ffn_size,
            self.attention_heads.widths,
        )
        attention = {
            "self_attention.qkv": (heads + 2 * keys, width),
            "self_attention.output": (width, heads),
        }
        if has_memory:
            attention["cross_attention.query"] = (heads, width)
            attention["cross_attention.kv"] = (2 * keys, width)
            attention["cross_attention.output"] = (width, heads)
        feed_forward = {"feed_forward.up": (inner, width), "feed_forward.down": (width, inner)}
        if self.gated_ffn:
            feed_forward["feed_forward.gate"] = (inner, width)
        shapes: Shapes = {}
        norms = ["norm"] * (self.norm_position == "pre") + ["embedding.norm"] * self.embedding_norm
        for index in range(depth):
            for name, shape in {**attention, **feed_forward}.items():
                shapes[f"layers.{index}.{name}.weight"] = shape
                if self.attention_bias if name in attention else self.ffn_bias:
                    shapes[f"layers.{index}.{name}.bias"] = shape[:1]
                norms.append(f"layers.{index}.{name.split('.')[0]}.norm")
        for kind in ("gamma", "beta") if self.norm == "layer" else ("gamma",):
            shapes.update({f"{name}.{kind}": (width,) for name in norms})
        if self.positions == "learned":
            shapes["embedding.positions"] = (self.max_positions, width)
        if self.positions == "relative":
            shapes["relative_bias.weight"] = (self.relative_buckets, self.heads)
        return shapes
