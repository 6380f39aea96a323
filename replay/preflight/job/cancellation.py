"""End one rank's part of the job: hold its code still, run the checks, and wait to be killed.

A job that was allowed to end would save a checkpoint or mark its run as done, and an exception
would run its handlers. So it is never returned to: the checks run inside the fetch or the call at
which it was cancelled. They run in that same thread, since a dataset may be bound to it. A rank
that waits in a collective for a cancelled peer never gets to such a point, so there another thread
takes over.

The one exception is a batch that the loop treats unlike its first, for example by skipping it. The
loop is handed that batch in place of its next one, and is stopped again before anything can leave
the process. That is a substitution.
"""

from __future__ import annotations

import contextlib
import importlib.machinery
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from ... import torchapi
from ...launch.survivors import end_processes
from ...record import context
from ...record.session import Session
from ...results.preflight import PreflightGap
from ...store.settings import PREFLIGHT_VARIABLE
from ..batches import LoaderBatch, length_of
from ..findings import CRASH_FOLDER, FOLDER_PREFIX, FirstFault, RankFindings, headline
from ..scratch import CANCELLED, WATCHING, wait_for_ever
from .files import FileWatch, open_files_shut
from .loaders import Loaders, LoaderUse, count_of
from .modes import without_modes
from .tracer import LoopTracer

_STALLED_SECONDS = 5.0
_SECONDS_FOR_A_FETCH = 30.0
_SECONDS_WITHOUT_COMMAND = 60.0
_SIGNALS_WITH_HANDLERS = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
)
_ENDED_BY_ITSELF = PreflightGap(
    "the job ended by itself within its first steps", "see its own output for the reason"
)
_REPORT_IT = "report it as a bug in replay, with the traceback in the job's output"


