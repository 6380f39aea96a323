"""Describe a model: its classes, logical shapes and config, and what rebuilding it needs."""

from __future__ import annotations

import enum
import hashlib
import itertools
import json
import math
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ... import torchapi
from ...frameworks.libraries import LIBRARIES
from ...frameworks.peek import has_base, peek, state_of
from ...frameworks.transformers_models import ADAPTER_PACKAGE
from ...frameworks.wrappers import flattened_parameters, join, logical_shape, own_class, own_forward
from ...jsonform import Json
from ...store import trust
from ...store.filing.chunks import complete_model
from ...store.filing.events import Described
from ...store.format import DTYPES, SCALARS
from ...store.records import ModelRecord, Setting, TensorRole, TensorRow
from ...store.secrets import REDACTED, is_secret_setting, redact
from ...store.writer import Blob
from ...torchapi import dtype_name
from ..encode import qualified_name
from ..hostcopy import byte_size
from .masking import Masker
from .reach import is_user_function, names_in
from .reducer import own_hooks
from .skeleton import Skeleton, dump_skeleton, patched_methods
from .watch import ModelWatch, ValuePlace, Values, is_weight_like, places
from .weights import probe_weights

_MAX_CONSTANT_BYTES = 4 << 20
_MAX_CONSTANTS_BYTES = 32 << 20
_MAX_FLOAT_CONSTANT_BYTES = 64 << 10
_CONFIG_CLASSES = ("PretrainedConfig", "PreTrainedConfig")
_numbers = itertools.count()


@dataclass
class ModelDescription:
    """A model's record, with its pickled code and the watch that tells when they are outdated.

    The record is whole once the event writer, or `complete`, has had the bytes of `tensors`.
    """

    event: Described
    code: bytes
    tensors: list[Tensor]
    watch: ModelWatch
    functions: list[types.FunctionType]  # pickled by value
    blobs: dict[str, Blob] = field(default_factory=dict)  # set by `complete`

    @property
    def record(self) -> ModelRecord:
        return self.event.record

    def complete(self, data: list[bytes]) -> None:
        self.blobs = complete_model(self.event, iter([self.code, *data]))


def describe(
    modules: dict[str, Module],
    input_classes: Iterable[type],
    root: str,
    functions: Sequence[Any] = (),
    casts: Mapping[str, torch.dtype] | None = None,
) -> ModelDescription:
    """Describe the model whose modules these are, by their names.

    ``root`` is the job's folder. ``functions`` are compiled steps that run the model, and ``casts``
    is what its wrappers do to its inputs.
    """
    parameters_of = _unsharded_parameters(modules)
    problem = None
    try:
        skeleton = dump_skeleton(modules, input_classes, parameters_of, root, functions)
    except Exception as error:  # the fingerprint is still worth having
        skeleton = Skeleton(secrets=Masker().secrets(set()))
        problem = redact(f"{type(error).__name__}: {error}", skeleton.secrets)[:300]

    table = _TensorTable(skeleton.tensors)
    for prefix, module in modules.items():
        for name, tensor in parameters_of(module).items():
            table.add(tensor, join(prefix, name), "parameter")
        for name, tensor in module._buffers.items():
            is_weight = tensor is not None and is_weight_like(module, name, tensor)
            table.add(tensor, join(prefix, name), "buffer" if is_weight else "constant")

    watched = [*places(modules, skeleton.names), *_globals(skeleton)]
    record = ModelRecord(
        digest="",
        classes={name: qualified_name(own_class(module)) for name, module in modules.items()},
        tensors=table.rows,
        config=_config(modules[""], skeleton.secrets),
        stock=not functions and _is_stock(modules),
        attributes=[
            Setting(*place, value)
            for place, value in watched
            if place[0] == "attribute" and _is_plain(value)
        ],
        input_casts={name: dtype_name(dtype) for name, dtype in (casts or {}).items()},
        python="{}.{}".format(*sys.version_info),
        signature=trust.sign(skeleton.code) if skeleton.code else None,
        code_problem=problem,
        weights=[],
        weight_digest="",
    )
    facts = [
        record.classes,
        record.config,
        record.attributes,
        record.input_casts,
        sorted(map(repr, input_classes)),
        [function.__qualname__ for function in skeleton.functions],  # calls refer to their numbers
    ]
    identity = hashlib.sha256(json.dumps(facts).encode())
    if not record.stock:
        identity.update(skeleton.code)
    constants = table.constants()
    samples, probed = probe_weights(table.named_parameters())
    event = Described(next(_numbers), record, identity.hexdigest(), constants, samples, in_use=[])
    tensors = [table.tensors[row] for row in constants] + probed
    watch = ModelWatch(modules, watched, skeleton.functions)
    return ModelDescription(event, skeleton.code, tensors, watch, skeleton.functions)


def _is_plain(value: Any) -> bool:
    return type(value) in SCALARS and (type(value) is not float or math.isfinite(value))


def _globals(skeleton: Skeleton) -> Values:
    """Return the global variables with data that the pickled functions name."""
    found: dict[tuple[int, str], tuple[ValuePlace, Any]] = {}  # functions share their globals
    for number, function in enumerate(skeleton.functions):
        for name in sorted(names_in(function.__code__) & function.__globals__.keys()):
            value = function.__globals__[name]
            if type(value) in SCALARS or issubclass(type(value), (Tensor, list, dict)):
                found[id(function.__globals__), name] = (("global", number, name), value)
    return list(found.values())


