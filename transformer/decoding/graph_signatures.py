"""The inputs and outputs of the decoding graphs, for compiling them and for describing them."""

from __future__ import annotations

from typing import Any, NamedTuple

from transformer.model.spec import ModelSpec


class TensorSpec(NamedTuple):
    name: str
    dtype: str
    shape: tuple[Any, ...]  # a size, or the name of an axis that may have any size


class Signature(NamedTuple):
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]

    def describe(self) -> dict[str, Any]:
        return {side: [port._asdict() for port in ports] for side, ports in self._asdict().items()}


def search_signature(max_length: int) -> Signature:
    inputs = [
        TensorSpec(name, "int32", ("sentences", "source_length"))
        for name in ("source_ids", "source_mask")
    ]
    each = (("lengths", "int32"), ("scores", "fp32"), ("log_probs", "fp32"))
    ids = TensorSpec("ids", "int32", ("sentences", max_length))
    return Signature(
        inputs, [ids, *(TensorSpec(name, dtype, ("sentences",)) for name, dtype in each)]
    )


def signatures(spec: ModelSpec, precision: str) -> dict[str, Signature]:
    def per_layer(prefix: str, rows: str, length: str) -> list[TensorSpec]:
        return [
            TensorSpec(
                f"{prefix}_{kind}_{layer}",
                precision,
                (rows, spec.attention_heads.kv_count, length, spec.head_size),
            )
            for layer in range(spec.decoder_layers)
            for kind in ("key", "value")
        ]

    source_ids = TensorSpec("source_ids", "int32", ("sentences", "source_length"))
    source_mask = source_ids._replace(name="source_mask")
    encoded = per_layer("memory" if spec.has_encoder else "prompt", "sentences", "source_length")
    memory = encoded if spec.has_encoder else []
    tokens = TensorSpec("tokens", "int32", ("hypotheses",))
    step_inputs = [tokens, tokens._replace(name="parents"), TensorSpec("position", "int32", (1,))]
    log_probs = TensorSpec("log_probs", "fp32", ("hypotheses", spec.vocab_size))
    logsumexp = TensorSpec("logsumexp", "fp32", ("hypotheses", 1))
    return {
        "encoder": Signature([source_ids, source_mask], encoded),
        "decoder_step": Signature(
            [*step_inputs, source_mask, *memory, *per_layer("cache", "cache_rows", "cache_length")],
            [log_probs, *per_layer("new_cache", "hypotheses", "cache_length"), logsumexp],
        ),
    }
