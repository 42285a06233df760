"""The model's forward pass, written as lists of calls of the C++ operators.

A decoding step is small, so a graph with dynamic shapes spends far more time on launching its
operators than on running them. This module therefore repeats the logic of `model/layers.py`, and
the tests check that the two agree. It does not import MindSpore.

Each list is built once. The arrays that change from run to run appear in it as `Variable`s.
Sentences are concatenated without padding, so hidden states are [N tokens, C features].
"""

from __future__ import annotations

import enum
from typing import Union

import numpy as np

from transformer.decoding.engines.cpu_weights import CpuWeights
from transformer.model.positions import fixed_positions
from transformer.model.spec import ModelSpec
from transformer.runtime import cpu_library
from transformer.runtime.cpu_library import ABSENT, Call

_Operand = Union[int, np.ndarray]

_OVERWRITE = np.zeros(1, np.int32)
_ADD = np.ones(1, np.int32)


class Variable(enum.IntEnum):
    """The index of each array among the variables of a run. The C++ sources give the shapes."""

    # The batch
    IDS = 0
    POSITIONS = enum.auto()
    SLOT_MAPPING = enum.auto()
    QUERY_STARTS = enum.auto()
    BLOCK_TABLES = enum.auto()
    KEY_COUNTS = enum.auto()
    SOURCE_BLOCK_TABLES = enum.auto()
    SOURCE_KEY_COUNTS = enum.auto()
    POSITION_ENCODING = enum.auto()  # a position bias, or rotary cosines and sines
    # The prediction
    LABELS = enum.auto()
    DESTINATIONS = enum.auto()
    TOKENS = enum.auto()
    LOG_PROBS = enum.auto()
    LOGSUMEXP = enum.auto()
    DISTRIBUTIONS = enum.auto()
    # The activations, whose widths `activation_widths` gives. All layers use the same arrays.
    STATES = enum.auto()
    BLOCK_INPUT = enum.auto()
    QKV = enum.auto()
    QUERIES = enum.auto()
    KV = enum.auto()
    CONTEXT = enum.auto()
    INNER = enum.auto()
    GATED = enum.auto()
    # The cache of the first decoder layer. Those of the others follow, and then the position bias
    # of each layer, if the layers do not share one.
    CACHE = enum.auto()


def activation_widths(spec: ModelSpec) -> list[int]:
    """Return the width of each variable from `STATES` to `GATED`."""
    query, key, value = spec.attention_heads.widths
    hidden, inner = spec.hidden_size, spec.ffn_size
    return [hidden, hidden, query + key + value, query, key + value, query, inner, inner]


