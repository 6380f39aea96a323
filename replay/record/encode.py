"""Turn Python values into a JSON tree and tensor bytes, within a byte budget.

`{"ids": tensor, "flag": True}` becomes this tree, and one piece "t0" with the tensor's bytes:

    {"t": "dict", "pairs": [
        ["ids", {"t": "tensor", "dtype": "int64", "shape": [4, 16], "key": "t0"}],
        ["flag", True]]}

Containers are read through their built-in bases, since a subclass's methods are the user's code.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import itertools
import operator
import sys
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .. import torchapi
from ..frameworks.peek import peek, state_of
from ..frameworks.transformers_models import CACHE_ARGUMENTS, is_cache_argument
from ..jsonform import Json
from ..store.filing.chunks import Unpacked, unpack
from ..store.filing.events import Piece
from ..store.format import DTYPES, MAX_DIMS, MAX_NESTING
from ..store.secrets import screened
from ..store.tree import Tree, probed_columns
from ..torchapi import dtype_name
from .hostcopy import first_elements, read_all

_MAX_NODES = 20_000
_MAX_STATE_NODES = 512
_MAX_TEXT = 512
_MAX_PROBED_ROWS = 1024
FLOAT_SHARE = 16  # floats rarely decide an assert and images are large, so they get one part in 16
_NARROWED_ALLOWANCE = 3  # masks decide asserts, so they may cost the ring some of its batches
_shape_and_dtype = operator.attrgetter("shape", "dtype")
_STORED_AS_THEY_ARE = frozenset({type(None), bool, int})
_PLAIN_KEYS = frozenset({type(None), bool, int, str})
_COMPARED_BY_VALUE = frozenset({int, bool, str, torch.device})
_TYPED_NODES = frozenset({"dict", "list", "tuple", "object", "enum"})
_new_tuple = tuple.__new__  # a named tuple's own constructor is a Python call
_order_of_copying = operator.itemgetter(0, 1)
_NOT_DATA = (
    Module,
    types.ModuleType,
    types.FunctionType,
    types.MethodType,
    torch.utils.data.Dataset,
)


def qualified_name(cls: Any) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def is_cache(name: object, value: object) -> bool:
    return value is not None and is_cache_argument(name, type(value).__name__)


class Encoder:
    """The trees and tensors of one record.

    Call `encode` for each value, then `plan` or `finish` once. This runs at every step and token,
    so the usual values take as few Python calls as they can.
    """

    def __init__(
        self,
        budget: int,
        probes: bool = False,
        name_of: Callable[[Module], str | None] = lambda module: None,
    ) -> None:
        """With ``probes``, a tensor over the budget leaves a few values of each row.

        ``name_of`` gives the name of a module that belongs to the model being called.
        """
        self.classes: set[type] = set()
        self.caches: list[Any] = []  # those among the first value's own entries
        self.left_out = 0  # bytes that were over the budget
        self._budget = budget
        self._probes = probes
        self._name_of = name_of
        self._nodes_left = _MAX_NODES
        # For each tensor: whether it is floating, its number of elements, its node, and itself.
        self._wanted: list[tuple[bool, int, Json, Tensor]] = []
        self._seen: dict[int, Json] = {}
        self._enclosing: set[int] = set()
        self._repeating = False

    def encode(self, value: Any, shapes_only: bool = False, depth: int = 0) -> Tree:
        """Return a value's tree. With ``shapes_only``, floating tensors leave no bytes."""
        kind = type(value)
        if kind in _STORED_AS_THEY_ARE:
            return value
        if kind is float:
            return value if value - value == 0 else {"t": "float", "value": str(value)}
        if kind is str and len(value) <= _MAX_TEXT:
            return screened(value)
        self._nodes_left -= 1
        if self._nodes_left < 0 or depth >= MAX_NESTING - 1 or id(value) in self._enclosing:
            return _opaque(value)
        if issubclass(kind, Tensor):
            return self._tensor(value, shapes_only)
        self._enclosing.add(id(value))
        if issubclass(kind, dict):
            length = dict.__len__(value)
            if length > self._nodes_left:
                node: Tree = _opaque(value)
            else:
                self._nodes_left -= length
                node = self._mapping(value, shapes_only, depth + 1)
        elif issubclass(kind, (list, tuple)):
            node = self._sequence(value, shapes_only, depth + 1)
        elif kind is slice:
            ends = value.start, value.stop, value.step
            node = {"t": "slice", "items": [self.encode(end, False, depth + 1) for end in ends]}
        elif kind is torch.dtype or kind is torch.device:
            node = _named_value(value)
        elif issubclass(kind, enum.Enum):
            node = {"t": "enum", "value": value.name}
        elif issubclass(kind, type):
            node = {"t": "class"}
            if value.__module__ != "builtins":
                self.classes.add(value)
                node["class"] = qualified_name(value)
        elif issubclass(kind, Module) and (name := self._name_of(value)) is not None:
            node = {"t": "module", "value": name}
        else:
            node = self._object(value, shapes_only, depth + 1)
        self._enclosing.discard(id(value))
        if kind.__module__ != "builtins" and type(node) is dict and node["t"] in _TYPED_NODES:
            self.classes.add(kind)
            node["class"] = f"{kind.__module__}:{kind.__qualname__}"
        return node

    def encode_state(self, value: Any) -> Tree:
        """Return the tree of a model's attribute.

        It gets few nodes, since the attribute may be a log that grows at every step.
        """
        self._nodes_left = _MAX_STATE_NODES
        return self.encode(value, shapes_only=True)

    def _sequence(self, value: Any, shapes_only: bool, depth: int) -> Json:
        base: Any = list if issubclass(type(value), list) else tuple
        length = base.__len__(value)
        if length > self._nodes_left:
            return _opaque(value)
        self._nodes_left -= length
        may_repeat = shapes_only and type(value) is list and length > 1 and not self._repeating
        if may_repeat and _are_alike(value):
            self._repeating = True  # a cache's layers
            first = self.encode(value[0], True, depth)
            self._repeating = False
            return {"t": "list", "items": [first], "times": length}
        items = []
        for item in base.__iter__(value):
            is_plain = type(item) in _STORED_AS_THEY_ARE
            items.append(item if is_plain else self.encode(item, shapes_only, depth))
        return {"t": base.__name__, "items": items}

    def _mapping(self, mapping: dict[Any, Any], shapes_only: bool, depth: int) -> Json:
        # An OrderedDict keeps its order apart from the dict below it.
        base = OrderedDict if issubclass(type(mapping), OrderedDict) else dict
        entries = list(base.items(mapping))
        pairs = []
        has_plain_keys = True
        for key, value in entries:
            kind = type(value)
            is_plain_key = type(key) in _PLAIN_KEYS
            has_plain_keys &= is_plain_key
            # This repeats `is_cache` and the usual cases of `encode`, to save their calls.
            is_cache = kind.__name__.endswith("Cache") or (is_plain_key and key in CACHE_ARGUMENTS)
            if is_cache and depth == 1 and value is not None:
                self.caches.append(value)
            if kind in _STORED_AS_THEY_ARE:
                pairs.append([key, value])
            elif kind is Tensor and self._nodes_left > 0 and depth < MAX_NESTING - 1:
                self._nodes_left -= 1
                pairs.append([key, self._tensor(value, shapes_only or is_cache)])
            elif kind is torch.dtype or kind is torch.device:
                pairs.append([key, _named_value(value)])
            elif kind is str and len(value) <= _MAX_TEXT:
                pairs.append([key, screened(value, key if type(key) is str else "")])
            else:
                pairs.append([key, self.encode(value, shapes_only or is_cache, depth)])
        if has_plain_keys:
            return {"t": "dict", "pairs": pairs}
        encoded = [self.encode(key, False, depth) for key, _ in entries]
        named = [[_key_name(key, number), node] for number, (key, node) in enumerate(pairs)]
        return {"t": "dict", "pairs": named, "keys": encoded}

    def _object(self, value: Any, shapes_only: bool, depth: int) -> Tree:
        kind = type(value)
        if kind is torch.Generator:
            return {"t": "generator"}
        numpy: Any = sys.modules.get("numpy")
        is_numpy = numpy and issubclass(kind, (numpy.ndarray, numpy.generic))
        if is_numpy and value.dtype.name in DTYPES:
            if issubclass(kind, numpy.generic):
                return self.encode(value.item())
            copy = numpy.array(value, value.dtype.name, order="C")
            node = self._tensor(torch.from_numpy(copy), shapes_only)
            node["numpy"] = True
            return node
        is_plain = kind.__dictoffset__ and not issubclass(kind, _NOT_DATA)
        state = object.__getattribute__(value, "__dict__") if is_plain else _other_state(value)
        if not isinstance(state, dict):
            return _opaque(value)
        if type(state.get("data")) is dict and issubclass(kind, Mapping):  # as BatchEncoding is
            return self._mapping(state["data"], shapes_only, depth)
        return {"t": "object", "state": self._mapping(state, shapes_only, depth)["pairs"]}

    def _tensor(self, tensor: Tensor, shapes_only: bool) -> Json:
        if id(tensor) in self._seen:
            return self._seen[id(tensor)]
        is_lazy = issubclass(type(tensor), torchapi.LazyTensor)
        if is_lazy or tensor.is_nested or tensor.dim() > MAX_DIMS:
            return _opaque(tensor)
        dtype = tensor.dtype
        node: Json = {"t": "tensor", "dtype": dtype_name(dtype), "shape": list(tensor.shape)}
        if not tensor.is_cpu:
            node["device"] = "cuda"
        if not (shapes_only and dtype.is_floating_point) and node["dtype"] in DTYPES:
            self._seen[id(tensor)] = node
            # This also keeps its id from being reused.
            self._wanted.append((dtype.is_floating_point, tensor.numel(), node, tensor))
        return node

    def finish(self) -> Unpacked:
        """Copy what fits to the host, here and now."""
        nodes = [node for _, _, node, _ in self._wanted]
        pieces, tensors = self.plan()
        return unpack(pieces, iter(read_all(tensors)), nodes)

    def plan(self) -> tuple[list[Piece], list[Tensor]]:
        """Choose what to copy, integers and small tensors first, and give the nodes their keys.

        Returns the pieces, and the tensors whose bytes make them up. Integers over the budget are
        narrowed to int16. Of any other tensor over it, only the first values are kept.
        """
        room = self._budget
        float_room = self._budget // FLOAT_SHARE
        narrowed_room = self._budget * _NARROWED_ALLOWANCE
        pieces: list[Piece] = []
        tensors: list[Tensor] = []
        for floating, count, node, tensor in sorted(self._wanted, key=_order_of_copying):
            if not torchapi.has_plain_data(tensor):
                continue
            size = count * tensor.element_size()
            shape = tuple(node["shape"])
            key = f"t{len(pieces)}"
            if size <= room and (not floating or size <= float_room):
                room -= size
                if floating:
                    float_room -= size
                node["key"] = key
                pieces.append(_new_tuple(Piece, (key, node["dtype"], shape, shape, 0)))
                tensors.append(tensor)
            elif tensor.dtype in (torch.int64, torch.int32) and 2 * count <= narrowed_room:
                narrowed_room -= 2 * count
                narrowed = tensor.clamp(-(2**15), 2**15 - 1).to(torch.int16)
                node["key"] = key
                node["stored"] = "int16"
                pieces.append(Piece(key, "int16", shape, shape, tensor.element_size()))
                tensors += narrowed, torch.stack(torch.aminmax(narrowed))
            else:
                self.left_out += size
                start = first_elements(tensor, 64)
                pieces.append(Piece(None, node["dtype"], tuple(start.shape), shape))
                tensors.append(start)
                has_few_rows = len(shape) > 1 and shape[0] <= _MAX_PROBED_ROWS
                if self._probes and has_few_rows and tensor.is_contiguous():
                    rows = tensor.view(shape[0], -1)
                    probe = rows[:, probed_columns(rows.shape[1])]
                    node["probe"] = f"t{len(pieces)}"
                    pieces.append(Piece(node["probe"], node["dtype"], tuple(probe.shape), shape))
                    tensors.append(probe)
        return pieces, tensors


