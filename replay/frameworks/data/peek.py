"""Look at the job's objects and functions without running their code."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import sys
import types
import warnings
from typing import Any

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def library_class(module: str, name: str) -> type | None:
    """Return a class of a library that the job has imported."""
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    return found if issubclass(type(found), type) else None


def is_a(value: object, module: str, name: str) -> bool:
    """Unlike isinstance, this does not ask ``value`` for its class."""
    cls = library_class(module, name)
    return cls is not None and issubclass(type(value), cls)


def is_exactly(value: object, module: str, name: str) -> bool:
    """A subclass may run code of its own when it is read."""
    return type(value) is library_class(module, name)


def attributes(value: object) -> dict[str, Any]:
    """Return the instance's own attributes, less those that a property of its class hides."""
    try:
        own = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    cls: type = type(value)
    hidden = _properties(cls)
    return {name: item for name, item in own.items() if name not in hidden}


@functools.lru_cache(maxsize=64)
def _properties(cls: type) -> frozenset[str]:
    members = [member for base in cls.__mro__ for member in vars(base).items()]
    return frozenset(name for name, member in members if inspect.isdatadescriptor(member))


def method(
    cls: type, name: str, after: type | None = None
) -> tuple[type, types.FunctionType] | None:
    """Return a method that is written in Python, and the class that defines it. With ``after``, as super() would."""
    bases = cls.__mro__ if after is None else cls.__mro__[cls.__mro__.index(after) + 1 :]
    for base in bases:
        if name in vars(base):
            function = vars(base)[name]
            return (base, function) if type(function) is types.FunctionType else None
    return None


def syntax_of(function: types.FunctionType) -> list[FunctionNode]:
    """Return the function's syntax tree: none without its source, and several where lambdas share a line."""
    code = function.__code__
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    return _functions_in(source).get((code.co_name, code.co_firstlineno), [])


@functools.lru_cache(maxsize=8)
def _functions_in(source: str) -> dict[tuple[str, int], list[FunctionNode]]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter(
                "ignore"
            )  # such as for an odd escape, which the job has been told of already
            tree = ast.parse(source)
    except (SyntaxError, ValueError):  # the file has changed, or is a notebook cell with magics
        return {}
    found: dict[tuple[str, int], list[FunctionNode]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            found.setdefault(("<lambda>", node.lineno), []).append(node)
        elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            first = node.decorator_list[0] if node.decorator_list else node
            found.setdefault((node.name, first.lineno), []).append(node)
    return found
