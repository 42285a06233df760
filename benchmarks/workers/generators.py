"""A worker that continues the same prompts repeatedly, by a fixed number of greedy tokens.

Usage: python -m benchmarks.workers.generators SYSTEM JOB_FILE
"""

from __future__ import annotations

import ctypes
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import tokenizers

from benchmarks.workers.protocol import RoundTimer, peak_gigabytes
from benchmarks.workers.translators import configure_ctranslate2

PROMPT_TOKENS = 32
NEW_TOKENS = 64
_PR_SET_PDEATHSIG = 1

Generate = Callable[[list[str]], list[str]]


def open_tokenizer(job: Any) -> Any:
    return tokenizers.Tokenizer.from_file(str(Path(job.huggingface_model) / "tokenizer.json"))


def mindseq(job: Any) -> Generate:
    from transformer import Translator

    translator = Translator.load(job.huggingface_model, "cpu", "int8", chat=False)
    return lambda prompts: translator.translate(
        prompts, 1, len(prompts), NEW_TOKENS, min_length=NEW_TOKENS
    )


def ctranslate2(job: Any, batch_per_thread: bool = True, uses_mkl: bool = False) -> Generate:
    """Return a function that generates with CTranslate2. See `configure_ctranslate2`."""
    threads = configure_ctranslate2(batch_per_thread, uses_mkl)
    from ctranslate2 import Generator

    tokenizer = open_tokenizer(job)
    generator = Generator(str(Path(job.scratch) / "ctranslate2"), compute_type="int8", **threads)

    def generate(prompts: list[str]) -> list[str]:
        results = generator.generate_batch(
            [encoded.tokens for encoded in tokenizer.encode_batch(prompts)],
            max_batch_size=-(-len(prompts) // threads["inter_threads"]),
            max_length=NEW_TOKENS,
            min_length=NEW_TOKENS,
            include_prompt_in_result=False,  # The prompt is then read in one step.
        )
        outputs = [result.sequences_ids[0] for result in results]
        assert set(map(len, outputs)) == {NEW_TOKENS}
        return tokenizer.decode_batch(outputs)

    return generate


def llama_cpp(job: Any) -> Generate:
    """Start llama.cpp's server on the loopback address, with a slot for each prompt."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    slots = 1 if job.one_at_a_time else len(job.prompts)
    command = [job.llama_server, "--model", str(Path(job.scratch) / "model.gguf")]
    command += ["--host", "127.0.0.1", "--port", str(port), "--parallel", str(slots)]
    command += ["--threads", os.environ["OMP_NUM_THREADS"], "--ctx-size", str(256 * slots)]
    # The system ends the server when this worker is killed.
    end_with_worker = partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGKILL)
    server = subprocess.Popen([*command, "--cache-ram", "0"], preexec_fn=end_with_worker)
    job.process_id = server.pid

    def request(method: str, path: str, body: Any = None) -> Any:
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request(method, path, body and json.dumps(body))
        return json.load(connection.getresponse())

    def is_ready() -> bool:
        try:
            return bool(request("GET", "/health").get("status") == "ok")
        except ConnectionError:
            return False

    while not is_ready():
        if server.poll() is not None:
            sys.exit("llama-server has ended.")
        time.sleep(0.1)

    def generate(prompts: list[str]) -> list[str]:
        options = {"samplers": ["top_k"], "top_k": 1, "ignore_eos": True, "cache_prompt": False}
        body = {"prompt": prompts, "n_predict": NEW_TOKENS, **options}
        results = request("POST", "/completion", body)
        results = results if isinstance(results, list) else [results]
        assert {result["tokens_predicted"] for result in results} == {NEW_TOKENS}
        return [result["content"] for result in results]

    return generate


SYSTEMS = {
    "mindseq": mindseq,
    "CTranslate2": ctranslate2,
    "CTranslate2, one batch": partial(ctranslate2, batch_per_thread=False),
    "CTranslate2, MKL": partial(ctranslate2, uses_mkl=True),
    "CTranslate2, MKL, one batch": partial(ctranslate2, batch_per_thread=False, uses_mkl=True),
    "llama.cpp": llama_cpp,
}

if __name__ == "__main__":
    timer = RoundTimer(warm_up=1, seconds=0)
    job = SimpleNamespace(**json.loads(Path(sys.argv[2]).read_text()), process_id=os.getpid())
    generate_texts = SYSTEMS[sys.argv[1]](job)
    calls = [[prompt] for prompt in job.prompts] if job.one_at_a_time else [job.prompts]
    generate_texts(calls[0][:2])
    timer.record(0)
    while True:
        output = [text for prompts in calls for text in generate_texts(prompts)]
        timer.record(
            len(job.prompts) * NEW_TOKENS, output=output, gigabytes=peak_gigabytes(job.process_id)
        )
