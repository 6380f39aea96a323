"""Read off a dataset's `__getitem__` what it looks up with its index.

That a dataset holds a list of the right length proves nothing: `self.paths[self.order[index]]` reads another entry
than `self.paths[index]`. The code is read, and never run.
"""

from __future__ import annotations

import ast
import functools
import types
from typing import NamedTuple

from ...frameworks.data.peek import method, syntax_of

_CALL_DEPTH = 3
_CASTS = ("int", "tolist", "item")

Path = tuple[str, ...]  # attributes and keys, from `self` on


class Lookup(NamedTuple):
    """``self.<path>[index]``, or with ``through``, ``self.<path>[self.<through>[index]]``."""

    path: Path
    through: Path | None = None
    column: str | int | None = None  # as in `frame.iloc[index, 0]` or `frame.loc[index, "file"]`


class Reading(NamedTuple):
    lookups: tuple[Lookup, ...] = ()
    changes_index: bool = False


@functools.lru_cache(maxsize=64)
def reading_of(cls: type) -> Reading:
    return _read_method(cls, "__getitem__", None, _CALL_DEPTH)


def _read_method(cls: type, name: str, after: type | None, depth: int) -> Reading:
    found = method(cls, name, after)
    if found is None or not depth:
        return Reading()
    owner, function = found
    while type(wrapped := vars(function).get("__wrapped__")) is types.FunctionType:
        function = wrapped
    trees = syntax_of(function)
    parameters = [*trees[0].args.posonlyargs, *trees[0].args.args] if len(trees) == 1 else []
    if len(parameters) < 2:
        return Reading()
    body = _Body(trees[0], parameters[0].arg, parameters[1].arg)
    if body.changes_index():
        return Reading(changes_index=True)
    inner = [
        _read_method(cls, called, owner if on_super else None, depth - 1)
        for called, on_super in body.calls()
    ]
    lookups = [*body.lookups(), *(lookup for reading in inner for lookup in reading.lookups)]
    return Reading(tuple(dict.fromkeys(lookups)), any(reading.changes_index for reading in inner))


class _Body:
    def __init__(self, tree: ast.AST, own: str, index: str) -> None:
        self._own, self._index = own, index
        placed = [node for node in ast.walk(tree) if isinstance(node, (ast.expr, ast.stmt))]
        self._nodes = sorted(placed, key=lambda node: (node.lineno, node.col_offset))
        self._stores = [
            node.id
            for node in placed
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        ]
        self._assigned = [
            (node.targets[0].id, node.value)
            for node in placed
            if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)
        ]

    def changes_index(self) -> bool:
        """``index = index.tolist()`` is no change."""
        casts = [
            value for name, value in self._assigned if name == self._index and self._is_index(value)
        ]
        return self._stores.count(self._index) > len(casts)

    def lookups(self) -> list[Lookup]:
        return [lookup for node in self._nodes if (lookup := self._lookup(node))]

    def calls(self) -> list[tuple[str, bool]]:
        """Return the methods that are handed the index, and whether each is called on super()."""
        found = []
        for node in self._nodes:
            if not (
                isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.args
            ):
                continue
            receiver = node.func.value
            on_super = (
                isinstance(receiver, ast.Call) and getattr(receiver.func, "id", None) == "super"
            )
            if self._is_index(node.args[0]) and (on_super or self._path(receiver) == ()):
                found.append((node.func.attr, on_super))
        return found

    def _lookup(self, node: ast.AST) -> Lookup | None:
        if isinstance(node, ast.Subscript):
            container, key = node.value, node.slice
        elif (
            isinstance(node, ast.Call)
            and isinstance(node.func, ast.Attribute)
            and node.func.attr == "__getitem__"
        ):
            container, key = node.func.value, node.args[0]
        else:
            return None
        path, column = self._path(container), None
        if not path:
            return None
        if isinstance(key, ast.Tuple) and key.elts:
            column = getattr(key.elts[-1], "value", None)
            key = key.elts[0]
        column = column if isinstance(column, (str, int)) else None
        if self._is_index(key):
            return Lookup(path, None, column)
        inner = self._lookup(self._value(key))
        return Lookup(path, inner.path, column) if inner and inner.through is None else None

    def _is_index(self, node: ast.expr) -> bool:
        node = self._value(node)
        return isinstance(node, ast.Name) and node.id == self._index

    def _value(self, node: ast.expr, depth: int = 4) -> ast.expr:
        """Return the expression without casts, and without local names that are assigned once."""
        if not depth:
            return node
        if isinstance(node, ast.Call):
            if isinstance(node.func, ast.Name) and node.func.id in _CASTS and len(node.args) == 1:
                return self._value(node.args[0], depth - 1)
            if isinstance(node.func, ast.Attribute) and node.func.attr in _CASTS:
                return self._value(node.func.value, depth - 1)
        if (
            isinstance(node, ast.Name)
            and node.id != self._index
            and self._stores.count(node.id) == 1
        ):
            value = next((value for name, value in self._assigned if name == node.id), None)
            return node if value is None else self._value(value, depth - 1)
        return node

    def _path(self, node: ast.expr) -> Path | None:
        if isinstance(node, ast.Name):
            return () if node.id == self._own else None
        if isinstance(node, ast.Attribute):
            outer, step = self._path(node.value), node.attr
        elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            outer, step = self._path(node.value), str(node.slice.value)
        else:
            return None
        return None if outer is None else (*outer, step)
