"""Remember the calls and ops of a CUDA graph while it is captured, and record them before each of its replays."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from dataclasses import replace
from types import FrameType
from typing import Any

import torch

from ..cuda.rules import OpRule
from ..frameworks.wrappers import unwrap, wrapper_kind
from ..store.records import Where
from .calls import Invocation, RunningCall, record_call
from .gate import Gate
from .graphs import Graphs
from .operands import check_limits, locate, readable_limits
from .patches import Patches
from .recorder import Recorder


class GraphHooks:
    def __init__(self, gate: Gate, patches: Patches) -> None:
        self._gate, self._patches = gate, patches
        self._graphs = Graphs()
        self.is_watching = False

    def watch(self) -> None:
        """Follow graphs from now on. A job without a GPU never gets here, and keeps torch's class as it is."""
        self.is_watching = True
        self._patches.wrap(torch.cuda.CUDAGraph, "capture_begin", self._capture_begin)
        self._patches.wrap(torch.cuda.CUDAGraph, "capture_end", self._capture_end)
        self._patches.wrap(torch.cuda.CUDAGraph, "replay", self._replay)

    def _remember(
        self, recorder: Recorder, action: Callable[[Recorder, FrameType], Exception | None]
    ) -> None:
        recorder.journal.note_blind_spot("cuda-graphs")
        if not self.is_watching:
            self.watch()
        self._graphs.capturing.append(action)

    def remember_call(self, recorder: Recorder, call: Invocation) -> RunningCall | None:
        member = recorder.models.member(unwrap(call.module))
        if member is None or not member.has_parameters:
            return None
        module, inputs, grad = (
            weakref.ref(call.module),
            self._graphs.held_weakly((call.args, call.kwargs)),
            call.grad,
        )

        def record(recorder: Recorder, frame: FrameType) -> None:
            if (alive := module()) is not None:
                args, kwargs = inputs()
                record_call(
                    recorder,
                    Invocation(alive, args, kwargs, frame, grad, graphed=True),
                    wrapper_kind(alive),
                )

        self._remember(recorder, record)
        return RunningCall()

    def remember_op(
        self,
        recorder: Recorder,
        rule: OpRule,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        frame: FrameType,
        where: Where,
    ) -> None:
        op, limits = readable_limits(recorder, rule, args, kwargs, frame)
        caller = locate(recorder, frame)
        held = [
            (replace(limit, operand=torch.empty(0)), self._graphs.held_weakly(limit.operand))
            for limit in limits
            if not limit.derive
        ]

        def check(recorder: Recorder, frame: FrameType) -> Exception | None:
            now = [replace(limit, operand=operand()) for limit, operand in held]
            return check_limits(
                recorder,
                op,
                [limit for limit in now if not limit.operand.is_meta],
                frame,
                where,
                caller,
            )

        self._remember(recorder, check)

    def _capture_begin(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._gate.thread.inside:
                self._gate.safely(lambda _: self._graphs.begin())
            return original(graph, *args, **kwargs)

        return capture_begin

    def _capture_end(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def capture_end(graph: Any, *args: Any, **kwargs: Any) -> Any:
            self._gate.safely(lambda _: self._graphs.captured(graph))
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
                for action in self._graphs.actions_of(graph):
                    if refusal := gate.safely(action, sys._getframe().f_back):
                        raise refusal
            return original(graph, *args, **kwargs)

        return replay
