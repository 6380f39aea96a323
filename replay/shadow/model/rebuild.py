"""Rebuild a model without its weights.

The first way is its pickle, which runs code, and so must be signed or trusted. The second, for a
stock transformers model, is its class and its config.
"""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from ...frameworks import flash_attention
from ...frameworks.libraries import package_of
from ...frameworks.peek import defines
from ...store import trust
from ...store.format import SCALARS
from ...store.records import ModelRecord, Outline, StoredConfig, TensorRow
from ...text import error_line
from ...torchapi import is_in_place
from ..device.gradients import set_needs_grad
from ..device.wrappers import cast_like_fsdp
from ..engine.unknown import unknown, unknown_parameter
from .inputs import tensors_of, transformers_class
from .loading import SkeletonLoader

_CPU_EXPERTS = ("eager", "batched_mm", "grouped_mm")
# With these keys of a config, transformers may download code or weights.
_DOWNLOADING_KEYS = (
    "auto_map",
    "quantization_config",
    "attn_implementation",
    "experts_implementation",
    "trust_remote_code",
    "use_pretrained_backbone",
)


class CannotRebuild(Exception):
    """A model cannot be rebuilt here. The message says why, and ``remedy`` what to do."""

    def __init__(self, why: str, remedy: str) -> None:
        super().__init__(why)
        self.remedy = remedy


@dataclass
class RebuiltModel:
    """A model whose weights are `Unknown`s, with the code and classes that came with it."""

    root: Module
    classes: dict[str, type] = field(default_factory=dict)
    functions: list[types.FunctionType] = field(default_factory=list)
    patched: list[tuple[type, str, Any]] = field(default_factory=list)
    imports: dict[str, types.ModuleType] = field(default_factory=dict)
    steps: list[Callable[..., Any]] = field(default_factory=list)  # compiled functions that run it
    others: list[Module] = field(default_factory=list)  # further models that those run
    outlines: dict[str, Outline] = field(default_factory=dict)
    constants: list[Tensor] = field(default_factory=list)  # its tensors whose values were recorded
    on_host: set[int] = field(default_factory=set)  # ids of the constants that were not on the GPU
    prepared: object = None  # its `PreparedModel`, which lives and dies with it

    def __post_init__(self) -> None:
        self.modules = dict(self.root.named_modules())
        self.names = {
            id(m): name for root in (*self.others, self.root) for name, m in root.named_modules()
        }
        configs = (vars(module).get("config") for module in self.modules.values())
        distinct = {id(config): config for config in configs if defines(config, "to_dict")}
        self.configs = list(distinct.values())
        for module in self.modules.values():
            _use_cpu_kernels(module)
            _enable_output_capturing(module)

    def find_class(self, name: str) -> type | None:
        return self.classes.get(name) or transformers_class(name)


def rebuild(record: ModelRecord, trusted: bool) -> RebuiltModel:
    """Return the recorded model. Raises CannotRebuild."""
    blobs = record.blobs()
    values = tensors_of(blobs)
    tensors = [_tensor(row, values) for row in record.tensors]
    code = bytes(blobs["code"].data) if "code" in blobs else None
    model = _from_pickle_or_config(record, code, trusted, tensors)
    rows = list(zip(record.tensors, tensors))
    model.constants = [tensor for row, tensor in rows if row.key is not None]
    model.on_host = {id(tensor) for row, tensor in rows if row.on_host}
    model.outlines = {outline.module: outline for outline in record.outlines}
    cast_like_fsdp(model.modules, record.input_casts)
    return model


def _from_pickle_or_config(
    record: ModelRecord, code: bytes | None, trusted: bool, tensors: list[Tensor]
) -> RebuiltModel:
    try:
        return _from_pickle(_loadable(record, code, trusted), tensors)
    except CannotRebuild as refusal:
        if not (record.stock and record.stored_config):
            raise
        try:
            return RebuiltModel(_from_config(record, record.stored_config, tensors))
        except ImportError as error:
            raise _does_not_load(error) from None
        except Exception as error:
            why = f"its class and config do not give the same model ({_brief(error)})"
            remedy = refusal.remedy
            if not code:
                remedy = "diagnose it with the job's version of transformers"
            raise CannotRebuild(f"{refusal}, and {why}", remedy) from None


