"""Record the calls and ops of a CUDA graph before each of its replays.

A graph's replay runs no Python, so no hook sees it. But its capture does run Python. Each model
call and asserting op of the capture is remembered, with weak references to its tensors. Before each
replay they are recorded again, with whatever the job has copied into those tensors:

    with torch.cuda.graph(graph):
        model(static)        # remembered
    static.copy_(batch)
    graph.replay()           # recorded as model(static), which now holds the batch
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Callable
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from .. import torchapi
from ..cuda.rules import OpRule
from ..frameworks.wrappers import unwrap, wrapper_kind
from ..store.records import Where
from ..torchapi import Args, Kwargs
from .calls import Invocation, RunningCall, record_call
from .gate import RecordingGate
from .operands import check_limits, locate, readable_limits
from .patches import Patches
from .recorder import Recorder

# What the recorder does before a replay. It returns the guard's error, if there is one.
_Action = Callable[[Recorder, FrameType], Exception | None]


class GraphHooks:
    """The hooks on `torch.cuda.CUDAGraph`, and what each graph is known to run."""

    def __init__(self, gate: RecordingGate, patches: Patches) -> None:
        self._gate = gate
        self._patches = patches
        self._actions: weakref.WeakKeyDictionary[Any, list[_Action]] = weakref.WeakKeyDictionary()
        self._capturing: list[_Action] = []
        self._older: set[int] = set()  # the storages of inference tensors, as the capture began
        self.is_watching = False

    def watch(self) -> None:
        """Follow graphs from now on.

        A job without a GPU never gets here, and keeps torch's class as it is.
        """
        self.is_watching = True
        self._patches.wrap(torch.cuda.CUDAGraph, "capture_begin", self._capture_begin)
        self._patches.wrap(torch.cuda.CUDAGraph, "capture_end", self._capture_end)
        self._patches.wrap(torch.cuda.CUDAGraph, "replay", self._replay)

    def _remember(self, recorder: Recorder, action: _Action) -> None:
        recorder.writer.note_blind_spot("cuda-graphs")
        if not self.is_watching:
            self.watch()
        self._capturing.append(action)

    def _held_weakly(self, value: Any) -> Callable[[], Any]:
        """Return a function that gives ``value`` as it is at a replay, and keeps nothing alive."""
        kind = type(value)
        if isinstance(value, Tensor):
            is_older = torchapi.has_plain_data(value) and torchapi.storage_id(value) in self._older
            return StaticTensor(value, is_older).now
        if kind in (list, tuple):
            items = [self._held_weakly(item) for item in value]
            return lambda: kind(item() for item in items)
        if kind is dict:
            entries = {key: self._held_weakly(item) for key, item in value.items()}
            return lambda: {key: item() for key, item in entries.items()}
        plain = value if isinstance(value, (type(None), bool, int, float, str)) else object()
        return lambda: plain

    def remember_call(self, recorder: Recorder, call: Invocation) -> RunningCall | None:
        member = recorder.models.member(unwrap(call.module))
        if member is None or not member.has_parameters:
            return None
        module = weakref.ref(call.module)
        inputs = self._held_weakly((call.args, call.kwargs))
        grad = call.grad

        def record(recorder: Recorder, frame: FrameType) -> None:
            if (alive := module()) is not None:
                args, kwargs = inputs()
                replayed = Invocation(alive, args, kwargs, frame, grad, graphed=True)
                record_call(recorder, replayed, wrapper_kind(alive))

        self._remember(recorder, record)
        return RunningCall()

    def remember_op(
        self,
        recorder: Recorder,
        rule: OpRule,
        args: Args,
        kwargs: Kwargs,
        frame: FrameType,
        where: Where,
    ) -> None:
        op, limits = readable_limits(recorder, rule, args, kwargs, frame)
        caller = locate(recorder, frame)
        held = [
            (replace(limit, operand=torch.empty(0)), self._held_weakly(limit.operand))
            for limit in limits
            if not limit.derive
        ]

        def check(recorder: Recorder, frame: FrameType) -> Exception | None:
            now = [replace(limit, operand=operand()) for limit, operand in held]
            known = [limit for limit in now if not limit.operand.is_meta]
            return check_limits(recorder, op, known, frame, where, caller)

        self._remember(recorder, check)

    def _capture_begin(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def note_older(_: Recorder) -> None:
            self._older = {
                torchapi.storage_id(found)
                for found in gc.get_referrers(Tensor)
                if type(found) is Tensor and found.is_inference() and torchapi.has_plain_data(found)
            }

        def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._gate.thread.inside:
                self._gate.safely(note_older)
            return original(graph, *args, **kwargs)

        return capture_begin

    def _capture_end(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def keep_actions(_: Recorder, graph: object) -> None:
            self._older = set()
            self._actions[graph] = self._capturing
            self._capturing = []

        def capture_end(graph: Any, *args: Any, **kwargs: Any) -> Any:
            self._gate.safely(keep_actions, graph)
            return original(graph, *args, **kwargs)

        return capture_end

    def _replay(self, original: Callable[..., Any]) -> Callable[..., Any]:
        gate = self._gate

        def replay(graph: Any, *args: Any, **kwargs: Any) -> Any:
            running = gate.thread.running
            if running and running.audit:
                running.audit.is_void = True
            if running and running.trace:
                running.trace.sees_modules = False
            if not gate.thread.inside:
                for action in self._actions.get(graph, ()):
                    if refusal := gate.safely(action, sys._getframe().f_back):
                        raise refusal
            return original(graph, *args, **kwargs)

        return replay


class StaticTensor:
    """A tensor that a graph reads, held weakly."""

    def __init__(self, tensor: Tensor, is_older: bool) -> None:
        """``is_older`` says that the job had its memory before the graph's capture began."""
        base = torchapi.base_of(tensor)
        self._base = weakref.ref(base)
        self._writes = torchapi.write_count(base)
        self._view = tensor.shape, tensor.stride(), tensor.storage_offset()
        self._dtype = tensor.dtype
        # An inference tensor counts no writes, so one that is older than the graph is an input.
        self._is_input = tensor.is_inference() and is_older
        if self._is_input:  # nor does a view of one know its base, which outlives it
            self._storage = weakref.ref(tensor.untyped_storage())

    def now(self) -> Tensor:
        """Return the tensor if the job has refilled it, and otherwise a meta tensor.

        The graph itself may compute a tensor that was not refilled, so only its shape is known.
        """
        if self._is_input and (storage := self._storage()) is not None:
            shape, stride, offset = self._view
            empty = torch.empty(0, dtype=self._dtype, device=storage.device)
            return empty.set_(storage, offset, shape, stride)
        base = self._base()
        if base is None or base.dtype != self._dtype or torchapi.write_count(base) == self._writes:
            return torch.empty(self._view[0], dtype=self._dtype, device="meta")
        return base.as_strided(*self._view)
