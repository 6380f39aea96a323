"""Run each torch function of the first steps: trace it, and go on where the guard stops it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import torchapi
from ...cuda.limit import Limit, measure
from ...cuda.rules import rules_by_op
from ...errors import GuardError
from ...shadow.trees import mapped
from ...torchapi import Args, Kwargs
from .cancellation import Cancellation

BACKWARD = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_READOUTS = frozenset(
    (
        "item",
        "tolist",
        "numpy",
        "__array__",
        "__dlpack__",
        "__reduce_ex__",
        "__float__",
        "__int__",
        "__index__",
    )
)


def lets_values_out(function: Any, args: Args) -> bool:
    """Return whether it gives a tensor's values to Python, or writes where a file may be mapped."""
    name = getattr(function, "__name__", "")
    if name not in ("__setitem__", "copy_"):
        return name in _READOUTS
    target = args[0]
    return target.is_cpu and torchapi.has_plain_data(target) and torchapi.may_be_exposed(target)


class SafeOperands(torchapi.TorchDispatchMode):
    """Runs each op that would assert on harmless values."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        rule = rules_by_op().get(op)
        harmless = {}
        with torchapi.without_function_modes():
            for limit in rule.limits(args, kwargs) if rule else []:
                is_readable = torchapi.has_plain_data(limit.operand) and not limit.unchecked
                if is_readable and not limit.allowed.covers(*measure([limit])[0]):
                    harmless[id(limit.operand)] = _harmless(limit)
            args, kwargs = mapped(
                (args, kwargs), Tensor, lambda tensor: harmless.get(id(tensor), tensor)
            )
            return op(*args, **kwargs)


def _harmless(limit: Limit) -> Tensor:
    """Where this does not pass either, the guard stops the op again, and the job ends there."""
    operand = limit.operand.detach()
    if limit.kind == "probability":
        return torch.full_like(operand, 0.5)
    if limit.kind == "condition":
        return torch.ones_like(operand)
    return torch.zeros_like(operand) if limit.derive else operand.masked_fill(limit.offenders(), 0)


class LoopOps:
    """The handler of every torch function that the job's loop calls."""

    def __init__(self, cancellation: Cancellation, is_tracing: Callable[[], bool]) -> None:
        self.loop_checks = 0  # how many ops outside a model the guard has looked at
        self._cancellation = cancellation
        self._tracer = cancellation.tracer
        self._is_tracing = is_tracing

    @property
    def in_model(self) -> bool:
        return self._cancellation.session.thread.inside == "model"

    def run(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        if self._cancellation.session.thread.busy:
            return function(*args, **kwargs)
        self._cancellation.job_moved()
        if self._cancellation.is_substituting:
            self._end_before_it_leaves(function, args)
        if not self._is_tracing():
            return self._guarded(function, args, kwargs)
        with self._cancellation.our_work():
            follows = self._tracer.follows(args, kwargs)
            given = self._tracer.arguments(args, kwargs, sys._getframe()) if follows else None
        checks = self.loop_checks
        result = self._guarded(function, args, kwargs)
        was_checked = self.loop_checks != checks
        if given is None and not was_checked:
            return result
        with self._cancellation.our_work():
            given = given or self._tracer.arguments(args, kwargs, sys._getframe())
            return self._tracer.ran(function, given, result, was_checked)

    def _end_before_it_leaves(self, function: Any, args: tuple[Any, ...]) -> None:
        if function in BACKWARD:
            self._cancellation.cancel(is_mid_step=self.in_model, at_backward=True)
        with self._cancellation.our_work():
            leaves = (
                not self.in_model
                and lets_values_out(function, args)
                and not self._tracer.is_exact(args[0])
            )
        if leaves:
            self._cancellation.cancel(is_mid_step=True)

    def _guarded(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        run = _one_hot if function is F.one_hot else function
        try:
            return run(*args, **kwargs)
        except GuardError as error:
            self._cancellation.guard_stopped(error)
        if self._cancellation.session.thread.inside != "loader":
            with contextlib.suppress(Exception), SafeOperands():
                return run(*args, **kwargs)
        self._cancellation.cancel(is_mid_step=True)


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """As on CUDA, where scatter asserts. The CPU would raise before the guard saw it."""
    if not tensor.is_cpu or num_classes < 0 or tensor.dtype != torch.long:
        return F.one_hot(tensor, num_classes)
    zeros = tensor.new_zeros(*tensor.shape, num_classes)
    return zeros.scatter_(-1, tensor.unsqueeze(-1), 1)