class _SparePackages:
    """Finds what the checks need beside replay, for a job whose interpreter lacks it."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name not in ("numpy", "safetensors"):
            return None
        folders = os.environ.get(PREFLIGHT_VARIABLE, "").split(os.pathsep)
        return importlib.machinery.PathFinder.find_spec(name, folders)


class Cancellation:
    """How far this process has got, and its way from running to checked."""

    def __init__(
        self, session: Session, files: FileWatch, loaders: Loaders, tracer: LoopTracer
    ) -> None:
        self.updates = 0  # backward passes
        self.global_step: int | None = None  # of the latest model call
        self.means_to_train = False
        self.is_fed_by_a_peer = False
        self.fetching_thread: int | None = None  # that is inside a loader
        self.loop_thread: int | None = None  # that calls the models
        self.on_cut: Callable[[], None] = lambda: None  # the job is cancelled within a step
        self.is_substituting = False
        self.can_hand: LoaderUse | None = None  # the loop is waiting for this loader's next batch
        self.session = session
        self.files = files
        self.loaders = loaders
        self.tracer = tracer
        self._scratch = files.scratch
        self._findings: RankFindings | None = None
        self._checks: Iterator[LoaderBatch] | None = None
        self._turn = threading.Lock()  # held by the thread that runs the checks
        self._checker: int | None = None
        self._watches_peers = False
        self._moved = time.monotonic()
        self._shut_files = contextlib.ExitStack()
        files.on_output = self._before_output
        files.on_halt = self._save

    @property
    def is_checking(self) -> bool:
        return self._checker is not None

    def findings(self) -> RankFindings:
        rank, world_size = context.rank_and_size()
        if self._findings is None:
            folder = self._scratch.path(f"{FOLDER_PREFIX}{rank}-{os.urandom(4).hex()}")
            os.mkdir(folder, 0o700)
            self._findings = RankFindings(rank, world_size, folder=folder)
            self._findings.save()
        # It may have joined its process group since.
        self._findings.rank = rank
        self._findings.world_size = world_size
        return self._findings

    def _save(self) -> None:
        if self._findings and self._checker == threading.get_ident():
            self._findings.save()

    @contextlib.contextmanager
    def our_work(self) -> Iterator[None]:
        """Hide a block from the job's modes and the recorder. An error in it ends the preflight."""
        try:
            with self.session.paused(), torchapi.unobserved():
                yield
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> NoReturn:
        self._save()
        traceback.print_exception(error)
        self._scratch.halt(f"replay's own code failed ({headline(error)})", _REPORT_IT)

    def job_moved(self) -> None:
        """Note an op, a fetch or a call, and hold its thread if another has taken over."""
        self._moved = time.monotonic()
        if self._checker not in (None, threading.get_ident()):
            wait_for_ever()

    def _before_output(self) -> None:
        if threading.get_ident() != self.loop_thread or self.session.thread.busy:
            return
        self.job_moved()
        if self.is_substituting:
            self.cancel(is_mid_step=True)

    def watch_peers(self) -> None:
        if self._watches_peers or context.rank_and_size()[1] == 1:
            return
        self._watches_peers = True
        threading.Thread(
            target=self._take_over_a_stall, name="replay-preflight", daemon=True
        ).start()

    def _take_over_a_stall(self) -> None:
        while True:
            time.sleep(0.5)
            if self.is_checking or self.fetching_thread is not None:
                continue
            is_stalled = time.monotonic() - self._moved > _STALLED_SECONDS
            if is_stalled and any(self._scratch.values(CANCELLED)):
                self.cancel(is_mid_step=True)

    def guard_stopped(self, error: BaseException) -> None:
        """Keep the recorder's capture, which at a first fault is the one that the crash leaves."""
        with self.our_work():
            findings = self.findings()
            step = self.tracer.current
            if step:
                step.faulted = True
                step.use.trains |= bool(step.use.start and step.use.start.moment.phase == "train")
            if not self.is_substituting:
                folder = self.session.recorder.writer.ring.folder
                shutil.copytree(folder, os.path.join(findings.folder, CRASH_FOLDER))
                number = getattr(error, "fault", {}).get("step", 0)
                findings.first = FirstFault(number, self.global_step, findings.rank)
                findings.save()
                self._begin_substitution()

    def _begin_substitution(self) -> None:
        _flush_output()
        self._shut_files.enter_context(open_files_shut(self._scratch.run_dir))
        self.is_substituting = True

    def cancel(
        self, is_mid_step: bool, at_backward: bool = False, why: PreflightGap | None = None
    ) -> NoReturn:
        step = self.tracer.current
        if step and (is_mid_step or at_backward) and not self.is_checking:
            self.on_cut()
            step.is_cut = True
            step.reached_backward |= at_backward
        self._run_checks(None, why)
        raise AssertionError("the checks asked for a step that cannot be had")

    def cancel_at_fetch(self, use: LoaderUse | None) -> LoaderBatch:
        """Cancel the job, and return only with a batch of ``use`` for it to run as a substitute."""
        return self._run_checks(use, None)

    def _run_checks(self, can_hand: LoaderUse | None, why: PreflightGap | None) -> LoaderBatch:
        if not self._turn.acquire(blocking=False):
            wait_for_ever()
        self._checker = threading.get_ident()
        self.can_hand = can_hand
        with self.session.paused(), without_modes():
            try:
                self._hold_the_job()
                if why:
                    self.findings().note(why)
                batch = self._next_substitute()
                if batch is None:
                    self._finish()
                self._begin_substitution()
            except Exception as error:
                self.fail(error)
        self._moved = time.monotonic()
        self._checker = None
        self._turn.release()
        return batch

    def _hold_the_job(self) -> None:
        self.is_substituting = False
        self._shut_files.close()
        self._scratch.mark(f"{CANCELLED}{os.getpid()}", True)
        self.findings().state = "checking"
        self.findings().save()
        _flush_output()
        # A thread that prefetches is held at its next fetch.
        deadline = time.monotonic() + _SECONDS_FOR_A_FETCH
        while self.fetching_thread not in (None, self._checker) and time.monotonic() < deadline:
            time.sleep(0.05)
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS_WITH_HANDLERS:  # the job's own would save a checkpoint
                signal.signal(number, signal.SIG_IGN)

    def _next_substitute(self) -> LoaderBatch | None:
        if self._checks is None:
            sys.meta_path.append(_SparePackages())
            try:
                from .checks import JobChecks
            except ImportError as error:
                what = f"the job's Python cannot import {error.name or 'what the checks need'}"
                self.findings().note(PreflightGap(what, "install NumPy and safetensors there"))
                return None
            self._checks = JobChecks(self, self.findings()).run()
        return next(self._checks, None)

    def _finish(self) -> NoReturn:
        findings = self.findings()
        findings.state = "cancelled"
        findings.save()
        self._wait_while_watched()
        end_processes(self.session.settings)  # the command is gone, or is on another node
        os.kill(os.getpid(), signal.SIGKILL)
        wait_for_ever()

    def _wait_while_watched(self) -> None:
        """Wait to be killed by the command, for as long as it renews its mark."""
        seen = None
        deadline = time.monotonic() + _SECONDS_WITHOUT_COMMAND
        while (latest := self._scratch.marked_at(WATCHING)) and time.monotonic() < deadline:
            if latest != seen:
                seen = latest
                deadline = time.monotonic() + _SECONDS_WITHOUT_COMMAND
            time.sleep(0.2)

    def process_ends(self) -> None:
        """Check a process that has trained. Any other may be a stage of a launch that goes on."""
        if self.is_substituting:
            self.cancel(is_mid_step=True)
        for use in self.loaders.used():
            # A trainer goes by the length, and does not fetch past the end.
            use.is_exhausted |= use.fetched == length_of(use.loader)
        whole = [use for use in self.loaders.used() if use.ran_whole]
        if self.updates and not any(use.trains for use in whole):
            self.cancel(is_mid_step=True, why=_ENDED_BY_ITSELF)
        if self.updates:
            self.cancel(is_mid_step=False)
        findings = self._findings
        if findings is None:
            return
        for use in whole:
            findings.loaders.append(count_of(use, findings))
        steps = (step for use in whole for step in use.steps)
        findings.ops = sorted({op.op for step in steps for op in step.seen_in_models})
        findings.state = "exited"
        findings.has_no_loader = not self.loaders.uses
        findings.data_files = self.files.likeliest_data()
        findings.save()


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError, RuntimeError):
            stream.flush()
