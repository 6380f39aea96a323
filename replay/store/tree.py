"""Walk a recorded value: JSON scalars, and nodes whose ``t`` names their type."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from .format import MAX_DIMS, MAX_ELEMENTS, MAX_NESTING, MAX_REPEATS, Json


def children(node: Any) -> list[tuple[Any, Any]]:
    if not isinstance(node, dict):
        return []
    return [*enumerate(node.get("items", ())), *node.get("pairs", ()), *node.get("state", ())]


def leaves(node: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Json]]:
    """Every tensor node, with the keys that lead to it."""
    if isinstance(node, dict) and node["t"] == "tensor":
        yield path, node
    for key, child in children(node):
        yield from leaves(child, (*path, key))


def path_name(path: tuple[Any, ...], root: str = "batch") -> str:
    """``("sparse", 0, "ids")`` reads ``sparse[0].ids``."""
    text = "".join(f".{key}" if isinstance(key, str) else f"[{key}]" for key in path)
    return text[1:] if text.startswith(".") else root + text


def check_shape(shape: Any) -> None:
    if not isinstance(shape, list) or len(shape) > MAX_DIMS or any(type(n) is not int or n < 0 for n in shape):
        raise ValueError(f"a shape is not a list of at most {MAX_DIMS} sizes")
    if math.prod(max(n, 1) for n in shape) > MAX_ELEMENTS:
        raise ValueError("a tensor declares more than 2**40 elements")


def check_tree(node: Any, tensors: dict[str, tuple[str, list[int]]], depth: int = 0, copies: int = 1) -> None:
    """Raise ValueError unless the tree is well formed and agrees with the record's tensors."""
    if depth > MAX_NESTING:
        raise ValueError(f"a value is nested more than {MAX_NESTING} deep")
    if not isinstance(node, dict):
        if isinstance(node, list):
            raise ValueError("a value has no type")
        return
    if not isinstance(node["t"], str):
        raise ValueError("a value has no type")
    if node["t"] == "tensor":
        check_shape(node["shape"])
        if not isinstance(node["dtype"], str):
            raise ValueError("a tensor has no dtype")
        if "key" in node and tensors[node["key"]] != (node["dtype"], node["shape"]):
            raise ValueError("a tensor disagrees with its data")
    copies *= int(node.get("times", 1))
    if not 0 < copies <= MAX_REPEATS:
        raise ValueError(f"a value is repeated more than {MAX_REPEATS} times")
    for key, child in children(node):
        if isinstance(key, (list, dict)):
            raise ValueError("a key is not a scalar")
        check_tree(child, tensors, depth + 1, copies)
