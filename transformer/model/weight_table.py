"""The weight table: the name, shape, type, kind and initial value of each weight of a model.

Code that loads, saves, converts or initializes weights reads this table, so it does not need to
interpret their names. This module does not import MindSpore.
"""

from __future__ import annotations

import enum
import itertools
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from transformer.config.sections.model import ModelConfig
from transformer.kernels.heads import AttentionHeads
from transformer.utils.errors import UserError
from transformer.utils.tensor_files import LazyTensors, Shapes, write_tensor_file

STORED_DTYPE = np.dtype("<f4")  # Only `weight_files.py` stores weights in a narrower type.
_MAX_PROBLEMS_SHOWN = 3
_ROWS_PER_GENERATOR = 256


class WeightKind(enum.Enum):
    """The role of a weight in the model. The role also decides how the weight is initialized."""

    LAYER_MATRIX = enum.auto()  # [outputs, inputs], the matrix of a `Linear`
    TOKEN_TABLE = enum.auto()  # [vocabulary, hidden size], an input or output embedding
    POSITION_TABLE = enum.auto()  # learned positions, or T5's relative position bias
    NORM_SCALE = enum.auto()  # the gamma of a norm
    BIAS = enum.auto()  # the bias of a `Linear` or of the logits, or the beta of a norm
    LORA_A = enum.auto()  # [rank, inputs]
    LORA_B = enum.auto()  # [outputs, rank]


class WeightInfo(NamedTuple):
    """The description of one weight in the weight table."""

    kind: WeightKind
    shape: tuple[int, ...]
    # The row counts of the matrices that the weight stacks, such as Q, K and V. A `Linear` matrix
    # that stacks nothing has one block. The bias of a `Linear` has the blocks of its matrix.
    blocks: tuple[int, ...] = ()
    # The axis along which tensor parallelism can split the weight, or None if every rank needs
    # the whole weight. On axis 0, each block must be split separately.
    shard_axis: int | None = None
    init_std: float = 0.0  # the standard deviation of a table's initial values
    dtype: np.dtype = STORED_DTYPE

    @property
    def is_matmul_weight(self) -> bool:
        """True for layer matrices and token tables, which make up nearly all of a model's size."""
        return self.kind in (WeightKind.LAYER_MATRIX, WeightKind.TOKEN_TABLE)

    def draw_rows(self, rows: int, rng: np.random.RandomState) -> np.ndarray:
        """Return `rows` rows of the weight before training. A constant does not use `rng`."""
        shape = (rows, *self.shape[1:])
        if self.kind in (WeightKind.LAYER_MATRIX, WeightKind.LORA_A):
            bound = self.shape[1] ** -0.5
            return rng.uniform(-bound, bound, shape).astype(self.dtype)
        if self.kind in (WeightKind.TOKEN_TABLE, WeightKind.POSITION_TABLE):
            return rng.normal(0.0, self.init_std, shape).astype(self.dtype)
        return np.full(shape, 1 if self.kind is WeightKind.NORM_SCALE else 0, self.dtype)


WeightTable = dict[str, WeightInfo]  # The keys are the names of the weights in a model file.


def build_weight_table(
    config: ModelConfig,
    heads: AttentionHeads,
    *,
    vocab_size: int,
    source_vocab_size: int,
    max_positions: int,
) -> WeightTable:
    """Return the weight table of a `Transformer`. Call it through `ModelSpec.weight_table`."""
    table = {"target_embedding": _token_table(config, vocab_size)}
    if not config.share_embeddings:
        table["source_embedding"] = _token_table(config, source_vocab_size)
    if not config.tie_output:
        table["output_embedding"] = _token_table(config, vocab_size)
    if config.output_bias:
        table["output_bias"] = WeightInfo(WeightKind.BIAS, (vocab_size,), shard_axis=0)
    for stack, depth in (("encoder", config.encoder_layers), ("decoder", config.decoder_layers)):
        if not depth:
            continue
        has_cross_attention = stack == "decoder" and config.encoder_layers > 0
        weights = {
            **_linear_weights(config, heads, depth, has_cross_attention),
            **_norm_weights(config, depth, has_cross_attention),
            **_position_weights(config, depth, max_positions),
        }
        table.update({f"{stack}.{name}": info for name, info in weights.items()})
    return table


