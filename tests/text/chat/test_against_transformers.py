"""Compare the prompts and the answers of chat models with those of transformers."""

import pytest
import torch
import transformers

from tests.text.chat.chat_models import TEMPLATES, build_chat_model, messages
from transformer import Translator
from transformer.convert.huggingface.writing import export_huggingface
from transformer.convert.open_model import open_any_model
from transformer.data.sample_task import sample_pairs
from transformer.text.chat.conversation import Conversation

CONVERSATIONS = [
    messages("Hi"),
    messages("  <b>Two</b> & 'three' {{ 4 }}\n\n", " Zwei\n", "你好 🙂"),
    messages("a", "", "b", "c", "d"),
]


def prompt_ids(tokenizer, conversation):
    return tokenizer.apply_chat_template(conversation, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("template", TEMPLATES)
def test_the_ids_are_those_of_transformers_also_after_an_export(tmp_path, template):
    stored = open_any_model(build_chat_model(tmp_path / "model", template))
    export_huggingface(stored.card, stored.read_weights(), tmp_path / "export")
    for folder in (tmp_path / "model", tmp_path / "export"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        for conversation in CONVERSATIONS:
            expected = prompt_ids(tokenizer, conversation)
            assert stored.card.prompt_encoder.messages(conversation) == expected


@pytest.mark.slow
@pytest.mark.exhaustive
def test_smollm2_gives_the_greedy_answers_of_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    requests = ["{}", "Translate into French: {}", "Is this about time?\n\n{} 🙂", "Summarize: {}"]
    sources = [source for source, _ in sample_pairs("valid")[:10]]
    conversations = [messages(text.format(source)) for text in requests for source in sources]
    conversations += [messages("Who are you?", "A model.", source) for source in sources]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    batch = tokenizer.apply_chat_template(
        conversations, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    outputs = model.generate(**batch, do_sample=False, max_new_tokens=16)
    expected = tokenizer.batch_decode(outputs[:, batch["input_ids"].shape[1] :], True)
    # A single message is given as plain text, as a user would give it.
    texts = [
        Conversation.of(turns) if turns[1:] else turns[0]["content"] for turns in conversations
    ]
    assert len(texts) == 50
    assert Translator.load(name, "cpu").translate(texts, beam=1, max_length=16) == expected
