"""The instructions that `export.json` stores as `usage`, for callers that do not use mindseq."""

from __future__ import annotations

from transformer.model.spec import ModelSpec

_TOKENIZING = (
    "Put the tokenizer's prefix before each source, and tokenize it. If the tokenizer's options "
    "have opening and closing, put those ids before and after the tokens. Otherwise append eos_id. "
    "Pad the sources to one length, and set source_mask to 0 at the padding. An output ends at "
    "eos_id, or at any of the other_eos_ids that the tokenizer's special_ids may list."
)
_STEPS = (
    "Run the encoder graph. Then call decoder_step with the encoder's output as memory, tokens = "
    "bos_id, parents = 0, 1, 2..., position = 0 and a cache of zeros. The size of the axis "
    "hypotheses is the number of sentences times the beam, and the hypotheses of a sentence are "
    "adjacent. Pass new_cache as the cache of the next step, and add 1 to position. Hypothesis n "
    "continues from row parents[n] of that cache. position must stay below cache_length and below "
    "model.max_positions. You may pad the cache with zeros between two steps. Axis 1 of memory and "
    "of cache holds the key heads of layer 0, its value heads, the key heads of layer 1, and so on."
)
_DECODER_ONLY_STEPS = (
    "This model has no encoder, so there is no memory, and you must pad the prompts on the left. "
    "The graph named encoder returns prompt_cache, which is the first cache and has one row for "
    "each sentence. In the first step, set tokens to the last token of each prompt, parents to the "
    "sentence index of each hypothesis, and position to source_length - 1. For this model, "
    "model.max_positions limits the total length of a prompt and its output, without the padding."
)
_WHOLE_SEARCH = (
    "Pad on the right, or on the left if model.encoder_layers is 0. The graph runs the whole "
    "search. Row n of ids holds lengths[n] tokens, and the rest of the row is -1. The last token "
    "is an end token, unless the length limit cut the output."
)


def usage_text(spec: ModelSpec, form: str = "steps") -> str:
    """Return the instructions for an export of the form "steps" or "search"."""
    if form == "search":
        return f"{_TOKENIZING} {_WHOLE_SEARCH}"
    if spec.has_encoder:
        return f"{_TOKENIZING} {_STEPS}"
    return f"{_TOKENIZING} {_STEPS} {_DECODER_ONLY_STEPS}"
