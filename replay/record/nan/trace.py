"""Tell which module made a node of autograd's graph.

Autograd numbers its nodes as they are made. So a module's call is described by two numbers, which
the wrapper of `Module.__call__` appends to a list. Nothing reads that list in a healthy step.
"""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...store.records import Birth, Stage

# A storage, a dtype, and an offset, shape and stride.
_WeakTensor = tuple[weakref.ref, torch.dtype, tuple[Any, ...]]


@dataclass(slots=True, eq=False)
class CallTrace:
    """One model call with gradients. Its nodes are numbered from ``first`` up to ``end``."""

    call: int  # its number
    name: str  # of the module that was called
    names: dict[int, str]  # of the model's modules, by their ids
    first: int
    end: int  # beyond any number while it runs
    in_one_thread: bool  # DataParallel's threads number their own nodes
    sees_modules: bool  # compiled code and CUDA graphs hide them
    # Three numbers for each inner call, as it returns: its module's id, its first and its end.
    spans: list[int] = field(default_factory=list)
    # The float inputs, by their storages: a tensor with a weak reference cannot be swapped.
    inputs: dict[str, _WeakTensor] = field(default_factory=dict)

    def inner_calls(self) -> Iterator[tuple[str, int, int]]:
        """Yield each inner call's module name, first number and end.

        Wrappers and loose modules have no name, and count as their caller's code.
        """
        for module, first, end in zip(self.spans[::3], self.spans[1::3], self.spans[2::3]):
            if module in self.names:
                yield self.names[module], first, end

    def module_around(self, lowest: int, highest: int) -> str:
        """The innermost module whose call made the nodes with these numbers."""
        for name, first, end in self.inner_calls():
            if first <= lowest and highest < end:
                return name
        return self.name

    def checkpointed_layer(self, number: int) -> str | None:
        """Return the layer that runs under the reentrant checkpoint whose node has this number.

        Such a checkpoint is one node, made just before a layer that then makes none.
        """
        called = [name for name, first, end in self.inner_calls() if first == end == number + 1]
        layer = ".".join(os.path.commonprefix([name.split(".") for name in called]))  # noqa: RUF071 - of lists
        return layer if layer in called else None

    def live_inputs(self) -> Iterator[tuple[str, Tensor]]:
        for name, (held, dtype, layout) in self.inputs.items():
            storage = held()
            if storage is not None and storage.nbytes():
                empty = torch.empty(0, dtype=dtype, device=storage.device)
                yield name, empty.set_(storage, *layout)


class FoundBirth(NamedTuple):
    """A birth, with its model call."""

    birth: Birth
    trace: CallTrace | None  # the call that it lies in or follows


def place_of(
    numbers: Sequence[int], traces: Sequence[CallTrace], stage: Stage = "forward"
) -> FoundBirth:
    """Return where a birth is, given that it is one of the nodes with these numbers."""
    lowest = min(numbers)
    highest = max(numbers)
    before = [trace for trace in traces if trace.first <= highest]
    if not before:
        return FoundBirth(Birth(stage), traces[0] if traces else None)
    trace = before[-1]
    if not all(known.in_one_thread for known in traces):
        return FoundBirth(Birth(stage), trace)
    if trace.first <= lowest and highest < trace.end:
        name = trace.module_around(lowest, highest)
        # Modules that are still running, as at an op that is about to assert, have no span yet.
        is_open = trace.end == sys.maxsize and name == trace.name
        in_several = any(trace.module_around(number, number) != name for number in numbers)
        narrowed = is_open or in_several or not trace.sees_modules
        module = None if narrowed and not name else name
        return FoundBirth(Birth(stage, module=module, narrowed=narrowed), trace)
    in_loop = not any(known.first <= number < known.end for known in traces for number in numbers)
    return FoundBirth(Birth(stage, in_loop=in_loop, narrowed=not in_loop), trace)
