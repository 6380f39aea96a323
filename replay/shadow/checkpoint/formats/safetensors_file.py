"""One safetensors file."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import safetensors
import torch

from ....store.format import TORCH_DTYPE_NAMES
from ..stored import Damaged, StateDict, StoredTensor, UnreadableCheckpoint, brief

_DTYPE_NAMES = TORCH_DTYPE_NAMES | {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "C64": "complex64",
    "U16": "uint16",
    "U32": "uint32",
    "U64": "uint64",
}


def recognises(head: bytes) -> bool:
    return head[4:9] == bytes(4) + b"{"  # the header's length in 8 bytes, then its JSON


def read(path: Path) -> StateDict:
    try:
        file = _open(path)
    except safetensors.SafetensorError as error:
        if "unknown variant" in str(error):
            cause = "it has a dtype that this safetensors lacks"
            raise UnreadableCheckpoint(path, cause, "Upgrade safetensors") from None
        raise Damaged(path, brief(error)) from None
    state = StateDict(path, {})
    for name in list(file.keys()):
        entry = file.get_slice(name)
        dtype = vars(torch).get(_DTYPE_NAMES.get(entry.get_dtype(), ""))
        if dtype is None:
            cause = f"it holds {entry.get_dtype()} tensors, which this torch cannot compute with"
            state.left_out = UnreadableCheckpoint(path, cause, "Give the weights in 16 or 32 bits")
        else:
            read_tensor = functools.partial(file.get_tensor, name)
            state.tensors[name] = StoredTensor(tuple(entry.get_shape()), dtype, read_tensor)
    return state


def _open(path: Path) -> Any:
    try:
        # The default backend fails on a file that is larger than the memory.
        return safetensors.safe_open(path, "pt", backend="pread")
    except TypeError:  # an older safetensors
        return safetensors.safe_open(path, "pt")
