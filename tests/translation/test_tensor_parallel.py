"""A model that two ranks split gives the results of one rank, and leaves no process behind."""

import gc
import json
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from tests.convert.hub_models import build
from tests.helpers import ROOT, environment, mindseq, write_lines
from tests.kernels.cases import variant
from tests.serving.test_server import HEAVIEST_REQUEST, Server, parse_events, read_response
from transformer import RunError, Translator, UserError
from transformer.cli.main import main
from transformer.config.sections.decoding import DecodingConfig
from transformer.data.sample_task import sample_pairs
from transformer.model.saved_model import ModelCard, open_model, save_model
from transformer.runtime import chips
from transformer.text.tokenizers.pair import Tokenizers
from transformer.text.tokenizers.sentence_piece import train_sentence_piece
from transformer.translation.tensor_parallel import engines

SOURCES, TARGETS = map(list, zip(*sample_pairs("valid")[:5]))
TWO_RANKS = ("--tensor-parallel", 2)
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


def save_random_model(folder, family="bart", weight_type="fp32", **fields):
    """Save a model with four heads, whose vocabulary does not divide by two."""
    lines = [text for pair in sample_pairs("valid") for text in pair]
    tokenizer = train_sentence_piece(lines, 399)
    sizes = {"hidden_size": 32, "ffn_size": 48, "heads": 4, "decoder_layers": 1, **fields}
    spec, weights = variant(family, tokenizer.vocab_size, **sizes)
    assert spec.vocab_size % 2
    decoding = DecodingConfig(beam=2, max_length=18)
    card = ModelCard(spec, Tokenizers(tokenizer, tokenizer), decoding, None)
    save_model(folder, card, weights, weight_type)
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("model"), encoder_layers=1)


def rank_processes(parent=None):
    """Return the ranks that a process has started, in order, and then MindSpore's scheduler."""
    children = psutil.Process(parent).children()
    ranks = [child for child in children if "rank_program" in " ".join(child.cmdline())]
    return sorted(
        ranks, key=lambda rank: (rank.environ()["MS_ROLE"] == "MS_SCHED", rank.environ()["RANK_ID"])
    )


def assert_all_end(processes):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert len(processes) == 3
    for _ in range(600):
        if all(map(has_ended, processes)):
            return
        psutil.wait_procs(processes, 0.1)
    pytest.fail("a rank is still running")


def assert_same_results(split, whole, tolerance=1e-4, sources=SOURCES, targets=TARGETS, **options):
    results = [each.translate_n_best(sources, 2, beam=2, **options) for each in (split, whole)]
    actual, expected = ([entry for n_best in result for entry in n_best] for result in results)
    assert [entry.text for entry in actual] == [entry.text for entry in expected]
    log_probs = [[entry.log_prob for entry in entries] for entries in (actual, expected)]
    np.testing.assert_allclose(*log_probs, tolerance)
    np.testing.assert_allclose(
        split.score(sources, targets), whole.score(sources, targets), tolerance
    )


@slow
@exhaustive
def test_two_ranks_give_the_results_of_one_until_a_rank_dies(model, tmp_path):
    split = Translator.load(model, tensor_parallel=2, cache_megabytes=1)
    whole = Translator.load(model)
    assert_same_results(split, whole)
    sampling = {"temperature": 1.5, "seed": 3, "target_prefix": "Wir"}
    assert split.translate(SOURCES, **sampling) == whole.translate(SOURCES, **sampling)
    with ThreadPoolExecutor(3) as threads:
        streams = list(threads.map(lambda source: "".join(split.stream(source)), SOURCES))
    assert streams == whole.translate(SOURCES)
    # A block has 16 tokens, each with fp32 keys and values for two heads of size 8.
    assert split.searcher.bytes_per_block == 16 * 4 * 2 * 2 * 8
    with pytest.raises(UserError, match="its ranks belong to this process"):
        pickle.dumps(split)

    # The same ranks refuse a model that was replaced or is damaged, and go on working.
    replaced = open_model(save_random_model(tmp_path))
    save_random_model(tmp_path, "gpt")
    with pytest.raises(UserError, match="changed while the ranks were loading it"):
        Translator.load(replaced, tensor_parallel=2)
    (tmp_path / "model.safetensors").write_bytes(b"damaged")
    with pytest.raises(UserError, match="does not match its checksum"):
        Translator.load(tmp_path, tensor_parallel=2)
    assert split.translate(SOURCES) == streams

    processes = rank_processes()
    processes[1].kill()
    for _ in range(2):
        with pytest.raises(RunError, match="rank 1 was killed"):
            split.translate(SOURCES)
    assert_all_end(processes)


