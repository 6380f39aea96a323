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
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from ... import torchapi
from ...frameworks.schedules import Schedule, schedule_of
from ...record.observer import Observer, RecordedCall
from ...record.operands import locate
from ...record.patches import Patches
from ...record.session import Session
from ...shadow.trees import mapped
from ...store.records import FetchRecord, TappedOp, Where
from ...store.settings import Settings
from ..batches import Batch
from ..findings import FIX_IT, WATCH_THE_RUN, Moment, Unchecked, headline
from ..program import Callee, StoredModel
from .accelerate_loaders import AccelerateLoaders
from .cancellation import Cancellation
from .compiling import Compiling
from .files import FileWatch
from .loaders import FIRST_STEPS, Loaders, LoaderUse, Start
from .loop_ops import LoopOps
from .modes import Watcher
from .trace import RealStep
from .tracer import Arguments, Tracer, without_numbers

Function = Callable[..., Any]
_UPDATES_WITHOUT_LOADERS = 5
_MOST_UPDATES = 16  # a GAN makes several for each batch
_SECONDS_WITHOUT_TRAINING = 20.0
_LONGEST_COUNTED_GAP = (
    5.0  # a longer pause between two model calls is other work, such as tokenising
)
_WEIGHT_OF_FETCHES = (
    1 / 30
)  # a pass that calls no model, as for statistics, may take that much longer
_GUARDS_WORDS = "would trigger a device-side assert"


