"""Recognise a decoding loop without a cache, by its token ids."""

from __future__ import annotations

from ..tree import Tree, leaves
from ..writer import Blob


def token_ids(tree: Tree, blobs: dict[str, Blob]) -> Blob | None:
    """The first argument that is a matrix of ids."""
    for leaf in leaves(tree):
        is_matrix = leaf.dtype == "int64" and len(leaf.shape) == 2 and 0 not in leaf.shape
        if leaf.key and is_matrix and len(leaf.path) == 1 and "mask" not in leaf.path[0]:
            return blobs[leaf.key]
    return None


def _rows(ids: Blob) -> list[bytes]:
    width = len(ids.data) // ids.shape[0]
    return [ids.data[start : start + width] for start in range(0, len(ids.data), width)]


def extends(previous: Blob, current: Blob, may_slide: bool) -> bool:
    """Whether each row is one of the previous call's plus a token, as in a decoding loop without a cache.

    A full context slides by one token, but so do the windows of an evaluation. Hence ``may_slide``.
    """
    grew = current.shape[1] == previous.shape[1] + 1
    slid = may_slide and current.shape[1] == previous.shape[1] and current != previous
    if (
        previous.shape[0] != current.shape[0]
        or not (grew or slid)
        or (current.shape[1] < 3 and not may_slide)
    ):
        return False
    token = len(current.data) // (current.shape[0] * current.shape[1])
    before = {row[token:] if slid else row for row in _rows(previous)}  # beam search reorders them
    return all(row[:-token] in before for row in _rows(current))
