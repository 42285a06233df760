"""Finds and opens the files that hold the tensors of a Hugging Face folder."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from transformer.convert.huggingface.json_files import read_json
from transformer.convert.huggingface.pickles.pickle_file import PickleFile
from transformer.utils.errors import UserError
from transformer.utils.tensor_files import DamagedTensorFile, TensorFile, TensorSource

# As in transformers, the first of these files that exists is read. Each may be sharded.
MODEL_FILES = ("model.safetensors", "pytorch_model.bin")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")

# torch.compile, DistributedDataParallel, FSDP and checkpointing wrap a module under these names.
_WRAPPERS = re.compile(r"\b(_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_OTHER_WEIGHT_SUFFIXES = (".safetensors", ".h5", ".msgpack", ".gguf", ".onnx", ".pt", ".pth", ".ot")
_GIT_LFS_POINTER = b"version https://git-lfs"


class TensorLocation(NamedTuple):
    """A source of tensors, and the name of one tensor in it."""

    source: TensorSource
    stored_name: str


def find_weight_file(folder: Path, file_names: tuple[str, ...]) -> Path | None:
    """Return the first of the files that exists, or the index of its shards."""
    paths = (folder / f"{name}{suffix}" for name in file_names for suffix in ("", ".index.json"))
    return next((path for path in paths if path.exists()), None)


def locate_tensors(
    folder: Path, file_names: tuple[str, ...], origin: str
) -> dict[str, TensorLocation]:
    """Open a folder's weights. Return each tensor's location, by its name without any wrappers."""
    locations: dict[str, TensorLocation] = {}
    for source in map(_open, _list_shards(folder, file_names, origin)):
        for stored_name in source.shapes:
            name = _WRAPPERS.sub("", stored_name)
            if name in locations and locations[name].stored_name != stored_name:
                raise UserError(
                    f"{origin} has both {locations[name].stored_name} and {stored_name}, which are "
                    "names of the same weight. Save the model again."
                )
            locations[name] = TensorLocation(source, stored_name)
    return locations


def _list_shards(folder: Path, file_names: tuple[str, ...], origin: str) -> list[Path]:
    path = find_weight_file(folder, file_names)
    if path is None:
        others = sorted(
            file.name for file in folder.iterdir() if file.suffix in _OTHER_WEIGHT_SUFFIXES
        )
        note = f" mindseq does not read {', '.join(others[:5])} in their place." if others else ""
        raise UserError(
            f"{origin} has neither {' nor '.join(file_names)}.{note} Download it again, or save "
            "it with save_pretrained."
        )
    if path.suffix != ".json":
        return [path]
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict):
        raise UserError(f"{path} has no weight_map. Download the model again.")
    shard_names = {Path(str(shard)).name for shard in weight_map.values()}
    return [folder / name for name in sorted(shard_names)]


def _open(path: Path) -> TensorSource:
    try:
        return TensorFile(path) if path.suffix == ".safetensors" else PickleFile(path)
    except DamagedTensorFile:
        is_small = path.is_file() and path.stat().st_size < 1024
        if is_small and path.read_bytes().startswith(_GIT_LFS_POINTER):
            raise UserError(
                f"{path} is only a Git LFS pointer. Run `git lfs pull` in {path.parent}."
            ) from None
        raise
