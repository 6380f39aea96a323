"""Memory that `torch.empty` hands out holds anything on a GPU. Here it holds a filler that no rule allows."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .unknown import Unknown

EMPTY_OPS = frozenset(
    ("empty", "empty_strided", "empty_permuted", "empty_like", "new_empty", "new_empty_strided")
)
_WRITE_EVERY_CELL = ("copy", "fill", "zero", "random", "bernoulli", "geometric")
_FILLERS = {torch.int64: 0x2AAA_AAAA_AAAA_AAAA, torch.int32: 0x2AAA_AAAA, torch.int16: 0x7AAA}


def filler_of(dtype: torch.dtype) -> int:
    """0 for a dtype that does not hold indices."""
    return _FILLERS.get(dtype, 0)


def cells_surely_written(name: str, named: dict[str, Any], target: Tensor) -> int:
    """How many distinct cells of ``target`` the op called ``name`` writes, at least, without reading them."""
    if name in _WRITE_EVERY_CELL or "out" in named:
        return target.numel()
    indices = [index for index in named.get("indices") or [named.get("index")] if index is not None]
    if len(indices) != 1 or named.get("accumulate") or named.get("reduce"):
        return 0
    index = indices[0]
    if not isinstance(index, Unknown):
        if index.dtype is torch.bool:
            return int(index.count_nonzero())
        return len(index.unique()) if target.dim() == 1 else 0
    is_whole_permutation = index.contents.is_permutation and index.numel() == index.contents.size
    if is_whole_permutation and name in ("index_put", "_index_put_impl", "index_copy", "scatter"):
        return target.numel() if index.shape == target.shape[: index.dim()] else 0
    return 0
