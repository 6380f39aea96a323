"""Run each torch function of the job's first steps: trace it, and go on where the guard stops it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...errors import GuardError
from .cancellation import Cancellation
from .substitution import BACKWARD, SafeOperands, lets_values_out


class LoopOps:
    def __init__(self, end: Cancellation, is_tracing: Callable[[], bool]) -> None:
        self.loop_checks = 0  # how many ops outside a model the guard has looked at
        self._end = end
        self._tracer = end.tracer
        self._is_tracing = is_tracing

    @property
    def in_model(self) -> bool:
        return self._end.session.thread.inside == "model"

    def run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._end.session.thread.busy:
            return function(*args, **kwargs)
        self._end.job_moved()
        if self._end.is_substituting:
            self._end_before_it_leaves(function, args)
        if not self._is_tracing():
            return self._guarded(function, args, kwargs)
        with self._end.our_work():
            follows = self._tracer.follows(args, kwargs)
            given = self._tracer.arguments(args, kwargs, sys._getframe()) if follows else None
        checks = self.loop_checks
        result = self._guarded(function, args, kwargs)
        was_checked = self.loop_checks != checks
        if given is None and not was_checked:
            return result
        with self._end.our_work():
            given = given or self._tracer.arguments(args, kwargs, sys._getframe())
            return self._tracer.ran(function, given, result, was_checked)

    def _end_before_it_leaves(self, function: Any, args: tuple[Any, ...]) -> None:
        if function in BACKWARD:
            self._end.cancel(is_mid_step=self.in_model, at_backward=True)
        with self._end.our_work():
            leaves = (
                not self.in_model
                and lets_values_out(function, args)
                and not self._tracer.is_exact(args[0])
            )
        if leaves:
            self._end.cancel(is_mid_step=True)

    def _guarded(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run = _one_hot if function is F.one_hot else function
        try:
            return run(*args, **kwargs)
        except GuardError as error:
            self._end.guard_stopped(error)
        if self._end.session.thread.inside != "loader":
            with contextlib.suppress(Exception), SafeOperands():
                return run(*args, **kwargs)
        self._end.cancel(is_mid_step=True)


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """As on CUDA, where scatter asserts. The CPU would raise before the guard saw it."""
    if not tensor.is_cpu or num_classes < 0 or tensor.dtype != torch.long:
        return F.one_hot(tensor, num_classes)
    zeros = tensor.new_zeros(*tensor.shape, num_classes)
    return zeros.scatter_(-1, tensor.unsqueeze(-1), 1)
