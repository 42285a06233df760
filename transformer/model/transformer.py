"""The encoder-decoder Transformer over packed rows."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from mindspore import Parameter, Tensor, nn

from transformer.kernels.basic import reshape
from transformer.model import segments
from transformer.model.embeddings import Embedding
from transformer.model.layers import DecoderLayer, EncoderLayer
from transformer.model.parts import Parts
from transformer.model.spec import ModelSpec
from transformer.runtime.backend import Backend


class Stack(nn.Cell):
    """An embedding, layers, and the last norm that a pre-norm stack needs."""

    def __init__(self, parts: Parts, layer: type[nn.Cell], depth: int) -> None:
        super().__init__()
        self.embedding = Embedding(parts)
        self.layers = nn.CellList([layer(parts) for _ in range(depth)])
        self.norm = parts.norm() if parts.spec.norm_position == "pre" else nn.Identity()

    def embed(self, table: Tensor, ids: Tensor, mask: Tensor, noise: Tensor | None) -> Tensor:
        ids = reshape(ids * segments.is_real(mask), (-1,))  # padding may hold any id
        return self.embedding(table, ids, reshape(segments.positions(mask), (-1,)), noise)

    def attention_mask(self, query_mask: Tensor, key_mask: Tensor, causal: bool) -> Tensor:
        kernel = self.layers[0].self_attention.attention
        return kernel.prepare(segments.visible_keys(query_mask, key_mask, causal))


class Transformer(nn.Cell):
    """Ids and masks are int32 [rows, length]. Dropout is on only where `noise` is given."""

    def __init__(
        self, spec: ModelSpec, backend: Backend, seed: int = 0, one_hot_embeddings: bool = False
    ) -> None:
        super().__init__()
        self.spec, self.backend = spec, backend
        self.share_embeddings, self.tie_output = spec.share_embeddings, spec.tie_output
        parts = Parts(spec, backend, seed, one_hot_embeddings)
        self.target_embedding = parts.table("target_embedding", spec.vocab_size)
        if not spec.share_embeddings:
            pieces = spec.source_vocab_size or spec.vocab_size
            self.source_embedding = parts.table("source_embedding", pieces)
        if not spec.tie_output:
            self.output_embedding = parts.table("output_embedding", spec.vocab_size)
        self.encoder = Stack(parts, EncoderLayer, spec.encoder_layers)
        self.decoder = Stack(parts, DecoderLayer, spec.decoder_layers)

    def output_table(self) -> Tensor:
        return self.target_embedding if self.tie_output else self.output_embedding

    def encode(self, ids: Tensor, mask: Tensor, noise: Tensor | None) -> Tensor:
        table = self.target_embedding if self.share_embeddings else self.source_embedding
        states = self.encoder.embed(table, ids, mask, noise)
        self_mask = self.encoder.attention_mask(mask, mask, False)
        for layer in self.encoder.layers:
            states = layer(states, self_mask, noise)
        return self.encoder.norm(states)  # [rows * length, C]

    def construct(
        self,
        source_ids: Tensor,
        source_mask: Tensor,
        target_ids: Tensor,
        target_mask: Tensor,
        source_noise: Tensor | None = None,
        target_noise: Tensor | None = None,
    ) -> Tensor:
        """The decoder's last states, fp32 [rows * length, C]."""
        memory = self.encode(source_ids, source_mask, source_noise)
        states = self.decoder.embed(self.target_embedding, target_ids, target_mask, target_noise)
        self_mask = self.decoder.attention_mask(target_mask, target_mask, True)
        cross_mask = self.decoder.attention_mask(target_mask, source_mask, False)
        for layer in self.decoder.layers:
            states = layer(states, memory, self_mask, cross_mask, target_noise)
        return self.decoder.norm(states)

    def named_weights(self) -> dict[str, Parameter]:
        """By their place in the model, whatever prefixes outer cells have given them."""
        return {name: one for name, one in self.parameters_and_names() if one.requires_grad}

    def export_weights(self) -> dict[str, np.ndarray]:
        return {name: weight.asnumpy().copy() for name, weight in self.named_weights().items()}

    def load_weights(self, arrays: Mapping[str, np.ndarray]) -> None:
        own = self.named_weights()
        for name in sorted(own.keys() | arrays.keys()):
            if name not in own or name not in arrays or arrays[name].shape != own[name].shape:
                raise ValueError(f"the weight {name} is missing, unexpected or of another shape")
        for name, weight in own.items():
            weight.set_data(Tensor(np.asarray(arrays[name], np.float32)))
