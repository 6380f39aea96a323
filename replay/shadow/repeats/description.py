"""Describe all that code can reach from a value, as a flat list of tokens.

Code does the same with two values that are described alike. A scalar is described by its value, an
object by its class and its attributes, a function by the globals that it names, and an unknown
tensor by its shape and range. Anything with state that cannot be seen raises `Opaque`.
"""

from __future__ import annotations

import collections
import enum
import functools
import gc
import hashlib
import itertools
import logging
import re
import sys
import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from ... import torchapi
from ...frameworks.callsite import is_user_file
from ...frameworks.libraries import package_of
from ...frameworks.peek import state_of
from ..engine.dispatch import Engine
from ..engine.shapes import TensorMeta
from ..engine.unknown import Unknown
from ..model.state import WatchedPlaces
from .code import OURS, is_stateless, names_in

VALUE_TYPES = {
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    range,
    type(...),
    torch.dtype,
    torch.device,
    torch.Size,
    torch.layout,
    torch.memory_format,
}
_MOST_LISTED_VALUES = 64
_TUPLE_FIELD = type(vars(TensorMeta)["shape"])
_MAX_TOKENS = 50_000
# Nothing that they hold can differ from one layer to the next. A draw from a model's own generator
# is unknown.
_INERT = (
    enum.Enum,
    logging.Logger,
    re.Pattern,
    torch.Generator,
    np.ufunc,
    np.dtype,
    np.number,
    np.bool_,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.GenericAlias,
    types.UnionType,
    _TUPLE_FIELD,
    *torchapi.OP_TYPES,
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
_UNREAD_MODULE_STATE = torchapi.MODULE_STATE - {"training", *torchapi.MEMBER_TABLES}
_HEAP_TYPE = 1 << 9  # bits of a class's `__flags__`
_IMMUTABLE_TYPE = 1 << 8
_passes = itertools.count()

LayerAttribute = tuple[int, str]  # a module's number in its layer, and an attribute's name


class Opaque(Exception):
    """Something has state that cannot be seen or compared, so the layer must run."""


class Stamp(NamedTuple):
    """The version of a real tensor. It changes whenever the tensor's values can have."""

    storage: int
    offset: int
    meta: TensorMeta
    writes: tuple[int, int] | None  # the pass, and how many it has made
    on_device: bool
    is_exposed: bool  # NumPy shares its memory, and can write to it unseen


class RealTensors:
    """Tells, during one pass, when two real tensors are the same to a layer. Use it unobserved."""

    def __init__(self, engine: Engine, constants: frozenset[int]) -> None:
        self.engine = engine
        self._constants = constants  # the ids of the model's own
        self._pass = next(_passes)
        self._digests: dict[Stamp, tuple[bytes, object]] = {}  # each keeps its storage alive

    def stamp(self, tensor: Tensor) -> Stamp:
        storage = torchapi.storage_id(tensor)
        writes = self.engine.writes.get(storage)
        return Stamp(
            storage,
            int(tensor.storage_offset()),
            TensorMeta.of(tensor),
            (self._pass, writes) if writes else None,
            self.engine.placement.is_on_device(tensor),
            torchapi.may_be_exposed(tensor),
        )

    def are_current(self, stamps: list[tuple[Tensor, Stamp]]) -> bool:
        return all(self.stamp(tensor) == stamp for tensor, stamp in stamps)

    def is_fixed(self, tensor: Tensor) -> bool:
        """Whether its values are known, and would be the same for another batch of this shape."""
        return self.engine.is_exact(tensor) and not self.engine.tape.is_live(tensor)

    def identity(self, tensor: Tensor, stamp: Stamp, for_one_call: bool) -> Hashable:
        """Return its values where they can be compared, and otherwise its memory."""
        if not self.is_fixed(tensor):
            return stamp
        if for_one_call and tensor.numel() <= _MOST_LISTED_VALUES:
            return stamp.meta, stamp.on_device, repr(tensor.tolist())
        if id(tensor) not in self._constants or stamp.writes:
            return stamp
        if stamp not in self._digests:
            flat = tensor.clone(memory_format=torch.contiguous_format).reshape(-1)
            digest = hashlib.sha256(flat.view(torch.uint8).numpy().data).digest()
            self._digests[stamp] = digest, tensor.untyped_storage()
        return stamp.meta, stamp.on_device, self._digests[stamp][0]


class ModelFacts(NamedTuple):
    """What a description needs to know of the model."""

    layers: set[int]  # the ids of the repeated layers
    varying: set[tuple[type, str]]  # scalar attributes that differ between layers that are alike
    outlines: dict[int, str]  # by a module's id: what stepping over it would use


class LayerDescription:
    """The description of a layer, or without ``layer`` of a call's arguments.

    ``tokens`` are what is compared. They hold for as long as nothing in ``watched`` or ``stamps``
    changes.
    """

    def __init__(self, facts: ModelFacts, real: RealTensors, layer: Module | None = None) -> None:
        self.tokens: list[Any] = []
        # The type and value of each varying attribute. These are not in ``tokens``.
        self.varying_values: dict[LayerAttribute, tuple[type, object]] = {}
        self.modules: list[Module] = []
        self.tensors: list[Tensor] = []
        self.caches: list[Any] = []  # transformers' own, which are not looked into
        self.watched = WatchedPlaces()
        self.stamps: list[tuple[Tensor, Stamp]] = []
        self.numbers: dict[int, int] = {}  # by id, of each thing met that has an identity
        self.kept: list[object] = []  # so that no id is reused
        self._facts = facts
        self._real = real
        self._layer = layer

    def try_to_add(self, value: Any) -> bool:
        try:
            self.add(value)
        except Exception:  # whatever is in the way, running the layer is safe
            return False
        return True

    def add(self, value: Any) -> None:
        kind: Any = type(value)
        if kind in VALUE_TYPES:
            self.tokens += kind, value
        elif kind is tuple:
            self._add_items(value)
        elif self._is_new(value):
            _handler_for(kind)(self, value)

    def _is_new(self, value: object) -> bool:
        """Return whether ``value`` is met for the first time.

        A second meeting is noted by number, so that descriptions also agree in what is one object.
        """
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
            if type(item) in VALUE_TYPES:  # tested here too, to save a call for each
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
        identity = self._real.identity(tensor, stamp, for_one_call=self._layer is None)
        self.tokens += type(tensor), identity
        self._add_attributes(vars(tensor))

    def _add_module(self, module: Module) -> None:
        state = vars(module)
        number = len(self.modules)
        varying = self._facts.varying if self._layer is not None else ()
        self.modules.append(module)
        self.watched.objects.append(state)
        if module is not self._layer:  # a layer's own hooks run, whether or not it is skipped
            hooks = module._forward_hooks, module._forward_pre_hooks
            self.watched.objects += hooks
            if any(hooks) or id(module) in self._facts.layers:
                raise Opaque
        self.add(type(module))
        self.tokens.append(self._facts.outlines.get(id(module)))
        for name, value in state.items():
            if name in _UNREAD_MODULE_STATE:
                continue
            self.tokens.append(name)
            if name in torchapi.MEMBER_TABLES:
                self._add_attributes(value)
            elif type(value) in VALUE_TYPES and (type(module), name) in varying:
                self.varying_values[number, name] = type(value), value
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
        self._add_attributes(state_of(instance))
        for cls in type(instance).__mro__:
            if "__slots__" not in vars(cls):
                continue
            for slot in vars(cls).values():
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
        """Add the job's own functions that it has put into a library's class."""
        for name, value in namespace.items():
            if type(value) is not types.FunctionType:
                continue
            if name == "forward" or not _is_stateless_function(value):
                self.watched.add_entry(namespace, name)
                self.add(value)

    def _add_function(self, function: types.FunctionType) -> None:
        is_ours = package_of(function.__globals__.get("__name__")) == OURS
        if is_ours and "__wrapped__" in vars(function):
            self.add(vars(function)["__wrapped__"])
            return
        self._add_itself(function.__code__)
        cells = function.__closure__ or ()
        enclosed = [cell.cell_contents for cell in cells if gc.get_referents(cell)]  # if not empty
        if _is_stateless_function(function):  # a decorator's wrapper may hold the job's own code
            for value in enclosed:
                if type(value) in VALUE_TYPES or issubclass(type(value), _CODE_HOLDERS):
                    self.add(value)
                else:
                    self.kept.append(value)
                    self._add_itself(value)
            return
        names = names_in(function.__code__)
        if names.uses_reflection:
            raise Opaque
        self.watched.objects += cells
        self._add_attributes(vars(function))
        self.add((function.__defaults__, function.__kwdefaults__))
        for value in enclosed:
            self._add_named(value, names.attributes)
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
        """Add a value that a function names. Of a Python module, add only ``attributes``."""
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


Handler = Callable[[LayerDescription, Any], None]


def _is_stateless_function(function: types.FunctionType) -> bool:
    module = str(function.__globals__.get("__name__"))
    return is_stateless(module) and not is_user_file(function.__code__.co_filename, module)


def _may_run_in_a_call(cls: type, name: str, value: object) -> bool:
    """Return whether this attribute of a class can matter to a forward pass."""
    if name in ("__repr__", "__hash__", "_abc_impl"):
        return False
    if name == "__init__" and issubclass(cls, Module):
        return False
    is_dunder = name.startswith("__") and name.endswith("__")
    return not is_dunder or isinstance(value, types.FunctionType)


def _has_only_visible_state(kind: type) -> bool:
    """Return False where some base is written in C, as an iterator, an array or a lock is."""
    plain = (object, types.SimpleNamespace, *_CONTAINERS)
    return all(base in plain or _is_written_in_python(base) for base in kind.__mro__)


def _is_written_in_python(cls: type) -> bool:
    if not cls.__flags__ & _HEAP_TYPE or cls.__flags__ & _IMMUTABLE_TYPE:
        return False
    return not isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)


