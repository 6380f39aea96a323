"""Notice the step in which a NaN is born, and place it without running any of the job's code again.

A healthy step pays for three numbers: its loss, and the sums of one small early parameter and of
its gradient. The loss is read as the backward pass begins, while the graph still holds its values.
If it is not finite, `in_graph` walks back from it to the birth. A NaN that is born in the backward
pass flows on to the early gradient, and `gradients` names its op. Under --no-sync the loss comes
too late for a walk, and a forward birth has only its batch.

From a birth on, all trained weights are scanned until `NanTracker` knows whether it reached them.
Weights are read only while the job itself uses them: in its model's call, backward pass or update.
"""

from __future__ import annotations

import array
import contextlib
import functools
import math
import struct
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ... import torchapi
from ...frameworks.peek import peek, state_of
from ...frameworks.trainers import Trainers
from ...frameworks.wrappers import is_sharded, join, named_modules
from ...store.filing.chunks import numbers_in
from ...store.filing.events import Called
from ...store.nan import Birth
from ..budget import TimeBudget
from ..hostcopy import dtype_name, may_sync
from ..model.registry import Member
from ..model.weights import FLOATS, Slot, middle_of, parameter_slots, readable_part
from ..rank_writer import Journal
from . import autograd
from .finite import Scan, statistic_slots
from .gradients import Gradient, GradientHooks, backward_birth, completed, flags_of
from .in_graph import Graph, latest_bad_value
from .marks import is_readable
from .trace import CallTrace, Found
from .tracker import NanTracker

_MOST_TRACES = 64
_MOST_LOSSES = 8
_FLAG_CANDIDATES = 8  # a model's first trained parameters
_SMALL, _LARGE = 1 << 16, 1 << 20  # elements
_FREE_SECONDS, _SHARE_OF_RUN = 10.0, 0.01  # for walks, in a job that skips many bad steps
_FLOAT = struct.Struct("<f")


@dataclass(eq=False)
class _Watched:
    """A module that the job has called with gradients. It holds none of it, so that it is free to go."""

    description: int | None
    model: int  # the id of the model that it is, or is a part of
    trained: list[Slot]
    frozen: list[Slot]
    statistics: list[Slot]
    flag_candidates: list[Slot]  # the first of them with a gradient gives the flags
    is_sharded: bool


@dataclass(slots=True)
class _Pass:
    """One backward pass."""

    call: int  # the latest model call
    traces: list[CallTrace]
    watched: list[_Watched]
    loss: float | None = None  # None until it has been read
    unread: list[Tensor] = field(default_factory=list)  # the losses, under --no-sync
    found: Found | None = None  # by a walk of the graph
    flagged: Slot | None = None  # the parameter whose gradient was summed
    gradients: list[Gradient] = field(default_factory=list)


