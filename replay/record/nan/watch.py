"""Notice the step in which a NaN is born, and place it without running the job's code again.

A NaN shows long after its birth: `log(-1)` in step 5 spoils the weights, and a probability asserts
in step 6, on a batch that is not to blame. Checking every op would be too slow, and the weights of
step 5 are not in the capture, so no replay can find it. It must be placed as it happens.

A healthy step pays for three numbers: its loss, and the sums of one small early parameter and of
its gradient. Such a number is called a flag, since it is finite only if all its terms are. The loss
is read as the backward pass begins, while the graph still holds its values. If it is not finite,
`in_graph` walks back from it to the birth. A NaN that is born in the backward pass flows on to the
early gradient, and `gradients` names its op. Under --no-sync the loss comes too late for a walk,
and a forward birth has only its batch.

From a birth on, all trained weights are scanned until `NanTracker` knows whether it reached them.
Weights are read only while the job itself uses them: in its model's call, backward pass or update.
"""

from __future__ import annotations

import array
import contextlib
import functools
import math
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ... import torchapi
from ...frameworks.peek import peek, state_of
from ...frameworks.trainers import Trainers
from ...frameworks.wrappers import is_sharded, join, named_modules
from ...store.filing.chunks import numbers_in
from ...store.filing.events import Called
from ...store.records import Birth
from ...torchapi import dtype_name
from ..budget import TimeBudget
from ..model.registry import ModelMember
from ..model.weights import FLOATS, TensorSlot, middle_of, parameter_slots, readable_part
from ..rank_writer import RankWriter
from . import autograd
from .finite import WeightScan, is_readable, statistic_slots
from .gradients import Gradient, GradientHooks, backward_birth, completed, flags_of
from .in_graph import GraphWalk, latest_bad_value
from .trace import CallTrace, FoundBirth
from .tracker import NanTracker

_MOST_TRACES = 64
_MOST_LOSSES = 8
_FLAG_CANDIDATES = 8  # a model's first trained parameters
_SMALL = 1 << 16  # elements. Among parameters up to this size, the earliest gives the flags.
_LARGE = 1 << 20  # elements. A flag sums no more.
# The time for walks, in a job that skips many bad steps.
_FREE_SECONDS = 10.0
_SHARE_OF_RUN = 0.01


@dataclass(eq=False)
class _WatchedModule:
    """The tensors of a module that the job has called with gradients, all held weakly."""

    module: weakref.ref[Module]
    description: int | None
    model: int  # the id of the model that it is, or is a part of
    trained: list[TensorSlot]
    frozen: list[TensorSlot]
    statistics: list[TensorSlot]
    flag_candidates: list[TensorSlot]  # the first of them with a gradient gives the flags
    is_sharded: bool


@dataclass(slots=True)
class _BackwardPass:
    """What is known of one backward pass, until its flags have been read."""

    call: int  # the latest model call
    traces: list[CallTrace]
    watched: list[_WatchedModule]
    loss: float | None = None  # None until it has been read
    unread: list[Tensor] = field(default_factory=list)  # the losses, under --no-sync
    found: FoundBirth | None = None  # by a walk of the graph
    flagged: TensorSlot | None = None  # the parameter whose gradient was summed
    gradients: list[Gradient] = field(default_factory=list)


