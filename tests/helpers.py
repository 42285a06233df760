"""Tiny models and batches, and running the command line."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from transformer.config.loading import load_config
from transformer.data.packing import build_batch, pack

ROOT = Path(__file__).resolve().parents[1]
BOS, EOS = 2, 3

# One head size of 16, as flash attention needs, and a vocabulary that is no multiple of 16.
TINY = [
    "model={hidden_size: 32, ffn_size: 48, heads: 2, encoder_layers: 1, decoder_layers: 1}",
    "model.dropout=0",
    "tokenizer.vocab_size=43",
    "training.tokens_per_update=64",
    "data.max_length=32",
]
# The same on the sample task, for whole runs.
TINY_RUN = [*TINY, "tokenizer.vocab_size=400", "training.tokens_per_update=512"]


def tiny_config(*overrides):
    return load_config(ROOT / "config/base.yaml", [*TINY, *overrides])


def random_pairs(count, seed=0, longest=7):
    rng = np.random.RandomState(seed)

    def sentence():  # id 0 included: padding is told by the mask
        return [*rng.randint(0, 43, rng.randint(1, longest)).tolist(), EOS]

    return [(sentence(), sentence()) for _ in range(count)]


def packed_rows(pairs, length=16):
    return pack(*np.array([[len(side) for side in pair] for pair in pairs]).T, length)


def lay_out(pairs, rows, shape):
    """The six inputs of a cell, as arrays, with `rows` listing the pairs of each row."""
    assert len(rows) <= shape[0]
    return build_batch(rows, *zip(*pairs), shape, BOS)


def tensors(arrays):
    from mindspore import Tensor

    return [Tensor(array) for array in arrays]


def assert_same_weights(actual, expected, tolerance=0.0):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], 0, tolerance, err_msg=name)


def write_lines(path, lines):
    path.write_bytes("".join(f"{line}\n" for line in lines).encode())
    return path


def blocks(page, language):
    """The examples on a page of the manual."""
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def set_flags(overrides):
    return [word for override in overrides for word in ("--set", override)]


def environment(**variables):
    """For a child process that imports this checkout."""
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **variables}


def mindseq(*arguments, cwd=None, stdin=b"", **variables):
    """Run the command in a fresh process. Its output is decoded with no newline translation."""
    done = subprocess.run(
        [sys.executable, "-m", "transformer", *map(str, arguments)],
        cwd=cwd,
        input=stdin,
        capture_output=True,
        env=environment(**variables),
        timeout=600,
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    return done


class Job(subprocess.Popen):
    """A `mindseq` command in the background."""

    def __init__(self, *arguments, cwd=None):
        self.log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        command = [sys.executable, "-m", "transformer", *map(str, arguments)]
        super().__init__(command, cwd=cwd, stdout=self.log, stderr=self.log, env=environment())

    def output(self):
        return Path(self.log.name).read_text()

    def expect(self, status, timeout=300):
        try:
            assert self.wait(timeout) == status, self.output()
        finally:
            self.kill()
        return self.output()

    def wait_until(self, condition):
        deadline = time.monotonic() + 300
        while not condition():
            assert self.poll() is None and time.monotonic() < deadline, self.output()
            time.sleep(0.02)

    def wait_for_update(self, run, update):
        metrics = run / "metrics.jsonl"
        self.wait_until(lambda: metrics.exists() and f'"update": {update},' in metrics.read_text())

    def kill(self):
        super().kill()
        self.wait()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_on_ranks(ranks, script, *arguments, cwd):
    """Run a Python script on `ranks` CPU ranks with `msrun`. The logs are written into `cwd`."""
    msrun = [sys.executable, "-m", "mindspore.parallel.cluster.run"]
    msrun += [f"--worker_num={ranks}", f"--local_worker_num={ranks}", "--master_addr=127.0.0.1"]
    msrun += [f"--master_port={free_port()}", "--join=True", f"--tail_worker_log={ranks}"]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    process = subprocess.run(
        [*msrun, script, *map(str, arguments)], cwd=cwd, env=environment(PATH=path), timeout=1500
    )
    logs = (Path(cwd, f"worker_{rank}.log").read_text()[-4000:] for rank in range(ranks))
    assert process.returncode == 0, "\n".join(logs)


def read_metrics(run, having="loss"):
    rows = map(json.loads, (Path(run) / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if having in row]


def snapshot(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in sorted(files)}
