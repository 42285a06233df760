"""Tiny random chat models in Hugging Face's format, with templates of the usual kinds."""

import json

import numpy as np
import tokenizers
from safetensors.numpy import save_file

from transformer.data.sample_task import sample_pairs

SPECIAL_TOKENS = ["<s>", "</s>", "<|turn|>", "<|end|>"]
END_OF_TURN = 3
TEMPLATES = {
    "turns": (
        "{{ bos_token }}{% for message in messages %}\n"
        "  {% if not message.content %}{% continue %}{% endif %}\n"
        "<|turn|>{{ message.role }}\n"
        "  {% generation %}{{ message.content | trim }}{% endgeneration %}<|end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
    ),
    "brackets": (
        "{{ bos_token }}{% for message in messages %}"
        "{% if message.role == 'system' %}{{ raise_exception('No system message, please.') }}"
        "{% elif message.role == 'user' %}[ask] {{ message.content }} [done]"
        "{% else %} {{ message.content.split('</think>')[-1] }} {{ eos_token }}{% endif %}"
        "{% endfor %}"
    ),
    "json": "{% if tools is none %}{{ messages | tojson(indent=1) }}{% endif %}{{ eos_token }}",
}


def build_chat_model(folder, template="turns", positions=256):
    """Write a Llama model. The template `brackets` gets a tokenizer in SentencePiece's style."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    if template == "brackets":
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
        alphabet = [*map(chr, range(33, 127)), "\n"]
    else:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=330,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    backend.train_from_iterator(map(" ".join, sample_pairs("valid")), trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    folder.mkdir()
    backend.save(str(folder / "tokenizer.json"))
    settings = {
        "config": {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "vocab_size": backend.get_vocab_size(),
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "max_position_embeddings": positions,
            "tie_word_embeddings": True,
            "bos_token_id": 0,
            "eos_token_id": [1, END_OF_TURN],
        },
        "tokenizer_config": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": "<s>",
            "eos_token": "</s>",
            "chat_template": TEMPLATES.get(template, template),
        },
    }
    for name, content in settings.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    save_file(_random_weights(backend.get_vocab_size()), folder / "model.safetensors")
    return folder


def _random_weights(vocab_size):
    layer = {"input_layernorm": (32,), "post_attention_layernorm": (32,)}
    layer |= {f"self_attn.{name}_proj": (32 if name in "qo" else 16, 32) for name in "qkvo"}
    layer |= {"mlp.gate_proj": (48, 32), "mlp.up_proj": (48, 32), "mlp.down_proj": (32, 48)}
    shapes = {"embed_tokens": (vocab_size, 32), "norm": (32,)}
    shapes |= {f"layers.0.{name}": shape for name, shape in layer.items()}
    rng = np.random.RandomState(0)
    return {
        f"model.{name}.weight": np.float32(rng.randn(*shape) * 0.3 + (len(shape) == 1))
        for name, shape in shapes.items()
    }


def messages(*texts):
    """Return a conversation in which the user and the assistant take turns."""
    roles = ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts)]


def raw_text(card, ids):
    """Return the text of `ids` with its special tokens."""
    return card.tokenizers.source.backend.decode(list(ids), skip_special_tokens=False)
