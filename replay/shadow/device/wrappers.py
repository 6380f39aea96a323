"""Give the inner model the inputs that its wrappers gave it."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ...store.records import Split
from ..engine.placement import Placement
from ..engine.shapes import tensors_in
from ..engine.unknown import Unknown, unknown_parameter
from .gradients import needs_grad, set_needs_grad

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def shares_of(arguments: Arguments, split: Split | None, placement: Placement) -> list[Arguments]:
    """What each of DataParallel's replicas got."""
    if split is None:
        return [arguments]
    tensors = [tensor for tensor in tensors_in(arguments) if tensor.dim() > split.dim]
    placement.put(tensors, on_device=True)
    if split.replicas == 1:
        return [arguments]
    chunks = {id(tensor): tensor.chunk(split.replicas, split.dim) for tensor in tensors}
    count = min(map(len, chunks.values()), default=1)
    return [
        _rebuilt(arguments, lambda t, n=n: chunks[id(t)][n] if id(t) in chunks else t)
        for n in range(count)
    ]


def _rebuilt(value: Any, change: Any) -> Any:
    """``value`` with each tensor changed, through the containers that torch's wrappers look into."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        return type(value)((key, _rebuilt(item, change)) for key, item in value.items())
    if isinstance(value, (list, tuple)):
        items = [_rebuilt(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def cast_like_fsdp(modules: dict[str, Module], casts: dict[str, str]) -> None:
    """Its mixed precision casts a module's parameters, and the floats among its inputs."""
    for name, dtype_name in casts.items():
        dtype = getattr(torch, dtype_name)
        modules[name].register_forward_pre_hook(
            functools.partial(_cast, dtype), with_kwargs=True, prepend=True
        )
        for module in modules[name].modules():
            for key, parameter in module._parameters.items():
                if isinstance(parameter, Unknown) and parameter.is_floating_point():
                    module._parameters[key] = cast = unknown_parameter(parameter.shape, dtype)
                    cast.weight_names = parameter.weight_names
                    set_needs_grad(cast, needs_grad(parameter))


def _cast(
    dtype: torch.dtype, _module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments:
    return _rebuilt(
        (args, kwargs), lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor
    )