class NanWatch:
    """The part of the recorder that follows calls, backward passes and updates for a NaN."""

    def __init__(self, writer: RankWriter, trainers: Trainers) -> None:
        self._writer = writer
        self._trainers = trainers
        self._tracker = NanTracker(writer)
        self._hooks = GradientHooks()
        self._known: dict[int, _WatchedModule] = {}  # by the module's id
        self._traces: list[CallTrace] = []  # since the last backward pass
        self._called: list[_WatchedModule] = []
        self._trained: list[_WatchedModule] = []  # in the last backward pass
        self._pass: _BackwardPass | None = None
        # By their ids, the parameters whose gradients gave a flag since their last update.
        self._flagged: dict[int, TensorSlot] = {}
        self._update_was_seen = False  # since the last backward pass
        self._may_have_changed = False  # the weights, since the last scan
        self._budget = TimeBudget(_SHARE_OF_RUN, _FREE_SECONDS)

    def call_began(
        self, member: ModelMember, event: Called, inputs: Mapping[str, Any]
    ) -> CallTrace | None:
        """Return the trace for a call that has just been recorded, or None if it needs none."""
        if self._tracker.settled or not hasattr(*torchapi.BACKWARD_ENTRY):
            return None
        wants_a_scan = self._may_have_changed and self._tracker.is_in_doubt
        if wants_a_scan and any(watched.model == id(member.model) for watched in self._trained):
            self._scan(self._trained)
        if not event.record.grad:
            return None
        watched = self._known.get(id(member.module()))
        is_current = watched and watched.description == member.model.description
        if watched is None or not is_current or watched.module is not member.module:
            watched = self._watch(member)
        in_one_thread = event.record.split is None
        sees_modules = in_one_thread and not torchapi.compiled_graphs()
        trace = CallTrace(
            call=event.number,
            name=member.name,
            names=member.model.names,
            first=autograd.next_number(),
            end=sys.maxsize,
            in_one_thread=in_one_thread,
            sees_modules=sees_modules,
        )
        for name, value in inputs.items():
            is_float = type(value) is Tensor and value.dtype in FLOATS
            if is_float and not value.requires_grad and is_readable(value):
                layout = value.storage_offset(), value.shape, value.stride()
                trace.inputs[name] = weakref.ref(value.untyped_storage()), value.dtype, layout
        self._traces.append(trace)
        if watched not in self._called:
            self._called.append(watched)
        del self._traces[:-_MOST_TRACES], self._called[:-_MOST_TRACES]
        return trace

    def _watch(self, member: ModelMember) -> _WatchedModule:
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
        watched = _WatchedModule(
            module=member.module,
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
        self._known = {key: each for key, each in self._known.items() if each.module() is not None}
        if id(module) not in self._known and self._budget.has_time:
            with self._budget:
                self._read([*trained, *watched.statistics], False, self._tracker.first_scan)
        self._known[id(module)] = watched
        return watched

    def _scan(self, watched: list[_WatchedModule]) -> None:
        self._may_have_changed = False
        engine = self._trainers.engine and self._trainers.engine()
        sees_gradients = engine is None and not any(each.is_sharded for each in watched)
        updates = peek(engine, "global_steps")
        slots = [slot for each in watched for slot in (*each.trained, *each.statistics)]
        self._read(slots, True, lambda scan: self._tracker.scanned(scan, updates, sees_gradients))

    def _read(
        self, slots: list[TensorSlot], gradients: bool, then: Callable[[WeightScan], None]
    ) -> None:
        """Scan tensors now, and hand the scan to ``then`` once its bytes have arrived."""

        def arrived(data: list[bytes]) -> None:
            scan.complete(data)
            then(scan)

        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            scan = WeightScan(slots, gradients)
            self._writer.read_later(scan.tensors, arrived)

    def backward_began(self, roots: Sequence[object]) -> None:
        self._pass = None
        self._hooks.remove()  # those of a pass that raised
        losses: list[Any] = list(filter(is_readable, roots[:_MOST_LOSSES]))
        if self._tracker.settled or not losses or not self._known:
            return
        if torchapi.context_of_call() != "plain":
            return
        current = _BackwardPass(self._writer.calls - 1, self._traces, self._called or self._trained)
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

    def _read_losses(self, current: _BackwardPass, losses: list[Tensor]) -> None:
        if not (self._writer.may_block or losses[0].is_cpu):
            for loss in losses:
                current.unread.append(loss.sum(dtype=torch.float32))
            return
        totals = []
        for loss in losses:
            totals.append(loss if loss.numel() == 1 else loss.sum(dtype=torch.float32))
        current.loss = 0.0
        for loss, total, data in zip(losses, totals, self._writer.read_now(totals)):
            current.loss += numbers_in(data, dtype_name(total.dtype))[0]
            if not math.isfinite(current.loss):
                self._place_forward_birth(current, loss)
                return

    def _place_forward_birth(self, current: _BackwardPass, loss: Tensor) -> None:
        if self._tracker.settled or not self._budget.has_time:
            return
        with self._budget, torchapi.may_sync():
            if not self._tracker.has_seen_a_pass:  # a frozen weight may have been loaded so
                frozen = [slot for each in current.watched for slot in each.frozen]
                self._read(frozen, False, self._tracker.first_scan)
            if root := autograd.edge_of(loss):
                graph = GraphWalk(root, loss, current.traces)
                current.found = graph.birth()
                if not torchapi.in_compiled_autograd():
                    for edge in graph.outputs_of_last_call():
                        self._hooks.watch_output(edge)

    def backward_ended(self, keeps_graph: bool) -> None:
        current = self._pass
        self._pass = None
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
        self._writer.read_later(flags, functools.partial(self._judge, current))

    def _flag_a_gradient(self, current: _BackwardPass) -> list[Tensor]:
        """Return the sum of an early gradient, if one is in sight.

        An engine keeps its gradients in buffers of its own.
        """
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

    def _flag_a_weight(self, slot: TensorSlot, after_update: bool) -> None:
        def arrived(data: list[bytes]) -> None:
            self._tracker.weight_summed(slot, array.array("f", data[0])[0], after_update)

        if readable := readable_part(slot.tensor):
            self._writer.read_later([_flag(readable[0])], arrived)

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

    def _judge(self, current: _BackwardPass, data: list[bytes]) -> None:
        """Tell the tracker of a backward pass whose flags have arrived."""
        # The losses that were not read yet, then the early gradient's, then those of the hooks.
        flags = array.array("f", b"".join(data))
        losses = len(current.unread)
        loss = sum(flags[:losses]) if current.loss is None else current.loss
        gradient = flags[losses] if current.flagged else 0.0
        found = None
        if not math.isfinite(loss + sum(flags)):
            hooked = flags[losses + 1 :] if current.flagged else flags[losses:]
            found = self._birth_of(current, loss, gradient, hooked)
        # One loss may span several batches, and a birth belongs to that of its own call.
        call = found.trace.call if found and found.trace else current.call
        birth = found.birth if found else None
        self._tracker.backward_ran(
            current.call, loss, birth, call, current.flagged, math.isfinite(gradient)
        )

    def _birth_of(
        self, current: _BackwardPass, loss: float, gradient: float, flags: Sequence[float]
    ) -> FoundBirth | None:
        with torchapi.may_sync():
            backward = backward_birth(
                current.gradients, flags, current.traces, self._writer.may_block
            )
        if not math.isfinite(loss):
            forward = current.found or FoundBirth(Birth("forward"), None)
            return FoundBirth(completed(forward.birth, backward), forward.trace)
        if backward is None and not math.isfinite(gradient):
            return FoundBirth(Birth("backward"), None)
        return backward

    def op_would_assert(self, operand: Tensor) -> None:
        """Look for a NaN behind an operand that breaks its rule.

        The host has just waited for the device, and the job is about to die, so a walk is
        affordable.
        """
        if self._tracker.settled or not self._known or not self._budget.has_time:
            return
        if torchapi.context_of_call() != "plain":
            return
        found = value = None
        with contextlib.suppress(torch.cuda.OutOfMemoryError), self._budget:
            value = latest_bad_value(operand, self._traces)
            if value is not None and (root := autograd.edge_of(value)):
                found = GraphWalk(root, value, self._traces).birth()
        call = self._writer.calls - 1
        if found:
            self._tracker.reached_a_fault(found.birth, found.trace.call if found.trace else call)
        elif value is not None and self._tracker.divergence():
            self._tracker.reached_a_fault(Birth("forward"), call)


def _early_gradient(modules: list[_WatchedModule]) -> tuple[TensorSlot | None, Tensor | None]:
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
    """Return one float32, which is finite if the values are. Of very many, only some count."""
    if values.numel() > _LARGE:
        values = middle_of(values, _LARGE)[0]
    return values.sum(dtype=torch.float32)
