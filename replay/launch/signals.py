"""Hand signals on to the job exactly once, and end the way that it ended."""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import NoReturn

_STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
# Schedulers announce a limit with these.
_WARNING = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, signal.SIGALRM)
FORWARDED = _STOPPING + _WARNING


@contextlib.contextmanager
def _handling(
    numbers: tuple[signal.Signals, ...], handler: Callable[[int, object], None]
) -> Iterator[None]:
    """Handle signals for a block. One that is ignored, as under nohup, stays so for the job too."""
    wanted = [number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN]
    before = {number: signal.signal(number, handler) for number in wanted}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def shielded() -> contextlib.AbstractContextManager[None]:
    """Return a block in which no signal can cost the capture or the job's status by ending us."""
    return _handling(FORWARDED, lambda *_: None)


def interruptible() -> contextlib.AbstractContextManager[None]:
    """Return a block in which a request to stop raises KeyboardInterrupt."""

    def interrupt(number: int, _frame: object) -> None:
        raise KeyboardInterrupt(signal.Signals(number).name)

    return _handling(_STOPPING, interrupt)


class Forwarder:
    """Signal handlers that pass each signal on to the job, unless it has had the signal already.

    The job shares our process group, so Ctrl-C or Slurm may reach us both. An idle `cat` in the
    group, the canary, tells the two cases apart: it dies only of a signal that went to everyone.
    """

    def __init__(self) -> None:
        self.received: list[str] = []
        self._job: subprocess.Popen[bytes] | None = None
        self._early: list[int] = []
        self._canary: subprocess.Popen[bytes] | None = None
        self._handlers = contextlib.ExitStack()
        self._handlers.enter_context(_handling(FORWARDED, self._handle))
        # While SIGCHLD is ignored, every child's status reads as 0.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._canary = _start_canary()

    def attach(self, job: subprocess.Popen[bytes]) -> None:
        self._job = job
        for number in self._early:
            self._send(job, number)

    def close(self) -> None:
        self._handlers.close()
        if self._canary is not None:
            self._send(self._canary, signal.SIGKILL)
            self._canary.communicate()

    def _handle(self, number: int, _frame: object) -> None:
        if self._job is not None and self._job.returncode is not None:
            return  # too late to have ended the job
        self.received = [*self.received[-15:], signal.Signals(number).name]
        if self._job is None:
            self._early.append(number)
        elif not self._went_to_everyone(number):
            self._send(self._job, number)

    @staticmethod
    def _send(process: subprocess.Popen[bytes], number: int) -> None:
        with contextlib.suppress(OSError):  # it has ended, or runs as another user
            process.send_signal(number)

    def _went_to_everyone(self, number: int) -> bool:
        canary = self._canary
        if canary is None:
            return False
        try:
            status = canary.wait(timeout=0.1)
        except subprocess.TimeoutExpired:
            return False
        self._canary = _start_canary()
        return status == -number


def _start_canary() -> subprocess.Popen[bytes] | None:
    try:
        return subprocess.Popen(
            ["/bin/sh", "-c", "ulimit -c 0; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
    except OSError:
        return None


def exit_as(status: int) -> NoReturn:
    """Exit with the job's status or, if that is negative, die of the same signal."""
    for number in FORWARDED:
        signal.signal(number, signal.SIG_IGN)
    _settle_streams()
    if status >= 0:
        sys.exit(status)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would overwrite the job's core file
        signal.signal(-status, signal.SIG_DFL)
    os.kill(os.getpid(), -status)
    sys.exit(128 - status)


def _settle_streams() -> None:
    """Flush stdout and stderr, and point one that cannot be flushed at /dev/null.

    Python would exit with 120 otherwise, as when the disk is full or the reader has gone.
    """
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
