"""Hand signals on to the job exactly once, and end the way that it ended."""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import subprocess
import sys
from typing import NoReturn

FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


class Forwarder:
    """The job shares our process group, so Ctrl-C or Slurm may have reached it already.

    An idle `cat` in the group tells the two cases apart: it dies only of a signal that went to everyone.
    """

    def __init__(self) -> None:
        self.received: list[str] = []
        self._job: subprocess.Popen[bytes] | None = None
        self._early: list[int] = []
        self._canary = _start_canary()
        # An ignored signal, as under nohup, stays ignored for the job.
        wanted = [number for number in FORWARDED if signal.getsignal(number) is not signal.SIG_IGN]
        self._before = {number: signal.signal(number, self._handle) for number in wanted}

    def attach(self, job: subprocess.Popen[bytes]) -> None:
        self._job = job
        for number in self._early:
            job.send_signal(number)

    def close(self) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)
        if self._canary is not None:
            self._canary.communicate()

    def _handle(self, number: int, _frame: object) -> None:
        self.received = [*self.received[-15:], signal.Signals(number).name]
        if self._job is None:
            self._early.append(number)
        elif not self._went_to_everyone(number):
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._job.pid, number)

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
    """A negative status is the signal that ended the job."""
    if status < 0:
        sys.stdout.flush()
        sys.stderr.flush()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would overwrite the job's core file
        with contextlib.suppress(OSError, ValueError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status if status >= 0 else 128 - status)
