"""Ask the replay process for outcomes. This side never imports torch."""

from __future__ import annotations

import multiprocessing.connection
import os
import signal
import subprocess
import sys
import tempfile
from typing import IO, Any

from ..errors import ReplayError
from ..frameworks.libraries import REPLAY_ENVIRONMENT
from ..home import PACKAGE_FOLDER
from ..results.finding import Gap
from ..store.settings import VARIABLE
from .protocol import (
    USE_GUARD,
    CheckpointMatch,
    CompareWeights,
    InternalError,
    Outcome,
    Request,
    Stop,
)

DEFAULT_TIMEOUT = 120.0
_IMPORT_ALLOWANCE = 60.0  # on a network file system, importing torch alone can take this long
_MAX_DEATHS = 3
# The current folder comes off the path: it may be the capture, or hold the user's own replay.py.
_START = (
    "import sys; __name__ = 'replay_worker'; "
    "sys.path[:] = [p for p in sys.path if p] + [sys.argv[1]]; "
    "from replay.shadow.worker import serve; "
    "serve(int(sys.argv[2]), sys.argv[3] == 'True')"
)
_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", **REPLAY_ENVIRONMENT}


class WorkerDied(Exception):
    """The replay's process has ended. The message says how."""


class WorkerTimedOut(WorkerDied):
    """The replay's process took too long, and was killed."""


class ReplayClient:
    """The handle on a replay process. It starts one when needed, until a few have died."""

    def __init__(self, trusted: bool = False, timeout: float = DEFAULT_TIMEOUT) -> None:
        self._trusted = trusted
        self._timeout = timeout
        self._process: subprocess.Popen[bytes] | None = None
        self._deaths: list[WorkerDied] = []
        self._answered = False

    def start(self) -> None:
        """Start the process without waiting, so that it imports torch while the caller works."""
        if self._process is not None:
            return
        self._connection, theirs = multiprocessing.connection.Pipe()
        self._output: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        environment = os.environ | _ENVIRONMENT
        environment.pop(VARIABLE, None)
        home = os.path.dirname(PACKAGE_FOLDER)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, home, str(theirs.fileno()), str(self._trusted)],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
            )
        self._answered = False

    def close(self) -> None:
        """End the process. A later request starts a new one, whatever became of this one."""
        self._stop()
        self._deaths = []

    def _stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._connection.close()
            self._output.close()
            self._process = None

    def _ask(self, request: Request | CompareWeights) -> Any:
        if len(self._deaths) >= _MAX_DEATHS:
            raise self._deaths[-1]
        self.start()
        patience = self._timeout
        if not self._answered:
            patience += min(_IMPORT_ALLOWANCE, self._timeout)
        try:
            self._connection.send(request)
            if not self._connection.poll(patience):
                timeout = WorkerTimedOut(f"the replay did not finish in {self._timeout:g} s")
                self._deaths += [timeout] * _MAX_DEATHS  # so that no later request waits as long
                self._stop()
                raise timeout
            answer = self._connection.recv()
        except (EOFError, OSError):
            self._deaths.append(WorkerDied(self._cause_of_death()))
            self._stop()
            raise self._deaths[-1] from None
        self._answered = True
        if isinstance(answer, (ReplayError, InternalError)):
            raise answer
        return answer

    def _cause_of_death(self) -> str:
        status = self._process.wait() if self._process else 0
        if status < 0:
            return f"the replay's process died of {signal.Signals(-status).name}"
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - 2000))
        last = self._output.read().decode(errors="replace").strip().splitlines()[-1:]
        return ": ".join([f"the replay's process exited with status {status}", *last])

    def replay(self, request: Request) -> Outcome:
        try:
            return self._ask(request)
        except WorkerTimedOut as timeout:
            return Outcome(stop=Stop(Gap("time", str(timeout), "raise --timeout")))
        except WorkerDied as death:
            return Outcome(stop=Stop(Gap("unreplayable", str(death), USE_GUARD)))
        except InternalError as error:
            return Outcome(stop=error.as_stop())

    def compare_weights(self, request: CompareWeights) -> CheckpointMatch:
        try:
            return self._ask(request)
        except (WorkerDied, InternalError) as death:
            raise ReplayError(
                f"cannot read the weights in {request.weights}: {death}. Check the checkpoint."
            ) from None
