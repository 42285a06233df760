"""A worker that trains a chat model with LoRA in transformers and PEFT, until it is killed.

Usage: python -m benchmarks.workers.lora SYSTEM JOB_FILE
"""

from __future__ import annotations

import json
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks.workers import trainers
from benchmarks.workers.protocol import RoundTimer


def peft(job: Any, timer: RoundTimer) -> None:
    """Train with fused attention and fused AdamW, and in bf16 if the processor has it.

    The batches are built in advance from pairs of similar length. They are padded on the left, so
    that the logits of the prompts need not be computed.
    """
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    finetune = job.config["finetune"]
    dtype = torch.bfloat16 if "avx512_bf16" in Path("/proc/cpuinfo").read_text() else torch.float32
    base = AutoModelForCausalLM.from_pretrained(finetune["model"], dtype=dtype)
    rank = finetune["lora"]["rank"]
    model = get_peft_model(
        base, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    )
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, trainers.LEARNING_RATE, trainers.BETAS, fused=True)

    pairs = sorted(job.pairs, key=lambda pair: (sum(map(len, pair)), len(pair[1])))
    batch_numbers = np.cumsum([sum(map(len, pair)) - 1 for pair in pairs]) // job.tokens_per_update
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side="left")
    batches = []
    for number in np.random.RandomState(0).randint(batch_numbers[-1], size=200):
        chosen = [pairs[index] for index in np.flatnonzero(batch_numbers == number)]
        ids = pad(
            [torch.tensor(source + target[:-1]) for source, target in chosen], padding_value=-1
        )
        labels = pad([torch.tensor(target) for _, target in chosen], padding_value=-100)
        batches.append((ids.clamp(min=0), ids >= 0, labels))
    model.train()
    while True:
        for ids, mask, labels in batches:
            logits = model(ids, mask, logits_to_keep=labels.shape[1], use_cache=False).logits
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())
            del logits
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            timer.record(int((labels >= 0).sum()))


SYSTEMS = {"mindseq": trainers.mindseq, "PEFT": peft}

if __name__ == "__main__":
    job = SimpleNamespace(**json.loads(Path(sys.argv[2]).read_text()))
    SYSTEMS[sys.argv[1]](job, RoundTimer(job.warm_up, job.seconds))
