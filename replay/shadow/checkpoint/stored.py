"""What every format gives: named tensors that have not been read yet."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A tensor in a checkpoint, with the function that reads it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]


Tensors = dict[str, StoredTensor]


@dataclass(eq=False)
class StateDict:
    """What one save holds.

    The keys of nested dicts are joined with dots, as in ``model_state_dict.head.bias``.
    """

    path: Path
    tensors: Tensors
    left_out: UnreadableCheckpoint | None = None  # why some of it is not in ``tensors``


class UnreadableCheckpoint(Exception):
    """A file that is whole, as far as we know, and that replay cannot or will not read."""

    def __init__(self, path: Path, cause: str, remedy: str) -> None:
        super().__init__(f"cannot read the weights in {path}: {cause}. {remedy}.")


class Damaged(UnreadableCheckpoint):
    """A checkpoint that is cut short or lacks a part."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(path, cause, "Check that the save finished and that the copy is complete")


def brief(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:200].rstrip(".") or type(error).__name__


def natural_order(path: Path) -> list[tuple[str, int]]:
    """A key that sorts rank 2 before rank 10."""
    pieces = re.findall(r"([^0-9]*)([0-9]*)", path.name)
    return [(text, int(number or -1)) for text, number in pieces]


def listed_file(listing: Path, name: str) -> Path:
    """The file that an index names.

    The name is data, so it may not lead out of the index's folder.
    """
    relative = PurePosixPath(name)
    if relative.is_absolute() or ".." in relative.parts:
        cause = f"it names {name}, which is outside its folder"
        raise UnreadableCheckpoint(listing, cause, "Keep the shards beside it")
    if not (listing.parent / relative).is_file():
        raise Damaged(listing, f"it names {name}, which is missing")
    return listing.parent / relative
