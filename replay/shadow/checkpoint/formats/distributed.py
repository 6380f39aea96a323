"""A `torch.distributed.checkpoint` folder.

torch's own reader would run what the pickle in `.metadata` names.
"""

from __future__ import annotations

import functools
import io
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..stored import Damaged, StateDict, StoredTensor, UnreadableCheckpoint, listed_file
from .inert_pickle import FileTensor, unpickle
from .torch_file import load_inert

METADATA = ".metadata"
DATA_SUFFIX = ".distcp"
Corner = tuple[int, ...]  # where in its tensor a block starts


class _TensorBlock(NamedTuple):
    """A block of a tensor, which is a whole file of `torch.save` inside a larger file."""

    corner: Corner
    file: Path
    start: int
    length: int


def recognises(folder: Path) -> bool:
    return (folder / METADATA).is_file() or any(folder.glob(f"*{DATA_SUFFIX}"))


def read(folder: Path) -> StateDict:
    blocks: dict[str, dict[Corner, _TensorBlock]] = defaultdict(dict)
    sizes: dict[str, dict[Corner, int]] = defaultdict(dict)
    entries: dict[str, dict[str, Any]] = {}
    for listing in _listings(folder):
        metadata: Any = load_inert(listing)
        for name, block in _blocks(listing, metadata.state["storage_data"]):
            blocks[name][block.corner] = block
        for name, entry in metadata.state["state_dict_metadata"].items():
            if entry.origin.endswith(".TensorStorageMetadata"):
                entries[name] = entry.state
                for chunk in entry.state["chunks"]:
                    sizes[name][chunk.state["offsets"]] = math.prod(chunk.state["sizes"])
    state = StateDict(folder, {})
    for name, entry in entries.items():
        shape = tuple(entry["size"])
        properties = entry["properties"].state  # a dict in early releases
        dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
        filled = [corner for corner, size in sizes[name].items() if size and corner in blocks[name]]
        if sum(sizes[name][corner] for corner in filled) != math.prod(shape):
            state.left_out = Damaged(folder, f"it lacks a part of {name}")
        elif isinstance(dtype, torch.dtype):
            parts = [blocks[name][corner] for corner in filled]
            assemble = functools.partial(_assemble, shape, dtype, parts)
            state.tensors[name] = StoredTensor(shape, dtype, assemble)
    return state


def _listings(folder: Path) -> list[Path]:
    if (folder / METADATA).is_file():
        return [folder / METADATA]
    # Ranks that save without collectives each write a listing of their own.
    if listings := sorted(folder.glob(f"__*{METADATA}")):
        return listings
    cause = f"it lacks the hidden file {METADATA}, which is written last and which `cp *` skips"
    raise Damaged(folder, cause)


def _blocks(listing: Path, places: dict[Any, Any]) -> Iterator[tuple[str, _TensorBlock]]:
    """Yield each block that a listing names, with its tensor's name."""
    files: dict[str, tuple[Path, int]] = {}
    for index, place in places.items():
        if place.state.get("transform_descriptors"):
            cause = "it was saved with an extension, such as compression"
            raise UnreadableCheckpoint(listing.parent, cause, "Save it plainly")
        name, start, length = (place.state[key] for key in ("relative_path", "offset", "length"))
        if name not in files:
            path = listed_file(listing, name)
            files[name] = path, path.stat().st_size
        path, size = files[name]
        if start + length > size:
            raise Damaged(path, "it is cut short")
        corner = tuple(index.state.get("offset") or ())
        yield index.state["fqn"], _TensorBlock(corner, path, start, length)


def _assemble(shape: tuple[int, ...], dtype: torch.dtype, blocks: list[_TensorBlock]) -> Tensor:
    whole = torch.empty(shape, dtype=dtype, device="cpu")
    for block in blocks:
        values = _read_block(block)
        region = tuple(slice(start, start + n) for start, n in zip(block.corner, values.shape))
        whole[region] = values
    return whole


def _read_block(block: _TensorBlock) -> Tensor:
    with block.file.open("rb") as file:
        file.seek(block.start)
        data = file.read(block.length)
    tensor = unpickle(lambda: io.BytesIO(data))
    if not isinstance(tensor, FileTensor):
        raise ValueError(f"{block.file.name} holds no tensor where its listing says")
    return tensor.read()