class FirstSteps(Observer):
    def __init__(self, settings: Settings, files: FileWatch) -> None:
        self._session = Session(settings, self)
        self._files = files
        self._patches = Patches()
        self._watcher = Watcher(lambda *call: self._ops.run(*call))
        self._loaders = Loaders(self._session.root)
        self._accelerate = AccelerateLoaders(self, self._patches)
        self._reset()

    def _reset(self) -> None:
        self._loaders.uses.clear()
        self._tracer = Tracer(self._is_tracing, lambda frame: locate(self._session.recorder, frame))
        self.end = Cancellation(self._session, self._files, self._loaders, self._tracer)
        self.end.on_cut = lambda: self.call_returned(
            None
        )  # a model's call teaches without its output too
        self._models: dict[str, StoredModel] = {}
        self._step_of_fetch: dict[int, RealStep] = {}
        self._call: tuple[RealStep | None, Arguments, RecordedCall] | None = None  # that is running
        self._last_step: RealStep | None = None
        self._fetching: LoaderUse | None = None
        self._before_backward: dict[
            LoaderUse, RealStep
        ] = {}  # steps whose calls await their backward pass
        self._training_iterators: dict[
            LoaderUse, Any
        ] = {}  # an exception would drop them before they are read on
        self._ops = LoopOps(self.end, self._is_tracing)
        self._idle_seconds = 0.0
        self._last_tick: float | None = None
        self._last_tick_was_a_call = False
        self._is_open = False

    def start(self) -> None:
        patches = self._patches  # the recorder's own wrappers go around these
        self._loaders.follow(patches, self.is_in_the_loop, self._accelerate.wrap)
        Compiling(lambda: not self.end.is_checking, self._watcher.removed).install(patches)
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
        """At the first fetch, model call or backward pass, so that launchers and helpers leave nothing."""
        self.end.job_moved()
        self._watcher.install()
        self.end.watch_peers()
        if not self._is_open:
            self._is_open = True
            # A process that multiprocessing started runs the second, and never gets to the first.
            atexit.register(self._exited, os.getpid())
            multiprocessing.util.Finalize(None, self._exited, (os.getpid(),), exitpriority=100)

    # Loaders

    def before_fetch(self, iterator: Any) -> tuple[Any] | None:
        self.open()
        with self.end.our_work():
            use = self._loaders.use_of(iterator, sys._getframe())
        substitute = None if self._accelerate.is_fetching else self.next_batch_wanted(use)
        self._fetching = None if substitute else use
        self.end.fetching_thread = None if substitute else threading.get_ident()
        return substitute

    def next_batch_wanted(self, use: LoaderUse | None) -> tuple[Any] | None:
        """The loop asks for a batch. Returns a substitute, if the checks need one to run."""
        if use is not None and not use.looks_ahead:
            for step in use.steps:
                step.is_over |= step.batch.position < use.fetched - use.held
        self._tick(is_call=False)
        if self.end.loop_thread not in (None, threading.get_ident()):
            return None  # this thread prefetches, and the loop is in the middle of a step
        if not (self.end.is_substituting or self._has_seen_enough()):
            return None
        current = self._tracer.current
        if self.end.is_substituting and current:
            current.is_over = current.use is use
            current.is_cut = not current.is_over
        can_hand = use is not None and use.trains and not use.looks_ahead
        batch = self.end.cancel_at_fetch(use if can_hand else None)
        assert use is not None
        with self.end.our_work():
            value = batch.value
            if use.device is not None:
                value = mapped(value, Tensor, lambda tensor: tensor.to(use.device))
            step = self._tracer.current = RealStep(batch.copy(), use, is_substitute=True)
            use.steps.append(step)
            self._tracer.handed(step, value)
        return (value,)

    def batch_fetched(self, iterator: Any, batch: Any, origin: FetchRecord, is_held: bool) -> None:
        use, self._fetching = self._fetching, None
        self.end.fetching_thread = None
        if use is None:
            return
        use.held = int(is_held)
        step, dropped = use.add(Batch(use.fetched, batch, lambda: origin))
        for each in dropped:
            self._tracer.forget(each)
        self._step_of_fetch = {
            n: kept for n, kept in self._step_of_fetch.items() if kept not in dropped
        }
        self._step_of_fetch[origin.number] = step
        self._tracer.handed(step, batch)
        if not is_held and all(each.ran or each.is_over for each in use.steps[-2:-1]):
            self._tracer.current = step

    def loader_ended(self, iterator: Any, is_held: bool) -> None:
        use, self._fetching = self._fetching, None
        self.end.fetching_thread = None
        if use is None:
            return
        use.is_exhausted = True
        use.held = 0
        if self._accelerate.is_fetching:
            return
        is_the_loops = self.end.loop_thread == threading.get_ident()
        if is_the_loops and use.trains and use.ran_whole:
            self.end.cancel_at_fetch(None)  # the job must not go on to what it does after an epoch
        self._tracer.current = None

    # Model calls

    def plain_arguments(self, arguments: Any) -> Any:
        with self.end.our_work():
            return without_numbers(arguments)

    def call_recorded(self, args: Any, kwargs: dict[str, Any], call: RecordedCall) -> None:
        frame = sys._getframe()
        self.open()
        self.end.loop_thread = threading.get_ident()
        with self.end.our_work():
            self.end.findings().save_now_and_then()
            given = self._tracer.arguments(args, kwargs, frame)
            step = given.owner or self._step_by_recorder(call)
        self._tick(is_call=True)
        is_new = step is not None and not step.ran
        is_between_steps = is_new or step is None
        if not self.end.is_substituting and self._has_seen_enough(is_new=is_between_steps):
            self.end.cancel(is_mid_step=not is_between_steps)
        with self.end.our_work():
            if step and is_new:
                self._step_began(step, call, frame)
            if step and call.record.grad and not step.reached_backward:
                self._before_backward[step.use] = self._last_step = step
            self._tracer.current = step
            self.end.global_step = call.record.global_step
            self._call = step, given, call

    def _step_by_recorder(self, call: RecordedCall) -> RealStep | None:
        """For a call that takes no tensor of a batch, as when the loop tokenises text."""
        if self.end.is_substituting:
            return self._tracer.current
        known = (self._step_of_fetch.get(fetch.number) for fetch in reversed(call.record.fetches))
        step = next(filter(None, known), None)
        return None if step and step.has_trained and not call.record.grad else step

    def _step_began(self, step: RealStep, call: RecordedCall, frame: FrameType) -> None:
        use, record = step.use, call.record
        if step.is_substitute:
            step.ran = True
            return
        use.step_began(step)
        if use.start is None:
            trainers = self._session.recorder.trainers
            trainer = trainers.running(frame)
            schedule = Schedule()
            with contextlib.suppress(
                AttributeError, TypeError
            ):  # a version that keeps its plans elsewhere
                schedule = schedule_of(
                    trainer, trainers.engine and trainers.engine(), record.phase != "eval"
                )
            moment = Moment(record.step, record.global_step, record.phase)
            use.start = Start(step.batch.position, moment, schedule, trainer)
            use.was_preloaded = use.is_exhausted and use.last_dropped >= 0

    def call_returned(self, output: Any) -> None:
        self.end.job_moved()
        running, self._call = self._call, None
        if running is None:
            return
        step, given, call = running
        if step is None or step.generates:
            return
        with self.end.our_work():
            if call.record.model is None:
                what = "the job makes new models too often for each one to be described"
                self.end.findings().note(Unchecked(what, WATCH_THE_RUN))
                return
            self._tracer.called(
                Callee(self._stored_model(call), call.record, call.blobs), given, output
            )
            step.generates = call.record.phase == "generate"  # the trace then ends at the prompt

    def _stored_model(self, call: RecordedCall) -> StoredModel:
        """A copy, since the recorder lets go of a model that is no longer called."""
        if call.model_file not in self._models:
            name = os.path.join(self.end.findings().folder, f"model-{len(self._models)}")
            self._models[call.model_file] = StoredModel(shutil.copy(call.model_file, name))
        return self._models[call.model_file]

    def op_checked(self, where: Where, passed: list[TappedOp]) -> None:
        self._ops.loop_checks += where == "loop"
        step = self._call and self._call[0]
        if where == "model" and step and not step.generates:
            step.seen_in_models += passed

    # Progress

    def backward_began(self) -> None:
        self.open()
        if self.end.is_substituting or self.end.updates >= 2 * _MOST_UPDATES:
            self.end.cancel(is_mid_step=False, at_backward=True)

    def backward_ended(self) -> None:
        self.end.job_moved()
        self.end.updates += 1
        self._idle_seconds = 0.0
        self._last_tick = None
        steps, self._before_backward = self._before_backward, {}
        current = self._tracer.current
        if (
            not steps and current and current.ran
        ):  # its models are frozen, and the loop holds the weights
            steps[current.use] = self._last_step = current
        for use, step in steps.items():  # a step may take a batch of each of several loaders
            is_in_use = use.iterator() is not None and not (step.is_over or use.ran_whole)
            if step is self._last_step or is_in_use:
                step.reached_backward = use.trains = True
                self._training_iterators[use] = use.iterator()
        last = self._last_step if steps else None
        start = last.use.start if last and last.use.trains else None
        if last and start and start.trainer:
            left = start.schedule.left
            if last.use.ran_whole or (left is not None and last.use.steps_run >= left):
                self.end.cancel(
                    is_mid_step=False
                )  # the trainer would now save, and call its run complete

    def _optimizer_stepped(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        """A job that takes its gradients from `autograd.grad` trains with no backward pass that we hear of."""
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
        end = self.end
        if self._idle_seconds > _SECONDS_WITHOUT_TRAINING or self._tracer.is_full:
            return True
        training = [use for use in self._loaders.uses.values() if use.trains]
        if training:
            # A loop may add up the losses of several batches, or be about to take another loader's batch.
            needed = _MOST_UPDATES if self._before_backward else FIRST_STEPS
            has_enough = (
                any(use.steps_run >= needed for use in training) or end.updates >= _MOST_UPDATES
            )
            return has_enough and is_new
        if end.is_fed_by_a_peer:
            return end.updates >= FIRST_STEPS
        has_loaders = bool(self._loaders.made or self._loaders.uses)
        return end.updates >= (_MOST_UPDATES if has_loaders else _UPDATES_WITHOUT_LOADERS)

    # Endings

    def recorder_failed(self, error: Exception) -> None:
        self.end.fail(error)

    def _optimizer_init(self, original: Function) -> Function:
        def __init__(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            self.end.means_to_train = True

        return __init__

    def _excepthook(self, original: Function) -> Function:
        def excepthook(kind: type, error: BaseException, trace: Any) -> None:
            if self._is_open and _GUARDS_WORDS in str(error):
                self.end.guard_stopped(error)
                self.end.cancel(is_mid_step=True)
            if not (self.end.is_substituting or isinstance(error, KeyboardInterrupt)):
                original(kind, error, trace)
            if self._is_open and not isinstance(error, KeyboardInterrupt):
                self.end.cancel(is_mid_step=True, why=self._death(error))

        return excepthook

    def _death(self, error: BaseException) -> Unchecked:
        step = self._tracer.current
        where = f" on batch {step.batch.position:,}" if step and step.is_substitute else ""
        return Unchecked(f"the job raised {headline(error)}{where}", FIX_IT)

    def _exited(self, pid: int) -> None:
        if pid == os.getpid():
            self.end.process_ends()
