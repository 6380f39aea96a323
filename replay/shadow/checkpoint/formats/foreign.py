"""Say what a file is when it is in none of our formats."""

from __future__ import annotations

from pathlib import Path

from ..stored import Damaged, Unreadable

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


def refusal(path: Path, head: bytes) -> Unreadable:
    if not head.strip(b"\0"):
        return Damaged(path, "it starts with nothing but zeros" if head else "it is empty")
    for start, signature, kind, remedy in _SIGNATURES:
        if head.lower().startswith(signature, start):
            return Unreadable(path, f"it is {kind}", remedy)
    if path.suffix in _SUFFIXES:
        return Unreadable(path, f"it is {_SUFFIXES[path.suffix]}", _CONVERT)
    cause = "it is neither a safetensors file nor one that torch.save wrote"
    return Unreadable(path, cause, "Give --weights such a file, or a checkpoint's folder")