def _loadable(record: ModelRecord, code: bytes | None, trusted: bool) -> bytes:
    """Return the pickle if it may and can be loaded here. Raises CannotRebuild."""
    if code is None:
        why = "its code is not stored"
        if record.code_problem:
            why = f"its code could not be saved ({record.code_problem})"
        raise CannotRebuild(why, "capture the job with --guard, which needs no replay")
    if not (trusted or trust.is_signed(code, record.signature)):
        raise CannotRebuild(
            "its code is not signed with your key, and loading it would run it",
            "pass --trust if you trust whoever made this capture",
        )
    if record.python != "{}.{}".format(*sys.version_info):
        python = f"Python {record.python}"
        raise CannotRebuild(f"its code is for {python}", f"diagnose it with {python}")
    return code


def _from_pickle(code: bytes, tensors: list[Tensor]) -> RebuiltModel:
    try:
        loader = SkeletonLoader(code, tensors)
        bundle = loader.load()
        functions = loader.load()
        loader.is_loading = False
        model = RebuiltModel(
            root=bundle["model"],
            classes={f"{cls.__module__}:{cls.__qualname__}": cls for cls in bundle["classes"]},
            functions=functions,
            patched=bundle["patched"],
            imports=bundle["imports"],
            steps=bundle.get("steps", []),  # an older capture lacks these two
            others=bundle.get("others", []),
        )
    except Exception as error:
        raise _does_not_load(error) from None
    # New hooks must not take the ids of the pickled ones.
    handle = torch.utils.hooks.RemovableHandle
    for module in model.modules.values():
        handle.next_id = max([handle.next_id, *module._forward_hooks, *module._forward_pre_hooks])
    handle.next_id += 1
    return model


def _does_not_load(error: Exception) -> CannotRebuild:
    """Return the refusal for a model whose code fails here, perhaps for want of a library."""
    library = package_of(error.name or "") if isinstance(error, ModuleNotFoundError) else None
    if library and not sys.modules.get(library):
        remedy = f"install {library} here, or diagnose it in the job's environment"
        return CannotRebuild(f"it needs {library}, which is not installed", remedy)
    why = f"its code does not load here ({_brief(error)})"
    return CannotRebuild(why, "diagnose it with the job's libraries")


def _brief(error: BaseException) -> str:
    return error_line(error)[:200]


def _tensor(row: TensorRow, values: dict[str, Tensor]) -> Tensor:
    if row.key is not None:
        return values[row.key].clone()
    tensor = (unknown_parameter if row.role == "parameter" else unknown)(row.shape, row.dtype)
    tensor.weight_names = tuple(row.names)
    tensor.contents.on_host = row.on_host
    return set_needs_grad(tensor, row.role == "parameter" and row.trained)


