"""Which names a model's forward pass can mention.

What it cannot mention stays out of the capture.
"""

from __future__ import annotations

import functools
import os
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ...frameworks.callsite import is_user_file
from ...frameworks.peek import state_of
from ...frameworks.wrappers import cell_value
from ...home import PACKAGE_FOLDER
from ...torchapi import Args, Kwargs

_DEEPEST_REFERENCE = 3
_LONGEST_SETTING = 64


def is_user_module(name: str | None) -> bool:
    if name in ("__main__", "__mp_main__"):
        return True
    filename = state_of(sys.modules.get(name or "")).get("__file__")
    is_source = isinstance(filename, str) and filename.endswith(".py") and os.path.isabs(filename)
    return is_source and is_user_file(str(filename), name or "")


def is_own_module(name: str) -> bool:
    """Whether the module is part of this package, which has another name inside a job."""
    filename = state_of(sys.modules.get(name)).get("__file__")
    return isinstance(filename, str) and filename.startswith(PACKAGE_FOLDER + os.sep)


def is_user_function(value: Any) -> bool:
    homes = (function.__globals__.get("__name__") for function in functions_in(value))
    return any(map(is_user_module, homes))


def functions_in(value: Any, depth: int = 0) -> Iterator[types.FunctionType]:
    """The plain functions behind a method, property, partial or decorator."""
    kind = type(value)
    inner = []
    if issubclass(kind, types.FunctionType):
        yield value
        inner = [vars(value).get("__wrapped__"), *map(cell_value, value.__closure__ or ())]
    elif issubclass(kind, (types.MethodType, staticmethod, classmethod)):
        inner = [value.__func__]
    elif issubclass(kind, property):
        inner = [value.fget, value.fset]
    elif issubclass(kind, (functools.partial, functools.cached_property)):
        inner = [value.func]
    if depth < 4:
        for item in inner:
            yield from functions_in(item, depth + 1)


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> frozenset[str]:
    """Attribute and global names, and strings that could name an attribute or a setting."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= names_in(constant)
        else:
            strings = constant if isinstance(constant, (tuple, frozenset)) else (constant,)
            names |= {text for text in strings if isinstance(text, str) and _is_name(text)}
    return frozenset(names)


def _is_name(text: str) -> bool:
    return text.isidentifier() or len(text) <= _LONGEST_SETTING


def models_in(
    function: Any, args: Args = (), kwargs: Kwargs | None = None
) -> list[torch.nn.Module]:
    """Return the modules with parameters that a function is given or names.

    It may name them itself, or through the user's other functions.
    """
    found = []
    seen: set[int] = set()
    todo = [(value, 0) for value in (*args, *(kwargs or {}).values(), function)]
    for value, depth in todo:
        if id(value) in seen or depth > _DEEPEST_REFERENCE:
            continue
        seen.add(id(value))
        reached = []
        if issubclass(type(value), torch.nn.Module):
            if next(torch.nn.Module.parameters(value), None) is not None:
                found.append(value)
        elif type(value) is types.MethodType:
            body = value.__func__
            names = names_in(body.__code__) if type(body) is types.FunctionType else ()
            held = [item for name, item in state_of(value.__self__).items() if name in names]
            reached = [value.__self__, *held, body]
        elif type(value) is types.FunctionType and is_user_function(value):
            reached = [value.__globals__.get(name) for name in value.__code__.co_names]
            reached += map(cell_value, value.__closure__ or ())
        todo += [(item, depth + 1) for item in reached]
    return found


def close_over(names: set[str], classes: Iterable[type]) -> None:
    """Add every name that the methods named so far mention, until nothing is new."""
    bases = {base for cls in classes for base in cls.__mro__} - {object, torch.nn.Module}
    todo = list(names)
    while todo:
        name = todo.pop()
        if name == "__init__":
            continue
        for base in bases:
            for function in functions_in(vars(base).get(name)):
                new = names_in(function.__code__) - names
                names |= new
                todo += new
