"""Let a step that the guard has stopped run on with harmless operands, so that the rest of it can be seen."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import torchapi
from ...cuda.limit import Limit, measure
from ...cuda.rules import rules_by_op
from ...errors import GuardError
from ..structure import mapped


class Defuser(torchapi.TorchDispatchMode):
    """It lies below autograd, which saves the real operands. So the backward pass gets the same replacements."""

    supports_higher_order_operators = True

    def __init__(self, on_stop: Callable[[GuardError], None]) -> None:
        super().__init__()
        self._on_stop = on_stop
        self._replacements: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torchapi.without_function_modes():
            if not (self._replacements and torchapi.in_backward()):  # the guard does not look into a backward pass
                try:
                    return op(*args, **kwargs)
                except GuardError as error:
                    self._on_stop(error)
            rule = rules_by_op().get(op)
            for limit in rule.limits(args, kwargs) if rule else []:
                is_readable = torchapi.has_plain_data(limit.operand) and not limit.unchecked
                if is_readable and not limit.allowed.covers(*measure([limit])[0]):
                    self._replacements[_identity(limit.operand)] = limit.operand, _harmless(limit)
            args, kwargs = mapped((args, kwargs), Tensor, self._replaced)
            return op(*args, **kwargs)

    def _replaced(self, tensor: Tensor) -> Tensor:
        if not torchapi.has_plain_data(tensor):
            return tensor
        return self._replacements.get(_identity(tensor), (tensor, tensor))[1]


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    return torchapi.storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()


def _harmless(limit: Limit) -> Tensor:
    """Where this does not pass either, the guard stops the op again, and the job ends there."""
    operand = limit.operand.detach()
    if limit.kind == "probability":
        return torch.full_like(operand, 0.5)
    if limit.kind == "condition":
        return torch.ones_like(operand)
    return torch.zeros_like(operand) if limit.derive else operand.masked_fill(limit.offenders(), 0)