class _NoWeights(TorchFunctionMode):
    """A mode that skips the initialisation of parameters, which are on the meta device by then."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        target = args[0] if args else (kwargs or {}).get("tensor")
        name = getattr(function, "__name__", "")
        if is_in_place(name) and isinstance(target, Tensor) and target.is_meta:
            return target
        return function(*args, **(kwargs or {}))


def parameters_on_meta() -> contextlib.AbstractContextManager[object]:
    """In this block a new parameter goes to the meta device.

    Buffers, such as position ids, keep their values.
    """

    def to_meta(_module: Module, _name: str, parameter: Any) -> Any:
        if type(parameter) is torch.nn.Parameter and not parameter.is_meta:
            return torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        return None

    return torch.nn.modules.module.register_module_parameter_registration_hook(to_meta)


def _from_config(record: ModelRecord, stored: StoredConfig, tensors: list[Tensor]) -> Module:
    import transformers

    # Only names that transformers exports are looked up, so the capture cannot choose code to
    # import.
    cls: Any = getattr(transformers, record.classes[""].partition(":")[2])
    config_class: Any = getattr(transformers, stored.class_name)
    is_model = issubclass(cls, transformers.PreTrainedModel)
    if not (is_model and issubclass(config_class, transformers.PretrainedConfig)):
        raise TypeError("not a transformers model")
    config = config_class.from_dict(_offline(stored.values))
    config._attn_implementation = _cpu_attention(stored.attention, cls)
    if stored.experts in _CPU_EXPERTS:
        config._experts_implementation = stored.experts
    no_init = patch.object(transformers.PreTrainedModel, "init_weights", lambda self: None)
    with parameters_on_meta(), no_init, _NoWeights():
        root: Module = cls(config)
    _fill(root, record, tensors)
    if _is_flash(stored.attention):  # only now, or the constructor would look for the real kernel
        config._attn_implementation = flash_attention.IMPLEMENTATION
    return root


def _fill(root: Module, record: ModelRecord, tensors: list[Tensor]) -> None:
    """Put the recorded tensors in, and refuse a model that differs from the fingerprint."""
    modules = dict(root.named_modules())
    classes = {name: path.rpartition(":")[2] for name, path in record.classes.items()}
    for name in classes.keys() | modules.keys():
        expected = classes.get(name)
        was_renamed = "Flash" in (expected or "")  # older transformers had a class for each kernel
        if type(modules.get(name)).__qualname__ != expected and not was_renamed:
            raise ValueError(f"{name or 'the model'} is not a {expected}")
    recorded = {name: tensor for row, tensor in zip(record.tensors, tensors) for name in row.names}
    for prefix, module in modules.items():
        for holder in (module._parameters, module._buffers):
            for key, tensor in holder.items():
                name = f"{prefix}.{key}" if prefix else key
                ours = recorded.pop(name, None)
                same_shape = getattr(ours, "shape", None) == getattr(tensor, "shape", None)
                if holder is module._parameters and not same_shape:
                    raise ValueError(f"{name} has another shape")
                holder[key] = tensor if ours is None else ours
    for name, tensor in recorded.items():
        if isinstance(tensor, torch.nn.Parameter):
            raise ValueError(f"{name} is missing")
    for _, owner, key, value in record.attributes:
        state = vars(modules[str(owner)])
        if type(state.get(key, "")) in SCALARS and type(value) in SCALARS:
            state[key] = value


def _offline(values: Any) -> Any:
    """Return a config's values without its private keys, and those that lead to a download."""
    if not isinstance(values, dict):
        return values
    return {
        key: _offline(value)
        for key, value in values.items()
        if key not in _DOWNLOADING_KEYS and not key.startswith("_")
    }


def _is_flash(attention: object) -> bool:
    names_flash = isinstance(attention, str) and "flash" in attention
    return names_flash and flash_attention.can_replace_kernels()


def _cpu_attention(name: str | None, cls: object) -> str:
    if name in (None, "eager") or not getattr(cls, "_supports_sdpa", True):
        return "eager"
    return "sdpa"


def _enable_output_capturing(module: Module) -> None:
    """Let transformers collect a module's hidden states.

    It does so through a registry that ``__init__`` fills, and hooks that the capture left out.
    """
    registry = getattr(sys.modules.get("transformers.modeling_utils"), "_CAN_RECORD_REGISTRY", None)
    if registry is not None and hasattr(type(module), "_can_record_outputs"):
        key: Any = str(type(module)) if type(registry) is dict else module
        registry[key] = module._can_record_outputs
        vars(module).pop("_output_capturing_hooks_installed", None)


def _use_cpu_kernels(module: Module) -> None:
    """Choose kernels that a replay can run or stand in for. Others would be downloaded."""
    config = vars(module).get("config")
    state = vars(config) if defines(config, "to_dict") else {}
    attention = state.get("_attn_implementation_internal")
    if _is_flash(attention):
        state["_attn_implementation_internal"] = flash_attention.IMPLEMENTATION
    elif attention not in (None, "eager", "sdpa"):
        state["_attn_implementation_internal"] = _cpu_attention("sdpa", module)
    if state.get("_experts_implementation_internal") not in (None, *_CPU_EXPERTS):
        state["_experts_implementation_internal"] = "grouped_mm"
