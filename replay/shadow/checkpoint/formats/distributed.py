"""A `torch.distributed.checkpoint` folder. torch's own reader would run what the pickle in `.metadata` names."""

from __future__ import annotations

import functools
import io
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..stored import Damaged, StateDict, StoredTensor, Unreadable, listed_file
from .inert_pickle import FileTensor
from .torch_archive import unpickle
from .torch_file import load_inert

METADATA, DATA_SUFFIX = ".metadata", ".distcp"


class _Chunk(NamedTuple):
    """A block of a tensor, which is a whole file of `torch.save` inside a larger file."""

    corner: tuple[int, ...]
    file: Path
    start: int
    length: int


def recognises(folder: Path) -> bool:
    return (folder / METADATA).is_file() or any(folder.glob(f"*{DATA_SUFFIX}"))


def read(folder: Path) -> StateDict:
    # Ranks that save without collectives each write a listing of their own.
    listings = (
        [folder / METADATA]
        if (folder / METADATA).is_file()
        else sorted(folder.glob(f"__*{METADATA}"))
    )
    if not listings:
        raise Damaged(
            folder,
            f"it lacks the hidden file {METADATA}, which is written last and which `cp *` skips",
        )
    chunks: dict[str, dict[tuple[int, ...], _Chunk]] = {}
    sizes: dict[str, dict[tuple[int, ...], int]] = {}
    entries: dict[str, dict[str, Any]] = {}
    for listing in listings:
        metadata: Any = load_inert(listing)
        for name, chunk in _chunks(listing, metadata.state["storage_data"]):
            chunks.setdefault(name, {})[chunk.corner] = chunk
        for name, entry in metadata.state["state_dict_metadata"].items():
            if entry.origin.endswith(".TensorStorageMetadata"):
                entries[name] = entry.state
                blocks = (block.state for block in entry.state["chunks"])
                sizes.setdefault(name, {}).update(
                    {block["offsets"]: math.prod(block["sizes"]) for block in blocks}
                )
    state = StateDict(folder, {})
    for name, entry in entries.items():
        shape, dtype = tuple(entry["size"]), _dtype(entry["properties"].state)
        filled = [
            corner
            for corner, size in sizes[name].items()
            if size and corner in chunks.get(name, ())
        ]
        if sum(sizes[name][corner] for corner in filled) != math.prod(shape):
            state.left_out = Damaged(folder, f"it lacks a part of {name}")
        elif isinstance(dtype, torch.dtype):
            assemble = functools.partial(
                _assemble, shape, dtype, [chunks[name][corner] for corner in filled]
            )
            state.tensors[name] = StoredTensor(shape, dtype, assemble)
    return state


def _dtype(properties: Any) -> object:
    return (
        properties["dtype"] if isinstance(properties, dict) else properties[0]
    )  # a dict in early releases


def _chunks(listing: Path, places: dict[Any, Any]) -> list[tuple[str, _Chunk]]:
    files: dict[str, tuple[Path, int]] = {}
    chunks = []
    for index, place in places.items():
        if place.state.get("transform_descriptors"):
            raise Unreadable(
                listing.parent,
                "it was saved with an extension, such as compression",
                "Save it plainly",
            )
        name, start, length = (place.state[key] for key in ("relative_path", "offset", "length"))
        if name not in files:
            path = listed_file(listing, name)
            files[name] = path, path.stat().st_size
        path, size = files[name]
        if start + length > size:
            raise Damaged(path, "it is cut short")
        chunks.append(
            (
                index.state["fqn"],
                _Chunk(tuple(index.state.get("offset") or ()), path, start, length),
            )
        )
    return chunks


def _assemble(shape: tuple[int, ...], dtype: torch.dtype, chunks: list[_Chunk]) -> Tensor:
    whole = torch.empty(shape, dtype=dtype, device="cpu")
    for chunk in chunks:
        block = _read_block(chunk)
        whole[
            tuple(slice(start, start + size) for start, size in zip(chunk.corner, block.shape))
        ] = block
    return whole


def _read_block(chunk: _Chunk) -> Tensor:
    with chunk.file.open("rb") as file:
        file.seek(chunk.start)
        data = file.read(chunk.length)
    block = unpickle(lambda: io.BytesIO(data))
    if not isinstance(block, FileTensor):
        raise ValueError(f"{chunk.file.name} holds no tensor where its listing says")
    return block.read()
