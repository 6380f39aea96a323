"""Watch the job's first steps, which run for real, and decide where it is cancelled.

The job trains three steps of a loader. Its next fetch or model call then never returns: the
checks run in its place (`cancellation.py`). A job that has no loader is cancelled after a few
backward passes, and one that does not train after some seconds.
"""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.util
import os
import shutil
import sys
import threading
import time
from types import FrameType
from typing import Any

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from ... import torchapi
from ...frameworks.schedules import Schedule, schedule_of
from ...record.observer import Observer, RecordedCall
from ...record.operands import locate
from ...record.patches import Function, Patches
from ...record.session import Session
from ...results.preflight import PreflightGap
from ...shadow.trees import mapped
from ...store.records import FetchRecord, TappedOp, Where
from ...store.settings import Settings
from ..batches import LoaderBatch
from ..findings import FIX_IT, WATCH_THE_RUN, Moment, headline
from ..program import Callee, StoredModel
from .accelerate_loaders import AccelerateLoaders
from .cancellation import Cancellation
from .compiling import CompilePatches
from .files import FileWatch
from .loaders import FIRST_STEPS, FirstCall, Loaders, LoaderUse
from .loop_ops import LoopOps
from .modes import FunctionObserver
from .trace import RealStep
from .tracer import LoopTracer, TracedArguments, with_plain_numbers

_UPDATES_WITHOUT_LOADERS = 5
_MOST_UPDATES = 16  # a GAN makes several for each batch
_SECONDS_WITHOUT_TRAINING = 20.0
_LONGEST_COUNTED_GAP = 5.0  # a longer pause between model calls is other work, such as tokenising
_WEIGHT_OF_FETCHES = 1 / 30  # a pass that calls no model, as for statistics, may take longer
_GUARDS_WORDS = "would trigger a device-side assert"


