"""A step that runs on substituted values, so that the rest of its code can be seen. None may leave the process.

There are two kinds: an op that would assert gets harmless operands, or the loop is handed a later
batch that it treats unlike its first ones. Either way the job ends within that step: at its backward
pass, at its next fetch, before it opens a file to write, and before a result leaves torch.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ... import torchapi
from ...cuda.limit import Limit, measure
from ...cuda.rules import rules_by_op
from ...shadow.trees import mapped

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


def lets_values_out(function: Any, args: tuple[Any, ...]) -> bool:
    """Whether it gives its first argument's values to Python, or writes into memory that a file may back."""
    name = getattr(function, "__name__", "")
    if name in ("__setitem__", "copy_"):
        return bool(
            args[0].is_cpu and torchapi.has_plain_data(args[0]) and torchapi.may_be_exposed(args[0])
        )
    return name in _READOUTS


@contextlib.contextmanager
def open_files_shut(own_folder: str) -> Iterator[None]:
    """In this block, what is written to a file that is open already goes nowhere. No event tells of such a write."""
    with contextlib.ExitStack() as restore:
        for descriptor in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                _shut(descriptor, own_folder, restore)
        yield


def _shut(descriptor: int, own_folder: str, restore: contextlib.ExitStack) -> None:
    access = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
    name = f"/dev/fd/{descriptor}"
    is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
    if not is_file or access == os.O_RDONLY or os.path.realpath(name).startswith(own_folder):
        return
    stand_in = (
        os.open(os.devnull, os.O_WRONLY) if access == os.O_WRONLY else os.open(name, os.O_RDONLY)
    )
    restore.callback(os.close, stand_in)
    os.lseek(stand_in, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    saved = os.dup(descriptor)
    restore.callback(os.close, saved)
    restore.callback(os.dup2, saved, descriptor)
    os.dup2(stand_in, descriptor)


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
