"""Turn Python values into a JSON tree and tensor bytes, within a byte budget."""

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
from ..store.filing.pieces import Piece, Unpacked, unpack
from ..store.format import DTYPES, MAX_DIMS, MAX_NESTING
from ..store.secrets import screened
from ..store.tree import Tree, probed_columns
from .hostcopy import dtype_name, first_elements, read_all

_MAX_NODES, _MAX_STATE_NODES = 20_000, 512
_MAX_TEXT = 512
_MAX_PROBED_ROWS = 1024
FLOAT_SHARE = (
    16  # floats rarely decide an assert and images are large, so they get 1/16 of the budget
)
_NARROWED_ALLOWANCE = 3  # masks decide asserts, so they may cost the ring some of its batches
_shape_and_dtype = operator.attrgetter("shape", "dtype")
_STORED_AS_THEY_ARE = frozenset({type(None), bool, int})
_PLAIN_KEYS = frozenset({type(None), bool, int, str})
_COMPARED_BY_VALUE = frozenset({int, bool, str, torch.device})
_NAMED = (torch.dtype, torch.device, enum.Enum, type)
_TYPED_NODES = frozenset({"dict", "list", "tuple", "object", "enum"})
_new_tuple = tuple.__new__  # a named tuple's own constructor is a Python call
_order_of_copying = operator.itemgetter(0, 1)
_NOT_DATA = (
    torch.nn.Module,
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
    """Call ``encode`` for each value, then ``plan`` or ``finish`` once.

    This runs at every step and token, so the usual values take as few Python calls as they can.
    """

    def __init__(
        self,
        budget: int,
        probes: bool = False,
        name_of: Callable[[torch.nn.Module], str | None] = lambda module: None,
    ) -> None:
        """With ``probes``, a tensor over the budget leaves a few values of each row. ``name_of`` names a module."""
        self.classes: set[type] = set()
        self.caches: list[Any] = []  # those among the first value's own entries
        self.left_out = 0  # bytes that were over the budget
        self._budget, self._probes, self._name_of = budget, probes, name_of
        self._nodes_left = _MAX_NODES
        self._wanted: list[
            tuple[bool, int, Json, Tensor]
        ] = []  # whether it is floating, and its size
        self._seen: dict[int, Json] = {}
        self._enclosing: set[int] = set()
        self._repeating = False

    def encode(self, value: Any, shapes_only: bool = False, depth: int = 0) -> Tree:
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
            fits = (
                dict.__len__(value) <= self._nodes_left
            )  # through the base: a subclass's methods are the user's
            self._nodes_left -= dict.__len__(value) * fits
            node = self._mapping(value, shapes_only, depth + 1) if fits else _opaque(value)
        elif issubclass(kind, (list, tuple)):
            node = self._sequence(value, shapes_only, depth + 1)
        elif (
            kind is slice
            or issubclass(kind, _NAMED)
            or (issubclass(kind, Module) and self._name_of(value) is not None)
        ):
            node = self._simple(value, depth + 1)
        else:
            node = self._object(value, shapes_only, depth + 1)
        self._enclosing.discard(id(value))
        if kind.__module__ != "builtins" and type(node) is dict and node["t"] in _TYPED_NODES:
            self.classes.add(kind)
            node["class"] = f"{kind.__module__}:{kind.__qualname__}"
        return node

    def encode_state(self, value: Any) -> Tree:
        """A model's attribute. It may be a log that grows at every step, so it gets few nodes."""
        self._nodes_left = _MAX_STATE_NODES
        return self.encode(value, shapes_only=True)

    def _sequence(self, value: Any, shapes_only: bool, depth: int) -> Json:
        base: Any = list if issubclass(type(value), list) else tuple
        length = base.__len__(value)
        if length > self._nodes_left:
            return _opaque(value)
        self._nodes_left -= length
        if (
            shapes_only
            and type(value) is list
            and length > 1
            and not self._repeating
            and _are_alike(value)
        ):
            self._repeating = True  # a cache's layers
            first = self.encode(value[0], True, depth)
            self._repeating = False
            return {"t": "list", "items": [first], "times": length}
        items = []
        for item in base.__iter__(value):
            items.append(
                item if type(item) in _STORED_AS_THEY_ARE else self.encode(item, shapes_only, depth)
            )
        return {"t": base.__name__, "items": items}

    def _mapping(self, mapping: dict[Any, Any], shapes_only: bool, depth: int) -> Json:
        # An OrderedDict keeps its order apart from the dict below it.
        entries = list(
            (OrderedDict if issubclass(type(mapping), OrderedDict) else dict).items(mapping)
        )
        pairs = []
        has_plain_keys = True
        for key, value in entries:
            kind = type(value)
            is_plain_key = type(key) in _PLAIN_KEYS
            has_plain_keys &= is_plain_key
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

    def _simple(self, value: Any, depth: int) -> Json:
        kind = type(value)
        if kind is torch.dtype or kind is torch.device:
            return _named_value(value)
        if kind is slice:
            ends = value.start, value.stop, value.step
            return {"t": "slice", "items": [self.encode(end, False, depth) for end in ends]}
        if issubclass(kind, enum.Enum):
            return {"t": "enum", "value": value.name}
        if not issubclass(kind, type):
            return {"t": "module", "value": self._name_of(value)}
        if value.__module__ == "builtins":
            return {"t": "class"}
        self.classes.add(value)
        return {"t": "class", "class": f"{value.__module__}:{value.__qualname__}"}

    def _object(self, value: Any, shapes_only: bool, depth: int) -> Tree:
        kind, numpy = type(value), sys.modules.get("numpy")
        if kind is torch.Generator:
            return {"t": "generator"}
        if (
            numpy
            and issubclass(kind, (numpy.ndarray, numpy.generic))
            and value.dtype.name in DTYPES
        ):
            if issubclass(kind, numpy.generic):
                return self.encode(value.item())
            node = self._tensor(
                torch.from_numpy(numpy.array(value, value.dtype.name, order="C")), shapes_only
            )
            node["numpy"] = True
            return node
        is_plain = kind.__dictoffset__ and not issubclass(kind, _NOT_DATA)
        state = object.__getattribute__(value, "__dict__") if is_plain else _other_state(value)
        if not isinstance(state, dict):
            return _opaque(value)
        if type(state.get("data")) is dict and issubclass(
            kind, Mapping
        ):  # a UserDict, such as BatchEncoding
            return self._mapping(state["data"], shapes_only, depth)
        return {"t": "object", "state": self._mapping(state, shapes_only, depth)["pairs"]}

    def _tensor(self, tensor: Tensor, shapes_only: bool) -> Json:
        if id(tensor) in self._seen:
            return self._seen[id(tensor)]
        if (
            issubclass(type(tensor), torchapi.LazyTensor)
            or tensor.is_nested
            or tensor.dim() > MAX_DIMS
        ):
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
        """Choose what to copy, integers first, and give the nodes their keys. Each piece's chunks are tensors."""
        room, float_room = self._budget, self._budget // FLOAT_SHARE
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
                float_room -= size if floating else 0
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
                if (
                    self._probes
                    and len(shape) > 1
                    and shape[0] <= _MAX_PROBED_ROWS
                    and tensor.is_contiguous()
                ):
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
    """Whether their shapes-only records would be equal. This runs over a cache's layers at every token.

    Floating tensors need only agree in shape and dtype. An integer tensor is the same only as itself.
    """
    if len(set(map(type, items))) > 1:
        return False
    columns: Iterable[Sequence[Any]] = [items]
    if type(items[0]).__dictoffset__ and not issubclass(
        type(items[0]), (Tensor, type, dict, list, tuple)
    ):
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
    if issubclass(kind, torch.nn.Module) and is_cache(
        None, value
    ):  # as in some transformers 4 releases
        return {
            name: item
            for name, item in state_of(value).items()
            if name not in torchapi.MODULE_STATE
        }
    if issubclass(kind, _NOT_DATA):
        return None
    if dataclasses.is_dataclass(kind):
        return {field.name: peek(value, field.name) for field in dataclasses.fields(kind)}
    return None
