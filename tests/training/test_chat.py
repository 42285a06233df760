"""Fine-tune a chat model on conversations, and compare its loss with that of transformers."""

import json

import numpy as np
import pytest
import torch
import transformers

from tests.helpers import read_metrics, set_flags, tensors, write_lines
from tests.npu_emulator import run_on_emulator, unavailable_reason
from tests.text.chat.chat_models import END_OF_TURN, build_chat_model, messages
from tests.training.step.test_loss import LossAndGradients
from transformer import TransformerNetworkWithLoss, Translator, load_config
from transformer.data.packing import build_batch
from transformer.training.train import prepare_run

# The second conversation is longer than a block of the C++ attention.
CONVERSATIONS = [messages("One", "Eins", "Two", "Zwei"), messages("x y " * 40, "z z z", "?", "!")]


def settings_for(folder):
    model = build_chat_model(folder / "model", positions=512)
    write_lines(folder / "a.jsonl", [json.dumps({"messages": turns}) for turns in CONVERSATIONS])
    return [
        f"finetune={{model: {model}, lora: {{rank: 2}}}}",
        f"run_dir={folder / 'run'}",
        f"data.root={folder}",
        "data={train: {a: {jsonl: a.jsonl}}, valid: {a: {jsonl: a.jsonl}}}",
        "data={clean: {overlap: false}, max_length: 320, row_length: 320}",
        "training={label_smoothing: 0, tokens_per_update: 320, max_updates: 1, log_every: 1}",
        "decoding.max_length=2",
    ]


def reference_loss(folder):
    """Return the loss of transformers, and its model, which then holds the gradients."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    losses = []
    for turns in CONVERSATIONS:
        ids = tokenizer.apply_chat_template(turns)["input_ids"]
        log_probs = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        for index in (1, 3):
            prompt = tokenizer.apply_chat_template(turns[:index], add_generation_prompt=True)
            start = len(prompt["input_ids"])
            answer = range(start, ids.index(END_OF_TURN, start) + 1)
            losses += [-log_probs[position - 1, ids[position]] for position in answer]
    loss = torch.stack(losses).mean()
    loss.backward()
    return loss.item(), model


@pytest.mark.slow
def test_the_packed_loss_and_its_gradient_cover_the_turns_of_the_assistant(tmp_path):
    config = load_config("base.yaml", settings_for(tmp_path))
    data = prepare_run(config)
    network = TransformerNetworkWithLoss(config, is_training=False)
    batch = build_batch([[0, 1]], data.sources, data.targets, (1, 320), 0, is_decoder_only=True)
    assert (batch.target_sos_mask == 2).sum() > 128
    loss, gradients = LossAndGradients(network)(*tensors(batch))
    expected, model = reference_loss(tmp_path / "model")
    assert loss.asnumpy() == pytest.approx(expected, abs=1e-4)
    adapters = network.transformer.trainable_weights()
    attention = model.model.layers[0].self_attn
    dweight = torch.cat([getattr(attention, f"{name}_proj").weight.grad for name in "qkv"])
    stem = "decoder.layers.0.self_attention.qkv"
    expected_gradient = 2 * dweight.numpy() @ adapters[f"{stem}.lora_a"].asnumpy().T
    gradient = dict(zip(adapters, gradients))[f"{stem}.lora_b"].asnumpy()
    np.testing.assert_allclose(gradient, expected_gradient, 1e-3, 1e-5)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.skipif(bool(unavailable_reason()), reason=unavailable_reason() or "")
def test_a_chat_model_trains_on_the_emulator(tmp_path):
    flags = set_flags(settings_for(tmp_path))
    command = ["mindseq", "train", "--config", "base.yaml", *flags]
    process = run_on_emulator("a2", *command, cwd=tmp_path, cores=8)
    assert process.returncode == 0, process.stderr
    expected, _ = reference_loss(tmp_path / "model")
    assert read_metrics(tmp_path / "run")[0]["loss"] == pytest.approx(expected, 0.01)
    assert Translator.load(tmp_path / "run", "cpu").card.chat.uses_template
