"""Rebuild a model without its weights: from its signed pickle, or from a transformers class and config."""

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
from ...frameworks.peek import defines
from ...store import trust
from ...store.format import SCALARS
from ...store.records import ModelRecord, Outline, StoredConfig, TensorRow
from ..device.gradients import set_needs_grad
from ..device.wrappers import cast_like_fsdp
from ..engine.unknown import unknown, unknown_parameter
from .inputs import tensors_of, transformers_class
from .loading import SkeletonLoader


class CannotRebuild(Exception):
    """The message says why, and ``remedy`` what to do."""

    def __init__(self, why: str, remedy: str) -> None:
        super().__init__(why)
        self.remedy = remedy


@dataclass
class Shadow:
    root: Module
    constants: list[Tensor]
    classes: dict[str, type] = field(default_factory=dict)
    functions: list[types.FunctionType] = field(default_factory=list)
    patched: list[tuple[type, str, Any]] = field(default_factory=list)
    imports: dict[str, types.ModuleType] = field(default_factory=dict)
    steps: list[Callable[..., Any]] = field(
        default_factory=list
    )  # compiled functions that run the model
    others: list[Module] = field(default_factory=list)  # further models that those run
    outlines: dict[str, Outline] = field(default_factory=dict)
    on_host: set[int] = field(default_factory=set)  # ids of the constants that were not on the GPU
    prepared: object = None  # its `PreparedModel`, which lives and dies with it

    def __post_init__(self) -> None:
        self.modules = dict(self.root.named_modules())
        self.names = {
            id(m): name for root in (*self.others, self.root) for name, m in root.named_modules()
        }
        configs = (vars(module).get("config") for module in self.modules.values())
        self.configs = list(
            {id(config): config for config in configs if defines(config, "to_dict")}.values()
        )
        for module in self.modules.values():
            _use_cpu_kernels(module)
            _enable_output_capturing(module)

    def find_class(self, name: str) -> type | None:
        return self.classes.get(name) or transformers_class(name)


def rebuild(model: ModelRecord, trusted: bool) -> Shadow:
    blobs = model.blobs()
    values = tensors_of(blobs)
    tensors = [_tensor(row, values) for row in model.tensors]
    constants = [tensor for row, tensor in zip(model.tensors, tensors) if row.key is not None]
    shadow = _shadow_of(
        model, bytes(blobs["code"].data) if "code" in blobs else None, trusted, tensors, constants
    )
    shadow.outlines = {outline.module: outline for outline in model.outlines}
    shadow.on_host = {id(tensor) for row, tensor in zip(model.tensors, tensors) if row.on_host}
    cast_like_fsdp(shadow.modules, model.input_casts)
    return shadow


def _shadow_of(
    model: ModelRecord,
    code: bytes | None,
    trusted: bool,
    tensors: list[Tensor],
    constants: list[Tensor],
) -> Shadow:
    try:
        return _from_pickle(model, code, trusted, tensors, constants)
    except CannotRebuild as refusal:
        if not (model.stock and model.stored_config):
            raise
        try:
            return Shadow(_from_config(model, model.stored_config, tensors), constants)
        except ImportError as error:
            raise _not_installed(error) from None
        except Exception as error:
            why = (
                f"{refusal}, and its class and config do not give the same model ({_brief(error)})"
            )
            remedy = (
                refusal.remedy if code else "diagnose it with the job's version of transformers"
            )
            raise CannotRebuild(why, remedy) from None


def _not_installed(error: ImportError) -> CannotRebuild:
    """Return the refusal for a model whose code needs a library that is missing here."""
    library = (error.name or "").partition(".")[0]
    if isinstance(error, ModuleNotFoundError) and library and not sys.modules.get(library):
        remedy = f"install {library} here, or diagnose it in the job's environment"
        return CannotRebuild(f"it needs {library}, which is not installed", remedy)
    why = f"its code does not load here ({_brief(error)})"
    return CannotRebuild(why, "diagnose it with the job's libraries")


