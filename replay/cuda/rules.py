"""Bind the table of rules to the ops of the torch that is running."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import torchapi
from .limit import Limit
from .table import RULES
from .table.entry import Conditions, Rule


class _ThisProcess:
    """The `Backend` that conditions ask."""

    imitated_generation: int | None = None

    def is_deterministic(self) -> bool:
        return torch.are_deterministic_algorithms_enabled()

    def could_run_on(self, tensor: Tensor, generations: tuple[int, ...]) -> bool:
        if self.imitated_generation is not None:
            return self.imitated_generation in generations
        if not (tensor.is_cuda and type(tensor) is Tensor and torch.cuda.is_available()):
            return True  # the CPU stands in for any GPU
        if torch.version.hip is not None:
            return False
        return torch.cuda.get_device_capability(tensor.device)[0] in generations


_BACKEND = _ThisProcess()
_NOT_NVIDIA = 0  # no kernel is for this generation


@contextlib.contextmanager
def rules_of_gpu(name: str | None, capability: tuple[int, ...] | None) -> Iterator[None]:
    """For a replay: apply only the rules of the kernels that the job's GPU runs."""
    before = _BACKEND.imitated_generation
    if name and name.startswith(("AMD", "Radeon")):
        _BACKEND.imitated_generation = _NOT_NVIDIA
    elif capability:
        _BACKEND.imitated_generation = capability[0]
    try:
        yield
    finally:
        _BACKEND.imitated_generation = before


@dataclass(frozen=True)
class OpRule:
    """A rule, bound to one overload's argument order."""

    rule: Rule
    conditions: Conditions
    names: list[str]

    def limits(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Limit]:
        limits = self.conditions(backend=_BACKEND, **dict(zip(self.names, args)), **kwargs)
        return [limit for limit in limits if limit.operand.numel()]


@functools.cache
def rules_by_op() -> dict[torchapi.Op, OpRule]:
    """Return the rule of each asserting overload that this torch has."""
    bound = {}
    for rule in RULES.values():
        for kernels, conditions in rule.kernels.items():
            for op in _overloads(kernels):
                bound[op] = OpRule(rule, conditions, torchapi.argument_names(op))
    return bound


def _overloads(kernels: str) -> Iterator[torchapi.Op]:
    """Yield all the overloads of each `name`, or just `name.overload`."""
    for kernel in kernels.split():
        name, _, overload = kernel.partition(".")
        for op in torchapi.overloads(name):
            if not overload or op.__name__ == kernel:
                yield op
