"""The points at which the job is intercepted. Each one hands the job's own call on, unchanged.

Whatever looks at the job's objects goes through `gate.safely`, so that nothing of ours can raise
into the job.
"""

from __future__ import annotations

import functools
import sys
import weakref
from types import FrameType
from typing import Any

import torch
from torch.nn import Module
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import torchapi
from ..cuda.rules import OpRule, rules_by_op
from ..frameworks.libraries import READS_AHEAD
from ..frameworks.wrappers import is_transparent, wrapper_kind
from ..torchapi import Args, Kwargs, is_dynamo_tracing
from . import context
from .audit import may_hold_a_kernel
from .calls import Invocation, RunningCall, call_ended, record_call
from .gate import NO_SPANS, RecordingGate
from .graphs import GraphHooks
from .model.reach import is_user_function, models_in
from .nan.autograd import next_number
from .operands import check_limits, readable_limits
from .patches import Function, Patches
from .recorder import Recorder
from .samples.lineage import follow_datasets
from .samples.loaders import follow_loaders


def install_hooks(gate: RecordingGate, patches: Patches) -> None:
    """Intercept the job until ``patches`` are undone."""
    graphs = GraphHooks(gate, patches)
    call = Module.__call__
    patches.wrap(Module, "__call__", functools.partial(_module_call, gate, graphs))
    torchapi.trace_in_its_place(Module.__call__, call)
    patches.wrap(torchapi.LoaderIterator, "__next__", functools.partial(_loader_next, gate))
    patches.wrap(sys, "excepthook", functools.partial(_excepthook, gate))
    patches.wrap(torch, "compile", functools.partial(_compile, gate))
    if hasattr(*torchapi.BACKWARD_ENTRY):
        patches.wrap(*torchapi.BACKWARD_ENTRY, functools.partial(_backward, gate))
        patches.on_undo(register_optimizer_step_post_hook(_after_update(gate)).remove)
    follow_loaders(
        patches,
        lambda action, *args: gate.safely(lambda recorder: action(recorder.iterators, *args)),
        lambda state: gate.recorder.loader_restarted(state),
    )
    follow_datasets(patches)
    if torchapi.CAN_TAP:
        taps = {op: _tap(gate, graphs, op, rule) for op, rule in rules_by_op().items()}
        patches.on_undo(torchapi.register_taps(taps))


def _run_model(
    gate: RecordingGate, running: RunningCall, run: Function, /, *args: Any, **kwargs: Any
) -> Any:
    """Run a call that has been recorded, and then record what was noted while it ran."""
    thread = gate.thread
    trace = running.trace
    thread.inside = "model"
    thread.running = running
    if running.outlines is None:
        thread.spans = trace.spans if trace else NO_SPANS
    try:
        output = run(*args, **kwargs)
    except BaseException as error:
        thread.inside = thread.running = thread.spans = None
        if running.replica is None:
            gate.safely(call_ended, running, False)
        if isinstance(error, Exception):
            gate.safely(Recorder.ended, error, False)
        raise
    finally:
        if trace:
            trace.end = next_number()
    thread.inside = thread.running = thread.spans = None
    has_news = (
        running.audit
        or running.description is not None
        or running.graphs_before != torchapi.compiled_graphs()
    )
    if has_news and running.replica is None:
        gate.safely(call_ended, running, True)
    return output


torchapi.hide_from_dynamo(_run_model, callees_too=False)


