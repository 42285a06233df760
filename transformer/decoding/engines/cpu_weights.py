"""A model's weights in the forms that the C++ operators take. `panels.h` describes those forms.

This module does not import MindSpore.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from transformer.data.packing import round_up
from transformer.model.quantization import outlier_columns, quantize_rows, to_bf16_bits
from transformer.model.spec import ModelSpec
from transformer.runtime import cpu_library
from transformer.runtime.cpu_library import ABSENT

# "unpacked" is fp32 that is read in place. It is slower, but needs no copy.
WEIGHT_TYPES = ("fp32", "bf16", "fp16", "int8", "unpacked")

_PANEL_WIDTH = 64  # The number of outputs in a panel. An int8 panel has a multiple of this.
_INT8_PANEL_BYTES = 2**17  # This is large enough to hide the cost of a call of oneDNN.
_MAX_INT8_PANEL_WIDTH = 1024
# `vnni.cc` takes products of up to this many rows if the processor has AMX, which only oneDNN uses.
# Without AMX it takes all products, because oneDNN is no faster and compiles 60 MB of code.
_MAX_VNNI_ROWS_WITH_AMX = 16


def aligned_empty(*shape: int, dtype: Any = np.float32) -> np.ndarray:
    """Return an uninitialised array whose address is a multiple of 64 bytes.

    With this alignment, no SIMD vector crosses a boundary between two lines of the CPU's cache.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(size + 64, np.uint8)
    start = -buffer.ctypes.data % 64
    return buffer[start : start + size].view(dtype).reshape(shape)