class CpuModel:
    """The programs of one model.

    Attributes:
        encode: Runs the encoder, and writes the cross-attention keys and values to the cache.
        run_decoder: Runs the decoder's layers, which write their keys and values to the cache.
        predict: Turns the result of `run_decoder` into log-probabilities.
        decode: Does the work of `run_decoder` and `predict`.
    """

    def __init__(self, spec: ModelSpec, weights: CpuWeights, is_int8: bool) -> None:
        self._spec = spec
        self._weights = weights
        self._calls: list[Call] = []
        self._is_int8 = is_int8
        self._sinusoids = fixed_positions(spec, spec.max_positions)
        if spec.has_encoder:
            self._stack("encoder")
            self._final_norm("encoder")
            for layer in range(spec.decoder_layers):
                name = f"decoder.layers.{layer}.cross_attention.kv"
                self._linear(name, Variable.STATES, Variable.KV)
                self._call("WriteCache", Variable.KV, Variable.SLOT_MAPPING, Variable.CACHE + layer)
        decoder_start = len(self._calls)
        self._stack("decoder")
        prediction_start = len(self._calls)
        self._final_norm("decoder")
        self._next_tokens()
        prepare = cpu_library.library().prepare
        self.encode = prepare(self._calls[:decoder_start])
        self.run_decoder = prepare(self._calls[decoder_start:prediction_start])
        self.predict = prepare(self._calls[prediction_start:])
        self.decode = prepare(self._calls[decoder_start:])

    def _stack(self, stack: str) -> None:
        self._embed(stack)
        for layer in range(getattr(self._spec, f"{stack}_layers")):
            cache = Variable.CACHE + layer if stack == "decoder" else None
            self._self_attention(f"{stack}.layers.{layer}.self_attention", cache, layer)
            if cache is not None and self._spec.has_encoder:
                self._cross_attention(f"{stack}.layers.{layer}.cross_attention", cache)
            self._feed_forward(f"{stack}.layers.{layer}.feed_forward")

    def _embed(self, stack: str) -> None:
        spec = self._spec
        uses_source_table = stack == "encoder" and not spec.share_embeddings
        table = self._weights.matrices[f"{'source' if uses_source_table else 'target'}_embedding"]
        factor = np.array([spec.hidden_size**0.5 if spec.scale_embeddings else 1], np.float32)
        positions = self._weights.arrays.get(f"{stack}.embedding.positions", self._sinusoids)
        constants = (
            *table.arguments(),
            table.offsets,
            factor,
            ABSENT if positions is None else positions,
        )
        self._call("Embed", Variable.IDS, Variable.POSITIONS, *constants, Variable.STATES)
        if spec.embedding_norm:
            self._norm(f"{stack}.embedding", Variable.STATES)

    def _self_attention(self, block: str, cache: int | None, layer: int) -> None:
        """Add a self-attention block. Without a cache, it reads the keys and values of `QKV`."""
        spec = self._spec
        self._linear(f"{block}.qkv", self._block_input(block), Variable.QKV)
        if spec.qk_norm:
            gammas = [
                self._weights.arrays[f"{block}.{kind}_norm.gamma"] for kind in ("query", "key")
            ]
            head_gammas = np.repeat(gammas, [spec.heads, spec.attention_heads.kv_count], axis=0)
            epsilon = np.array([spec.norm_epsilon], np.float32)
            self._call("NormHeads", head_gammas, epsilon, Variable.QKV)
        if spec.positions == "rotary":
            options = np.array([spec.heads + spec.attention_heads.kv_count, 1], np.float32)
            self._call("Rotate", Variable.QKV, Variable.POSITION_ENCODING, options, Variable.QKV)
        if cache is not None:
            self._call("WriteCache", Variable.QKV, Variable.SLOT_MAPPING, cache)
        bias: _Operand = Variable.POSITION_ENCODING if spec.biases_attention else ABSENT
        if spec.has_layer_biases:
            bias = Variable.CACHE + spec.decoder_layers + layer
        keys = (Variable.BLOCK_TABLES, Variable.KEY_COUNTS, Variable.POSITIONS, bias)
        self._attend(block, Variable.QKV, Variable.QKV if cache is None else cache, keys)

    def _cross_attention(self, block: str, cache: int) -> None:
        self._linear(f"{block}.query", self._block_input(block), Variable.QUERIES)
        keys = (
            Variable.SOURCE_BLOCK_TABLES,
            Variable.SOURCE_KEY_COUNTS,
            Variable.POSITIONS,
            ABSENT,
        )
        self._attend(block, Variable.QUERIES, cache, keys)

    def _attend(self, block: str, queries: int, cache: int, keys: tuple[_Operand, ...]) -> None:
        # int8 amplifies rounding errors. So the decoder must compute a token in the same way in a
        # prefill of any length as in a step, or a result would depend on the other requests.
        may_use_products = block.startswith("encoder") or not self._is_int8
        options = np.array([*self._spec.attention_heads.options, may_use_products], np.float32)
        inputs = (queries, cache, Variable.QUERY_STARTS, *keys, options)
        self._call("PagedAttention", *inputs, Variable.CONTEXT)
        self._add_to_residual(block, "output", Variable.CONTEXT)

    def _feed_forward(self, block: str) -> None:
        inputs = self._block_input(block)
        is_gated = self._spec.gated_ffn
        activation = np.array([cpu_library.ACTIVATIONS.index(self._spec.activation)], np.int32)
        self._linear(f"{block}.gate" if is_gated else f"{block}.up", inputs, Variable.INNER)
        self._call("Activate", Variable.INNER, activation, Variable.INNER)
        if is_gated:
            self._linear(f"{block}.up", inputs, Variable.GATED)
            self._call("Gate", Variable.GATED, Variable.INNER)
        self._add_to_residual(block, "down", Variable.INNER)

    def _next_tokens(self) -> None:
        spec = self._spec
        table = self._weights.matrices[spec.output_table_name]
        if spec.scale_output:
            factor = np.array([spec.hidden_size**-0.5], np.float32)
            self._call("Scale", factor, Variable.STATES)
        weight = table.arguments(self._weights.arrays.get("output_bias"))
        transform = np.array(spec.logit_shape, np.float32)
        prediction = range(Variable.LABELS, Variable.DISTRIBUTIONS + 1)
        self._call("NextTokens", Variable.STATES, *weight, transform, *prediction)

    def _block_input(self, block: str) -> int:
        """Return the input of a block, which a pre-norm model normalises first."""
        if self._spec.norm_position == "post":
            return Variable.STATES
        self._norm(block, Variable.BLOCK_INPUT)
        return Variable.BLOCK_INPUT

    def _add_to_residual(self, block: str, projection: str, inner: int) -> None:
        """Add the projection of `inner` to the states. Normalise the sum if post-norm."""
        self._linear(f"{block}.{projection}", inner, Variable.STATES, _ADD)
        if self._spec.norm_position == "post":
            self._norm(block, Variable.STATES)

    def _final_norm(self, stack: str) -> None:
        if self._spec.norm_position == "pre":
            self._norm(stack, Variable.STATES)

    def _norm(self, block: str, result: int) -> None:
        arrays = self._weights.arrays
        gamma = arrays[f"{block}.norm.gamma"]
        beta = arrays.get(f"{block}.norm.beta", ABSENT)
        epsilon = np.array([self._spec.norm_epsilon], np.float32)
        self._call("Norm", Variable.STATES, gamma, beta, epsilon, result)

    def _linear(self, name: str, x: int, y: int, mode: np.ndarray = _OVERWRITE) -> None:
        weight = self._weights.matrices[name].arguments(self._weights.arrays.get(f"{name}.bias"))
        self._call("PanelLinear", x, *weight, mode, y)

    def _call(self, operator: str, *operands: _Operand) -> None:
        self._calls.append((cpu_library.library().address(operator), *operands))