def _refuse(description: LayerDescription, value: object) -> None:
    raise Opaque


def _by_parts(*names: str) -> Handler:
    """Return a handler that describes a value by these attributes."""

    def add_parts(description: LayerDescription, value: object) -> None:
        description.add((*names, *(getattr(value, name) for name in names)))

    return add_parts


_HANDLERS: dict[type, Handler] = {
    **dict.fromkeys(
        (list, dict, set, frozenset, collections.OrderedDict), LayerDescription._add_container
    ),
    **dict.fromkeys((Tensor, torch.nn.Parameter), LayerDescription._add_real),
    **dict.fromkeys((staticmethod, classmethod), _by_parts("__func__")),
    Unknown: LayerDescription._add_unknown,
    types.FunctionType: LayerDescription._add_function,
    types.BuiltinFunctionType: LayerDescription._add_builtin,
    types.MethodType: _by_parts("__func__", "__self__"),
    _CACHED_FUNCTION: LayerDescription._add_cached_function,
    functools.partial: _by_parts("func", "args", "keywords"),
    property: _by_parts("fget", "fset"),
    slice: _by_parts("start", "stop", "step"),
}


@functools.lru_cache(maxsize=1024)
def _handler_for(kind: type) -> Handler:
    if kind in _HANDLERS:
        return _HANDLERS[kind]
    if issubclass(kind, _INERT):
        return LayerDescription._add_itself
    if issubclass(kind, type):
        return LayerDescription._add_class
    if issubclass(kind, types.ModuleType):
        return LayerDescription._add_python_module
    if not _has_only_visible_state(kind):
        return _refuse
    if issubclass(kind, Module):
        return LayerDescription._add_module
    bases = [f"{base.__module__}:{base.__name__}" for base in kind.__mro__]
    if "transformers.cache_utils:Cache" in bases:
        return LayerDescription._add_cache
    return LayerDescription._add_instance
