"""Damaged prepared data is refused, even if the size of each file is unchanged."""

import json
import shutil
import zlib
from unittest.mock import Mock

import numpy as np
import pytest

from tests.data.corpora import config_for, prepare_pairs, stored_pairs
from transformer import UserError
from transformer.data import token_store
from transformer.data.prepare import chunks
from transformer.data.prepared import PreparedData
from transformer.data.sample_task import sample_pairs
from transformer.data.sampler import Cursor
from transformer.training.batches import BatchSource

PAIRS = sample_pairs("train")[:2000]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "_MAX_PAIRS", 333)  # so that blocks span several writes
        return prepare_pairs(tmp_path_factory.mktemp("prepared"), PAIRS)


@pytest.fixture
def folder(prepared, tmp_path):
    return shutil.copytree(prepared.folder, tmp_path / "data")


@pytest.fixture
def large_stores(monkeypatch):
    """Treat every store as large, and sample only two sentences when it is opened."""
    monkeypatch.setattr(token_store, "_MAX_IDS_VERIFIED_AT_START", 0)
    monkeypatch.setattr(token_store, "_SAMPLED_SENTENCES", 2)


def zero_ids(path, part=slice(None)):
    ids = np.fromfile(path, "<i4")
    ids[part] = 0
    ids.tofile(path)


def reverse_values(path):
    np.fromfile(path, "<i4")[::-1].tofile(path)


def remove_checksums(folder):
    index = json.loads((folder / "data.json").read_text())
    index.pop("checksums", None)
    (folder / "data.json").write_text(json.dumps(index))
    for path in folder.glob("*.checksums"):
        path.unlink()


DAMAGE = {
    "source.ids": zero_ids,
    "target.ids": lambda path: zero_ids(path, slice(5000, 5010)),
    "target.lengths": reverse_values,
}


@pytest.mark.parametrize("has_checksums", [True, False])
@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_store_is_refused_when_it_is_opened(folder, name, has_checksums):
    if not has_checksums:
        remove_checksums(folder)
    DAMAGE[name](folder / name)
    cause = f"{name} does not match its checksum" if has_checksums else "its ids or lengths"
    with pytest.raises(UserError, match=rf"^the prepared data in \S+ is damaged \({cause}.*Delete"):
        PreparedData.open(folder)


def test_a_replaced_tokenizer_file_is_refused(folder, tmp_path_factory):
    other = prepare_pairs(tmp_path_factory.mktemp("other"), PAIRS[:300])
    shutil.copy(other.folder / "tokenizer.model", folder)
    with pytest.raises(UserError, match=r"tokenizer\.model does not match its checksum"):
        PreparedData.open(folder)


def test_a_folder_without_checksums_opens(prepared, folder):
    remove_checksums(folder)
    assert stored_pairs(PreparedData.open(folder)) == stored_pairs(prepared)


@pytest.mark.parametrize("has_checksums", [True, False])
def test_a_large_store_that_is_zeroed_is_refused_when_it_is_opened(
    folder, large_stores, has_checksums
):
    if not has_checksums:
        remove_checksums(folder)
    assert len(PreparedData.open(folder).sources) == 1900
    zero_ids(folder / "target.ids", slice(5000, None))
    with pytest.raises(UserError, match=r"damaged \(.*target\.ids"):
        PreparedData.open(folder)


def test_each_block_of_a_large_store_is_verified_once_when_it_is_read(
    folder, large_stores, monkeypatch
):
    data = PreparedData.open(folder)
    blocks = sum(path.stat().st_size // 4 for path in folder.glob("*.checksums"))
    spy = Mock(wraps=zlib.crc32)
    monkeypatch.setattr(zlib, "crc32", spy)
    assert stored_pairs(data) == stored_pairs(data)
    assert spy.call_count == blocks - 4 > 0  # opening verified each side's first and last block


def test_damage_in_a_large_store_is_refused_when_a_batch_reads_it(folder, large_stores):
    zero_ids(folder / "target.ids", slice(5000, 5010))
    batches = BatchSource(config_for(folder), PreparedData.open(folder), 0, 1, None)
    with pytest.raises(UserError, match=r"damaged \(target\.ids does not match its checksum"):
        next(batches.updates_from(Cursor()))
