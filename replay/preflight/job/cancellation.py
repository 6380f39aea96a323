"""End one rank's part of the job: hold its code where it stands, run the checks, and wait to be killed.

The checks run in the thread that the job was stopped in, since a dataset may be bound to it. A rank
that waits in a collective for a cancelled peer never gets to such a point, so another thread takes over.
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
from ...store.settings import PREFLIGHT_VARIABLE
from ..batches import Batch, length_of
from ..findings import CRASH_FOLDER, FOLDER_PREFIX, FirstFault, RankFindings, Unchecked, headline
from ..scratch import CANCELLED, WATCHING, wait_for_ever
from .files import FileWatch
from .loaders import Loaders, LoaderUse
from .modes import without_modes
from .naming import count_of
from .substitution import open_files_shut
from .tracer import Tracer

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
_REPORT_IT = "report it as a bug in replay, with the traceback in the job's output"


class _SparePackages:
    """Finds what the checks need beside replay, for a job whose interpreter lacks it."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name not in ("numpy", "safetensors"):
            return None
        return importlib.machinery.PathFinder.find_spec(
            name, os.environ.get(PREFLIGHT_VARIABLE, "").split(os.pathsep)
        )


class Cancellation:
    """How far this process has got, and its way from running to checked."""

    def __init__(
        self, session: Session, files: FileWatch, loaders: Loaders, tracer: Tracer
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
        self._checks: Iterator[Batch] | None = None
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
        self._findings.rank, self._findings.world_size = (
            rank,
            world_size,
        )  # it may have joined its group since
        return self._findings

    def _save(self) -> None:
        if self._findings and self._checker == threading.get_ident():
            self._findings.save()

    @contextlib.contextmanager
    def our_work(self) -> Iterator[None]:
        """The job's modes and the recorder do not see it, and an error in it ends the preflight."""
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
        """The loop's thread is at an op, a fetch or a call. It goes no further if another has taken over."""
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
            is_stalled = (
                time.monotonic() - self._moved > _STALLED_SECONDS and self.fetching_thread is None
            )
            if is_stalled and not self.is_checking and any(self._scratch.values(CANCELLED)):
                self.cancel(is_mid_step=True)

    def guard_stopped(self, error: BaseException) -> None:
        """The recorder's capture is now the one that the crash would leave, unless a value was substituted before."""
        with self.our_work():
            findings, step = self.findings(), self.tracer.current
            if step:
                step.faulted = True
                step.use.trains |= bool(step.use.start and step.use.start.moment.phase == "train")
            if not self.is_substituting:
                folder = self.session.recorder.journal.ring.folder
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
        self, is_mid_step: bool, at_backward: bool = False, why: Unchecked | None = None
    ) -> NoReturn:
        step = self.tracer.current
        if step and (is_mid_step or at_backward) and not self.is_checking:
            self.on_cut()
            step.is_cut = True
            step.reached_backward |= at_backward
        self._run_checks(None, why)
        raise AssertionError("the checks asked for a step that cannot be had")

    def cancel_at_fetch(self, use: LoaderUse | None) -> Batch:
        """Returns only with a batch of ``use`` that the loop is to run in place of its next one."""
        return self._run_checks(use, None)

    def _run_checks(self, can_hand: LoaderUse | None, why: Unchecked | None) -> Batch:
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
        patience = (
            time.monotonic() + _SECONDS_FOR_A_FETCH
        )  # a thread that prefetches stops at its next
        while self.fetching_thread not in (None, self._checker) and time.monotonic() < patience:
            time.sleep(0.05)
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS_WITH_HANDLERS:  # the job's own would save a checkpoint
                signal.signal(number, signal.SIG_IGN)

    def _next_substitute(self) -> Batch | None:
        if self._checks is None:
            sys.meta_path.append(_SparePackages())
            try:
                from .checks import Checks
            except ImportError as error:
                what = f"the job's Python cannot import {error.name or 'what the checks need'}"
                self.findings().note(Unchecked(what, "install NumPy and safetensors there"))
                return None
            self._checks = Checks(self, self.findings()).run()
        return next(self._checks, None)

    def _finish(self) -> NoReturn:
        findings = self.findings()
        findings.state = "cancelled"
        findings.save()
        seen, since = None, time.monotonic()
        while (
            latest := self._scratch.marked_at(WATCHING)
        ) and time.monotonic() - since < _SECONDS_WITHOUT_COMMAND:
            if latest != seen:
                seen, since = latest, time.monotonic()
            time.sleep(0.2)
        end_processes(self.session.settings)  # the command is gone, or is on another node
        os.kill(os.getpid(), signal.SIGKILL)
        wait_for_ever()

    def process_ends(self) -> None:
        """A process that has not trained may be one stage of the launch, which then goes on."""
        if self.is_substituting:
            self.cancel(is_mid_step=True)
        for (
            use
        ) in self.loaders.used():  # a trainer goes by the length, and does not fetch past the end
            use.is_exhausted |= use.fetched == length_of(use.loader)
        if self.updates and not any(use.trains and use.ran_whole for use in self.loaders.used()):
            what = "the job ended by itself within its first steps"
            self.cancel(is_mid_step=True, why=Unchecked(what, "see its own output for the reason"))
        if self.updates:
            self.cancel(is_mid_step=False)
        if self._findings is not None:
            whole = [use for use in self.loaders.used() if use.ran_whole]
            for use in whole:
                self._findings.loaders.append(count_of(use, self._findings))
            self._findings.ops = sorted(
                {op.op for use in whole for step in use.steps for op in step.seen_in_models}
            )
            self._findings.state = "exited"
            self._findings.has_no_loader = not self.loaders.uses
            self._findings.data_files = self.files.likeliest_data()
            self._findings.save()


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError, RuntimeError):
            stream.flush()
