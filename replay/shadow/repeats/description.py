"""Describe all that code can reach from a value. Code does the same with two values that are described alike."""

from __future__ import annotations

import collections
import enum
import functools
import gc
import logging
import re
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from ... import torchapi
from ...frameworks.callsite import is_user_file
from ...frameworks.libraries import package_of
from ...frameworks.peek import state_of
from ..engine.unknown import Unknown
from ..model.snapshot import Watched
from .code import OURS, is_stateless, names_in
from .tensors import RealTensors, Stamp

SCALARS = frozenset(
    (
        *(type(None), bool, int, float, complex, str, bytes, range, type(...)),
        *(torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format),
    )
)
_MAX_TOKENS = 50_000
# Nothing that they hold can differ from one layer to the next. A draw from a model's own generator is unknown.
_INERT = (
    *(
        enum.Enum,
        logging.Logger,
        re.Pattern,
        torch.Generator,
        np.ufunc,
        np.dtype,
        np.number,
        np.bool_,
    ),
    *(
        types.MethodDescriptorType,
        types.WrapperDescriptorType,
        types.GetSetDescriptorType,
        types.MemberDescriptorType,
    ),
    *(types.GenericAlias, types.UnionType, type(vars(Stamp)["storage"]), *torchapi.OP_TYPES),
)
_CONTAINERS = (
    list,
    tuple,
    dict,
    set,
    frozenset,
    collections.OrderedDict,
    collections.defaultdict,
    collections.deque,
)
_CODE_HOLDERS = (types.FunctionType, types.MethodType, functools.partial, Module)
_CACHED_FUNCTION = type(functools.cache(len))
_TABLES = ("_parameters", "_buffers", "_modules")
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8

Setting = tuple[int, str]  # a module's number in its layer, and an attribute's name


class Opaque(Exception):
    """Something has state that cannot be seen or compared, so the layer must run."""


@dataclass
class Surroundings:
    """What a description needs to know of the model."""

    layers: set[int] = field(default_factory=set)  # ids
    varying: set[tuple[type, str]] = field(
        default_factory=set
    )  # scalar attributes that differ between twins
    outlines: dict[int, str] = field(
        default_factory=dict
    )  # by a module's id: what stepping over it would use