class FirstSteps(Observer):
    """The recorder's observer in a preflight. It pairs each model call with its batch."""

    def __init__(self, settings: Settings, files: FileWatch) -> None:
        self._session = Session(settings, self)
        self._files = files
        self._patches = Patches()
        self._watcher = FunctionObserver(lambda *call: self._ops.run(*call))
        self._loaders = Loaders(self._session.root)
        self._accelerate = AccelerateLoaders(self, self._patches)
        self._reset()

    def _reset(self) -> None:
        session = self._session
        self._loaders.uses.clear()
        self._tracer = LoopTracer(self._is_tracing, lambda frame: locate(session.recorder, frame))
        self.cancellation = Cancellation(session, self._files, self._loaders, self._tracer)
        # A model's call is part of the step's program even without its output.
        self.cancellation.on_cut = lambda: self.call_returned(None)
        self._models: dict[str, StoredModel] = {}
        self._step_of_fetch: dict[int, RealStep] = {}
        self._running_call: tuple[RealStep | None, TracedArguments, RecordedCall] | None = None
        self._last_step: RealStep | None = None
        self._fetching: LoaderUse | None = None
        self._before_backward: dict[LoaderUse, RealStep] = {}  # steps that await a backward pass
        # Held here, since an exception would drop them before the checks read on.
        self._training_iterators: dict[LoaderUse, Any] = {}
        self._ops = LoopOps(self.cancellation, self._is_tracing)
        self._idle_seconds = 0.0
        self._last_tick: float | None = None
        self._last_tick_was_a_call = False
        self._is_open = False

    def start(self) -> None:
        patches = self._patches  # the recorder's own wrappers go around these
        self._loaders.follow(patches, self.is_in_the_loop, self._accelerate.wrap)
        compiling = CompilePatches(lambda: not self.cancellation.is_checking, self._watcher.removed)
        compiling.install(patches)
        patches.wrap(sys, "excepthook", self._excepthook)
        patches.wrap(Optimizer, "__init__", self._optimizer_init)
        register_optimizer_step_post_hook(self._optimizer_stepped)
        os.register_at_fork(after_in_child=self._forked)
        self._session.start()

    def _forked(self) -> None:
        self._watcher.uninstall()
        self._reset()

    def is_in_the_loop(self) -> bool:
        return self._session.listener() is not None

    def _is_tracing(self) -> bool:
        return self.is_in_the_loop() and not (self._tracer.is_full or torchapi.in_backward())

    def open(self) -> None:
        """Begin to watch this process, at a fetch, a model call or a backward pass.

        Launchers and helpers have none of those, and so leave nothing behind.
        """
        self.cancellation.job_moved()
        self._watcher.install()
        self.cancellation.watch_peers()
        if not self._is_open:
            self._is_open = True
            # A process that multiprocessing started runs the second, and never gets to the first.
            atexit.register(self._exited, os.getpid())
            multiprocessing.util.Finalize(None, self._exited, (os.getpid(),), exitpriority=100)

    # Loaders

    def before_fetch(self, iterator: Any) -> tuple[Any] | None:
        self.open()
        with self.cancellation.our_work():
            use = self._loaders.use_of(iterator, sys._getframe())
        substitute = None if self._accelerate.is_fetching else self.next_batch_wanted(use)
        self._fetching = None if substitute else use
        self.cancellation.fetching_thread = None if substitute else threading.get_ident()
        return substitute

    def next_batch_wanted(self, use: LoaderUse | None) -> tuple[Any] | None:
        """Cancel the job if it is time, or return a batch that the checks need it to run."""
        if use is not None and not use.looks_ahead:
            for step in use.steps:
                step.is_over |= step.batch.position < use.fetched - use.held
        self._tick(is_call=False)
        if self.cancellation.loop_thread not in (None, threading.get_ident()):
            return None  # this thread prefetches, and the loop is in the middle of a step
        if not (self.cancellation.is_substituting or self._has_seen_enough()):
            return None
        current = self._tracer.current
        if self.cancellation.is_substituting and current:
            current.is_over = current.use is use
            current.is_cut = not current.is_over
        can_hand = use is not None and use.trains and not use.looks_ahead
        batch = self.cancellation.cancel_at_fetch(use if can_hand else None)
        assert use is not None
        with self.cancellation.our_work():
            value = batch.value
            if use.device is not None:
                value = mapped(value, Tensor, lambda tensor: tensor.to(use.device))
            step = self._tracer.current = RealStep(batch.copy(), use, is_substitute=True)
            use.steps.append(step)
            self._tracer.handed(step, value)
        return (value,)

    def batch_fetched(self, iterator: Any, batch: Any, origin: FetchRecord, is_held: bool) -> None:
        use = self._end_fetch()
        if use is None:
            return
        use.held = int(is_held)
        step, dropped = use.add(LoaderBatch(use.fetched, batch, lambda: origin))
        for each in dropped:
            self._tracer.forget(each)
        known = self._step_of_fetch.items()
        self._step_of_fetch = {number: kept for number, kept in known if kept not in dropped}
        self._step_of_fetch[origin.number] = step
        self._tracer.handed(step, batch)
        if not is_held and all(each.ran or each.is_over for each in use.steps[-2:-1]):
            self._tracer.current = step

    def _end_fetch(self) -> LoaderUse | None:
        """Return the loader that the job was fetching from."""
        use = self._fetching
        self._fetching = None
        self.cancellation.fetching_thread = None
        return use

    def loader_ended(self, iterator: Any, is_held: bool) -> None:
        use = self._end_fetch()
        if use is None:
            return
        use.is_exhausted = True
        use.held = 0
        if self._accelerate.is_fetching:
            return
        is_the_loops = self.cancellation.loop_thread == threading.get_ident()
        if is_the_loops and use.trains and use.ran_whole:
            # The job must not go on to what it does after an epoch.
            self.cancellation.cancel_at_fetch(None)
        self._tracer.current = None

    # Model calls

    def plain_arguments(self, arguments: Any) -> Any:
        with self.cancellation.our_work():
            return with_plain_numbers(arguments)

    def call_recorded(self, args: Any, kwargs: dict[str, Any], call: RecordedCall) -> None:
        frame = sys._getframe()
        self.open()
        self.cancellation.loop_thread = threading.get_ident()
        with self.cancellation.our_work():
            self.cancellation.findings().save_now_and_then()
            given = self._tracer.arguments(args, kwargs, frame)
            step = given.owner or self._step_by_recorder(call)
        self._tick(is_call=True)
        is_new = step is not None and not step.ran
        is_between_steps = is_new or step is None
        if not self.cancellation.is_substituting and self._has_seen_enough(is_new=is_between_steps):
            self.cancellation.cancel(is_mid_step=not is_between_steps)
        with self.cancellation.our_work():
            if step and is_new:
                self._step_began(step, call, frame)
            if step and call.record.grad and not step.reached_backward:
                self._before_backward[step.use] = self._last_step = step
            self._tracer.current = step
            self.cancellation.global_step = call.record.global_step
            self._running_call = step, given, call

    def _step_by_recorder(self, call: RecordedCall) -> RealStep | None:
        """Return the step of a call that got no tensor of a batch, as when text is tokenised."""
        if self.cancellation.is_substituting:
            return self._tracer.current
        known = (self._step_of_fetch.get(fetch.number) for fetch in reversed(call.record.fetches))
        step = next(filter(None, known), None)
        return None if step and step.has_trained and not call.record.grad else step

    def _step_began(self, step: RealStep, call: RecordedCall, frame: FrameType) -> None:
        if step.is_substitute:
            step.ran = True
            return
        use = step.use
        use.step_began(step)
        if use.start is not None:
            return
        record = call.record
        trainers = self._session.recorder.trainers
        trainer = trainers.running(frame)
        schedule = Schedule()
        with contextlib.suppress(AttributeError, TypeError):  # its version keeps plans elsewhere
            engine = trainers.engine and trainers.engine()
            schedule = schedule_of(trainer, engine, record.phase != "eval")
        moment = Moment(record.step, record.global_step, record.phase)
        use.start = FirstCall(step.batch.position, moment, schedule, trainer)
        use.was_preloaded = use.is_exhausted and use.last_dropped >= 0

    def call_returned(self, output: Any) -> None:
        self.cancellation.job_moved()
        running = self._running_call
        self._running_call = None
        if running is None:
            return
        step, given, call = running
        if step is None or step.generates:
            return
        with self.cancellation.our_work():
            if call.record.model is None:
                what = "the job makes new models too often for each one to be described"
                self.cancellation.findings().note(PreflightGap(what, WATCH_THE_RUN))
                return
            callee = Callee(self._stored_model(call), call.record, call.blobs)
            self._tracer.called(callee, given, output)
            step.generates = call.record.phase == "generate"  # the trace then ends at the prompt

    def _stored_model(self, call: RecordedCall) -> StoredModel:
        """Return a copy, since the recorder lets go of a model that is no longer called."""
        if call.model_file not in self._models:
            name = os.path.join(self.cancellation.findings().folder, f"model-{len(self._models)}")
            self._models[call.model_file] = StoredModel(shutil.copy(call.model_file, name))
        return self._models[call.model_file]

    def op_checked(self, where: Where, passed: list[TappedOp]) -> None:
        self._ops.loop_checks += where == "loop"
        step = self._running_call and self._running_call[0]
        if where == "model" and step and not step.generates:
            step.seen_in_models += passed

    # Progress

    def backward_began(self) -> None:
        self.open()
        if self.cancellation.is_substituting or self.cancellation.updates >= 2 * _MOST_UPDATES:
            self.cancellation.cancel(is_mid_step=False, at_backward=True)

    def backward_ended(self) -> None:
        self.cancellation.job_moved()
        self.cancellation.updates += 1
        self._idle_seconds = 0.0
        self._last_tick = None
        steps = self._before_backward
        self._before_backward = {}
        current = self._tracer.current
        if not steps and current and current.ran:
            # Its models are frozen, and the loop holds the weights.
            steps[current.use] = self._last_step = current
        for use, step in steps.items():  # a step may take a batch of each of several loaders
            is_in_use = use.iterator() is not None and not (step.is_over or use.ran_whole)
            if step is self._last_step or is_in_use:
                step.reached_backward = True
                use.trains = True
                self._training_iterators[use] = use.iterator()
        if steps and self._last_step and _is_trainers_last_step(self._last_step.use):
            # The trainer would now save, and call its run complete.
            self.cancellation.cancel(is_mid_step=False)

    def _optimizer_stepped(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        """Count an update whose gradients came from `autograd.grad`, with no backward pass."""
        if self._last_tick is not None and self._is_open and self.is_in_the_loop():
            self.backward_began()
            self.backward_ended()

    def _tick(self, is_call: bool) -> None:
        """Count the time since the last model call or fetch as time without training."""
        now = time.monotonic()
        if self._last_tick is not None:
            weight = 1.0 if is_call or self._last_tick_was_a_call else _WEIGHT_OF_FETCHES
            self._idle_seconds += min(now - self._last_tick, _LONGEST_COUNTED_GAP) * weight
        self._last_tick = now
        self._last_tick_was_a_call = is_call

    def _has_seen_enough(self, is_new: bool = True) -> bool:
        updates = self.cancellation.updates
        if self._idle_seconds > _SECONDS_WITHOUT_TRAINING or self._tracer.is_full:
            return True
        if steps_run := [use.steps_run for use in self._loaders.uses.values() if use.trains]:
            # A loop may add up the losses of several batches, or next take another loader's batch.
            needed = _MOST_UPDATES if self._before_backward else FIRST_STEPS
            return is_new and (max(steps_run) >= needed or updates >= _MOST_UPDATES)
        if self.cancellation.is_fed_by_a_peer:
            return updates >= FIRST_STEPS
        if self._loaders.made or self._loaders.uses:
            return updates >= _MOST_UPDATES
        return updates >= _UPDATES_WITHOUT_LOADERS

    # Endings

    def recorder_failed(self, error: Exception) -> None:
        self.cancellation.fail(error)

    def _optimizer_init(self, original: Function) -> Function:
        def __init__(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            self.cancellation.means_to_train = True

        return __init__

    def _excepthook(self, original: Function) -> Function:
        def excepthook(kind: type, error: BaseException, trace: Any) -> None:
            if self._is_open and _GUARDS_WORDS in str(error):
                self.cancellation.guard_stopped(error)
                self.cancellation.cancel(is_mid_step=True)
            if not (self.cancellation.is_substituting or isinstance(error, KeyboardInterrupt)):
                original(kind, error, trace)
            if self._is_open and not isinstance(error, KeyboardInterrupt):
                self.cancellation.cancel(is_mid_step=True, why=self._death(error))

        return excepthook

    def _death(self, error: BaseException) -> PreflightGap:
        step = self._tracer.current
        where = f" on batch {step.batch.position:,}" if step and step.is_substitute else ""
        return PreflightGap(f"the job raised {headline(error)}{where}", FIX_IT)

    def _exited(self, pid: int) -> None:
        if pid == os.getpid():
            self.cancellation.process_ends()


def _is_trainers_last_step(use: LoaderUse) -> bool:
    if not (use.trains and use.start and use.start.trainer):
        return False
    planned = use.start.schedule.left
    return use.ran_whole or (planned is not None and use.steps_run >= planned)
