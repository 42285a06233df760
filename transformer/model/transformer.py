"""The Transformer over packed rows: an encoder and a decoder, or a decoder alone."""

from __future__ import annotations

from collections.abc import Mapping

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from transformer.config.sections.model import FinetuneConfig
from transformer.kernels import segments
from transformer.kernels.basic_ops import cast, reshape
from transformer.model.embeddings import DISTANCES, Embedding
from transformer.model.layer_factory import LayerFactory, Linear
from transformer.model.layers import DecoderLayer, SelfAttentionLayer
from transformer.model.lora import plan_finetuning
from transformer.model.spec import ModelSpec
from transformer.runtime.backend import Backend

_BIAS_COLUMNS = 16  # the NPU's alignment


class Stack(nn.Cell):
    """An embedding, layers, and the last norm that a pre-norm stack needs."""

    def __init__(self, parts: LayerFactory, layer: type[nn.Cell], depth: int, causal: bool) -> None:
        super().__init__()
        self.causal, self.has_distances = causal, parts.spec.positions in DISTANCES
        self.embedding = Embedding(parts)
        if self.has_distances:
            self.relative_bias = DISTANCES[parts.spec.positions](parts, causal)  # its weight's name
        self.layers = nn.CellList([layer(parts) for _ in range(depth)])
        self.norm = parts.norm() if parts.spec.norm_position == "pre" else nn.Identity()

    def embed(
        self, table: Tensor, ids: Tensor, mask: Tensor, dropout_seed: Tensor | None
    ) -> Tensor:
        ids = reshape(ids * segments.is_real(mask), (-1,))  # padding may hold any id
        return self.embedding(table, ids, reshape(segments.positions(mask), (-1,)), dropout_seed)

    def attention_mask(self, query_mask: Tensor, key_mask: Tensor, causal: bool) -> Tensor:
        return self.layers[0].self_attention.attention.mask(query_mask, key_mask, causal)

    def self_mask(self, mask: Tensor) -> Tensor:
        return self.attention_mask(mask, mask, self.causal)

    def distances(self, mask: Tensor) -> Tensor | None:
        if self.has_distances:
            return self.relative_bias(segments.columns(mask), segments.columns(mask))
        return None

    def without_memory(
        self, table: Tensor, ids: Tensor, mask: Tensor, dropout_seed: Tensor | None
    ) -> Tensor:
        states = self.embed(table, ids, mask, dropout_seed)
        self_mask, distances = self.self_mask(mask), self.distances(mask)
        for layer in self.layers:
            states = layer(states, self_mask, distances, dropout_seed)
        return self.norm(states)  # [rows * length, C]