def _brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def _tensor(row: TensorRow, values: dict[str, Tensor]) -> Tensor:
    if row.key is not None:
        return values[row.key].clone()
    tensor = (unknown_parameter if row.role == "parameter" else unknown)(row.shape, row.dtype)
    tensor.weight_names, tensor.contents.on_host = tuple(row.names), row.on_host
    return set_needs_grad(tensor, row.role == "parameter" and row.trained)


def _from_pickle(
    model: ModelRecord,
    code: bytes | None,
    trusted: bool,
    tensors: list[Tensor],
    constants: list[Tensor],
) -> Shadow:
    if code is None:
        why = (
            f"its code could not be saved ({model.code_problem})"
            if model.code_problem
            else "its code is not stored"
        )
        raise CannotRebuild(why, "capture the job with --guard, which needs no replay")
    if not (trusted or trust.is_signed(code, model.signature)):
        raise CannotRebuild(
            "its code is not signed with your key, and loading it would run it",
            "pass --trust if you trust whoever made this capture",
        )
    if model.python != "{}.{}".format(*sys.version_info):
        raise CannotRebuild(
            f"its code is for Python {model.python}", f"diagnose it with Python {model.python}"
        )

    try:
        loader = SkeletonLoader(code, tensors)
        bundle, functions = loader.load(), loader.load()
        loader.is_loading = False
        classes = {f"{cls.__module__}:{cls.__qualname__}": cls for cls in bundle["classes"]}
        shadow = Shadow(
            bundle["model"],
            constants,
            classes,
            functions,
            bundle["patched"],
            bundle["imports"],
            bundle.get("steps", []),
            bundle.get("others", []),
        )
    except ImportError as error:
        raise _not_installed(error) from None
    except Exception as error:
        raise CannotRebuild(
            f"its code does not load here ({_brief(error)})", "diagnose it with the job's libraries"
        ) from None
    # New hooks must not take the ids of the pickled ones.
    hooks = [
        key
        for module in shadow.modules.values()
        for key in (*module._forward_hooks, *module._forward_pre_hooks)
    ]
    handle = torch.utils.hooks.RemovableHandle
    handle.next_id = max([handle.next_id, *hooks]) + 1
    return shadow


