"""Test our safetensors reader and writer against the safetensors library."""

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from transformer import RunError, UserError
from transformer.utils.tensor_files import TensorFile, write_tensor_file

TENSORS = {
    "matrix": np.arange(12, dtype=np.float32).reshape(3, 4).T,
    "half": np.array([1.5, -2], np.float16),
    "bytes": np.array([-3, 0, 7], np.int8),
    "scalar": np.array(5, np.int32),
    "empty": np.zeros((0, 3), np.float32),
    "名字": np.array([True, False]),
}


def assert_same(tensors):
    assert tensors.keys() == TENSORS.keys()
    for name, array in TENSORS.items():
        np.testing.assert_array_equal(tensors[name], array, strict=True)


def test_files_are_compatible_with_the_safetensors_library(tmp_path):
    write_tensor_file(tmp_path / "ours", TENSORS, {"note": "你好"}, "note")
    assert_same(safetensors.numpy.load_file(tmp_path / "ours"))
    contiguous = {name: array.copy() for name, array in TENSORS.items()}
    safetensors.numpy.save_file(contiguous, tmp_path / "library", {"note": "你好"})
    file = TensorFile(tmp_path / "library")
    assert_same({name: file.read_as_stored(name) for name in file.shapes})
    assert file.metadata == {"note": "你好"}


@given(st.data())
def test_a_changed_byte_is_refused_or_changes_nothing(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "changed.safetensors"
    write_tensor_file(path, TENSORS, {"note": "text"}, "note")
    content = bytearray(path.read_bytes())
    used = [index for index, byte in enumerate(content) if byte != ord(" ")]
    content[data.draw(st.sampled_from(used))] = data.draw(st.sampled_from(b'\x0019-.,"[}e\xff'))
    path.write_bytes(content)
    try:
        file = TensorFile(path)
        file.verify("note")
    except UserError as error:
        assert "damaged" in str(error)
    else:
        assert_same({name: file.read_as_stored(name) for name in file.shapes})


def test_reading_fails_after_the_file_is_overwritten_in_place(tmp_path):
    write_tensor_file(tmp_path / "file", TENSORS, {})
    file = TensorFile(tmp_path / "file")
    (tmp_path / "file").write_bytes(b"")
    with pytest.raises(RunError, match="overwritten"):
        file.read("matrix")