class Transformer(nn.Cell):
    """Ids and masks are int32 [rows, length]. Dropout is on only where `dropout_seed` is given.

    Without `weights` it starts at random. With no encoder, the source is not read: the target
    holds the prompt too.
    """

    def __init__(
        self,
        spec: ModelSpec,
        backend: Backend,
        seed: int = 0,
        one_hot_embeddings: bool = False,
        weights: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        super().__init__()
        self.spec, self.backend = spec, backend
        self.share_embeddings, self.tie_output = spec.share_embeddings, spec.tie_output
        self.has_encoder, self.has_output_bias = spec.has_encoder, spec.output_bias
        self.output_scale = spec.hidden_size**-0.5 if spec.scale_output else 0.0
        parts = LayerFactory(spec, backend, seed, one_hot_embeddings, is_blank=weights is not None)
        self.target_embedding = parts.table("target_embedding", spec.vocab_size)
        if not spec.share_embeddings:
            pieces = spec.source_vocab_size or spec.vocab_size
            self.source_embedding = parts.table("source_embedding", pieces)
        if not spec.tie_output:
            self.output_embedding = parts.table("output_embedding", spec.vocab_size)
        if spec.output_bias:
            zeros = np.zeros(spec.vocab_size, np.float32)
            self.output_bias = Parameter(Tensor(zeros), name="output_bias")
        if spec.has_encoder:
            self.encoder = Stack(parts, SelfAttentionLayer, spec.encoder_layers, causal=False)
        layer = DecoderLayer if spec.has_encoder else SelfAttentionLayer
        self.decoder = Stack(parts, layer, spec.decoder_layers, causal=True)
        if weights is not None:
            self.load_weights(weights)

    def source_table(self) -> Tensor:
        return self.target_embedding if self.share_embeddings else self.source_embedding

    def output_table(self) -> Tensor:
        return self.target_embedding if self.tie_output else self.output_embedding

    def scaled(self, states: Tensor) -> Tensor:
        return states * self.output_scale if self.output_scale else states

    def logit_factors(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """States and a table whose product is the logits. A bias is one more column of each."""
        states, table = self.scaled(states), self.output_table()
        if not self.has_output_bias:
            return states, table
        ones = ops.ones((states.shape[0], _BIAS_COLUMNS), ms.float32)
        zeros = ops.zeros((table.shape[0], _BIAS_COLUMNS - 1), ms.float32)
        bias = reshape(self.output_bias, (-1, 1))
        return ops.concat((states, ones), 1), ops.concat((cast(table, ms.float32), bias, zeros), 1)

    def encode(self, ids: Tensor, mask: Tensor, dropout_seed: Tensor | None) -> Tensor:
        return self.encoder.without_memory(self.source_table(), ids, mask, dropout_seed)

    def construct(
        self,
        source_ids: Tensor,
        source_mask: Tensor,
        target_ids: Tensor,
        target_mask: Tensor,
        source_dropout_seed: Tensor | None = None,
        target_dropout_seed: Tensor | None = None,
    ) -> Tensor:
        """The decoder's last states, fp32 [rows * length, C]."""
        decoder, table = self.decoder, self.target_embedding
        if not self.has_encoder:
            return decoder.without_memory(table, target_ids, target_mask, target_dropout_seed)
        memory = self.encode(source_ids, source_mask, source_dropout_seed)
        states = decoder.embed(table, target_ids, target_mask, target_dropout_seed)
        self_mask, distances = decoder.self_mask(target_mask), decoder.distances(target_mask)
        cross_mask = decoder.attention_mask(target_mask, source_mask, False)
        for layer in decoder.layers:
            states = layer(states, self_mask, distances, memory, cross_mask, target_dropout_seed)
        return decoder.norm(states)

    def adapt(self, finetune: FinetuneConfig, seed: int) -> None:
        """Freeze weights and add LoRA's adapters."""
        plan = plan_finetuning(self.spec, finetune)
        weights, cells = self.named_weights(), dict(self.cells_and_names())
        for name in plan.frozen:
            weights[name].requires_grad = False
            if isinstance(owner := cells.get(name.removesuffix(".weight")), Linear):
                owner.skip_weight_gradient()
        rng = np.random.RandomState(seed)
        for name in plan.adapted:
            cells[name].add_adapter(finetune.lora.rank, finetune.lora.scale, rng)

    def store_in_fp16(self) -> None:
        """The matrices and tables of tokens, which are nearly all of a model's size."""
        for name, weight in self.named_weights().items():
            if weight.ndim == 2 and (".layers." in name or name.endswith("_embedding")):
                weight.set_dtype(ms.float16)

    def named_weights(self) -> dict[str, Parameter]:
        """By their place in the model, whatever prefixes outer cells have given them."""
        return dict(self.parameters_and_names())

    def trainable_weights(self) -> dict[str, Parameter]:
        return {name: one for name, one in self.named_weights().items() if one.requires_grad}

    def export_weights(self) -> dict[str, np.ndarray]:
        return {name: weight.asnumpy().copy() for name, weight in self.named_weights().items()}

    def load_weights(self, arrays: Mapping[str, np.ndarray]) -> None:
        """`arrays` may read each one when it is asked for. It becomes the weight, with no copy."""
        own = self.named_weights()
        if differing := sorted(own.keys() ^ set(arrays)):
            raise ValueError(f"the weight {differing[0]} is missing or unexpected")
        # The largest first, while there is most room for what reading one needs.
        for name, weight in sorted(own.items(), key=lambda item: -item[1].size):
            array = arrays[name]
            if array.shape != weight.shape:
                raise ValueError(f"the weight {name} has another shape")
            is_shared = isinstance(arrays, dict)  # so the caller still holds it
            array = np.array(array, np.float32, order="C") if is_shared else array
            weight.set_data(Tensor.from_numpy(np.ascontiguousarray(array, np.float32)))
