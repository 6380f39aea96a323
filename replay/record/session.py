"""Switch recording on and off, and keep every failure of ours away from the job."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

import torch

from .. import torchapi
from ..store.format import STOPPED_WARNING
from ..store.settings import Settings
from ..store.writer import record_path
from .hooks import ThreadState, install_hooks
from .patches import Patches
from .recorder import Recorder

# Kept on the errors module, which a job's private copy of this package shares with the public one.
_ACTIVE = "_session"


_OLD_TORCH = (
    f"replay: torch {torch.__version__} can record model calls, but not ops outside the model, such as a loss in "
    "the training loop, and --guard does nothing. Those need torch 2.4 or newer.\n"
)


class Session:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.root = os.getcwd()
        self.recorder = Recorder(settings, self.root)
        self.thread = ThreadState()
        self.on = False
        self._lock = threading.RLock()
        self._patches = Patches()

    def start(self) -> None:
        try:
            install_hooks(self, self._patches)
        except BaseException:
            self._patches.undo()
            raise
        setattr(sys.modules["_replay_errors"], _ACTIVE, self)
        atexit.register(self._exited)
        self.on = True
        if not torchapi.CAN_TAP and os.environ.get("LOCAL_RANK", "0") == "0":
            self.recorder.announce = _OLD_TORCH

    def finish(self, error: BaseException | None) -> None:
        self.safely(Recorder.ended, error, True)
        self.on = False
        self.recorder = Recorder(self.settings, self.root)  # let go of everything that the old one knew
        atexit.unregister(self._exited)
        setattr(sys.modules["_replay_errors"], _ACTIVE, None)
        self._patches.undo()

    def forked(self) -> None:
        """A child is another process with its own records, and the lock may have been held at the fork."""
        self._lock = threading.RLock()
        self.recorder = Recorder(self.settings, self.root)

    def _exited(self) -> None:
        self.safely(Recorder.ended, None, True)

    def safely(self, action: Callable[..., Any], *args: Any) -> Any:
        """Run ``action(recorder, *args)``. Returns None where nothing is to be recorded, or recording fails."""
        thread = self.thread
        if not self.on or thread.busy or torch.utils.data.get_worker_info() is not None:
            return None
        thread.busy = True
        try:
            with self._lock, torchapi.unobserved():
                return action(self.recorder, *args)
        except Exception as error:
            if _is_device_failure(error):  # the job's own crash, which surfaced in our copy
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
        if self.recorder.opened is not None:
            self.recorder.opened.mark_stopped()
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        guard = ", without the guard" if self.settings.guard else ""
        with contextlib.suppress(Exception):
            if os.environ.get("REPLAY_DEBUG"):
                traceback.print_exception(error)
            # Not warnings.warn, which `-W error` would turn into a crash.
            sys.stderr.write(f"{STOPPED_WARNING} {cause}. Training goes on{guard}.\n")


torchapi.hide_from_dynamo(Session.safely, callees_too=True)


def active_session() -> Session | None:
    return getattr(sys.modules["_replay_errors"], _ACTIVE, None)


def _after_fork() -> None:
    session = active_session()
    if isinstance(session, Session):
        session.forked()


os.register_at_fork(after_in_child=_after_fork)


def _is_device_failure(error: Exception) -> bool:
    text = str(error)
    return isinstance(error, RuntimeError) and ("CUDA error" in text or "HIP error" in text) and "of memory" not in text


def _came_from_signal_handler(error: Exception) -> bool:
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    callables = [getattr(h, "func", h) for h in handlers if callable(h)]
    codes = {getattr(h, "__code__", None) or getattr(type(h).__call__, "__code__", None) for h in callables}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def start_from_environment() -> None:
    settings = Settings.from_environment()
    # Launchers save the environment to files, so these settings can outlive the capture that made them.
    gone = settings.host == socket.gethostname() and not os.path.isdir(settings.run_dir)
    if not gone and not os.path.exists(record_path(settings.run_dir, "job-end")):
        Session(settings).start()
