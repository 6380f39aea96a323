"""Read off a dataset's `__getitem__` what it looks up with its index.

That a dataset holds a list of the right length proves nothing: `self.paths[self.order[index]]`
reads another entry than `self.paths[index]`. The code is read, and never run.
"""

from __future__ import annotations

import ast
import functools
import types
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ...frameworks.peek import method, syntax_of

_CALL_DEPTH = 3
_VALUE_DEPTH = 4
_CASTS = ("int", "tolist", "item")

Path = tuple[str, ...]  # attributes and keys, from `self` on


class Lookup(NamedTuple):
    """``self.<path>[index]``, or with ``through``, ``self.<path>[self.<through>[index]]``."""

    path: Path
    through: Path | None = None
    column: str | int | None = None  # as in `frame.iloc[index, 0]` or `frame.loc[index, "file"]`


@functools.lru_cache(maxsize=64)
def lookups_of(cls: type) -> list[Lookup] | None:
    """Return what the class looks up with an index, or None if its code changes the index."""
    return _read_method(cls, "__getitem__", None, _CALL_DEPTH)


def _read_method(cls: type, name: str, after: type | None, depth: int) -> list[Lookup] | None:
    found = method(cls, name, after)
    if found is None or not depth:
        return []
    owner, function = found
    while type(wrapped := vars(function).get("__wrapped__")) is types.FunctionType:
        function = wrapped
    trees = syntax_of(function)
    parameters = [*trees[0].args.posonlyargs, *trees[0].args.args] if len(trees) == 1 else []
    if len(parameters) < 2:
        return []
    body = _Body(trees[0], parameters[0].arg, parameters[1].arg)
    if body.changes_index():
        return None
    lookups = body.lookups()
    for called, on_super in body.calls():
        inner = _read_method(cls, called, owner if on_super else None, depth - 1)
        if inner is None:
            return None
        lookups += inner
    return list(dict.fromkeys(lookups))


class _Body:
    """The code of one method. ``own`` and ``index`` are the names of its first two parameters."""

    def __init__(self, tree: ast.AST, own: str, index: str) -> None:
        self._own = own
        self._index = index
        placed = [node for node in ast.walk(tree) if isinstance(node, (ast.expr, ast.stmt))]
        self._nodes = sorted(placed, key=lambda node: (node.lineno, node.col_offset))
        self._stores: Counter[str] = Counter()  # how often each name is bound, in any way
        self._assigned: dict[str, list[ast.expr]] = defaultdict(list)
        for node in placed:
            match node:
                case ast.Name(name, ast.Store()):
                    self._stores[name] += 1
                case ast.Assign([ast.Name(name), *_], value):
                    self._assigned[name].append(value)

    def changes_index(self) -> bool:
        """Whether the index is given another value. ``index = index.tolist()`` is no change."""
        casts = list(filter(self._is_index, self._assigned[self._index]))
        return self._stores[self._index] > len(casts)

    def lookups(self) -> list[Lookup]:
        return list(filter(None, map(self._lookup, self._nodes)))

    def calls(self) -> Iterator[tuple[str, bool]]:
        """Yield the methods that are handed the index, and whether each is called on super()."""
        for node in self._nodes:
            match node:
                case ast.Call(ast.Attribute(receiver, name), [first, *_]) if self._is_index(first):
                    if isinstance(receiver, ast.Call):
                        if getattr(receiver.func, "id", None) == "super":
                            yield name, True
                    elif self._path(receiver) == ():
                        yield name, False

    def _lookup(self, node: ast.AST) -> Lookup | None:
        match node:
            case ast.Subscript(container, key):
                pass
            case ast.Call(ast.Attribute(container, "__getitem__"), arguments):
                key = arguments[0]
            case _:
                return None
        path = self._path(container)
        if not path:
            return None
        column = None
        if isinstance(key, ast.Tuple) and key.elts:
            last = getattr(key.elts[-1], "value", None)
            column = last if isinstance(last, (str, int)) else None
            key = key.elts[0]
        if self._is_index(key):
            return Lookup(path, None, column)
        inner = self._lookup(self._value(key))
        return Lookup(path, inner.path, column) if inner and inner.through is None else None

    def _is_index(self, node: ast.expr) -> bool:
        node = self._value(node)
        return isinstance(node, ast.Name) and node.id == self._index

    def _value(self, node: ast.expr) -> ast.expr:
        """Return the expression without casts, and without local names that are assigned once."""
        for _ in range(_VALUE_DEPTH):
            match node:
                case ast.Call(ast.Name(name), [inner]) if name in _CASTS:
                    node = inner
                case ast.Call(ast.Attribute(inner, name)) if name in _CASTS:
                    node = inner
                case ast.Name(name) if name != self._index and self._stores[name] == 1:
                    node = next(iter(self._assigned[name]), node)
        return node

    def _path(self, node: ast.expr) -> Path | None:
        """Return the steps from `self` to the expression, or None if it starts elsewhere."""
        match node:
            case ast.Name(self._own):
                return ()
            case ast.Attribute(inner, step) | ast.Subscript(inner, ast.Constant(step)):
                outer = self._path(inner)
                return None if outer is None else (*outer, str(step))
        return None