@functools.cache
def _named_value(value: torch.dtype | torch.device) -> Json:
    if isinstance(value, torch.dtype):
        return {"t": "dtype", "value": dtype_name(value)}
    return {"t": "device", "value": str(value)}


def _key_name(key: object, number: int) -> object:
    if type(key) is tuple and all(type(part) in (str, int) for part in key):
        return "/".join(map(str, key))
    return key if type(key) is str else number


def _are_alike(items: Sequence[Any]) -> bool:
    """Whether the items' shapes-only trees would be equal.

    Floating tensors need only agree in shape and dtype. An integer tensor is the same only as
    itself. This runs over a cache's layers at every token, so no Python loop goes over the items.
    """
    if len(set(map(type, items))) > 1:
        return False
    columns: Iterable[Sequence[Any]] = [items]
    kind = type(items[0])
    if kind.__dictoffset__ and not issubclass(kind, (Tensor, type, dict, list, tuple)):
        states = list(map(object.__getattribute__, items, itertools.repeat("__dict__")))
        if len(set(map(len, states))) > 1:
            return False
        if states[0]:
            columns = zip(*map(dict.values, states))
    for values in columns:
        first = values[0]
        if all(map(operator.is_, values, itertools.repeat(first))):
            continue
        kind = type(first)
        if len(set(map(type, values))) > 1:
            return False
        if kind in _COMPARED_BY_VALUE:
            is_same = values.count(first) == len(values)
        elif issubclass(kind, Tensor) and first.is_floating_point():
            try:
                is_same = len(set(map(_shape_and_dtype, values))) == 1
            except RuntimeError:  # a nested tensor has no shape
                is_same = False
        else:
            is_same = False
        if not is_same:
            return False
    return True


def _opaque(value: object) -> Json:
    return {"t": "opaque", "value": type(value).__name__}


def _other_state(value: Any) -> dict[str, Any] | None:
    """The fields of an object that has no plain ``__dict__``, or None if it is no data."""
    kind = type(value)
    if issubclass(kind, Module) and is_cache(None, value):  # as in some transformers 4 releases
        state = state_of(value)
        return {name: item for name, item in state.items() if name not in torchapi.MODULE_STATE}
    if issubclass(kind, _NOT_DATA):
        return None
    if dataclasses.is_dataclass(kind):
        return {field.name: peek(value, field.name) for field in dataclasses.fields(kind)}
    return None