class Description:
    """``tokens`` are the description. It holds for as long as nothing in ``watched`` or ``stamps`` changes."""

    def __init__(
        self, surroundings: Surroundings, real: RealTensors, layer: Module | None = None
    ) -> None:
        self.tokens: list[Any] = []
        self.settings: dict[
            Setting, tuple[type, Any]
        ] = {}  # the varying attributes, which are not in ``tokens``
        self.modules: list[Module] = []
        self.tensors: list[Tensor] = []
        self.caches: list[Any] = []  # transformers' own, which are not looked into
        self.watched = Watched()
        self.stamps: list[tuple[Tensor, Stamp]] = []
        self.numbers: dict[int, int] = {}  # by id, of each thing met that has an identity
        self.kept: list[object] = []  # so that no id is reused
        self._surroundings, self._real, self._layer = surroundings, real, layer

    def try_to_add(self, value: Any) -> bool:
        try:
            self.add(value)
        except Exception:  # whatever is in the way, running the layer is safe
            return False
        return True

    def add(self, value: Any) -> None:
        kind: Any = type(value)
        if kind in SCALARS:
            self.tokens += kind, value
        elif kind is tuple:
            self._add_items(value)
        elif self._is_new(value):
            _handler_for(kind)(self, value)

    def _is_new(self, value: object) -> bool:
        """A second meeting is noted by number, so that descriptions also agree in what is the same object."""
        if id(value) in self.numbers:
            self.tokens += "again", self.numbers[id(value)]
            return False
        if len(self.tokens) > _MAX_TOKENS:
            raise Opaque
        self.numbers[id(value)] = len(self.numbers)
        self.kept.append(value)
        return True

    def _add_itself(self, value: object) -> None:
        self.tokens += "itself", id(value)

    def _add_items(self, items: Any) -> None:
        self.tokens += type(items), len(items)
        if len(items) > _MAX_TOKENS:
            raise Opaque
        for item in items:
            if type(item) in SCALARS:
                self.tokens += type(item), item
            else:
                self.add(item)

    def _add_container(self, container: Any) -> None:
        if not isinstance(container, (tuple, frozenset)):
            self.watched.containers.append(container)
        self._add_items(container)
        if isinstance(container, dict):
            for item in dict.values(container):
                self.add(item)

    def _add_attributes(self, state: dict[str, Any], but: tuple[str, ...] = ()) -> None:
        self.watched.objects.append(state)
        for name, value in state.items():
            if name not in but:
                self.tokens.append(name)
                self.add(value)
        self.tokens.append("end")

    def _add_unknown(self, tensor: Unknown) -> None:
        self.tensors.append(tensor)
        self.tokens += Unknown, tensor.shape, tensor.stride(), tensor.dtype
        if self._is_new(tensor.contents):
            known = vars(tensor.contents)
            self.watched.objects.append(known)
            self.tokens += type(tensor.contents.range), *known.values()
        self._add_attributes(vars(tensor), but=("contents", "weight_names"))

    def _add_real(self, tensor: Tensor) -> None:
        if not torchapi.has_plain_data(tensor):
            raise Opaque
        stamp = self._real.stamp(tensor)
        self.stamps.append((tensor, stamp))
        if stamp.is_exposed:
            raise Opaque
        self.tensors.append(tensor)
        self.kept.append(tensor.untyped_storage())
        self.tokens += (
            type(tensor),
            self._real.identity(tensor, stamp, for_one_call=self._layer is None),
        )
        self._add_attributes(vars(tensor))

    def _add_module(self, module: Module) -> None:
        state, number = vars(module), len(self.modules)
        varying = self._surroundings.varying if self._layer is not None else ()
        self.modules.append(module)
        self.watched.objects.append(state)
        if module is not self._layer:  # a layer's own hooks run, whether or not it is skipped
            self.watched.objects += module._forward_hooks, module._forward_pre_hooks
            if (
                id(module) in self._surroundings.layers
                or module._forward_hooks
                or module._forward_pre_hooks
            ):
                raise Opaque
        self.add(type(module))
        self.tokens.append(self._surroundings.outlines.get(id(module)))
        for name, value in state.items():
            if name in torchapi.MODULE_STATE and name != "training" and name not in _TABLES:
                continue
            self.tokens.append(name)
            if name in _TABLES:
                self._add_attributes(value)
            elif type(value) in SCALARS and (type(module), name) in varying:
                self.settings[number, name] = type(value), value
            else:
                self.add(value)

    def _add_cache(self, cache: object) -> None:
        if self._layer is not None:
            raise Opaque
        self.caches.append(cache)
        self._add_itself(cache)

    def _add_instance(self, instance: Any) -> None:
        self.add(type(instance))
        if isinstance(instance, _CONTAINERS):
            self._add_container(instance)
        if isinstance(instance, collections.defaultdict):
            self.add(instance.default_factory)
        slots = [
            slot
            for cls in type(instance).__mro__
            if "__slots__" in vars(cls)
            for slot in vars(cls).values()
        ]
        self._add_attributes(state_of(instance))
        for slot in slots:
            if isinstance(slot, types.MemberDescriptorType):
                self.watched.objects.append(instance)
                self.add(slot.__get__(instance))

    def _add_class(self, cls: type) -> None:
        self._add_itself(cls)
        for base in cls.__mro__:
            namespace = gc.get_referents(vars(base))[0]  # the dict behind the read-only view
            if is_stateless(base.__module__):
                self._add_patches(namespace)
                continue
            self.watched.objects.append(namespace)
            for name, value in namespace.items():
                if _may_run_in_a_call(base, name, value):
                    self.add(value)

    def _add_patches(self, namespace: dict[str, Any]) -> None:
        """The job's own functions in a library's class."""
        for name, value in namespace.items():
            if type(value) is types.FunctionType and (
                name == "forward" or not _is_stateless_function(value)
            ):
                self.watched.add_entry(namespace, name)
                self.add(value)

    def _add_function(self, function: types.FunctionType) -> None:
        if package_of(function.__globals__.get("__name__")) == OURS and "__wrapped__" in vars(
            function
        ):
            self.add(vars(function)["__wrapped__"])
            return
        self._add_itself(function.__code__)
        cells = [cell for cell in function.__closure__ or () if gc.get_referents(cell)]
        if _is_stateless_function(function):  # a decorator's wrapper may hold the job's own code
            for cell in cells:
                if type(cell.cell_contents) in SCALARS or issubclass(
                    type(cell.cell_contents), _CODE_HOLDERS
                ):
                    self.add(cell.cell_contents)
                else:
                    self.kept.append(cell.cell_contents)
                    self._add_itself(cell.cell_contents)
            return
        names = names_in(function.__code__)
        if names.pries:
            raise Opaque
        self.watched.objects += function.__closure__ or ()
        self._add_attributes(vars(function))
        self.add((function.__defaults__, function.__kwdefaults__))
        for cell in cells:
            self._add_named(cell.cell_contents, names.attributes)
        for name in names.globals:
            self.watched.add_entry(function.__globals__, name)
            self._add_named(function.__globals__.get(name), names.attributes)
        for name in names.imports:
            self._add_imported(name, names.attributes)

    def _add_imported(self, name: str, attributes: tuple[str, ...]) -> None:
        self.watched.add_entry(sys.modules, name)
        if name not in sys.modules:
            raise Opaque
        self._add_named(sys.modules[name], attributes)

    def _add_named(
        self, value: Any, attributes: tuple[str, ...], within: tuple[Any, ...] = ()
    ) -> None:
        """Of a Python module, a function reaches only the attributes that it names."""
        if not issubclass(type(value), types.ModuleType):
            self.add(value)
        elif value not in within:
            self._add_itself(value)
            namespace = vars(value)
            for name in attributes:
                self.watched.add_entry(namespace, name)
                if name in namespace:
                    self._add_named(namespace[name], attributes, (*within, value))

    def _add_python_module(self, module: types.ModuleType) -> None:
        if not is_stateless(module.__name__):
            raise Opaque
        self._add_itself(module)

    def _add_builtin(self, function: types.BuiltinFunctionType) -> None:
        if function.__self__ is None or isinstance(function.__self__, (types.ModuleType, type)):
            self._add_itself(function)
        else:
            self.add((function.__name__, function.__self__))

    def _add_cached_function(self, function: Any) -> None:
        if not is_stateless(function.__module__):
            raise Opaque
        self._add_itself(function)


