"""Take a batch or a call's arguments apart, and put them together with other values in their places."""

from __future__ import annotations

import copy
import enum
import types
from collections import UserDict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..frameworks.peek import state_of

Path = tuple[Any, ...]
Leaves = dict[Path, Any]  # tensors, and whatever holds none

_MAX_DEPTH = 8
_PLAIN = frozenset((int, float, bool, str, bytes, type(None)))
_NOT_DATA = (
    torch.nn.Module,
    torch.utils.data.Dataset,
    type,
    types.ModuleType,
    types.FunctionType,
    enum.Enum,
)


def _members(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return dict.items(value)
    if isinstance(value, (list, tuple)):
        return enumerate(value)
    if isinstance(value, UserDict):
        return value.data.items()
    if isinstance(value, slice):
        return enumerate((value.start, value.stop, value.step))
    return () if isinstance(value, _NOT_DATA) else state_of(value).items()


def leaves_of(value: Any, kinds: type | tuple[type, ...] = Tensor) -> Leaves:
    """Each instance of ``kinds`` in ``value`` by its path, and beside them the largest parts that hold none."""
    leaves: Leaves = {}
    _collect(value, (), kinds, leaves, set())
    return leaves


def _collect(
    value: Any, path: Path, kinds: type | tuple[type, ...], leaves: Leaves, enclosing: set[int]
) -> bool:
    if isinstance(value, kinds):
        leaves[path] = value
        return True
    found = False
    if type(value) not in _PLAIN and len(path) < _MAX_DEPTH and id(value) not in enclosing:
        before = len(leaves)
        enclosing.add(id(value))
        for key, item in _members(value):
            found |= _collect(item, (*path, key), kinds, leaves, enclosing)
        enclosing.discard(id(value))
        # A batch's own fields are worth telling apart even where none is a tensor.
        if found or (not path and isinstance(value, (dict, UserDict))):
            return found
        while len(leaves) > before:
            leaves.popitem()
    leaves[path] = value
    return False


def instances_in(value: Any, kinds: type | tuple[type, ...]) -> list[Any]:
    return [leaf for leaf in leaves_of(value, kinds).values() if isinstance(leaf, kinds)]


def with_leaves(value: Any, new: Leaves) -> Any:
    """A copy of ``value`` with these leaves. What holds none of them is shared, and no constructor runs."""
    if () in new:
        return new[()]
    if not new:
        return value
    by_key: dict[Any, Leaves] = {}
    for path, leaf in new.items():
        by_key.setdefault(path[0], {})[path[1:]] = leaf
    items = {key: with_leaves(item, by_key.get(key, {})) for key, item in _members(value)}
    return _like(value, items)


def mapped(value: Any, kinds: type | tuple[type, ...], change: Callable[[Any], Any]) -> Any:
    leaves = leaves_of(value, kinds)
    return with_leaves(
        value, {path: change(leaf) for path, leaf in leaves.items() if isinstance(leaf, kinds)}
    )


def _like(value: Any, items: dict[Any, Any]) -> Any:
    kind = type(value)
    if kind is slice:
        return slice(*items.values())
    if kind is torch.Size:
        return tuple(items.values())
    if isinstance(value, tuple):
        return (
            tuple.__new__(kind, items.values())
            if hasattr(kind, "_fields")
            else kind(items.values())
        )
    if kind is list:
        return list(items.values())
    if kind is dict:
        return items
    if isinstance(value, (list, dict)):
        duplicate = copy.copy(value)
        for key, item in items.items():
            duplicate[key] = item
        return duplicate
    duplicate = object.__new__(kind)
    state_of(duplicate).update(
        {**state_of(value), "data": items} if isinstance(value, UserDict) else items
    )
    return duplicate
