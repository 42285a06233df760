"""The rank files of a split checkpoint. Each holds the slices of tensors that one rank has saved.

A rank file describes its own slices, so reading it needs no knowledge of the layout that wrote it.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from transformer.model.weight_slices import WeightSlice
from transformer.runtime.chips import usable_cores
from transformer.utils.tensor_files import (
    DamagedTensorFile,
    LazyTensors,
    TensorFile,
    write_tensor_file,
)

SPLIT_FORMAT_VERSION = 3
_SLICES_KEY = "slices"


def write_rank_file(
    path: Path, tensors: Mapping[str, np.ndarray], slices: Mapping[str, WeightSlice]
) -> str:
    """Write `tensors` without their padding, and return the checksum of the synced file.

    A tensor that is not in `slices` is whole.
    """
    unpadded = {name: replace(slices[name], padding=0) for name in tensors if name in slices}

    def read(name: str) -> np.ndarray:
        if name not in unpadded:
            return tensors[name]
        return tensors[name].reshape(slices[name].shape)[: unpadded[name].shape[0]]

    descriptions = {
        name: {"shape": piece.whole_shape, "rows": piece.row_ranges, "columns": piece.columns}
        for name, piece in unpadded.items()
    }
    metadata = {"format_version": str(SPLIT_FORMAT_VERSION), _SLICES_KEY: json.dumps(descriptions)}
    write_tensor_file(path, LazyTensors(tensors, read), metadata, _SLICES_KEY)
    return str(TensorFile(path).checksum)


class RankFiles:
    """The open rank files of one checkpoint, which are read as if they were one `TensorFile`.

    `checksums` are those that the files had when they were written.
    """

    def __init__(self, paths: Sequence[Path], checksums: Sequence[str]) -> None:
        self._files = [TensorFile(path) for path in paths]
        self._whole: dict[str, TensorFile] = {}
        self._slices: dict[str, list[tuple[TensorFile, WeightSlice]]] = {}
        for file, checksum in zip(self._files, checksums):
            if file.checksum != checksum:
                raise DamagedTensorFile(file.path, "it belongs to another checkpoint")
            slices = _read_slices(file)
            for name in file.shapes:
                if name in slices:
                    self._slices.setdefault(name, []).append((file, slices[name]))
                else:
                    self._whole[name] = file
        self.shapes = {name: file.shapes[name] for name, file in self._whole.items()}
        for name, pieces in self._slices.items():
            self.shapes[name] = pieces[0][1].whole_shape
            if sum(math.prod(piece.shape) for _, piece in pieces) != math.prod(self.shapes[name]):
                raise ValueError(f"the slices of {name} do not make up the whole tensor")

    def verify(self) -> None:
        """Raise DamagedTensorFile if the content of a file does not match its checksum."""
        with ThreadPoolExecutor(usable_cores()) as pool:
            list(pool.map(lambda file: file.verify(_SLICES_KEY), self._files))

    def read_as_stored(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Assemble a whole tensor, or its rows from `start` to `stop`. No other row is read."""
        if name in self._whole:
            return self._whole[name].read_as_stored(name, start, stop)
        pieces = self._slices[name]
        row_count, *other_axes = self.shapes[name]
        rows = range(row_count)[start:stop]
        values = np.empty((len(rows), *other_axes), pieces[0][0].read_as_stored(name, 0, 0).dtype)
        for file, piece in pieces:
            columns = slice(*piece.columns) if piece.columns else slice(None)
            offset = 0  # the place in the file of the current run of rows
            for run_start, run_stop in piece.row_ranges:
                first, end = max(run_start, rows.start), min(run_stop, rows.stop)
                if first < end:
                    stored_first = offset + first - run_start
                    stored = file.read_as_stored(name, stored_first, stored_first + end - first)
                    values[first - rows.start : end - rows.start][..., columns] = stored
                offset += run_stop - run_start
        return values


def _read_slices(file: TensorFile) -> dict[str, WeightSlice]:
    return {
        name: WeightSlice(
            tuple(description["shape"]),
            tuple((start, stop) for start, stop in description["rows"]),
            columns=description["columns"] and tuple(description["columns"]),
        )
        for name, description in json.loads(file.metadata[_SLICES_KEY]).items()
    }
