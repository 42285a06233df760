"""Tests the reader of pickled weights against PyTorch, and with hostile and damaged files."""

import collections
import json
import os
import pickle
import random
import shutil
import tracemalloc
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from tests.convert.hub_models import build
from tests.helpers import assert_same_weights
from transformer import UserError
from transformer.convert.huggingface.pickles.pickle_file import PickleFile
from transformer.convert.open_model import open_any_model
from transformer.utils import hub

both_forms = pytest.mark.parametrize("is_zipped", [True, False], ids=["zipped", "older"])


def save(content, path, is_zipped, **options):
    torch.save(content, path, _use_new_zipfile_serialization=is_zipped, **options)
    return path


def sample_tensors():
    matrix = torch.arange(24.0).reshape(4, 6) / 7
    return collections.OrderedDict(
        matrix=matrix,
        tied=matrix,
        transposed=matrix.T,
        window=matrix[1:, 2::2],
        half=matrix.half(),
        bf16=matrix.bfloat16(),
        double=matrix.double(),
        parameter=torch.nn.Parameter(matrix + 1),
        scalar=torch.tensor(3.5),
        empty=torch.zeros(0, 3),
    )


def replace_pickle(path, change):
    """Rewrite the pickle in a zipped file, with a correct checksum."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, change(content) if name.endswith("data.pkl") else content)


@both_forms
@pytest.mark.parametrize("protocol", [2, 4])
def test_every_type_and_view_has_the_values_that_pytorch_saved(tmp_path, is_zipped, protocol):
    tensors = sample_tensors()
    tensors._metadata = {"": {"version": 1}}
    tensors["ids"] = torch.arange(5).expand(1, -1)
    file = PickleFile(save(tensors, tmp_path / "a.bin", is_zipped, pickle_protocol=protocol))
    assert file.shapes == {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    assert file.read_as_stored("ids").tolist() == tensors.pop("ids").tolist()
    assert file.stored_type("bf16") == "BF16"
    for name, tensor in tensors.items():
        expected = tensor.detach().float().numpy()
        np.testing.assert_array_equal(file.read(name), expected, strict=True)
        if tensor.dim():
            np.testing.assert_array_equal(file.read(name, 1, 3), expected[1:3], strict=True)


@both_forms
def test_a_sharded_folder_gives_the_weights_of_safetensors(tmp_path, is_zipped):
    folder = build("bart", tmp_path / "bart")
    expected = dict(open_any_model(folder).read_weights())
    state = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).state_dict()
    (folder / "model.safetensors").unlink()
    weight_map = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(state)}
    for shard in set(weight_map.values()):
        part = {name: state[name] for name in state if weight_map[name] == shard}
        save(part, folder / shard, is_zipped)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_same_weights(dict(open_any_model(folder).read_weights()), expected)


@pytest.mark.slow
@pytest.mark.exhaustive
@both_forms
def test_a_pickled_t5_small_equals_the_safetensors_one(tmp_path, is_zipped):
    original = open_any_model("google-t5/t5-small")
    for pattern in hub.SETTINGS + hub.WEIGHTS_AND_TOKENIZER:
        if "safetensors" not in pattern and (original.folder / pattern).exists():
            shutil.copy(original.folder / pattern, tmp_path)
    state = safetensors.torch.load_file(original.folder / "model.safetensors")
    for name in ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight"):
        state[name] = state["shared.weight"]
    save(state, tmp_path / "pytorch_model.bin", is_zipped)
    pickled = open_any_model(tmp_path)
    assert pickled.card.describe() == original.card.describe()
    assert_same_weights(dict(pickled.read_weights()), dict(original.read_weights()))


class Call:
    """Unpickling this object calls a function."""

    def __init__(self, function, *arguments):
        self.call = (function, arguments)

    def __reduce__(self):
        return self.call


@both_forms
@pytest.mark.parametrize("protocol", [2, 4])
def test_a_pickle_that_names_another_function_is_refused_and_runs_nothing(
    tmp_path, is_zipped, protocol
):
    witness = tmp_path / "witness"
    calls = {
        "mkdir": Call(os.mkdir, str(witness)),
        "exec": Call(exec, f"open({str(witness)!r}, 'w')"),
        "_load_from_bytes": Call(torch.storage._load_from_bytes, "text"),
        "Linear": torch.nn.Linear(2, 2),
    }
    for name, call in calls.items():
        content = {"weight": torch.ones(2), "other": call}
        path = save(content, tmp_path / "a.bin", is_zipped, pickle_protocol=protocol)
        with pytest.raises(UserError, match=f"names '.*{name}'|not a whole storage"):
            PickleFile(path)
    (tmp_path / "a.bin").write_bytes(pickle.dumps(calls["mkdir"], protocol))
    with pytest.raises(UserError, match=r"names '.*mkdir'.*ran nothing"):
        PickleFile(tmp_path / "a.bin")
    assert not witness.exists()


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ([torch.ones(2)], "does not map names to tensors"),
        ({"state_dict": {"weight": torch.ones(2)}}, "'state_dict' is not a tensor"),
        ({"weight": torch.ones(1).expand(2**20, 2**20)}, "more values than it stores"),
        ({"weight": torch.ones(2, dtype=torch.int8)}, "Quantized weights"),
    ],
)
def test_the_error_says_what_a_file_holds_instead_of_weights(tmp_path, content, expected_message):
    with pytest.raises(UserError, match=expected_message):
        PickleFile(save(content, tmp_path / "a.bin", True)).read("weight")


def test_a_changed_value_fails_the_checksum_of_the_archive(tmp_path):
    path = save({"weight": torch.full((9,), 1.5)}, tmp_path / "a.bin", True)
    path.write_bytes(path.read_bytes().replace(np.float32(1.5).tobytes(), bytes(4), 1))
    with pytest.raises(UserError, match="checksum"):
        PickleFile(path).read("weight")


def mutate(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(content) + 1)
        noise = rng.choice([rng.randbytes(1), rng.randbytes(4), b"\xff\xff\xff\x7f", b""])
        replaced = rng.choices([len(noise), 0, 3, len(content)], [12, 2, 2, 1])[0]
        content[start : start + replaced] = noise
    return bytes(content)


@pytest.mark.parametrize("count", [60, pytest.param(5000, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("target", ["archive", "pickle in archive", "older form"])
def test_mutated_files_give_only_clear_errors_in_little_memory(tmp_path, target, count):
    path = save(sample_tensors(), tmp_path / "a.bin", target != "older form")
    original = path.read_bytes()
    rng = random.Random(0)
    refusals = 0
    tracemalloc.start()
    try:
        for _ in range(count):
            if target == "pickle in archive":
                path.write_bytes(original)
                replace_pickle(path, lambda content: mutate(content, rng))
            else:
                path.write_bytes(mutate(original, rng))
            try:
                file = PickleFile(path)
                with np.errstate(all="ignore"):
                    assert all(file.read(name).shape == file.shapes[name] for name in file.shapes)
            except UserError as error:
                assert str(path) in str(error)
                refusals += 1
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert refusals > count / 2
    assert peak_bytes < 20_000_000
