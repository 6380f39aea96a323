"""Open a checkpoint in whichever format it is, or say what else the file is.

A file's first bytes decide, since people name checkpoints as they like.
"""

from __future__ import annotations

import json
from pathlib import Path

from ....frameworks.checkpoints.names import INDEX_FILE
from ..stored import Damaged, StateDict, UnreadableCheckpoint, brief, listed_file
from . import distributed, safetensors_file, torch_file, zero

_CONVERT = "Give the PyTorch weights that it was made from"
_UNPACK = "Unpack it first"
# Where a signature starts, its bytes, what the file then is, and the remedy.
_SIGNATURES = (
    (0, b"version https://git-lfs", "a Git LFS pointer, not the file itself", "Run `git lfs pull`"),
    (0, b"<!doctype html", "a web page", "Download the file itself"),
    (0, b"<html", "a web page", "Download the file itself"),
    (0, b"gguf", "a GGUF file", _CONVERT),
    (0, b"\x89hdf", "an HDF5 file", _CONVERT),
    (0, b"\x93numpy", "a NumPy array", _CONVERT),
    (0, b"\x1f\x8b", "compressed with gzip", _UNPACK),
    (0, b"bzh", "compressed with bzip2", _UNPACK),
    (0, b"\xfd7zxz", "compressed with xz", _UNPACK),
    (0, b"\x28\xb5\x2f\xfd", "compressed with zstd", _UNPACK),
    (257, b"ustar", "a tar archive", _UNPACK),
)
_SUFFIXES = {
    ".onnx": "an ONNX model",
    ".msgpack": "a Flax checkpoint",
    ".engine": "a TensorRT engine",
}


def is_one_save(folder: Path) -> bool:
    """Whether the folder's files together hold one state dict."""
    return distributed.recognises(folder) or zero.recognises(folder)


def read_state(path: Path, trusted: bool) -> StateDict:
    """Open a file, an index of shards, or a folder that `is_one_save`.

    Raises only UnreadableCheckpoint.
    """
    try:
        if path.is_dir():
            return zero.read(path) if zero.recognises(path) else distributed.read(path)
        if INDEX_FILE.search(path.name):
            return _read_shards(path, trusted)
        return _read_file(path, trusted)
    except UnreadableCheckpoint:
        raise
    except OSError as error:
        file = Path(error.filename or path)
        cause = error.strerror or brief(error)
        raise UnreadableCheckpoint(file, cause, "Check that you can read the file") from None
    except Exception as error:
        cause = f"it is not laid out as replay expects ({type(error).__name__}: {brief(error)})"
        raise UnreadableCheckpoint(path, cause, torch_file.SAVE_STATE_DICT) from None


def _read_file(path: Path, trusted: bool) -> StateDict:
    if not path.is_file():
        raise UnreadableCheckpoint(path, "it is a pipe or a device", "Give a file on a disk")
    with path.open("rb") as file:
        head = file.read(512)
    if safetensors_file.recognises(head):
        return safetensors_file.read(path)
    if torch_file.recognises(head):
        return torch_file.read(path, trusted)
    raise _refusal(path, head)


def weight_map(index: Path) -> dict[str, str]:
    """The file of each tensor, by the tensor's name."""
    try:
        listing = json.loads(index.read_bytes())
    except (ValueError, RecursionError):
        raise Damaged(index, "it is not valid JSON") from None
    files = listing.get("weight_map") if isinstance(listing, dict) else None
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        remedy = "Give the index of a model's shards"
        raise UnreadableCheckpoint(index, "it has no weight_map", remedy)
    return files


def _read_shards(index: Path, trusted: bool) -> StateDict:
    """Read the shards that an index lists. Other files of the same pattern are leftovers."""
    files = weight_map(index)
    names = dict.fromkeys(files.values())
    shards = {file: _read_file(listed_file(index, file), trusted) for file in names}
    state = StateDict(index, {})
    for name, file in files.items():
        shard = shards[file]
        if name in shard.tensors:
            state.tensors[name] = shard.tensors[name]
        elif shard.left_out:
            state.left_out = shard.left_out
    return state


def _refusal(path: Path, head: bytes) -> UnreadableCheckpoint:
    """Return the error that says what a file is, when it is in none of our formats."""
    if not head.strip(b"\0"):
        return Damaged(path, "it starts with nothing but zeros" if head else "it is empty")
    for start, signature, kind, remedy in _SIGNATURES:
        if head.lower().startswith(signature, start):
            return UnreadableCheckpoint(path, f"it is {kind}", remedy)
    if path.suffix in _SUFFIXES:
        return UnreadableCheckpoint(path, f"it is {_SUFFIXES[path.suffix]}", _CONVERT)
    cause = "it is neither a safetensors file nor one that torch.save wrote"
    return UnreadableCheckpoint(path, cause, "Give --weights such a file, or a checkpoint's folder")