@slow
def test_a_server_on_two_ranks_answers_and_ends_when_a_rank_dies(model):
    server = Server(model, *TWO_RANKS)
    try:
        expected = Translator.load(model).translate(SOURCES)
        status, answer = server.translate({"texts": SOURCES})
        assert (status, answer["translations"]) == (200, expected)
        _, events = server.request("/translate", {"texts": SOURCES[:1], "stream": True})
        pieces = [data["text"] for name, data in parse_events(events) if name == "text"]
        assert "".join(pieces) == expected[0]
        processes = rank_processes(server.pid)
        connections = [entry for process in processes for entry in process.net_connections()]
        assert {entry.laddr.ip for entry in connections} == {"127.0.0.1"}
        processes[0].kill()
        assert "error: tensor parallel rank 0 was killed" in server.expect(1)
        assert_all_end(processes)
    finally:
        server.kill()


@pytest.mark.parametrize("command", ["translate", "score", "eval", "serve"])
def test_a_bad_request_is_refused_before_any_rank_starts(
    command, model, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(engines, "_ModelRanks", None)
    monkeypatch.setattr(chips, "host_may_have_npu", lambda: True)
    monkeypatch.setattr(engines, "count_devices", lambda kind: 2)
    text = write_lines(tmp_path / "text", SOURCES)
    inputs = {
        "translate": ["--input", text],
        "score": ["--source", text, "--target", text],
        "eval": ["--source", text, "--reference", text],
        "serve": ["--port", 0],
    }
    export = next((ROOT / "tests/fixtures/format_1").rglob("export.json")).parent
    cases = {
        "is 3, which does not divide the model's 4 attention heads. Choose from 1, 2, 4": [3],
        "should be at least 1, not 0": [0],
        "the number of visible cards is 2": [4],
        "ascend:1 is a single card": [2, "--device", "ascend:1"],
        "bf16 does not run on a CPU": [2, "--device", "cpu", "--precision", "bf16"],
        "is an export": [2],
    }
    for message, flags in cases.items():
        folder = export if "export" in message else model
        arguments = [command, "--model", folder, *inputs[command], "--tensor-parallel", *flags]
        assert main(list(map(str, arguments))) == 2
        assert message in capsys.readouterr().err


@slow
@exhaustive
def test_other_families_precisions_and_ensembles_share_the_ranks_and_release_them(model, tmp_path):
    whole_ensemble = [model, save_random_model(tmp_path / "t5", "t5")]
    first = Translator.load(whole_ensemble, tensor_parallel=2)
    assert_same_results(first, Translator.load(whole_ensemble))
    for family, fields in (("rotary gpt", {"kv_heads": 2}), ("alibi gpt", {"logit_soft_cap": 3})):
        folder = save_random_model(tmp_path / family, family, **fields)
        split = Translator.load(folder, tensor_parallel=2)
        assert_same_results(
            split, Translator.load(folder), sources=["We meet", "Hello"] * 2 + ["a"]
        )
    # On a CPU, the graphs round only the weights to int8, and these are already rounded.
    narrow = save_random_model(tmp_path / "int8", weight_type="int8")
    split = Translator.load(narrow, tensor_parallel=2)
    assert_same_results(split, Translator.load(narrow, precision="fp32"))
    split = Translator.load(model, precision="fp16", tensor_parallel=2)
    expected = Translator.load(model).score(SOURCES, TARGETS)
    np.testing.assert_allclose(split.score(SOURCES, TARGETS), expected, 3e-3)
    best = split.translate_n_best(SOURCES, 1)
    expected = Translator.load(model).translate_n_best(SOURCES, 1)
    np.testing.assert_allclose(*([n[0].score for n in each] for each in (best, expected)), 2e-2)

    processes = rank_processes()
    del first, split
    gc.collect()
    assert_all_end(processes)


@slow
@exhaustive
def test_head_norms_and_layer_biases_are_split_and_a_warning_comes_once(tmp_path, caplog):
    translators = []  # They keep the ranks alive.
    for family, fields in (("qwen", {}), ("t5", {"positions": "relative_per_layer"})):
        folder = save_random_model(tmp_path / family, family, **fields)
        translators.append(Translator.load(folder, tensor_parallel=2, cache_megabytes=1))
        sources = ["We meet", "Hello"] * 2 + ["a"]
        assert_same_results(translators[-1], Translator.load(folder), sources=sources)

    folder = tmp_path / "gpt2"
    folder.mkdir()
    build("gpt2", folder)
    (folder / "generation_config.json").write_text(json.dumps({"typical_p": 0.5}))
    Translator.load(folder, tensor_parallel=2, cache_megabytes=1)
    assert caplog.text.count("typical_p") == 1


@slow
@exhaustive
def test_score_and_eval_print_the_results_of_one_rank(model, tmp_path):
    source, target = write_lines(tmp_path / "s", SOURCES), write_lines(tmp_path / "t", TARGETS)
    done = mindseq("score", "--model", model, "--source", source, "--target", target, *TWO_RANKS)
    assert (done.returncode, done.stderr) == (0, "")
    expected = Translator.load(model).score(SOURCES, TARGETS)
    np.testing.assert_allclose(list(map(float, done.stdout.split())), expected, 1e-4)

    baseline = save_random_model(tmp_path / "baseline", "t5")
    command = ["eval", "--model", model, "--baseline", baseline, "--json"]
    command += ["--source", source, "--reference", target]
    split, whole = (json.loads(mindseq(*command, *flags).stdout) for flags in (TWO_RANKS, ()))
    assert split.keys() == whole.keys()
    for key, value in whole.items():
        assert split[key] == (pytest.approx(value, 1e-3) if isinstance(value, float) else value)


@slow
@exhaustive
@pytest.mark.parametrize(
    ("event", "status", "last_line"),
    [
        ("end of input", 0, ""),
        ("SIGINT", 130, "Interrupted."),
        ("SIGTERM", -signal.SIGTERM, ""),
        ("rank", 1, "error: tensor parallel rank 1 was ended by signal 15"),
    ],
)
def test_translate_answers_a_pipe_line_by_line_and_ends_as_on_one_rank(
    event, status, last_line, model
):
    command = [sys.executable, "-m", "transformer", "translate", "--model", model, *TWO_RANKS]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(list(map(str, command)), env=environment(), text=True, **pipes) as job:
        try:
            for source, expected in zip(SOURCES[:2], Translator.load(model).translate(SOURCES)):
                print(source, file=job.stdin, flush=True)
                assert job.stdout.readline() == f"{expected}\n"
            processes = rank_processes(job.pid)
            if event == "end of input":
                job.stdin.close()
            elif event == "rank":
                processes[1].terminate()
            else:
                job.send_signal(getattr(signal, event))
            assert job.wait(60) == status
            assert_all_end(processes)
            errors = job.stderr.read()
            assert last_line in errors and "Traceback" not in errors
        finally:
            job.kill()


@slow
@exhaustive
def test_a_rank_that_dies_in_a_step_fails_the_request_and_ends_the_server(model):
    server = Server(model, *TWO_RANKS, "--max-texts", 9999)
    try:
        processes = rank_processes(server.pid)
        connection = server.send("/translate", HEAVIEST_REQUEST)
        server.wait_until(lambda: server.metric("mindseq_batch_texts_count") > 2)
        processes[1].kill()
        status, text = read_response(connection)
        assert status == 500 and "rank 1 was killed" in text
        assert "Traceback" not in server.expect(1)
        assert_all_end(processes)
    finally:
        server.kill()


@slow
@exhaustive
@pytest.mark.parametrize(
    ("name", "prefix"),
    [("google-t5/t5-small", "translate English to German: "), ("openai-community/gpt2", "")],
)
def test_a_pretrained_model_translates_and_is_served_as_on_one_rank(name, prefix):
    sources = [prefix + source for source in SOURCES]
    whole = Translator.load(name)
    expected = whole.translate(sources, beam=2, max_length=20)
    flags = (*TWO_RANKS, "--beam", 2, "--max-length", 20, "--cache-megabytes", 64)
    stdin = "".join(f"{source}\n" for source in sources).encode()
    done = mindseq("translate", "--model", name, "--jsonl", *flags, stdin=stdin)
    assert done.returncode == 0, done.stderr
    assert [json.loads(line)["text"] for line in done.stdout.splitlines()] == expected

    server = Server(name, *flags)
    try:
        processes = rank_processes(server.pid)
        status, answer = server.translate({"texts": sources})
        assert (status, answer["translations"]) == (200, expected)
        server.terminate()
        server.expect(0)
        assert_all_end(processes)
    finally:
        server.kill()