class PackedMatrix:
    """A weight [outputs, inputs] in panels.

    Attributes:
        offsets: Where each output and then each input lies inside a panel, for looking up rows.
        outliers: The input columns that an int8 weight multiplies in fp32.
    """

    def __init__(
        self, matrix: np.ndarray, weight_type: str, is_table: bool, outliers: np.ndarray
    ) -> None:
        self.outputs, inputs = matrix.shape
        self.width = _PANEL_WIDTH
        self.scales = self.sums = self.offsets = self.outliers = self.outlier_weights = ABSENT
        if weight_type == "int8":
            self._pack_int8(matrix)
            if len(outliers):
                self.outliers = outliers.astype(np.int32)
                self.outlier_weights = _pack_floats(self._pad(matrix[:, outliers]), "fp32")
        elif weight_type == "unpacked":
            self.panels = np.ascontiguousarray(matrix, np.float32)
        else:
            self.panels = _pack_floats(matrix, weight_type)
        vnni_rows = 0
        if weight_type == "int8":
            self.offsets = _find_int8_offsets(self.width, inputs, cpu_library.library().packs_int8)
            if _suits_vnni(self.offsets, self.width):
                vnni_rows = _MAX_VNNI_ROWS_WITH_AMX if cpu_library.library().has_amx else 2**30
        elif is_table:
            steps = (inputs, 1) if weight_type == "unpacked" else (1, self.width)
            ranges = (np.arange(self.width) * steps[0], np.arange(inputs) * steps[1])
            self.offsets = np.concatenate(ranges).astype(np.int32)
        layout = [WEIGHT_TYPES.index(weight_type), self.outputs, self.width, vnni_rows]
        self.layout = np.array(layout, np.int32)

    def arguments(self, bias: np.ndarray | None = None) -> tuple[np.ndarray, ...]:
        """Return the arrays that an operator takes for this weight and a bias."""
        padded_bias = ABSENT if bias is None else self._pad(bias)
        outliers = (self.outliers, self.outlier_weights)
        return self.panels, self.layout, self.scales, self.sums, *outliers, padded_bias

    def _pad(self, values: np.ndarray) -> np.ndarray:
        padding = [(0, -self.outputs % self.width)] + [(0, 0)] * (values.ndim - 1)
        return np.pad(values, padding)

    def _pack_int8(self, matrix: np.ndarray) -> None:
        widest = min(max(_INT8_PANEL_BYTES // matrix.shape[1], _PANEL_WIDTH), _MAX_INT8_PANEL_WIDTH)
        count = math.ceil(self.outputs / widest)
        self.width = round_up(math.ceil(self.outputs / count), _PANEL_WIDTH)
        values, scales = quantize_rows(matrix, int8_weight_limit())
        values = self._pad(values)
        self.scales = self._pad(scales)
        self.sums = values.sum(axis=1, dtype=np.int32)
        self.panels = _pack_int8_panels(values.reshape(-1, self.width, values.shape[1]))


def _pack_floats(matrix: np.ndarray, weight_type: str) -> np.ndarray:
    """Turn [outputs, inputs] into [panels, inputs, panel width] in fp32, fp16 or bf16."""
    dtype = {"fp32": np.float32, "fp16": np.float16, "bf16": np.uint16}[weight_type]
    starts = range(0, len(matrix), _PANEL_WIDTH)
    panels = aligned_empty(len(starts), matrix.shape[1], _PANEL_WIDTH, dtype=dtype)
    panels[-1] = 0
    for panel, first in zip(panels, starts):
        rows = matrix[first : first + _PANEL_WIDTH]
        panel[:, : len(rows)] = (to_bf16_bits(rows) if weight_type == "bf16" else rows).T
    return panels


def _pack_int8_panels(panels: np.ndarray) -> np.ndarray:
    """Turn int8 [panels, outputs, inputs] into [panels, bytes], in the layout of oneDNN."""
    library = cpu_library.library()
    size = np.zeros(1, np.int32)
    library.run([(library.address("Int8PanelBytes"), np.array(panels.shape[1:], np.int32), size)])
    packed = aligned_empty(len(panels), int(size[0]), dtype=np.int8)
    library.run([(library.address("PackInt8"), panels, packed)])
    return packed


@functools.cache
def _find_int8_offsets(outputs: int, inputs: int, packs_int8: bool) -> np.ndarray:
    """Return where oneDNN puts each output and each input inside a panel.

    With these offsets, an embedding table needs no second copy. They are found by packing a panel
    whose first column and first row are numbered. Each byte of the numbers takes one panel.
    `packs_int8` is only a key for the cache.
    """
    numbered = np.zeros((outputs, inputs), "<i4")
    numbered[:, 0] = 1 + np.arange(outputs)
    numbered[0, 1:] = 1 + outputs + np.arange(1, inputs)
    byte_panels = numbered.view(np.int8).reshape(outputs, inputs, 4).transpose(2, 0, 1)
    packed = _pack_int8_panels(np.ascontiguousarray(byte_panels))
    numbers = np.ascontiguousarray(packed.T).view("<i4").ravel()
    offsets = np.zeros(outputs + inputs, np.int32)
    (found,) = numbers.nonzero()
    offsets[numbers[found] - 1] = found
    return offsets


def _suits_vnni(offsets: np.ndarray, outputs: int) -> bool:
    """Return whether a panel has the layout that `vnni.cc` multiplies."""
    output, column = np.arange(outputs), np.arange(len(offsets) - outputs)
    output_offsets = output // 64 * 64 * round_up(len(column), 64) + output % 64 * 4
    column_offsets = column // 4 * 256 + column % 4
    return len(column) > 4 and np.array_equal(offsets, [*output_offsets, *column_offsets])


def int8_weight_limit() -> int:
    """Return the largest weight that oneDNN multiplies correctly on this processor.

    Without VNNI it adds pairs of products in 16 bits, which overflows for weights beyond 63. The
    limit is found by trying, because DNNL_MAX_CPU_ISA can hide instructions from oneDNN.
    """
    return _find_int8_weight_limit(cpu_library.library().packs_int8)


@functools.cache
def _find_int8_weight_limit(packs_int8: bool) -> int:
    """Try a product of the largest values. `packs_int8` is only a key for the cache."""
    library = cpu_library.library()
    width = _PANEL_WIDTH
    panels = _pack_int8_panels(np.full((1, width, width), 127, np.int8))
    layout = np.array([WEIGHT_TYPES.index("int8"), width, width, 0], np.int32)
    weight = (panels, layout, np.ones(width, np.float32), np.zeros(width, np.int32), *[ABSENT] * 3)
    x, y = np.ones((2, 8, width), np.float32)
    library.run([(library.address("PanelLinear"), x, *weight, np.zeros(1, np.int32), y)])
    return 127 if np.allclose(y, 127 * width) else 63


class CpuWeights:
    """All weights of a model. The matrices are packed as `weight_type`, and the rest is fp32."""

    def __init__(
        self, spec: ModelSpec, weights: Mapping[str, np.ndarray], weight_type: str
    ) -> None:
        table = spec.weight_table()
        self.arrays = {
            name: np.array(weights[name], np.float32, order="C")
            for name, info in table.items()
            if not info.is_matmul_weight
        }
        outliers = outlier_columns(self.arrays[f"{spec.final_norm}.gamma"])
        self.matrices: dict[str, PackedMatrix] = {}
        # Read the largest weights first, while the most memory is free for their temporary copies.
        for name in sorted(table, key=lambda name: -math.prod(table[name].shape)):
            if name not in self.arrays:
                self.matrices[name.removesuffix(".weight")] = PackedMatrix(
                    weights[name],
                    weight_type,
                    is_table=name in ("source_embedding", "target_embedding"),
                    outliers=outliers if name == spec.output_table_name else outliers[:0],
                )

    def byte_count(self) -> int:
        """Return the memory that the weights take."""
        parts = [part for matrix in self.matrices.values() for part in vars(matrix).values()]
        return sum(getattr(part, "nbytes", 0) for part in [*parts, *self.arrays.values()])
