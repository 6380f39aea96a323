"""Two walks over nested values, which find the tensors in them or put others in their place.

`leaves_in` and `map_leaves` enter only lists, tuples and dicts. They are fast enough for the
arguments of every op.

`leaves_of`, `mapped` and their kin serve a batch or a call's arguments. Unlike torch's `tree_map`,
they enter objects of any class, since a collator may return one, and run no constructor of those.
"""

from __future__ import annotations

import copy
import enum
import types
from collections import UserDict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..frameworks.peek import state_of

T = TypeVar("T")
LeafPath = tuple[Any, ...]
Leaves = dict[LeafPath, Any]  # tensors, and whatever holds none
Kinds = type | tuple[type, ...]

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


def map_leaves(function: Callable[[Any], Any], value: Any, kind: Kinds) -> Any:
    """Return ``value`` with ``function`` applied to each ``kind`` in it, in plain containers."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, (list, tuple)):
        mapped = [map_leaves(function, item, kind) for item in value]
        return mapped if isinstance(value, list) else tuple(mapped)
    if isinstance(value, dict):
        return {key: map_leaves(function, item, kind) for key, item in value.items()}
    return value


def leaves_in(value: Any, kind: type[T] | tuple[type[T], ...]) -> list[T]:
    """Return each instance of ``kind`` in nested lists, tuples and dicts."""
    if isinstance(value, kind):
        return [value]
    found: list[T] = []
    if isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            if isinstance(item, kind):  # tested here too, to save a call for each operand
                found.append(item)
            elif isinstance(item, (list, tuple, dict)):
                found += leaves_in(item, kind)
    return found


def tensors_in(value: Any) -> list[Tensor]:
    return leaves_in(value, Tensor)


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


def leaves_of(value: Any, kinds: Kinds = Tensor) -> Leaves:
    """Each instance of ``kinds`` by its path, and beside them the largest parts that hold none."""
    leaves: Leaves = {}
    _collect(value, (), kinds, leaves, set())
    return leaves


def _collect(value: Any, path: LeafPath, kinds: Kinds, leaves: Leaves, enclosing: set[int]) -> bool:
    """Add the leaves of ``value``, and return whether any is an instance of ``kinds``."""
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


def paths_of(value: Any, kinds: Kinds = Tensor) -> Leaves:
    """Only the instances of ``kinds``, by their paths."""
    return {path: leaf for path, leaf in leaves_of(value, kinds).items() if isinstance(leaf, kinds)}


def instances_in(value: Any, kinds: Kinds) -> list[Any]:
    return list(paths_of(value, kinds).values())


def with_leaves(value: Any, new: Leaves) -> Any:
    """A copy of ``value`` with these leaves. What holds none of them is shared."""
    if () in new:
        return new[()]
    if not new:
        return value
    by_key: dict[Any, Leaves] = {}
    for path, leaf in new.items():
        by_key.setdefault(path[0], {})[path[1:]] = leaf
    items = {key: with_leaves(item, by_key.get(key, {})) for key, item in _members(value)}
    return _like(value, items)


def mapped(value: Any, kinds: Kinds, change: Callable[[Any], Any]) -> Any:
    """A copy of ``value`` in which each instance of ``kinds`` has been changed."""
    return with_leaves(value, {path: change(leaf) for path, leaf in paths_of(value, kinds).items()})


def _like(value: Any, items: dict[Any, Any]) -> Any:
    """A container of the same class as ``value``, with these members."""
    kind = type(value)
    if kind is dict:
        return items
    if kind is slice:
        return slice(*items.values())
    if kind is torch.Size:
        return tuple(items.values())
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return tuple.__new__(kind, items.values())
    if isinstance(value, tuple) or kind is list:
        return kind(items.values())
    if isinstance(value, (list, dict)):
        duplicate = copy.copy(value)
        for key, item in items.items():
            duplicate[key] = item
        return duplicate
    if isinstance(value, UserDict):
        items = {**state_of(value), "data": items}
    duplicate = object.__new__(kind)
    state_of(duplicate).update(items)
    return duplicate
