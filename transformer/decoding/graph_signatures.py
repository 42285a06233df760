"""The inputs and outputs of the decoding graphs, which compiling and exporting both need."""

from __future__ import annotations

from typing import Any, NamedTuple

from transformer.model.spec import ModelSpec


class TensorSpec(NamedTuple):
    """One input or output of a graph."""

    name: str
    dtype: str
    shape: tuple[Any, ...]  # Each entry is a size, or the name of an axis that may have any size.


class Signature(NamedTuple):
    """All inputs and outputs of one graph, in order."""

    inputs: list[TensorSpec]
    outputs: list[TensorSpec]

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Signature:
        """Return the signature that `describe` wrote."""
        inputs, outputs = (
            [TensorSpec(entry["name"], entry["dtype"], tuple(entry["shape"])) for entry in entries]
            for entries in (stored["inputs"], stored["outputs"])
        )
        return cls(inputs, outputs)

    def describe(self) -> dict[str, Any]:
        """Return the signature in the form in which `export.json` stores it."""
        return {
            "inputs": [tensor_spec._asdict() for tensor_spec in self.inputs],
            "outputs": [tensor_spec._asdict() for tensor_spec in self.outputs],
        }


def search_signature(max_length: int) -> Signature:
    """Return the signature of the graph that contains the whole search."""
    inputs = [
        TensorSpec("source_ids", "int32", ("sentences", "source_length")),
        TensorSpec("source_mask", "int32", ("sentences", "source_length")),
    ]
    outputs = [
        TensorSpec("ids", "int32", ("sentences", max_length)),
        TensorSpec("lengths", "int32", ("sentences",)),
        TensorSpec("scores", "fp32", ("sentences",)),
        TensorSpec("log_probs", "fp32", ("sentences",)),
    ]
    return Signature(inputs, outputs)


def step_signatures(spec: ModelSpec, dtype: str) -> dict[str, Signature]:
    """Return the signatures of the two graphs of a step export, by graph name."""
    stacked_heads = 2 * spec.decoder_layers * spec.attention_heads.kv_count

    def keys_and_values(name: str, rows: str, length: str) -> TensorSpec:
        return TensorSpec(name, dtype, (rows, stacked_heads, length, spec.head_size))

    source_ids = TensorSpec("source_ids", "int32", ("sentences", "source_length"))
    source_mask = source_ids._replace(name="source_mask")
    encoded_name = "memory" if spec.has_encoder else "prompt_cache"
    encoded = keys_and_values(encoded_name, "sentences", "source_length")
    step_inputs = [
        TensorSpec("tokens", "int32", ("hypotheses",)),
        TensorSpec("parents", "int32", ("hypotheses",)),
        TensorSpec("position", "int32", (1,)),
        source_mask,
        *([encoded] if spec.has_encoder else []),
        keys_and_values("cache", "cache_rows", "cache_length"),
    ]
    step_outputs = [
        TensorSpec("log_probs", "fp32", ("hypotheses", spec.vocab_size)),
        keys_and_values("new_cache", "hypotheses", "cache_length"),
        TensorSpec("logsumexp", "fp32", ("hypotheses", 1)),
    ]
    return {
        "encoder": Signature([source_ids, source_mask], [encoded]),
        "decoder_step": Signature(step_inputs, step_outputs),
    }
