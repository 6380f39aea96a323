"""The rank is the recorded one, and what other ranks would send is unknown."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch

from ..engine.shapes import Unreplayable, tensors_in
from ..engine.tape import Tape
from ..engine.unknown import unknown


def pretend_cluster(
    tape: Tape, rank: int, world_size: int
) -> contextlib.AbstractContextManager[object]:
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
    answers |= dict.fromkeys(
        ("all_reduce", "all_gather", "all_gather_into_tensor", "broadcast"), receive
    )
    return patch.multiple(torch.distributed, **answers)
