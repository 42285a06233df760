"""Builds tiny random Llama, Mistral, Qwen2 and Qwen3 folders with transformers."""

import json
import random

import tokenizers
import torch
import transformers

from tests.convert.hub_models import TEXTS, train_byte_pairs

VOCAB_SIZE = 416  # The tokenizers have fewer tokens, as those of Qwen do.
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32}
CONFIGS = {
    "llama": {
        "rope_parameters": {**LLAMA3, "rope_theta": 500.0},
        "attention_bias": True,
        "mlp_bias": True,
    },
    "mistral": {"rope_parameters": {"rope_type": "linear", "factor": 2.0}, "sliding_window": None},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"rope_parameters": {**YARN, "rope_theta": 100.0}, "head_dim": 16},
}
# A random model seldom generates any one token, so many tokens end an output.
END_IDS = [2, *range(270, 400, 9)]


def write_llama_tokenizer(folder, **settings):
    """Write a tokenizer like that of Llama 2, whose normalizer marks the spaces."""
    normalizers, decoders = tokenizers.normalizers, tokenizers.decoders
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True)
    )
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    first_tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400, special_tokens=first_tokens, show_progress=False
    )
    backend.train_from_iterator([word for text in TEXTS for word in text.split()], trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    content = json.loads(backend.to_str())
    del content["added_tokens"][3:]  # The bytes are ordinary tokens.
    (folder / "tokenizer.json").write_text(json.dumps(content))
    names = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    config = {"tokenizer_class": "LlamaTokenizer", **names, **settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_qwen_tokenizer(folder, has_tokenizer_json):
    special_tokens = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    train_byte_pairs(folder, special_tokens)
    config = {
        "tokenizer_class": "Qwen2Tokenizer",
        "eos_token": "<|im_end|>",
        "added_tokens_decoder": {
            index: {"content": text, "special": True} for index, text in enumerate(special_tokens)
        },
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if has_tokenizer_json:
        transformers.Qwen2Tokenizer.from_pretrained(folder).save_pretrained(folder)


def build(family, folder, dtype=torch.float32, **changes):
    """Save a tiny random model of a family in `folder`, and return the folder."""
    folder.mkdir(exist_ok=True)
    if family.startswith("qwen"):
        write_qwen_tokenizer(folder, has_tokenizer_json=family == "qwen3")
    else:
        write_llama_tokenizer(folder)
    settings = {**SIZES, **CONFIGS[family], "eos_token_id": END_IDS, **changes}
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(settings)))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # After this, no norm weight is 1 and no bias is 0.
        for weight in model.parameters():
            weight += 0.25 * torch.randn_like(weight)
    model.generation_config.update(max_new_tokens=12)
    model.to(dtype).save_pretrained(folder)
    return folder


def hard_lines(count=300):
    """Return lines that mix scripts, white space, numbers and the text of special tokens."""
    words = (
        "We meet DON'T it's Straße cafe\u0301 café ﬁ Ａ ① İ 你好 こんにちは 한국어 مرحبا हिन्दी "
        "🙂 ▁ 👩\u200d👧 \u200b \ufeff \0 12345 3.14 ?! ... <s> </s> <unk> <0x41> "
        "<|endoftext|> <|im_start|> <|im_end|>"
    )
    parts = [*words.split(" "), *"   \t\n\u00a0\u3000", "  ", "\r\n"]
    rng = random.Random(0)
    return ["".join(rng.choices(parts, k=rng.randint(1, 9))) for _ in range(count)]