def initial_weights(table: WeightTable, seed: int) -> LazyTensors:
    """Return the weights before training.

    Each block of rows has its own random generator, so a rank can make just the rows that it holds.
    """

    def make_rows(name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        info = table[name]
        stop = info.shape[0] if stop is None else stop
        values = np.empty((stop - start, *info.shape[1:]), info.dtype)
        for first in range(start - start % _ROWS_PER_GENERATOR, stop, _ROWS_PER_GENERATOR):
            rng = np.random.RandomState([seed, zlib.crc32(name.encode()), first])
            block = info.draw_rows(min(_ROWS_PER_GENERATOR, stop - first), rng)
            values[max(first - start, 0) : first + len(block) - start] = block[
                max(start - first, 0) :
            ]
        return values

    return LazyTensors(table, make_rows, read_rows=make_rows)


def _token_table(config: ModelConfig, vocab_size: int) -> WeightInfo:
    width = config.hidden_size
    return WeightInfo(
        WeightKind.TOKEN_TABLE, (vocab_size, width), shard_axis=0, init_std=width**-0.5
    )


def _linear_weights(
    config: ModelConfig, heads: AttentionHeads, depth: int, has_cross_attention: bool
) -> WeightTable:
    """Return the matrices and biases of all layers of an encoder or a decoder."""
    width = config.hidden_size
    query_width, key_width, value_width = heads.widths

    def column_parallel(*blocks: int) -> WeightInfo:
        """Describe a matrix that reads the hidden states. Ranks can split its outputs."""
        return WeightInfo(WeightKind.LAYER_MATRIX, (sum(blocks), width), blocks, shard_axis=0)

    def row_parallel(inputs: int) -> WeightInfo:
        """Describe a matrix that writes the hidden states. Ranks can split its inputs."""
        return WeightInfo(WeightKind.LAYER_MATRIX, (width, inputs), (width,), shard_axis=1)

    attention = {
        "self_attention.qkv": column_parallel(query_width, key_width, value_width),
        "self_attention.output": row_parallel(query_width),
    }
    if has_cross_attention:
        attention["cross_attention.query"] = column_parallel(query_width)
        attention["cross_attention.kv"] = column_parallel(key_width, value_width)
        attention["cross_attention.output"] = row_parallel(query_width)
    feed_forward = {
        "feed_forward.up": column_parallel(config.ffn_size),
        "feed_forward.down": row_parallel(config.ffn_size),
    }
    if config.gated_ffn:
        feed_forward["feed_forward.gate"] = column_parallel(config.ffn_size)

    layer: WeightTable = {}
    for matrices, has_bias in ((attention, config.attention_bias), (feed_forward, config.ffn_bias)):
        for name, matrix in matrices.items():
            layer[f"{name}.weight"] = matrix
            is_qkv = name in attention and matrix.shard_axis == 0
            if has_bias or (is_qkv and config.qkv_bias):
                shard_axis = 0 if matrix.shard_axis == 0 else None
                layer[f"{name}.bias"] = WeightInfo(
                    WeightKind.BIAS, matrix.shape[:1], matrix.blocks, shard_axis
                )
    return {
        f"layers.{index}.{name}": info for index in range(depth) for name, info in layer.items()
    }


def _norm_weights(config: ModelConfig, depth: int, has_cross_attention: bool) -> WeightTable:
    """Return the weights of all norms of an encoder or a decoder."""
    norms = []
    if config.norm_position == "pre":
        norms.append("norm")
    if config.embedding_norm:
        norms.append("embedding.norm")
    for index in range(depth):
        norms.append(f"layers.{index}.self_attention.norm")
        if has_cross_attention:
            norms.append(f"layers.{index}.cross_attention.norm")
        norms.append(f"layers.{index}.feed_forward.norm")
    shape = (config.hidden_size,)
    table = {f"{norm}.gamma": WeightInfo(WeightKind.NORM_SCALE, shape) for norm in norms}
    if config.norm == "layer":
        table.update({f"{norm}.beta": WeightInfo(WeightKind.BIAS, shape) for norm in norms})
    if config.qk_norm:
        head_gamma = WeightInfo(WeightKind.NORM_SCALE, (config.head_size,))
        for index, kind in itertools.product(range(depth), ("query", "key")):
            table[f"layers.{index}.self_attention.{kind}_norm.gamma"] = head_gamma
    return table


def _position_weights(config: ModelConfig, depth: int, max_positions: int) -> WeightTable:
    """Return the position table of an encoder or a decoder, if the positions are learned."""
    kind = WeightKind.POSITION_TABLE
    std = config.hidden_size**-0.5
    if config.positions == "learned":
        shape = (max_positions, config.hidden_size)
        return {"embedding.positions": WeightInfo(kind, shape, init_std=std)}
    bias = WeightInfo(kind, (config.relative_buckets, config.heads), shard_axis=1, init_std=std)
    if config.positions == "relative":
        return {"relative_bias.weight": bias}
    if config.has_layer_biases:
        return {
            f"layers.{index}.self_attention.relative_bias.weight": bias for index in range(depth)
        }
    return {}


def write_tensors(
    path: Path,
    shapes: Shapes,
    arrays: Mapping[str, np.ndarray],
    metadata: dict[str, str] | None = None,
    checksum_with: str | None = None,
) -> None:
    """Write the arrays that `shapes` names to a safetensors file, in the stored type."""
    stored = LazyTensors(
        shapes, lambda name: np.asarray(arrays[name], STORED_DTYPE).reshape(shapes[name])
    )
    # The transformers library refuses a file whose metadata does not name this format.
    write_tensor_file(path, stored, {"format": "pt", **(metadata or {})}, checksum_with)


def check_shapes(origin: object, actual: Shapes, expected: Shapes, advice: str) -> None:
    """Raise a UserError if a tensor is missing, is unexpected, or has the wrong shape.

    The message names `origin` as the source of the tensors, and ends with `advice`.
    """
    problems = [f"{name} is missing" for name in expected if name not in actual]
    problems += [
        f"{name} does not belong to this architecture" for name in actual if name not in expected
    ]
    problems += [
        f"{name} has the shape {list(actual[name])}, not {list(shape)}"
        for name, shape in expected.items()
        if name in actual and actual[name] != shape
    ]
    if problems:
        summary = "; ".join(problems[:_MAX_PROBLEMS_SHOWN])
        if len(problems) > _MAX_PROBLEMS_SHOWN:
            summary += f" (and {len(problems) - _MAX_PROBLEMS_SHOWN} more)"
        raise UserError(
            f"the weights in {origin} do not fit the model's description: the tensor {summary}. "
            f"{advice}"
        )
