"""Walk a recorded value: JSON scalars, and nodes whose ``t`` names their type."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from .format import MAX_DIMS, MAX_ELEMENTS, MAX_NESTING, MAX_REPEATS

_PROBED_VALUES = 64

Tree = Any  # a scalar, or a node as docs/format.md describes it
TreePath = tuple[Any, ...]  # the keys and positions that lead to a node
StoredTensors = dict[str, tuple[str, list[int]]]  # by key: dtype and shape


class Leaf(NamedTuple):
    """A tensor in a tree."""

    path: TreePath
    dtype: str
    shape: tuple[int, ...]
    key: str | None  # None where only the shape was kept
    is_numpy: bool
    on_device: bool
    probe: str | None  # the key of some values of each row, where the whole was too large

    @property
    def name(self) -> str:
        return path_name(self.path)


def children(node: Tree) -> list[tuple[Any, Any]]:
    """Return each child of a node, with its position or key."""
    if not isinstance(node, dict):
        return []
    return [*enumerate(node.get("items", ())), *node.get("pairs", ()), *node.get("state", ())]


def class_name(node: Tree) -> str:
    """``module:name``, or "" for a node of a built-in type."""
    return str(node.get("class", "")) if isinstance(node, dict) else ""


def tensor_nodes(node: Tree, path: TreePath = ()) -> Iterator[tuple[TreePath, Tree]]:
    if isinstance(node, dict) and node["t"] == "tensor":
        yield path, node
    for key, child in children(node):
        yield from tensor_nodes(child, (*path, key))


def leaves(tree: Tree) -> Iterator[Leaf]:
    for path, node in tensor_nodes(tree):
        yield Leaf(
            path,
            node["dtype"],
            tuple(node["shape"]),
            node.get("key"),
            "numpy" in node,
            "device" in node,
            node.get("probe"),
        )


def probed_columns(width: int) -> slice:
    """Return which values of a flattened row a probe holds."""
    step = width // _PROBED_VALUES | 1  # an odd step does not stay in one column of an image
    return slice(None, None, step)


def path_name(path: TreePath, root: str = "batch") -> str:
    """``("sparse", 0, "ids")`` reads ``sparse[0].ids``."""
    text = "".join(f".{key}" if isinstance(key, str) else f"[{key}]" for key in path)
    return text[1:] if text.startswith(".") else root + text


def check_shape(shape: Any) -> None:
    """Raise ValueError unless a tensor could have this shape."""
    is_list = isinstance(shape, list) and len(shape) <= MAX_DIMS
    if not is_list or any(type(size) is not int or size < 0 for size in shape):
        raise ValueError(f"a shape is not a list of at most {MAX_DIMS} sizes")
    if math.prod(max(size, 1) for size in shape) > MAX_ELEMENTS:
        raise ValueError("a tensor declares more than 2**40 elements")


def _check_tensor(node: Tree, tensors: StoredTensors) -> None:
    check_shape(node["shape"])
    if not isinstance(node["dtype"], str):
        raise ValueError("a tensor has no dtype")
    declared = node.get("stored", node["dtype"]), node["shape"]
    if "key" in node and tensors[node["key"]] != declared:
        raise ValueError("a tensor disagrees with its data")
    if "probe" in node and node["probe"] not in tensors:
        raise ValueError("a tensor lacks its probe")


def check_tree(node: Tree, tensors: StoredTensors, depth: int = 0, copies: int = 1) -> None:
    """Raise ValueError unless the tree is well formed and agrees with the record's tensors."""
    if depth > MAX_NESTING:
        raise ValueError(f"a value is nested more than {MAX_NESTING} deep")
    if not isinstance(node, (dict, list)):
        return
    if isinstance(node, list) or not isinstance(node["t"], str):
        raise ValueError("a value has no type")
    if node["t"] == "tensor":
        _check_tensor(node, tensors)
    copies *= int(node.get("times", 1))
    if not 0 < copies <= MAX_REPEATS:
        raise ValueError(f"a value is repeated more than {MAX_REPEATS} times")
    for key in node.get("keys", ()):
        check_tree(key, tensors, depth + 1, copies)
    for key, child in children(node):
        if isinstance(key, (list, dict)):
            raise ValueError("a key is not a scalar")
        check_tree(child, tensors, depth + 1, copies)
