"""See through what frameworks wrap around a model, its classes and its parameters."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import types
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .. import torchapi
from ..store.records import Split
from .libraries import PLUMBING
from .peek import peek

# Wrapper class: the name of the child that it wraps.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "OptimizedModule": "_orig_mod",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "_FabricModule": "_original_module",
}
# These call their model in the ordinary way, so the inner call is the one to record.
_TRANSPARENT = ("DistributedDataParallel", "DeepSpeedEngine", "_FabricModule")
_ranks: dict[int, int] = {}  # of this process, by a group's id: a model may outlive its group

_ShapesAndDtypes = dict[str, tuple[tuple[int, ...], torch.dtype]]  # by a parameter's name


def wrapper_kind(module: Module) -> str | None:
    """Return the name of the known wrapper class that the module is an instance of, if any."""
    for base in type(module).__mro__:
        if base.__name__ in _WRAPPERS:
            return base.__name__
    return None


def _inside(module: Module) -> Module | None:
    kind = wrapper_kind(module)
    return module._modules.get(_WRAPPERS[kind]) if kind else None


def unwrap(module: Module) -> Module:
    """Return the module inside all of its wrappers."""
    while (inner := _inside(module)) is not None:
        module = inner
    return module


def is_transparent(module: Module, kind: str | None) -> bool:
    """Whether a call of the module only leads to the call to record. ``kind`` is its wrapper's."""
    # To get DDP's hooks, Lightning sends training_step, which is loop code, through `forward`.
    forward = module.__dict__.get("forward")
    if forward is not None and "ForwardRedirection" in str(peek(forward, "__qualname__", "")):
        return True
    return kind in _TRANSPARENT


def is_sharded(root: Module) -> bool:
    """Whether FSDP holds any of its parameters, and so hides their gradients between updates."""
    return any(_is_fsdp1(module) or _is_fsdp2(module) for module in Module.modules(root))


def _is_fsdp1(module: Module) -> bool:
    return wrapper_kind(module) == "FullyShardedDataParallel"


def _is_fsdp2(module: Module) -> bool:
    return own_class(module) is not type(module)


def split_of(module: Module) -> Split | None:
    """Return how a DataParallel among this module's wrappers shares out its inputs."""
    if wrapper_kind(module) == "DataParallel":
        devices = peek(module, "device_ids")
        return Split(len(devices), peek(module, "dim", 0)) if devices else None
    inner = _inside(module)
    return None if inner is None else split_of(inner)


def input_casts(root: Module) -> dict[str, torch.dtype]:
    """Return, by module, the dtype that FSDP's mixed precision gives its floating inputs."""
    names = {id(module): name for name, module in named_modules(root).items()}
    casts = {}
    for module in Module.modules(root):
        if _is_fsdp2(module):
            policy = torchapi.fsdp2_policy(module)
            casts_inputs = policy.cast_forward_inputs
        elif _is_fsdp1(module):
            policy = peek(module, "mixed_precision")
            casts_as_root = unwrap(module) is unwrap(root) and policy.cast_root_forward_inputs
            casts_inputs = policy.cast_forward_inputs or casts_as_root
        else:
            continue
        if casts_inputs and policy.param_dtype:
            casts[names[id(unwrap(module))]] = policy.param_dtype
    return casts


def named_modules(root: Module) -> dict[str, Module]:
    """Return ``named_modules()`` as it would read with no wrapper at any level."""
    found: dict[str, Module] = {}
    seen: set[int] = set()
    todo = [("", root)]
    while todo:
        name, module = todo.pop()
        module = unwrap(module)
        if id(module) not in seen:
            seen.add(id(module))
            found[name] = module
            for key, child in reversed(module._modules.items()):
                if child is not None:
                    todo.append((join(name, key), child))
    return found


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def own_class(module: Module) -> type:
    """Return the module's class, without the subclass that FSDP2 swaps in."""
    cls = type(module)
    return cls.__bases__[-1] if cls.__bases__[0].__name__ == "FSDPModule" else cls


def is_plumbing(value: Any) -> bool:
    """Whether a function or object belongs to a distribution or compilation framework."""
    value = peek(value, "__func__", value)
    if issubclass(type(value), functools.partial):
        value = value.func
    # functools.wraps copies __module__, but not the globals.
    home = str(peek(value, "__globals__", {}).get("__name__") or type(value).__module__)
    return home.startswith(PLUMBING)


