"""Describe a model: its classes, logical shapes and config, and what rebuilding it needs."""

from __future__ import annotations

import enum
import hashlib
import itertools
import json
import sys
import types
from collections.abc import Iterable, Mapping, Sequence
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
from ...store.filing.events import Described
from ...store.filing.models import complete_model
from ...store.format import DTYPES, SCALARS
from ...store.records import ModelRecord, Setting, TensorRole, TensorRow
from ...store.secrets import REDACTED, is_secret_setting, redact
from ...store.writer import Blob
from ..encode import qualified_name
from ..hostcopy import byte_size, dtype_name
from .masking import Masker
from .reach import is_user_function, names_in
from .skeleton import Skeleton, dump_skeleton, own_hooks, patched_methods
from .watch import Place, Watch, is_weight_like, places
from .weights import probe_weights

_MAX_CONSTANT_BYTES = 4 << 20
_MAX_CONSTANTS_BYTES = 32 << 20
_MAX_FLOAT_CONSTANT_BYTES = 64 << 10
_numbers = itertools.count()


@dataclass
class Description:
    """Its record is whole once the clerk, or `complete`, has had the bytes of `tensors`."""

    event: Described
    code: bytes
    tensors: list[Tensor]
    watch: Watch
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
) -> Description:
    """``functions`` are compiled steps that run the model, and ``casts`` what its wrappers do to inputs."""
    parameters = _Parameters(modules)
    try:
        skeleton, problem = (
            dump_skeleton(modules, input_classes, parameters.of, root, functions),
            None,
        )
    except Exception as error:  # the fingerprint is still worth having
        skeleton = Skeleton(secrets=Masker().secrets(set()))
        problem = redact(f"{type(error).__name__}: {error}", skeleton.secrets)[:300]

    table = _TensorTable(skeleton.tensors)
    for prefix, module in modules.items():
        for name, tensor in parameters.of(module).items():
            table.add(tensor, join(prefix, name), "parameter")
        for name, tensor in module._buffers.items():
            role: TensorRole = (
                "buffer"
                if tensor is not None and is_weight_like(module, name, tensor)
                else "constant"
            )
            table.add(tensor, join(prefix, name), role)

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
    outline = [
        record.classes,
        record.config,
        record.attributes,
        record.input_casts,
        sorted(map(repr, input_classes)),
    ]
    outline.append(
        [function.__qualname__ for function in skeleton.functions]
    )  # calls refer to them by number
    identity = json.dumps(outline).encode() + (b"" if record.stock else skeleton.code)
    constants, probes = table.constants(), probe_weights(table.named_parameters())
    samples = [probe.blank for probe in probes]
    event = Described(
        next(_numbers), record, hashlib.sha256(identity).hexdigest(), constants, samples, in_use=[]
    )
    tensors = [*(table.tensors[row] for row in constants), *(probe.values for probe in probes)]
    return Description(
        event,
        skeleton.code,
        tensors,
        Watch(modules, watched, skeleton.functions),
        skeleton.functions,
    )


def _is_plain(value: Any) -> bool:
    return type(value) in SCALARS and (type(value) is not float or value - value == 0)


def _globals(skeleton: Skeleton) -> list[tuple[Place, Any]]:
    found: dict[tuple[int, str], tuple[Place, Any]] = {}
    for number, function in enumerate(skeleton.functions):
        for name in sorted(names_in(function.__code__) & function.__globals__.keys()):
            value = function.__globals__[name]
            if type(value) in SCALARS or issubclass(type(value), (Tensor, list, dict)):
                found[id(function.__globals__), name] = (("global", number, name), value)
    return list(found.values())


class _Parameters:
    """Each module's parameters as they were before sharding."""

    def __init__(self, modules: dict[str, Module]) -> None:
        self._flattened = {
            owner: {name: _placeholder(shape, dtype) for name, (shape, dtype) in group.items()}
            for owner, group in flattened_parameters(modules).items()
        }

    def of(self, module: Module) -> dict[str, Any]:
        # items() and not lookups: ZeRO-3's dict gathers a parameter when it is looked up.
        own = {name: tensor for name, tensor in module._parameters.items() if name != "_flat_param"}
        return own | self._flattened.get(id(module), {})


def _placeholder(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)


class _TensorTable:
    """A row for each distinct tensor. Values are kept for the small ones that training does not change."""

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
            (row.names[0], t)
            for row, t in zip(self.rows, self.tensors)
            if row.role == "parameter" and row.names
        ]

    def constants(self) -> list[int]:
        """The numbers of the rows whose values are kept."""
        room, kept = _MAX_CONSTANTS_BYTES, []
        for number in sorted(range(len(self.rows)), key=lambda number: self.rows[number].shape[:1]):
            row, tensor = self.rows[number], self.tensors[number]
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
    """An adapter shows the config of the model that it wraps."""
    while type(model).__module__.startswith(ADAPTER_PACKAGE) and model._modules:
        model = next(iter(model._modules.values()))  # type: ignore[assignment]
    return peek(model, "config")


def _is_plain_config(value: object) -> bool:
    """Whether it is a transformers config that can be turned into JSON without running the user's code."""
    return has_base(value, "PretrainedConfig", "PreTrainedConfig") and _holds_plain_values(value)


def _holds_plain_values(value: object, depth: int = 0) -> bool:
    kind = type(value)
    if has_base(value, "PretrainedConfig", "PreTrainedConfig"):
        value, kind = state_of(value), dict
    if kind in (dict, list, tuple) and depth < 8:
        items: Any = dict.values(value) if kind is dict else value  # type: ignore[arg-type]
        return all(_holds_plain_values(item, depth + 1) for item in items)
    return kind.__module__.partition(".")[0] in ("builtins", *LIBRARIES) or issubclass(
        kind, enum.Enum
    )


def _config(model: Module, secrets: set[str]) -> Json | None:
    config: Any = _config_of(model)
    if not _is_plain_config(config):
        return None
    try:
        values = json.loads(config.to_json_string(use_diff=False), parse_constant=str)
    except (TypeError, ValueError):
        return None
    values = _without_secrets(values, secrets)
    attention = getattr(config, "_attn_implementation", None)
    experts = getattr(config, "_experts_implementation", None)
    return {
        "class": type(config).__name__,
        "values": values,
        "attention": attention,
        "experts": experts,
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
    """Whether the model is all transformers' own code, so that its class and config say everything."""
    classes = set(map(own_class, modules.values()))
    if not own_class(modules[""]).__module__.startswith("transformers.") or patched_methods(
        classes
    ):
        return False
    if not all(cls.__module__.startswith(("transformers.", "torch.")) for cls in classes):
        return False
    for module in modules.values():
        hooks = [
            *own_hooks(module._forward_hooks).values(),
            *own_hooks(module._forward_pre_hooks).values(),
        ]
        custom = (
            value
            for value in (*hooks, *vars(module).values())
            if callable(value) and is_user_function(value)
        )
        if own_forward(module)[0] is not None or any(custom):
            return False
    return True