def _module_call(gate: RecordingGate, graphs: GraphHooks, original: Function) -> Function:
    """Return the replacement of `Module.__call__`, which records a model's outermost call."""
    thread = gate.thread
    can_stand_in = torchapi.only_picks_call_impl(original)

    def __call__(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        # Every module of every step comes through these lines. They stand in for torch's frame,
        # and call no Python function but the module's own.
        spans = thread.spans
        if spans is not None and can_stand_in and self._compiled_call_impl is None:
            if spans is NO_SPANS:
                return self._call_impl(*args, **kwargs)
            first = next_number()
            output = self._call_impl(*args, **kwargs)
            spans += id(self), first, next_number()
            return output
        if thread.inside:
            first = next_number()
            ops_before = ops_so_far()
            output = original(self, *args, **kwargs)
            note_inner_call(self, args, kwargs, output, first, ops_before)
            return output
        given = args, kwargs
        observer = gate.listener() if gate.observer else None
        if observer:
            args, kwargs = observer.plain_arguments(given)
        running = enter(self, args, kwargs)
        if running is None:
            return original(self, *args, **kwargs)
        if observer is None or running.recorded is None:
            return _run_model(gate, running, original, self, *args, **kwargs)
        observer.call_recorded(*given, running.recorded)
        output = _run_model(gate, running, original, self, *args, **kwargs)
        observer.call_returned(output)
        return output

    def enter(module: Module, args: Args, kwargs: Kwargs) -> RunningCall | None:
        context_of_call = torchapi.context_of_call() if gate.on else None
        # Under a transform, each op is checked on its own.
        if context_of_call not in ("plain", "graph-capture"):
            return None
        call = Invocation(module, args, kwargs, sys._getframe(2), torch.is_grad_enabled())
        return gate.safely(begin, call, context_of_call == "graph-capture")

    def begin(recorder: Recorder, call: Invocation, is_captured: bool) -> RunningCall | None:
        state = call.module.__dict__
        if state.get("_is_replica"):  # DataParallel's thread: the whole batch is already recorded
            audit = gate.replicated.audit if gate.replicated else None
            return RunningCall(audit, replica=context.current_device())
        wrapper = wrapper_kind(call.module)
        if (wrapper or "forward" in state) and is_transparent(call.module, wrapper):
            if wrapper == "DeepSpeedEngine":
                recorder.trainers.engine = weakref.ref(call.module)
            return None
        if is_captured:
            return graphs.remember_call(recorder, call)
        running = record_call(recorder, call, wrapper)
        if wrapper == "DataParallel":
            gate.replicated = running
        if recorder.gpu is not None and not graphs.is_watching:
            graphs.watch()
        return running

    def ops_so_far() -> int:
        running = thread.running
        return len(running.audit.entries) if running and running.audit else 0

    def note_inner_call(
        module: Module, args: Args, kwargs: Kwargs, output: Any, first: int, ops_before: int
    ) -> None:
        running = thread.running
        if running is None or torchapi.context_of_call() == "tracing":
            return
        if running.trace:
            running.trace.spans += id(module), first, next_number()
        outlines = running.outlines
        if outlines and may_hold_a_kernel(module):
            gate.safely(
                lambda _: outlines.note(module, args, kwargs, output, ops_so_far() - ops_before)
            )

    for helper in (enter, ops_so_far, note_inner_call):
        torchapi.hide_from_dynamo(helper, callees_too=True)
    return __call__


def _compile(gate: RecordingGate, original: Function) -> Function:
    """Return the replacement of `torch.compile`."""

    def compile(*args: Any, **kwargs: Any) -> Any:
        compiled = original(*args, **kwargs)
        if is_dynamo_tracing() or not args:
            return compiled
        return gate.safely(lambda _: _recorded_step(gate, args[0], compiled)) or compiled

    return compile


def _recorded_step(gate: RecordingGate, function: Any, compiled: Any) -> Function | None:
    """Return ``compiled`` in a wrapper that records its calls, or None if it needs none.

    A compiled function of the user's hides the model calls inside it.
    """
    if compiled is function or not is_user_function(function):
        return None
    if getattr(function, "__name__", "") == "forward":
        return None

    def begin(
        recorder: Recorder, args: Args, kwargs: Kwargs, frame: FrameType, grad: bool
    ) -> RunningCall | None:
        models = models_in(function, args, kwargs)
        if not models:
            return None
        call = Invocation(models[0], args, kwargs, frame, grad, function)
        return record_call(recorder, call, wrapper_kind(models[0]))

    def enter(args: Args, kwargs: Kwargs) -> RunningCall | None:
        if gate.thread.inside or not gate.on or torchapi.context_of_call() != "plain":
            return None
        return gate.safely(begin, args, kwargs, sys._getframe(2), torch.is_grad_enabled())

    @functools.wraps(compiled)
    def step(*args: Any, **kwargs: Any) -> Any:
        running = None if is_dynamo_tracing() else enter(args, kwargs)
        if running is None:
            return compiled(*args, **kwargs)
        return _run_model(gate, running, compiled, *args, **kwargs)

    torchapi.hide_from_dynamo(enter, callees_too=True)
    torchapi.hide_from_dynamo(step, callees_too=False)
    return step


def _loader_next(gate: RecordingGate, original: Function) -> Function:
    """Return the replacement of a DataLoader iterator's `__next__`, which records each batch."""
    thread = gate.thread

    def __next__(self: Any) -> Any:
        if thread.inside:
            return original(self)
        caller = sys._getframe().f_back
        reads_ahead = caller is not None and caller.f_globals.get("__name__") == READS_AHEAD
        observer = gate.listener() if gate.observer else None
        if observer and (substitute := observer.before_fetch(self)):
            return substitute[0]
        thread.inside = "loader"
        thread.spans = NO_SPANS
        try:
            batch = original(self)
        except StopIteration:
            thread.inside = thread.spans = None
            gate.safely(Recorder.loader_finished, self)
            if observer:
                observer.loader_ended(self, reads_ahead)
            raise
        finally:
            thread.inside = thread.spans = None
        gate.safely(Recorder.fetched, self, batch, reads_ahead)
        return batch

    return __next__


def _backward(gate: RecordingGate, original: Function) -> Function:
    """Return the replacement of the function that every backward pass goes through."""

    def run_backward(*args: Any, **kwargs: Any) -> Any:
        is_the_jobs_own = (
            kwargs.get("accumulate_grad") and not gate.thread.inside and not torchapi.in_backward()
        )
        observer = gate.listener() if gate.observer and is_the_jobs_own else None
        if observer:
            observer.backward_began()
        if is_the_jobs_own:
            roots = args[0] if args and type(args[0]) is tuple else ()
            gate.safely(Recorder.backward_began, roots)
        try:
            result = original(*args, **kwargs)
        except Exception as error:
            gate.safely(Recorder.ended, error, False)
            raise
        if is_the_jobs_own:
            keeps_graph = len(args) > 2 and args[2] is True
            gate.safely(Recorder.backward_ended, keeps_graph)
        if observer:
            observer.backward_ended()
        return result

    return run_backward


def _after_update(gate: RecordingGate) -> Function:
    def hook(optimizer: object, args: object, kwargs: object) -> None:
        if not is_dynamo_tracing():
            gate.safely(Recorder.optimizer_stepped, optimizer)

    torchapi.hide_from_dynamo(hook, callees_too=True)
    return hook


def _excepthook(gate: RecordingGate, original: Function) -> Function:
    def excepthook(kind: type, error: BaseException, traceback: Any) -> Any:
        gate.safely(Recorder.ended, error, True)
        return original(kind, error, traceback)

    return excepthook


def _tap(gate: RecordingGate, graphs: GraphHooks, op: torchapi.Op, rule: OpRule) -> Function:
    """Return the kernel that checks an asserting op's operands, and then launches it."""
    thread = gate.thread
    launch, below = torchapi.redispatcher(op)
    # Inside a model, a replay can compute such an op's operands, so the job need not read them.
    left_to_replay = not (rule.rule.needs_recording or gate.settings.guard)

    def look(
        recorder: Recorder, args: Args, kwargs: Kwargs, caller: FrameType, is_captured: bool
    ) -> Exception | None:
        if torchapi.in_fake_kernel():  # as when DTensor works out an op's sharding in torch 2.10
            return None
        where = thread.inside or "loop"
        if is_captured:
            graphs.remember_op(recorder, rule, args, kwargs, caller, where)
            return None
        running = thread.running
        if running and running.audit and not running.audit.is_void:
            # What an audit keeps would lie in the pool of the CUDA graph that Inductor is making.
            if torchapi.runs_compiled_code(caller, _run_model.__code__):
                running.audit.is_void = True
                recorder.writer.note_blind_spot("compiled-model")
            else:
                running.audit.note(rule, args, kwargs, caller, running.replica or 0)
        if left_to_replay and where == "model":
            return None
        name, limits = readable_limits(recorder, rule, args, kwargs, caller)
        return check_limits(recorder, name, limits, caller, where, arguments=args)

    def tap(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        running = thread.running
        skip = thread.busy or (left_to_replay and running is not None and running.audit is None)
        context_of_call = None if skip else torchapi.context_of_call()
        if context_of_call in (None, "backward", "tracing"):
            return launch(keys & below, *args, **kwargs)
        is_captured = context_of_call == "graph-capture"
        refusal = gate.safely(look, args, kwargs, sys._getframe().f_back, is_captured)
        if refusal is not None:
            raise refusal
        thread.busy = True  # embedding runs on index_select, and is one op to the user
        try:
            return launch(keys & below, *args, **kwargs)
        finally:
            thread.busy = False

    torchapi.hide_from_dynamo(tap, callees_too=True)
    return tap