def own_forward(module: Module) -> tuple[Any, torch.dtype | None]:
    """Return the instance's ``forward`` without plumbing, and the dtype of any autocast in that.

    The first is None where it is only the class's ``forward``.
    """
    forward = vars(module).get("forward")
    dtype = None
    bound = False
    while forward is not None and is_plumbing(forward):
        bound |= isinstance(forward, types.MethodType)
        wrapper = peek(forward, "__func__", forward)
        for cell in peek(wrapper, "__closure__") or ():
            autocast = cell_value(cell)
            if isinstance(autocast, torch.autocast) and getattr(autocast, "_enabled", True):
                dtype = autocast.fast_dtype
        forward = peek(wrapper, "model_forward") or peek(wrapper, "__wrapped__")
    function = peek(forward, "__func__", forward)
    if function is None or function is class_forward(module):
        return None, dtype
    is_unbound = forward is function
    if bound and is_unbound:
        return types.MethodType(function, module), dtype
    return forward, dtype


def class_forward(module: Module) -> Any:
    return inspect.getattr_static(own_class(module), "forward", None)


def cell_value(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def logical_shape(tensor: Tensor) -> tuple[int, ...]:
    """Return the whole parameter's shape, with no gather. A DTensor reports it by itself."""
    if isinstance(tensor, torchapi.LazyTensor):
        return (0,)
    return tuple(vars(tensor).get("ds_shape") or tensor.shape)


def flattened_parameters(modules: dict[str, Module]) -> dict[int, _ShapesAndDtypes]:
    """Return, by module id, the parameters that FSDP1 has folded into a flat one."""
    found: dict[int, _ShapesAndDtypes] = {}
    for module in modules.values():
        for holder in (module, *module._modules.values()):
            flat: Any = peek(peek(holder, "_handle"), "flat_param")
            for info, shape in zip(getattr(flat, "_param_infos", ()), getattr(flat, "_shapes", ())):
                found.setdefault(id(info.module), {})[info.param_name] = (tuple(shape), flat.dtype)
            for shared in getattr(flat, "_shared_param_infos", ()):
                original = found[id(shared.prim_module)][shared.prim_param_name]
                found.setdefault(id(shared.module), {})[shared.param_name] = original
    return found


def holds_numbers(parameter: Tensor, module: Module | None = None) -> bool:
    """Whether its floats are numbers, and not the packed nibbles of bitsandbytes' 4-bit weights.

    FSDP replaces such a parameter with a plain one, and the mark is then only on its ``module``.
    """
    if vars(parameter).get("quant_state") is not None or type(parameter).__name__ == "Params4bit":
        return False
    return module is None or parameter.requires_grad or vars(module).get("quant_state") is None


def _zero_partition(parameter: Tensor, partition: Tensor) -> tuple[Tensor, int | None]:
    """Return `local_values` under ZeRO-3. They are empty while the partition lies on NVMe."""
    if partition.dim() != 1:
        return partition.new_empty(0), None
    group = vars(parameter).get("ds_process_group")
    if torch.distributed.is_initialized():
        with contextlib.suppress(ValueError, RuntimeError):  # the job has destroyed that group
            _ranks[id(group)] = torch.distributed.get_rank(group)
    if id(group) not in _ranks:
        return partition[:0], None
    start = partition.numel() * _ranks[id(group)]
    remaining = max(0, math.prod(logical_shape(parameter)) - start)
    return partition[:remaining], start  # the rest is padding


def local_values(parameter: Tensor) -> tuple[Tensor, int | None]:
    """Return this rank's part of a parameter, and its start in the flattened whole, if known."""
    if type(parameter) is torch.nn.Parameter and not vars(parameter):
        return parameter, 0
    partition = vars(parameter).get("ds_tensor")
    if partition is not None:
        return _zero_partition(parameter, partition)
    local = torchapi.local_shard(parameter)
    if local.shape == parameter.shape:
        return local, None if getattr(parameter, "_fsdp_flattened", False) else 0
    mesh: Any = getattr(parameter, "device_mesh", None)
    if mesh.ndim == 1 and local.shape[1:] == parameter.shape[1:]:
        rows = -(-parameter.shape[0] // mesh.size())
        return local, mesh.get_local_rank() * rows * math.prod(parameter.shape[1:])
    return local, None