def _unsharded_parameters(modules: dict[str, Module]) -> Callable[[Module], dict[str, Any]]:
    """Return a function that gives a module's parameters as they were before sharding."""
    flattened = {
        owner: {name: _placeholder(*layout) for name, layout in group.items()}
        for owner, group in flattened_parameters(modules).items()
    }

    def parameters_of(module: Module) -> dict[str, Any]:
        # items() and not lookups: ZeRO-3's dict gathers a parameter when it is looked up.
        own = {name: tensor for name, tensor in module._parameters.items() if name != "_flat_param"}
        return own | flattened.get(id(module), {})

    return parameters_of


def _placeholder(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)


class _TensorTable:
    """A row for each distinct tensor.

    Values are kept for the small ones that training does not change.
    """

    def __init__(self, pickled: list[Tensor]) -> None:
        self.rows: list[TensorRow] = []
        self.tensors: list[Tensor] = []
        self._row_of: dict[int, TensorRow] = {}
        for tensor in pickled:
            self._row(tensor)

    def _row(self, tensor: Tensor) -> TensorRow:
        if id(tensor) not in self._row_of:
            role: TensorRole = "parameter" if isinstance(tensor, torch.nn.Parameter) else "constant"
            row = TensorRow([], role, dtype_name(tensor.dtype), list(logical_shape(tensor)))
            row.on_host = tensor.is_cpu
            self._row_of[id(tensor)] = row
            self.rows.append(row)
            self.tensors.append(tensor)
        return self._row_of[id(tensor)]

    def add(self, tensor: Tensor | None, name: str, role: TensorRole) -> None:
        if tensor is not None:
            row = self._row(tensor)
            row.names.append(name)
            row.role = role
            row.trained = tensor.requires_grad

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        return [
            (row.names[0], tensor)
            for row, tensor in zip(self.rows, self.tensors)
            if row.role == "parameter" and row.names
        ]

    def constants(self) -> list[int]:
        """The numbers of the rows whose values are kept."""
        room = _MAX_CONSTANTS_BYTES
        kept = []
        for number, row in sorted(enumerate(self.rows), key=lambda entry: entry[1].shape[:1]):
            tensor = self.tensors[number]
            if _is_constant(row, tensor) and byte_size(tensor) <= room:
                room -= byte_size(tensor)
                kept.append(number)
        return kept


def _is_constant(row: TensorRow, tensor: Tensor) -> bool:
    if row.role == "parameter" or row.dtype not in DTYPES or 0 in row.shape:
        return False
    if not torchapi.has_plain_data(tensor) or tensor.requires_grad:
        return False
    if tensor.is_floating_point():
        return bool(row.role == "constant" and byte_size(tensor) <= _MAX_FLOAT_CONSTANT_BYTES)
    return byte_size(tensor) <= _MAX_CONSTANT_BYTES


def _config_of(model: Module) -> object:
    """Return the model's config or, for an adapter, that of the model which it wraps."""
    while type(model).__module__.startswith(ADAPTER_PACKAGE) and model._modules:
        model = next(iter(model._modules.values()))  # type: ignore[assignment]
    return peek(model, "config")


def _holds_plain_values(value: Any, depth: int = 0) -> bool:
    """Whether a config, or a part of one, can become JSON without running the user's code."""
    kind = type(value)
    if has_base(value, *_CONFIG_CLASSES):
        value = state_of(value)
        kind = dict
    if kind in (dict, list, tuple) and depth < 8:
        items = dict.values(value) if kind is dict else value
        return all(_holds_plain_values(item, depth + 1) for item in items)
    package = kind.__module__.partition(".")[0]
    return package in ("builtins", *LIBRARIES) or issubclass(kind, enum.Enum)


def _config(model: Module, secrets: set[str]) -> Json | None:
    config: Any = _config_of(model)
    if not (has_base(config, *_CONFIG_CLASSES) and _holds_plain_values(config)):
        return None
    try:
        values = json.loads(config.to_json_string(use_diff=False), parse_constant=str)
    except (TypeError, ValueError):
        return None
    return {
        "class": type(config).__name__,
        "values": _without_secrets(values, secrets),
        "attention": getattr(config, "_attn_implementation", None),
        "experts": getattr(config, "_experts_implementation", None),
    }


def _without_secrets(value: Any, secrets: set[str], name: str = "") -> Any:
    if isinstance(value, dict):
        return {
            redact(key, secrets): _without_secrets(item, secrets, key)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_without_secrets(item, secrets, name) for item in value]
    if isinstance(value, str) and name != "model_type":  # transformers finds a class by that
        return REDACTED if is_secret_setting(name, value) else redact(value, secrets)
    return value


def _is_stock(modules: dict[str, Module]) -> bool:
    """Whether the model is all transformers' own code, so that its config is enough to build it."""
    if not own_class(modules[""]).__module__.startswith("transformers."):
        return False
    classes = set(map(own_class, modules.values()))
    if patched_methods(classes):
        return False
    if not all(cls.__module__.startswith(("transformers.", "torch.")) for cls in classes):
        return False
    for module in modules.values():
        if own_forward(module)[0] is not None:
            return False
        held = [
            *own_hooks(module._forward_hooks).values(),
            *own_hooks(module._forward_pre_hooks).values(),
            *vars(module).values(),
        ]
        if any(map(is_user_function, filter(callable, held))):
            return False
    return True
