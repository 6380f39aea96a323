"""A recording session, and what it does when its process starts, forks and exits."""

from __future__ import annotations

import atexit
import os
import socket
import sys

import torch

from .. import torchapi
from ..store.settings import Settings
from ..store.writer import record_path
from .budget import DiskBudget
from .context import rank_and_size
from .gate import RecordingGate
from .hooks import install_hooks
from .observer import Observer
from .patches import Patches
from .recorder import Recorder

# Kept on the errors module, which a job's private copy of this package shares with the public one.
_ACTIVE = "_session"
# A parent's recorders. A forked child must keep them: freeing a CUDA tensor there can abort it.
_inherited: list[object] = []

_OLD_TORCH = (
    f"replay: torch {torch.__version__} can record model calls, but not ops outside the model, "
    "such as a loss in the training loop, and --guard does nothing. "
    "Those need torch 2.4 or newer.\n"
)


class Session(RecordingGate):
    """A gate with its hooks, which are installed from `start` until `finish`."""

    def __init__(self, settings: Settings, observer: Observer | None = None) -> None:
        super().__init__(settings, observer)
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
        if self.on:
            self.safely(Recorder.ended, error, True)
        elif self.recorder.opened is not None:
            self.recorder.opened.remove_log()
        self.on = False
        self.reset()  # let go of everything that the recorder knew
        atexit.unregister(self._exited)
        setattr(sys.modules["_replay_errors"], _ACTIVE, None)
        self._patches.undo()

    def forked(self) -> None:
        """Start afresh in a forked child, which is a helper and cannot use its parent's GPU."""
        if self.recorder.opened is not None and not self.recorder.model_on_host:
            self.on = False
        _inherited.append((self.recorder, self.replicated))
        self.reset(forked_as=rank_and_size())

    def _exited(self) -> None:
        self.safely(Recorder.ended, None, True)


def active_session() -> Session | None:
    return getattr(sys.modules["_replay_errors"], _ACTIVE, None)


def _after_fork() -> None:
    session = active_session()
    if isinstance(session, Session):
        session.forked()


def _before_fork() -> None:
    DiskBudget.has_forked = True


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)


def is_outdated(settings: Settings) -> bool:
    """Whether the capture that made these settings is over.

    Launchers save the environment to files, so settings can outlive their capture.
    """
    gone = settings.host == socket.gethostname() and not os.path.isdir(settings.run_dir)
    return gone or os.path.exists(record_path(settings.run_dir, "job-end"))


def start_from_environment() -> None:
    if not is_outdated(settings := Settings.from_environment()):
        Session(settings).start()