def _is_stateless_function(function: types.FunctionType) -> bool:
    module = str(function.__globals__.get("__name__"))
    return is_stateless(module) and not is_user_file(function.__code__.co_filename, module)


def _may_run_in_a_call(cls: type, name: str, value: object) -> bool:
    if name in ("__repr__", "__hash__", "_abc_impl") or (
        name == "__init__" and issubclass(cls, Module)
    ):
        return False
    return not (name.startswith("__") and name.endswith("__")) or isinstance(
        value, types.FunctionType
    )


def _has_only_visible_state(kind: type) -> bool:
    """False where some base is written in C, as an iterator, an array or a lock is."""
    for base in kind.__mro__:
        is_python = base.__flags__ & _HEAP_TYPE and not base.__flags__ & _IMMUTABLE_TYPE
        is_python = is_python and not isinstance(
            vars(base).get("__new__"), types.BuiltinFunctionType
        )
        if not (is_python or base in (object, types.SimpleNamespace, *_CONTAINERS)):
            return False
    return True


def _refuse(description: Description, value: object) -> None:
    raise Opaque


def _by_parts(*names: str) -> Callable[[Description, Any], None]:
    return lambda description, value: description.add(
        (*names, *(getattr(value, name) for name in names))
    )


_HANDLERS: dict[type, Callable[[Description, Any], None]] = {
    **dict.fromkeys(
        (list, dict, set, frozenset, collections.OrderedDict), Description._add_container
    ),
    **dict.fromkeys((Tensor, torch.nn.Parameter), Description._add_real),
    **dict.fromkeys((staticmethod, classmethod), _by_parts("__func__")),
    Unknown: Description._add_unknown,
    types.FunctionType: Description._add_function,
    types.BuiltinFunctionType: Description._add_builtin,
    types.MethodType: _by_parts("__func__", "__self__"),
    _CACHED_FUNCTION: Description._add_cached_function,
    functools.partial: _by_parts("func", "args", "keywords"),
    property: _by_parts("fget", "fset"),
    slice: _by_parts("start", "stop", "step"),
}


@functools.lru_cache(maxsize=1024)
def _handler_for(kind: type) -> Callable[[Description, Any], None]:
    if kind in _HANDLERS:
        return _HANDLERS[kind]
    if issubclass(kind, _INERT):
        return Description._add_itself
    if issubclass(kind, type):
        return Description._add_class
    if issubclass(kind, types.ModuleType):
        return Description._add_python_module
    if not _has_only_visible_state(kind):
        return _refuse
    if issubclass(kind, Module):
        return Description._add_module
    if any(
        (base.__module__, base.__name__) == ("transformers.cache_utils", "Cache")
        for base in kind.__mro__
    ):
        return Description._add_cache
    return Description._add_instance
