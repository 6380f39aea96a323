"""Pickle an object without calling its own `__getstate__` or `__reduce__`, which the job itself may never run."""

from __future__ import annotations

import collections
import sys
import types
from typing import Any, NamedTuple

from ...frameworks.libraries import PICKLE_HARMLESSLY, package_of
from ...frameworks.peek import class_attribute, peek, state_of

_PICKLING_HOOKS = (
    "__reduce_ex__",
    "__reduce__",
    "__getstate__",
    "__getnewargs__",
    "__getnewargs_ex__",
)
_ACCESS_HOOKS = (
    "__getattr__",
    "__getattribute__",
    "__iter__",
    "items",
    "extend",
    "append",
    "__setitem__",
)
_CONTAINERS = (
    collections.OrderedDict,
    collections.defaultdict,
    dict,
    list,
    types.SimpleNamespace,
    object,
)
_HEAP_TYPE = 1 << 9


class RawState(NamedTuple):
    """What the replay's loader puts back, again without the class's own code."""

    attributes: dict[str, Any]
    slots: dict[str, Any]
    items: list[Any]


def runs_unknown_code(cls: type, lookups_too: bool = True) -> bool:
    """Whether pickling an instance would run Python that is not the standard library's or a known library's."""
    for name in (*_PICKLING_HOOKS, *_ACCESS_HOOKS) if lookups_too else _PICKLING_HOOKS:
        method = class_attribute(cls, name)
        if isinstance(method, types.FunctionType):
            home = f"{method.__globals__.get('__name__')}."
            if not (
                package_of(home) in sys.stdlib_module_names
                or home.startswith(("namedtuple_", *PICKLE_HARMLESSLY))
            ):
                return True
    return False


def plain_base(cls: type) -> type | None:
    """The built-in class that holds an instance's data, if `raw_state` can read that."""
    native = next(
        base for base in cls.__mro__ if base in _CONTAINERS or not _is_written_in_python(base)
    )
    return native if native in _CONTAINERS else None


def _is_written_in_python(cls: type) -> bool:
    has_native_constructor = isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
    return bool(cls.__flags__ & _HEAP_TYPE) and not has_native_constructor


def raw_state(value: Any, base: Any) -> RawState:
    members = (
        name
        for cls in type(value).__mro__
        for name, member in vars(cls).items()
        if _is_slot(name, member)
    )
    absent = object()
    slots = {name: item for name in members if (item := peek(value, name, absent)) is not absent}
    items = []
    if issubclass(base, dict):
        items = list(base.items(value))
    elif base is list:
        items = list.copy(value)
    attributes = state_of(value)
    return RawState({} if attributes is value else dict(attributes), slots, items)


def _is_slot(name: str, member: object) -> bool:
    return isinstance(member, types.MemberDescriptorType) and not name.startswith("__")