class NanWatch:
    def __init__(self, journal: Journal, trainers: Trainers) -> None:
        self._journal = journal
        self._trainers = trainers
        self._tracker = NanTracker(journal)
        self._hooks = GradientHooks()
        self._known: dict[int, tuple[weakref.ref[Any], _Watched]] = {}  # by the module's id
        self._traces: list[CallTrace] = []  # since the last backward pass
        self._called: list[_Watched] = []
        self._trained: list[_Watched] = []  # in the last backward pass
        self._pass: _Pass | None = None
        self._flagged: dict[
            int, Slot
        ] = {}  # by id: those that have had a gradient since their last update
        self._update_was_seen = False  # since the last backward pass
        self._may_have_changed = False  # the weights, since the last scan
        self._budget = TimeBudget(_SHARE_OF_RUN, _FREE_SECONDS)

    def call_began(
        self, member: Member, event: Called, inputs: Mapping[str, Any]
    ) -> CallTrace | None:
        """After the call has been recorded."""
        if self._tracker.settled or not hasattr(*torchapi.BACKWARD_ENTRY):
            return None
        wants_a_scan = self._may_have_changed and self._tracker.is_in_doubt
        if wants_a_scan and any(watched.model == id(member.model) for watched in self._trained):
            self._scan(self._trained)
        if not event.record.grad:
            return None
        module, watched = self._known.get(id(member.module()), (None, None))
        if (
            watched is None
            or module is not member.module
            or watched.description != member.model.description
        ):
            watched = self._watch(member)
        in_one_thread = event.record.split is None
        sees_modules = in_one_thread and not torchapi.compiled_graphs()
        first = autograd.next_number()
        trace = CallTrace(
            event.number,
            member.name,
            member.model.names,
            first,
            sys.maxsize,
            in_one_thread,
            sees_modules,
        )
        for name, value in inputs.items():
            if (
                type(value) is Tensor
                and value.dtype in FLOATS
                and not value.requires_grad
                and is_readable(value)
            ):
                layout = value.storage_offset(), value.shape, value.stride()
                trace.inputs[name] = weakref.ref(value.untyped_storage()), value.dtype, layout
        self._traces.append(trace)
        if watched not in self._called:
            self._called.append(watched)
        del self._traces[:-_MOST_TRACES], self._called[:-_MOST_TRACES]
        return trace

    def _watch(self, member: Member) -> _Watched:
        module = member.module()
        assert module is not None
        modules = {
            join(member.name, name).rstrip("."): inner
            for name, inner in named_modules(module).items()
        }
        slots = parameter_slots(modules)
        trained = [slot for slot in slots if getattr(slot.tensor, "requires_grad", False)]
        first = [slot for slot in trained[:_FLAG_CANDIDATES] if readable_part(slot.tensor)]
        wrapper = member.model.wrapper() if member.model.wrapper else None
        watched = _Watched(
            description=member.model.description,
            model=id(member.model),
            trained=trained,
            frozen=[slot for slot in slots if not getattr(slot.tensor, "requires_grad", True)],
            statistics=statistic_slots(modules),
            flag_candidates=sorted(
                first, key=lambda slot: max(_SMALL, math.prod(getattr(slot.tensor, "shape", ())))
            ),
            is_sharded=is_sharded(module if wrapper is None else wrapper),
        )
        self._known = {key: entry for key, entry in self._known.items() if entry[0]() is not None}
        if id(module) not in self._known and self._budget.has_time:
            with self._budget:
                self._read([*trained, *watched.statistics], False, self._tracker.first_scan)
        self._known[id(module)] = member.module, watched
        return watched

    def _scan(self, watched: list[_Watched]) -> None:
        self._may_have_changed = False
        engine = self._trainers.engine and self._trainers.engine()
        sees_gradients = engine is None and not any(each.is_sharded for each in watched)
        updates = peek(engine, "global_steps")
        slots = [slot for each in watched for slot in (*each.trained, *each.statistics)]
        self._read(slots, True, lambda scan: self._tracker.scanned(scan, updates, sees_gradients))

    def _read(self, slots: list[Slot], gradients: bool, then: Callable[[Scan], None]) -> None:
        def arrived(data: list[bytes]) -> None:
            scan.complete(data)
            then(scan)

        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            scan = Scan(slots, gradients)
            self._journal.read_later(scan.tensors, arrived)

    def backward_began(self, roots: Sequence[object]) -> None:
        self._pass = None
        self._hooks.remove()  # those of a pass that raised
        losses: list[Any] = list(filter(is_readable, roots[:_MOST_LOSSES]))
        if self._tracker.settled or not (
            losses and self._known and torchapi.context_of_call() == "plain"
        ):
            return
        current = _Pass(self._journal.calls - 1, self._traces, self._called or self._trained)
        try:
            self._read_losses(current, losses)
        except torch.cuda.OutOfMemoryError:
            return
        self._pass = current
        if self._tracker.is_in_doubt or not math.isfinite(current.loss or 0):
            self._scan(current.watched)
        root = autograd.edge_of(losses[0])
        if root and not (torchapi.compiled_graphs() or torchapi.in_compiled_autograd()):
            size = autograd.next_number() - self._traces[-1].first if self._traces else -1
            self._hooks.watch_singular_ops(root.node, size)

    def _read_losses(self, current: _Pass, losses: list[Tensor]) -> None:
        if not (self._journal.may_block or losses[0].is_cpu):
            for loss in losses:
                current.unread.append(loss.sum(dtype=torch.float32))
            return
        totals = []
        for loss in losses:
            totals.append(loss if loss.numel() == 1 else loss.sum(dtype=torch.float32))
        current.loss = 0.0
        for loss, total, data in zip(losses, totals, self._journal.read_now(totals)):
            current.loss += numbers_in(data, dtype_name(total.dtype))[0]
            if not math.isfinite(current.loss):
                self._place_forward_birth(current, loss)
                return

    def _place_forward_birth(self, current: _Pass, loss: Tensor) -> None:
        if self._tracker.settled or not self._budget.has_time:
            return
        with self._budget, may_sync():
            if not self._tracker.has_seen_a_pass:  # a frozen weight may have been loaded so
                self._read(
                    [slot for each in current.watched for slot in each.frozen],
                    False,
                    self._tracker.first_scan,
                )
            if root := autograd.edge_of(loss):
                graph = Graph(root, loss, current.traces)
                current.found = graph.birth()
                if not torchapi.in_compiled_autograd():
                    for edge in graph.outputs_of_last_call():
                        self._hooks.watch_output(edge)

    def backward_ended(self, keeps_graph: bool) -> None:
        current, self._pass = self._pass, None
        gradients = self._hooks.remove()
        if keeps_graph:
            self._traces = self._traces.copy()
        else:
            self._traces = []
            self._called = []
        if current is None:
            return
        self._trained = current.watched
        self._may_have_changed = True
        current.gradients = gradients
        try:
            flags = [*current.unread, *self._flag_a_gradient(current)]
            if gradients:
                flags.append(flags_of(gradients, gradients[0].values.device))
        except torch.cuda.OutOfMemoryError:
            return
        self._journal.read_later(flags, functools.partial(self._judge, current))

    def _flag_a_gradient(self, current: _Pass) -> list[Tensor]:
        """The sum of an early gradient, if one is in sight. Engines keep theirs in buffers of their own."""
        chosen, gradient = _early_gradient(current.watched)
        if chosen is None:
            return []
        if not self._update_was_seen:  # the job may update its weights by hand
            self._flag_a_weight(chosen, after_update=False)
        self._update_was_seen = False
        if len(self._flagged) >= _MOST_TRACES:  # no optimizer has them
            self._flagged.clear()
        self._flagged[id(chosen)] = chosen
        if gradient is None:
            return []
        current.flagged = chosen
        return [_flag(gradient)]

    def _flag_a_weight(self, slot: Slot, after_update: bool) -> None:
        if readable := readable_part(slot.tensor):
            arrived = functools.partial(self._weight_arrived, slot, after_update)
            self._journal.read_later([_flag(readable[0])], arrived)

    def _weight_arrived(self, slot: Slot, after_update: bool, data: list[bytes]) -> None:
        self._tracker.weight_summed(slot, _FLOAT.unpack(data[0])[0], after_update)

    def optimizer_stepped(self, optimizer: object) -> None:
        if self._tracker.settled or not self._flagged or torchapi.context_of_call() != "plain":
            return
        for group in state_of(optimizer).get("param_groups", ()):
            for slot in list(self._flagged.values()):
                if id(slot.tensor) in map(id, group["params"]):
                    self._flagged.pop(id(slot), None)
                    self._update_was_seen = True
                    try:
                        self._flag_a_weight(slot, after_update=True)
                    except torch.cuda.OutOfMemoryError:
                        return

    def _judge(self, current: _Pass, data: list[bytes]) -> None:
        flags = array.array("f", b"".join(data))
        losses = len(current.unread)
        loss = sum(flags[:losses]) if current.loss is None else current.loss
        gradient = flags[losses] if current.flagged else 0.0
        found = None
        if not math.isfinite(loss + sum(flags)):
            found = self._birth_of(current, loss, gradient, flags[losses + bool(current.flagged) :])
        # One loss may span several batches, and a birth belongs to that of its own call.
        call = found.trace.call if found and found.trace else current.call
        birth = found.birth if found else None
        self._tracker.backward_ran(
            current.call, loss, birth, call, current.flagged, math.isfinite(gradient)
        )

    def _birth_of(
        self, current: _Pass, loss: float, gradient: float, flags: Sequence[float]
    ) -> Found | None:
        with may_sync():
            backward = backward_birth(
                current.gradients, flags, current.traces, self._journal.may_block
            )
        if not math.isfinite(loss):
            forward = current.found or Found(Birth("forward"), None)
            return Found(completed(forward.birth, backward), forward.trace)
        if backward is None and not math.isfinite(gradient):
            return Found(Birth("backward"), None)
        return backward

    def op_would_assert(self, operand: Tensor) -> None:
        """The host has just waited for the device, and the job is about to die: the graph can be walked."""
        if self._tracker.settled or not (
            self._known and self._budget.has_time and torchapi.context_of_call() == "plain"
        ):
            return
        found = value = None
        with contextlib.suppress(torch.cuda.OutOfMemoryError), self._budget:
            value = latest_bad_value(operand, self._traces)
            root = None if value is None else autograd.edge_of(value)
            if value is not None and root is not None:
                found = Graph(root, value, self._traces).birth()
        call = self._journal.calls - 1
        if found:
            self._tracker.reached_a_fault(found.birth, found.trace.call if found.trace else call)
        elif value is not None and self._tracker.divergence():
            self._tracker.reached_a_fault(Birth("forward"), call)


def _early_gradient(modules: list[_Watched]) -> tuple[Slot | None, Tensor | None]:
    """The first flag candidate that has a gradient, or else the very first."""
    first = None
    for watched in modules:
        for slot in watched.flag_candidates:
            first = first or slot
            parameter = slot.tensor
            gradient = parameter.grad if parameter is not None and parameter.is_leaf else None
            if gradient is not None and is_readable(gradient := torchapi.local_shard(gradient)):
                return slot, gradient
    return first, None


def _flag(values: Tensor) -> Tensor:
    """One float32, which is finite if the values are."""
    if values.numel() > _LARGE:
        values = middle_of(values, _LARGE)[0]
    return values.sum(dtype=torch.float32)
