"""A recording session under the guard, with the hooks that a preflight adds."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.util
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

from ... import torchapi
from ...errors import GuardError
from ...frameworks.callsite import user_source
from ...record import session as recording
from ...record.calls import Invocation
from ...record.nan.watch import NanWatch
from ...record.operands import Caller, locate
from ...record.recorder import Recorder
from ...shadow.stops import headline
from ...store.filing.events import OpSite
from ...store.records import Where
from ...store.settings import Settings
from ..findings import Unchecked
from ..judge import WATCH_THE_RUN
from .callees import Callees
from .defuser import Defuser
from .saves import SaveBarrier
from .takeover import HandedTrail, HandedTrails, JobOver, Takeover
from .tracer import Tracer, without_numbers

Function = Callable[..., Any]
# A job that takes this many steps without a new batch from a loader will not be taken over.
_MOST_IDLE_UPDATES, _MOST_IDLE_CALLS = 16, 2000
_NO_LOADER = "its batches do not come from a DataLoader, or not in a way that could be followed"


class _Recorder(Recorder):
    loop_checks = 0
    updates = 0

    def site_of_op(self, frame: FrameType, where: Where) -> OpSite:
        self.loop_checks += where == "loop"
        return super().site_of_op(frame, where)

    def backward_ran(self, *args: Any) -> None:
        self.updates += 1
        super().backward_ran(*args)


class _Loop(threading.local):
    """What the thread that runs the job's loop is in the middle of."""

    modes: contextlib.ExitStack | None = None  # while it is being watched
    in_call = False
    in_loader = False


class _Watcher(TorchFunctionMode):
    def __init__(self, session: PreflightSession) -> None:
        super().__init__()
        self._session = session

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._session.run_op(function, args, kwargs or {})


