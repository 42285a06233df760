"""Writing a model's weights, and checking their shapes."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from transformer.utils.errors import UserError
from transformer.utils.tensor_files import LazyTensors, Shapes, write_tensor_file


def write_tensors(
    path: Path,
    shapes: Shapes,
    arrays: Mapping[str, np.ndarray],
    metadata: dict[str, str] | None = None,
    checksum_with: str | None = None,
) -> None:
    """Write the arrays that `shapes` names, in fp32."""
    in_fp32 = LazyTensors(
        shapes, lambda name: np.asarray(arrays[name], "<f4").reshape(shapes[name])
    )
    # transformers refuses a file that does not name this format.
    write_tensor_file(path, in_fp32, {"format": "pt", **(metadata or {})}, checksum_with)


def check_shapes(origin: object, found: Shapes, expected: Shapes, way_out: str) -> None:
    problems = [
        *(f"{name} is missing" for name in expected if name not in found),
        *(f"{name} is not one of this architecture" for name in found if name not in expected),
        *(
            f"{name} has the shape {list(found[name])}, not {list(shape)}"
            for name, shape in expected.items()
            if found.get(name, shape) != shape
        ),
    ]
    if problems:
        more = f" (and {len(problems) - 3} more)" * (len(problems) > 3)
        raise UserError(
            f"the weights in {origin} do not fit its description: the tensor "
            f"{'; '.join(problems[:3])}{more}. {way_out}"
        )
