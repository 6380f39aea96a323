"""Look at a live object without running any of its code.

In the job, a `__getattr__`, a property or even `isinstance`, which asks for `__class__`, may have
side effects. So these functions read only types, `__dict__`s and source text, and import nothing.
"""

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

_BUILT_IN_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType)


def library_class(module: str, name: str) -> type | None:
    """Return a class of a library that the job has imported."""
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    return found if issubclass(type(found), type) else None


def is_a(value: object, module: str, name: str) -> bool:
    """Whether the value is an instance of a library's class, or of a subclass."""
    cls = library_class(module, name)
    return cls is not None and issubclass(type(value), cls)


def is_exactly(value: object, module: str, name: str) -> bool:
    """Like `is_a`, but not for a subclass, which may run code of its own when it is read."""
    return type(value) is library_class(module, name)


def attributes(value: object) -> dict[str, Any]:
    """Return the instance's own attributes, less those that a property of its class hides."""
    cls: type = type(value)
    hidden = _properties(cls)
    return {name: item for name, item in state_of(value).items() if name not in hidden}


@functools.lru_cache(maxsize=64)
def _properties(cls: type) -> frozenset[str]:
    members = [member for base in cls.__mro__ for member in vars(base).items()]
    return frozenset(name for name, member in members if inspect.isdatadescriptor(member))


def method(
    cls: type, name: str, after: type | None = None
) -> tuple[type, types.FunctionType] | None:
    """Return a method that is written in Python, and the class that defines it.

    With ``after``, as super() would.
    """
    bases = cls.__mro__ if after is None else cls.__mro__[cls.__mro__.index(after) + 1 :]
    for base in bases:
        if name in vars(base):
            function = vars(base)[name]
            return (base, function) if type(function) is types.FunctionType else None
    return None


def inherits(value: object, name: str, module: str, class_name: str) -> bool:
    """Whether the value's method ``name`` is that of a library's class, with no override."""
    found = method(type(value), name)
    return found is not None and found[0] is library_class(module, class_name)


def syntax_of(function: types.FunctionType) -> list[FunctionNode]:
    """Return the function's syntax tree: none without source, several if lambdas share a line."""
    code = function.__code__
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    return _functions_in(source).get((code.co_name, code.co_firstlineno), [])


@functools.lru_cache(maxsize=8)
def _functions_in(source: str) -> dict[tuple[str, int], list[FunctionNode]]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # as of an odd escape: the job has been told already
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


def class_attribute(cls: type, name: str, default: Any = None) -> Any:
    """Return what a class or its bases hold under a name, without calling a descriptor."""
    for base in cls.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return default


def defines(value: object, name: str) -> bool:
    """Whether the value's class has this method or attribute."""
    return class_attribute(type(value), name) is not None


def state_of(value: object) -> dict[str, Any]:
    """Return the instance's own ``__dict__``, or an empty one."""
    try:
        state = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return state if isinstance(state, dict) else {}


def peek(value: object, name: str, default: Any = None) -> Any:
    """Return an attribute that is simply stored, in the instance or in a slot."""
    descriptor = class_attribute(type(value), name)
    if isinstance(descriptor, _BUILT_IN_DESCRIPTORS):
        try:
            return descriptor.__get__(value)
        except AttributeError:
            return default
    return dict.get(state_of(value), name, default)


def has_base(value: object, *names: str) -> bool:
    """Whether the value's class, or one of its bases, has one of these names."""
    return any(base.__name__ in names for base in type(value).__mro__)