class PreflightSession(recording.Session):
    recorder: _Recorder

    def __init__(self, settings: Settings) -> None:
        self._loop = _Loop()
        super().__init__(settings)
        self._barrier = SaveBarrier(settings.run_dir, self._is_in_the_loop, self._end)

    def reset(self, forked_as: tuple[int, int] | None = None) -> None:
        super().reset(forked_as)
        self.recorder = _Recorder(self.settings, self.root, NanWatch(self.safely), forked_as)
        self.recorder.trails = HandedTrails()
        self._tracer = Tracer(self._is_tracing, self._locate)
        self._takeover, self._callees = Takeover(self.recorder, self._tracer), Callees()
        self._idle_since, self._idle_calls = 0, 0

    def start(self) -> None:
        patches = self._patches  # the recorder's own wrappers go around these
        patches.wrap(Module, "__call__", self._module_call)
        patches.wrap(torchapi.LoaderIterator, "__next__", self._loader_next)
        patches.wrap(torchapi.LoaderIterator, "_next_index", self._next_index)
        patches.wrap(DataLoader, "__init__", self._loader_init)
        patches.wrap(sys, "excepthook", self._excepthook)
        self._barrier.install()
        super().start()

    def forked(self) -> None:
        self._unwatch()
        self._loop.in_loader = False
        super().forked()

    def safely(self, action: Function, *args: Any) -> Any:
        if args and type(args[0]) is Invocation:
            args[0].args, args[0].kwargs = without_numbers((args[0].args, args[0].kwargs))
        was_on = self.on
        result = super().safely(action, *args)
        if was_on and not self.on:
            self._end("the recorder stopped", blocks_clean=True)
        return result

    def _give_up(self, error: Exception) -> None:
        self._report_own_error(error)
        self.on = False

    def _report_own_error(self, error: Exception) -> None:
        traceback.print_exception(error)
        if inspector := self._takeover.inspector:
            what = f"replay's own code failed ({headline(error)})"
            inspector.note(Unchecked(what, "report it as a bug in replay, with the traceback in the job's output"))
            inspector.findings.save()

    def _is_in_the_loop(self) -> bool:
        return not (self.thread.inside or self.thread.busy) and torch.utils.data.get_worker_info() is None

    def _is_tracing(self) -> bool:
        is_open = not (self._takeover.is_finished or self._tracer.is_full)
        return self._loop.modes is not None and is_open and self._is_in_the_loop() and not torchapi.in_backward()

    def _locate(self, frame: FrameType) -> Caller:
        return locate(self.recorder, frame)

    def _watch(self) -> None:
        if self._loop.modes is None:
            self._loop.modes = contextlib.ExitStack()
            self._loop.modes.enter_context(_Watcher(self))
            self._loop.modes.enter_context(Defuser(self._guard_stopped))

    def _unwatch(self) -> None:
        modes, self._loop.modes = self._loop.modes, None
        if modes is not None:
            modes.close()

    @contextlib.contextmanager
    def _ours(self) -> Iterator[None]:
        """Our own work: the recorder does not see it, and an error in it ends the job and not the report."""
        was_busy, self.thread.busy = self.thread.busy, True
        try:
            yield
        except (StopIteration, GuardError):
            raise
        except Exception as error:
            self._report_own_error(error)
            self._takeover.is_finished = True
            raise JobOver from None
        finally:
            self.thread.busy = was_busy

    def _end(self, why: str, blocks_clean: bool = False) -> NoReturn:
        self._unwatch()
        with self._ours():
            self._callees.refresh()
            self._takeover.end(why, blocks_clean)

    def _finish(self, cut_short: Unchecked | None = None) -> None:
        self._unwatch()
        with contextlib.suppress(JobOver), self._ours():
            self._callees.refresh()
            self._takeover.finish(cut_short)

    def run_op(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run = _one_hot if function is F.one_hot else function
        if not self._is_tracing():
            return run(*args, **kwargs)
        with self._ours(), torchapi.unobserved():
            follows = self._tracer.follows(args, kwargs)
            given = self._tracer.arguments(args, kwargs, sys._getframe()) if follows else None
        checks = self.recorder.loop_checks
        result = run(*args, **kwargs)
        was_checked = self.recorder.loop_checks != checks
        if given is None and not was_checked:
            return result
        with self._ours(), torchapi.unobserved():
            given = given or self._tracer.arguments(args, kwargs, sys._getframe())
            return self._tracer.ran(function, given, result, was_checked)

    def _guard_stopped(self, error: GuardError) -> None:
        with self._ours():
            self._open()
            self._takeover.guard_stopped(error)

    def _open(self) -> None:
        if self._takeover.inspector is None:
            self._takeover.open()
            # A process that multiprocessing started runs the second, and may never get to the first.
            atexit.register(self._finish)
            multiprocessing.util.Finalize(None, self._finish, exitpriority=100)

    def _module_call(self, original: Function) -> Function:
        def __call__(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            is_outermost = self.thread.inside == "model" and not (self._loop.in_call or self.thread.busy)
            if not is_outermost or vars(module).get("_is_replica"):
                return original(module, *args, **kwargs)
            self._loop.in_call = True
            try:
                return self._call_model(original, module, args, kwargs)
            finally:
                self._loop.in_call = False

        return __call__

    def _call_model(self, original: Function, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tracer, frame = self._tracer, sys._getframe()
        if self._takeover.is_finished:  # the job caught our exit
            raise JobOver
        self._watch()
        with self._ours(), torchapi.unobserved():
            self._open()
            self._barrier.raise_it()
            given = tracer.arguments(args, kwargs, frame)
            step = tracer.step_of(given)
            is_new = step is not None and not step.ran
        self._end_if_idle(is_new, is_from_a_batch=given.owner is not None)
        with self._ours(), torchapi.unobserved():
            callee = None
            if step and is_new:
                self._takeover.step_began(step, frame)
            if step and not (step.generates or step.learned):
                callee = self._callees.latest(self.recorder.journal, self._takeover.open().findings.folder)
            tracer.current = step
        args, kwargs = without_numbers((args, kwargs))
        output = original(module, *args, **kwargs)
        if step and callee:
            with self._ours(), torchapi.unobserved():
                tracer.called(callee, given, output)
                recorded = self.recorder.journal.steps.current
                step.seen_in_models |= {k: op for k, op in (recorded.ops if recorded else {}).items() if op.in_model}
                step.generates = self.recorder.phase == "generate"
        return output

    def _end_if_idle(self, has_new_batch: bool, is_from_a_batch: bool) -> None:
        if has_new_batch:
            self._idle_since, self._idle_calls = self.recorder.updates, 0
        self._idle_calls += self.recorder.phase != "generate"
        if self._tracer.is_full:
            self._end("its first steps ran too many ops outside the model", blocks_clean=True)
        if self.recorder.updates - self._idle_since >= _MOST_IDLE_UPDATES or self._idle_calls > _MOST_IDLE_CALLS:
            self._end("it took no new batch from its loaders" if is_from_a_batch else _NO_LOADER, not is_from_a_batch)

    def _loader_next(self, original: Function) -> Function:
        def fetch(iterator: Any) -> Any:
            try:
                return original(iterator)
            except StopIteration:
                raise
            except Exception as error:
                if self._takeover.is_draining:
                    raise
                raise _LoaderError(error) from None

        def __next__(iterator: Any) -> Any:
            is_the_loops = self.thread.inside == "loader" and not (self._loop.in_loader or self.thread.busy)
            trail = self.recorder.trails.of(iterator) if self.on and is_the_loops else None
            if not isinstance(trail, HandedTrail) or torch.utils.data.get_worker_info() is not None:
                return original(iterator)
            if self._takeover.is_finished:
                raise JobOver
            self._unwatch()
            self._loop.in_loader = True
            try:
                with self._ours():
                    self._callees.refresh()
                    return self._takeover.next_batch(iterator, trail, fetch, sys._getframe())
            except _LoaderError as failure:
                raise failure.args[0] from None
            finally:
                self._loop.in_loader = False
                self._barrier.has_skipped = self._takeover.has_skipped
                self._watch()

        return __next__

    def _next_index(self, original: Function) -> Function:
        def _next_index(iterator: Any) -> Any:
            indices = original(iterator)
            if self.thread.busy:  # the recorder's own wrapper stands still
                self.recorder.trails.requested(iterator, indices)
            return indices

        return _next_index

    def _loader_init(self, original: Function) -> Function:
        def __init__(loader: Any, *args: Any, **kwargs: Any) -> None:
            original(loader, *args, **kwargs)
            if self._is_in_the_loop():
                self._takeover.made[id(loader.dataset)] = loader, user_source(sys._getframe(), self.root)

        return __init__

    def _excepthook(self, original: Function) -> Function:
        def excepthook(kind: type, error: BaseException, trace: Any) -> Any:
            takeover = self._takeover
            if isinstance(error, KeyboardInterrupt):
                takeover.is_finished = True
                raise JobOver
            if isinstance(error, GuardError) or takeover.may_have_caused_errors:
                what = f"the rest of the job was not reached: with its epochs cut short, it raised {headline(error)}"
                self._finish(Unchecked(what, WATCH_THE_RUN, blocks_clean=isinstance(error, GuardError)))
                raise JobOver
            original(kind, error, trace)
            self._finish(Unchecked(f"the job raised {headline(error)}", "fix that, and run the preflight again"))

        return excepthook


class _LoaderError(BaseException):
    """Carries the job's own exception past the handler for ours."""


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """As on CUDA, where scatter asserts. The CPU would raise before the guard saw it."""
    if not tensor.is_cpu or num_classes < 0 or tensor.dtype != torch.long:
        return F.one_hot(tensor, num_classes)
    zeros = tensor.new_zeros(*tensor.shape, num_classes)
    return zeros.scatter_(-1, tensor.unsqueeze(-1), 1)


def start_from_environment() -> None:
    settings = Settings.from_environment()
    if not settings.preflight:  # a launcher's saved environment is from an earlier one
        recording.start_from_environment()
    elif not recording.is_outdated(settings):
        PreflightSession(settings).start()
