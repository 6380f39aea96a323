"""Note what foreign modules take and give during a model's first call, so that a replay can step over them."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn import Module

from ...frameworks.libraries import REPLAYABLE_MODULES
from ...frameworks.peek import state_of
from ...store.records import Outline
from ..encode import Encoder

_MAX_OUTLINES = 4096


def may_hold_a_kernel(module: Module) -> bool:
    return not type(module).__module__.startswith(REPLAYABLE_MODULES) or "forward" in state_of(
        module
    )


class Outlines:
    def __init__(self, names: dict[int, str]) -> None:
        self._names = names
        self.found: dict[str, Outline] = {}

    def note(
        self,
        module: Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        output: Any,
        ops_inside: int,
    ) -> None:
        name = self._names.get(id(module))
        if not name or name in self.found or len(self.found) >= _MAX_OUTLINES:
            return
        tensors = [
            value
            for value in (*args, *kwargs.values())
            if isinstance(value, Tensor) and not value.is_nested
        ]
        shapes = [list(tensor.shape) for tensor in tensors]
        self.found[name] = Outline(name, shapes, Encoder(0).encode_state(output), ops_inside > 0)
