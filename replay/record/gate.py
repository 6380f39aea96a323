"""The gate between the hooks and the recorder, which keeps our failures away from the job."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import torchapi
from ..cuda.failures import is_device_failure
from ..frameworks.peek import peek
from ..store.format import STOPPED_WARNING
from ..store.records import Where
from ..store.settings import Settings
from ..text import error_line
from .calls import RunningCall
from .observer import Observer
from .recorder import Recorder


class ThreadState(threading.local):
    """Where in the job a thread is."""

    inside: Where | None = None  # in a model or a loader, a module call is not a model's outermost
    busy = False  # in the recorder, or below an op that was already checked
    running: RunningCall | None = None
    # Where a module call needs no more of us than its entry in `CallTrace.spans`: that list, or
    # `NO_SPANS` if it needs nothing at all.
    spans: list[int] | None = None


NO_SPANS: list[int] = []


class RecordingGate:
    """The switch, the lock and the threads' states, through which hooks reach the recorder."""

    def __init__(self, settings: Settings, observer: Observer | None = None) -> None:
        self.settings = settings
        self.observer = observer
        self.root = os.getcwd()
        self.thread = ThreadState()
        self.on = False
        self.replicated: RunningCall | None = None  # the call that DataParallel's threads run
        self.reset()

    def reset(self, forked_as: tuple[int, int] | None = None) -> None:
        """Make a new recorder and a new lock.

        A forked child needs both: it has its own records, and the lock may have been held.
        """
        self._lock = threading.RLock()
        self.recorder = Recorder(self.settings, self.root, self.observer, forked_as)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Nothing that this thread does in the block is recorded, guarded or observed."""
        was_busy = self.thread.busy
        self.thread.busy = True
        try:
            yield
        finally:
            self.thread.busy = was_busy

    def listener(self) -> Observer | None:
        """The observer, if there is one and this thread is running the job's loop."""
        if self.observer is None or not self.on or self.thread.busy or self.thread.inside:
            return None
        return self.observer if torch.utils.data.get_worker_info() is None else None

    def safely(self, action: Callable[..., Any], *args: Any) -> Any:
        """Run ``action(recorder, *args)``.

        Returns None where nothing is to be recorded, or recording fails.
        """
        thread = self.thread
        if not self.on or thread.busy or torchapi.worker_state._worker_info is not None:
            return None
        thread.busy = True
        try:
            with self._lock:
                return torchapi.run_unobserved(action, self.recorder, *args)
        except Exception as error:
            if is_device_failure(error):  # the job's own crash, which surfaced in our copy
                with contextlib.suppress(Exception):
                    self.recorder.ended(error, False)
                raise
            if _came_from_signal_handler(error):
                raise
            self._give_up(error)
            return None
        finally:
            thread.busy = False

    def _give_up(self, error: Exception) -> None:
        if not self.on:
            return
        self.on = False
        if self.observer:
            self.observer.recorder_failed(error)
        if self.recorder.opened is not None:
            self.recorder.opened.give_up(error)
        guard = ", without the guard" if self.settings.guard else ""
        with contextlib.suppress(Exception):
            cause = error_line(error)
            if os.environ.get("REPLAY_DEBUG"):
                traceback.print_exception(error)
            # Not warnings.warn, which `-W error` would turn into a crash.
            sys.stderr.write(f"{STOPPED_WARNING} {cause}. Training goes on{guard}.\n")


torchapi.hide_from_dynamo(RecordingGate.safely, callees_too=True)


def _came_from_signal_handler(error: Exception) -> bool:
    """Whether the job's own signal handler raised it, while our code happened to be running."""
    codes = set()
    for handler in filter(callable, map(signal.getsignal, signal.valid_signals())):
        handler = peek(handler, "func", handler)
        for function in (handler, type(handler).__call__):
            codes.add(peek(peek(function, "__func__", function), "__code__"))
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