class _NoWeights(TorchFunctionMode):
    """Skips the initialisation of parameters, which are on the meta device by then."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        target = args[0] if args else (kwargs or {}).get("tensor")
        name = getattr(function, "__name__", "")
        if (
            isinstance(target, Tensor)
            and name.endswith("_")
            and not name.endswith("__")
            and target.is_meta
        ):
            return target
        return function(*args, **(kwargs or {}))


def parameters_on_meta() -> contextlib.AbstractContextManager[object]:
    """In this block a new parameter goes to the meta device. Buffers, such as position ids, keep their values."""

    def to_meta(_module: Module, _name: str, parameter: Any) -> Any:
        if type(parameter) is torch.nn.Parameter and not parameter.is_meta:
            return torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        return None

    return torch.nn.modules.module.register_module_parameter_registration_hook(to_meta)


def _from_config(model: ModelRecord, stored: StoredConfig, tensors: list[Tensor]) -> Module:
    import transformers

    # Only names that transformers exports are looked up, so the capture cannot choose code to import.
    cls: Any = getattr(transformers, model.classes[""].partition(":")[2])
    config_class: Any = getattr(transformers, stored.class_name)
    if not (
        issubclass(cls, transformers.PreTrainedModel)
        and issubclass(config_class, transformers.PretrainedConfig)
    ):
        raise TypeError("not a transformers model")
    config = config_class.from_dict(_offline(stored.values))
    config._attn_implementation = _cpu_attention(stored.attention, cls)
    if stored.experts in _CPU_EXPERTS:
        config._experts_implementation = stored.experts
    with contextlib.ExitStack() as stack:
        stack.enter_context(parameters_on_meta())
        stack.enter_context(
            patch.object(transformers.PreTrainedModel, "init_weights", lambda self: None)
        )
        stack.enter_context(_NoWeights())
        root: Module = cls(config)
    _fill(root, model, tensors)
    if _is_flash(
        stored.attention
    ):  # only now, since the constructor would look for the real kernel
        config._attn_implementation = flash_attention.IMPLEMENTATION
    return root


def _fill(root: Module, model: ModelRecord, tensors: list[Tensor]) -> None:
    """Put the recorded tensors in, and refuse a model that differs from the fingerprint."""
    modules = dict(root.named_modules())
    classes = {
        name: name_of_class.rpartition(":")[2] for name, name_of_class in model.classes.items()
    }
    for name in classes.keys() | modules.keys():
        if type(modules.get(name)).__qualname__ != classes.get(name) and not _renamed_attention(
            classes.get(name)
        ):
            raise ValueError(f"{name or 'the model'} is not a {classes.get(name)}")
    recorded = {name: tensor for row, tensor in zip(model.tensors, tensors) for name in row.names}
    for prefix, module in modules.items():
        for holder in (module._parameters, module._buffers):
            for key, tensor in holder.items():
                name = f"{prefix}.{key}" if prefix else key
                ours = recorded.pop(name, None)
                if holder is module._parameters and getattr(ours, "shape", None) != getattr(
                    tensor, "shape", None
                ):
                    raise ValueError(f"{name} has another shape")
                holder[key] = tensor if ours is None else ours
    if missing := [
        name for name, tensor in recorded.items() if isinstance(tensor, torch.nn.Parameter)
    ]:
        raise ValueError(f"{missing[0]} is missing")
    for _, owner, key, value in model.attributes:
        if type(vars(modules[str(owner)]).get(key, "")) in SCALARS and type(value) in SCALARS:
            vars(modules[str(owner)])[key] = value


def _renamed_attention(class_name: str | None) -> bool:
    return "Flash" in (class_name or "")  # older transformers had a class for each attention kernel


_CPU_EXPERTS = ("eager", "batched_mm", "grouped_mm")
_FETCHES_CODE = (
    "auto_map",
    "quantization_config",
    "attn_implementation",
    "experts_implementation",
    "trust_remote_code",
)


def _offline(values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    return {
        k: _offline(v)
        for k, v in values.items()
        if k not in _FETCHES_CODE and not k.startswith("_") and k != "use_pretrained_backbone"
    }


def _is_flash(attention: object) -> bool:
    return (
        isinstance(attention, str)
        and "flash" in attention
        and flash_attention.can_replace_kernels()
    )


def _cpu_attention(name: str | None, cls: Any) -> str:
    return (
        "eager" if name in (None, "eager") or not getattr(cls, "_supports_sdpa", True) else "sdpa"
    )


def _enable_output_capturing(module: Module) -> None:
    """transformers collects hidden states through a registry that ``__init__`` fills, and hooks that were left out."""
    registry = getattr(sys.modules.get("transformers.modeling_utils"), "_CAN_RECORD_REGISTRY", None)
    if registry is not None and hasattr(type(module), "_can_record_outputs"):
        key: Any = str(type(module)) if type(registry) is dict else module
        registry[key] = module._can_record_outputs
        vars(module).pop("_output_capturing_hooks_installed", None)


def _use_cpu_kernels(module: Module) -> None:
    """Choose kernels that a replay can run or stand in for. transformers would try to download the others."""
    config = vars(module).get("config")
    state = vars(config) if defines(config, "to_dict") else {}
    attention = state.get("_attn_implementation_internal")
    if _is_flash(attention):
        state["_attn_implementation_internal"] = flash_attention.IMPLEMENTATION
    elif attention not in (None, "eager", "sdpa"):
        state["_attn_implementation_internal"] = _cpu_attention("sdpa", module)
    if state.get("_experts_implementation_internal") not in (None, *_CPU_EXPERTS):
        state["_experts_implementation_internal"] = "grouped_mm"
