"""Turn a recorded tree back into Python values.

No code runs unless the model's own trusted pickle brought it.
"""

from __future__ import annotations

import collections
import enum
import importlib
import re
import types
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor

from ...jsonform import Json
from ...store.format import DTYPES
from ...store.records import CallRecord, FetchRecord
from ...store.tree import Tree, leaves
from ...store.writer import Blob
from ..engine.unknown import LeftOut, unknown

# Plain holders of data, which are filled in without calling them.
_SAFE_BASES = (
    "Cache",
    "CacheLayerMixin",
    "LinearAttentionCacheLayerMixin",
    "ModelOutput",
    "BatchEncoding",
    "BatchFeature",
)
_DATA_MODULES = (
    "transformers.cache_utils",
    "transformers.modeling_outputs",
    "transformers.tokenization_utils_base",
    "transformers.feature_extraction_utils",
)
_MODELING_MODULE = re.compile(r"transformers\.models\.([^.]*)\.modeling_\1")


def to_tensor(blob: Blob) -> Tensor:
    dtype = getattr(torch, blob.dtype)
    if not blob.data:
        return torch.empty(blob.shape, dtype=dtype)
    return torch.frombuffer(bytearray(blob.data), dtype=dtype).reshape(blob.shape).clone()


def tensors_of(blobs: dict[str, Blob]) -> dict[str, Tensor]:
    return {
        key: to_tensor(blob) for key, blob in blobs.items() if not key.startswith(("rng.", "code"))
    }


def input_tensors(tree: Tree, blobs: dict[str, Blob]) -> dict[str, Tensor]:
    """A record's tensors, with those that were stored narrower in their own dtype again."""
    tensors = tensors_of(blobs)
    for leaf in leaves(tree):
        if leaf.key and leaf.dtype in DTYPES:
            tensors[leaf.key] = tensors[leaf.key].to(getattr(torch, leaf.dtype))
    return tensors


def recorded_values(record: CallRecord | FetchRecord) -> Any:
    """A record's tree as plain containers and tensors.

    What was too large to keep comes back on the meta device.
    """

    def on_meta(shape: list[int], dtype: str) -> Tensor:
        return torch.empty(shape, dtype=unknown([], dtype).dtype, device="meta")

    tree = record.inputs if isinstance(record, CallRecord) else record.batch
    return Decoder(input_tensors(tree, record.blobs()), shape_only=on_meta).decode(tree)


def transformers_class(name: str) -> type | None:
    """Return the class called ``module:name``, if it is one of transformers' holders of data."""
    module, _, qualified = name.partition(":")
    if module not in _DATA_MODULES and not _MODELING_MODULE.fullmatch(module):
        return None
    try:
        cls = getattr(importlib.import_module(module), qualified, None)
    except ImportError:
        return None
    if not isinstance(cls, type):
        return None
    bases = [base.__name__ for base in cls.__mro__]
    return cls if any(base in _SAFE_BASES or base.endswith("Cache") for base in bases) else None


class Decoder:
    """Turns a recorded tree into values.

    ``find_class`` gives the classes that may be used, and ``shape_only`` makes a tensor whose
    values were not recorded.
    """

    def __init__(
        self,
        tensors: dict[str, Tensor],
        find_class: Callable[[str], type | None] = lambda name: None,
        shape_only: Callable[[list[int], str], Any] = unknown,
        modules: Mapping[str, torch.nn.Module] | None = None,
    ) -> None:
        self.placed: list[tuple[Tensor, bool]] = []  # each tensor, and whether it was on the GPU
        self._tensors = tensors
        self._find_class = find_class
        self._shape_only = shape_only
        self._modules = modules or {}

    def decode(self, node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        kind = node["t"]
        cls = self._find_class(node["class"]) if "class" in node else None
        if kind == "tensor":
            return self._tensor(node)
        if kind in ("list", "tuple", "slice"):
            items = [self.decode(item) for item in node["items"] * node.get("times", 1)]
            return _sequence(kind, cls, items)
        if kind == "dict":
            return _mapping(cls, self._pairs(node))
        if kind == "object":
            return _instance(cls, {key: self.decode(value) for key, value in node["state"]})
        if kind == "float":
            return float(node["value"])
        if kind == "device":
            return torch.device(node.get("value", "cpu"))
        if kind == "generator":
            return torch.Generator()
        if kind == "module" and node["value"] in self._modules:
            return self._modules[node["value"]]
        if kind == "dtype" and isinstance(getattr(torch, node["value"], None), torch.dtype):
            return getattr(torch, node["value"])
        if kind == "enum" and cls is not None and issubclass(cls, enum.Enum):
            return cls[node["value"]]
        if kind == "class" and cls is not None:
            return cls
        return LeftOut(f"an input of type {node.get('value', kind)}")

    def _pairs(self, node: Json) -> dict[Any, Any]:
        pairs = node["pairs"]
        keys = map(self.decode, node["keys"]) if "keys" in node else (key for key, _ in pairs)
        return {key: self.decode(value) for key, (_, value) in zip(keys, pairs)}

    def _tensor(self, node: Json) -> Any:
        if "key" in node:
            tensor = self._tensors[node["key"]]
        else:
            tensor = self._shape_only(node["shape"], node["dtype"])
        self.placed.append((tensor, "device" in node))
        return tensor.numpy() if "key" in node and node.get("numpy") else tensor


def _sequence(kind: str, cls: type | None, items: list[Any]) -> Any:
    if kind == "slice":
        return slice(*items)
    if cls is torch.Size:
        return torch.Size(items)
    if kind == "tuple":
        if cls is not None and issubclass(cls, tuple):
            return tuple.__new__(cls, items)
        return tuple(items)
    if cls is not None and issubclass(cls, list):
        made = list.__new__(cls)
        list.extend(made, items)
        return made
    return items


def _mapping(cls: type | None, items: dict[Any, Any]) -> Any:
    if cls is None or not issubclass(cls, (dict, collections.UserDict)):
        return items
    made = cast(Any, cls).__new__(cls)
    if isinstance(made, collections.UserDict):
        vars(made).update(data=items, _encodings=None)
    else:
        for key, value in items.items():
            made[key] = value
    return made


def _instance(cls: type | None, state: dict[Any, Any]) -> Any:
    if cls is None or cls is types.SimpleNamespace:
        made: object = types.SimpleNamespace()
    else:
        made = object.__new__(cls)
    if type(made).__dictoffset__:
        object.__getattribute__(made, "__dict__").update(state)
    else:
        for name, value in state.items():
            object.__setattr__(made, name, value)
    return made
