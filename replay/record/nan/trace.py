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

from ...store.nan import Birth, Stage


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
    spans: list[int] = field(
        default_factory=list
    )  # each inner call's module id, first and end, as they returned
    # Each float input's storage and layout. A tensor with a weak reference cannot be swapped.
    inputs: dict[str, tuple[weakref.ref[Any], torch.dtype, tuple[Any, ...]]] = field(
        default_factory=dict
    )

    def inner_calls(self) -> Iterator[tuple[str, int, int]]:
        """Name, first and end. Wrappers and loose modules have no name, and count as their caller's code."""
        for module, first, end in zip(self.spans[::3], self.spans[1::3], self.spans[2::3]):
            if module in self.names:
                yield self.names[module], first, end

    def module_around(self, lowest: int, highest: int) -> str:
        """The innermost module whose call made the nodes with these numbers."""
        return next(
            (name for name, first, end in self.inner_calls() if first <= lowest and highest < end),
            self.name,
        )

    def checkpointed_layer(self, number: int) -> str | None:
        """A reentrant checkpoint is one node, made just before a layer that then makes none."""
        called = [name for name, first, end in self.inner_calls() if first == end == number + 1]
        layer = ".".join(os.path.commonprefix([name.split(".") for name in called]))  # noqa: RUF071 - of lists
        return layer if layer in called else None

    def live_inputs(self) -> Iterator[tuple[str, Tensor]]:
        for name, (held, dtype, layout) in self.inputs.items():
            storage = held()
            if storage is not None and storage.nbytes():
                yield (
                    name,
                    torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout),
                )


class Found(NamedTuple):
    birth: Birth
    trace: CallTrace | None  # the call that it lies in or follows


def place_of(
    numbers: Sequence[int], traces: Sequence[CallTrace], stage: Stage = "forward"
) -> Found:
    """One of the nodes with these numbers is the birth."""
    lowest, highest = min(numbers), max(numbers)
    before = [trace for trace in traces if trace.first <= highest]
    trace = before[-1] if before else next(iter(traces), None)
    if trace is None or not before or not all(known.in_one_thread for known in traces):
        return Found(Birth(stage), trace)
    if trace.first <= lowest and highest < trace.end:
        name = trace.module_around(lowest, highest)
        # Modules that are still running, as at an op that is about to assert, have left no span yet.
        is_open = trace.end == sys.maxsize and name == trace.name
        narrowed = (
            is_open
            or not trace.sees_modules
            or any(trace.module_around(number, number) != name for number in numbers)
        )
        return Found(
            Birth(stage, module=None if narrowed and not name else name, narrowed=narrowed), trace
        )
    in_loop = not any(known.first <= number < known.end for known in traces for number in numbers)
    return Found(Birth(stage, in_loop=in_loop, narrowed=not in_loop), trace)
