"""What parallel training does around a model: DataParallel's split, FSDP's casts, collectives."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import Module

from ...store.records import Split
from ..engine.placement import Placement
from ..engine.tape import Tape
from ..engine.unknown import Unknown, unknown, unknown_parameter
from ..errors import Unreplayable
from ..trees import paths_of, tensors_in, with_leaves
from .gradients import needs_grad, set_needs_grad


def pretend_cluster(
    tape: Tape, rank: int, world_size: int
) -> contextlib.AbstractContextManager[object]:
    """Patch `torch.distributed`: the rank is the recorded one, and what others send is unknown."""
    if world_size == 1 or not torch.distributed.is_available():
        return contextlib.nullcontext()

    def answer(value: int) -> Callable[..., int]:
        def ask(group: Any = None) -> int:
            if group is not None and group is not torch.distributed.group.WORLD:
                raise Unreplayable("it uses a process group of its own")
            tape.reusable = False
            return value

        return ask

    def receive(destination: Any, *args: Any, **kwargs: Any) -> None:
        for tensor in tensors_in(destination):
            tensor.copy_(unknown(tensor.shape, tensor.dtype))

    answers: dict[str, Any] = {"get_rank": answer(rank), "get_world_size": answer(world_size)}
    answers |= {"is_initialized": lambda: True, "barrier": lambda *args, **kwargs: None}
    collectives = ("all_reduce", "all_gather", "all_gather_into_tensor", "broadcast")
    answers |= dict.fromkeys(collectives, receive)
    return patch.multiple(torch.distributed, **answers)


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

    def share(number: int) -> Arguments:
        return _swapped(arguments, {key: parts[number] for key, parts in chunks.items()})

    return list(map(share, range(count)))


def _swapped(arguments: Any, new: dict[int, Tensor]) -> Arguments:
    """Return the arguments with new tensors in place of those with these ids."""
    paths = paths_of(arguments).items()
    return with_leaves(arguments, {path: new[id(old)] for path, old in paths if id(old) in new})


def cast_like_fsdp(modules: dict[str, Module], casts: dict[str, str]) -> None:
    """Cast these modules' parameters and float inputs, as FSDP's mixed precision does."""
    for name, dtype_name in casts.items():
        dtype = getattr(torch, dtype_name)
        hook = functools.partial(_cast, dtype)
        modules[name].register_forward_pre_hook(hook, with_kwargs=True, prepend=True)
        for module in modules[name].modules():
            for key, parameter in module._parameters.items():
                if isinstance(parameter, Unknown) and parameter.is_floating_point():
                    module._parameters[key] = cast = unknown_parameter(parameter.shape, dtype)
                    cast.weight_names = parameter.weight_names
                    set_needs_grad(cast, needs_grad(parameter))


def _cast(dtype: torch.dtype, _module: Module, *arguments: Any) -> Arguments:
    floats = filter(torch.is_floating_point, tensors_in(arguments))
    return _swapped(arguments, {id(tensor): tensor.to(dtype) for tensor in floats})
