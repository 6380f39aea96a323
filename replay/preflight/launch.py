"""Launch the job, follow its ranks from outside, and end all its processes once it is checked."""

from __future__ import annotations

import os
import shutil
import socket
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import ReplayError
from ..launch.job import CannotStart, forget_exported, start_job
from ..launch.relay import Relay
from ..launch.run_folder import RunFolder
from ..launch.signals import interruptible, shielded
from ..launch.survivors import end_processes, job_processes
from ..results.preflight import KeptFile, PreflightGap, PreflightReport
from ..shadow.client import ReplayClient
from ..store.format import SUFFIX
from ..store.settings import Settings
from .conclusion import conclude
from .findings import INTERRUPTED, RankFindings, read_findings
from .keeping import OutputKeeper
from .scratch import COLLECTED, HALTED, LAUNCHED, WATCHING, Scratch

Progress = Callable[[int, int | None], None]
_SECONDS_BETWEEN_LOOKS = 0.2
_SECONDS_FOR_UNSEEN_RANKS = 10.0
_SECONDS_FOR_A_BACKGROUND_JOB = 60.0
_NO_MODEL = PreflightGap(
    "no process was seen to call a torch.nn.Module",
    "run the preflight where PYTHONPATH reaches the job: inside its container, and without -I, "
    "-E or -S",
)


def preflight_command(
    command: list[str], directory: Path, max_batches: int | None, progress: Progress
) -> PreflightReport:
    """Return the report of `replay preflight`. Only what it refers to is left in ``directory``."""
    try:
        folder = RunFolder(directory, None, share=False)
        scratch = Scratch(str(folder.live))
        os.mkdir(scratch.folder, 0o700)
    except OSError as error:
        raise ReplayError(
            f"cannot write to {error.filename}: {error.strerror}. Give --dir another folder."
        ) from None
    settings = Settings(
        scratch.run_dir,
        guard=True,
        host=socket.gethostname(),
        preflight=True,
        max_batches=max_batches,
    )
    report = None
    client = ReplayClient(trusted=True)
    try:
        keeper = OutputKeeper(scratch)
        job = _PreflightJob(settings, scratch, keeper, progress, on_fault=client.start)
        ending = job.run(command, folder.directory)
        with shielded():
            kept = keeper.collect(str(folder.live / "kept"))
        if ending == [INTERRUPTED]:
            client.close()  # the signal has reached its process too
        report = conclude(folder.live, read_findings(scratch), ending, client)
    except CannotStart as error:
        shutil.rmtree(scratch.folder)
        raise ReplayError(
            f"cannot run {command[0]}: {error}. Check the command's name and path."
        ) from None
    except FileNotFoundError:
        if os.path.isdir(scratch.folder):
            raise
        raise ReplayError(
            f"the job has deleted {directory}. Give --dir a folder that the job leaves alone."
        ) from None
    finally:
        client.close()
        _tidy(folder, scratch, report)
    files = [KeptFile(_shown(path), copy and _shown(copy)) for path, copy in sorted(kept.items())]
    return replace(report, kept=files)


def _tidy(folder: RunFolder, scratch: Scratch, report: PreflightReport | None) -> None:
    """Leave the files that were kept, and a capture that the report refers to."""
    # Until the files are collected, it may hold the only copy of one.
    if report is not None or scratch.marked_at(COLLECTED):
        shutil.rmtree(scratch.folder, ignore_errors=True)
    if report is None or not (report.first or report.scan_command):
        for records in folder.live.glob("rank-*"):
            shutil.rmtree(records, ignore_errors=True)
        for record in folder.live.glob(f"*{SUFFIX}"):
            record.unlink()
    if not any(folder.live.glob("*")):
        folder.discard()


def _shown(path: str) -> str:
    relative = os.path.relpath(path)
    return path if relative.startswith(os.pardir) else relative


@dataclass
class _PreflightJob:
    """The job as the command sees it: through its exit status, and the files of its ranks."""

    settings: Settings
    scratch: Scratch
    keeper: OutputKeeper
    progress: Progress
    on_fault: Callable[[], None]

    def run(self, command: list[str], directory: Path) -> list[PreflightGap]:
        """Return what is amiss with how the job ended. None of its processes is left."""
        job = None
        relay = Relay()
        try:
            with interruptible():
                self._prepare(command, directory)
                job = start_job(command, self.settings, relay)
                return self._wait(job)
        except KeyboardInterrupt:
            return [INTERRUPTED]
        finally:
            with shielded():
                end_processes(self.settings, job.pid if job and job.poll() is None else None)
                if job:
                    job.wait()
                self.keeper.stop_holding_writers()
                relay.finish()
                forget_exported(self.settings)

    def _prepare(self, command: list[str], directory: Path) -> None:
        """Set aside the files here and in the paths that the command names, and mark the launch."""
        words = [word.rpartition("=")[2] for word in command[1:]]
        roots = [os.curdir, *filter(os.path.exists, words)]
        self.keeper.take_precautions(roots, str(directory))
        # The marker must be newer than a file of a moment ago, by a clock of coarse ticks.
        time.sleep(0.02)
        self.scratch.mark(LAUNCHED)
        self.scratch.mark(WATCHING)

    def _wait(self, job: subprocess.Popen[bytes]) -> list[PreflightGap]:
        ended_at = cancelled_at = None
        while True:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            os.utime(self.scratch.path(WATCHING))
            if path := self.keeper.admit_writers():
                what = f"{_shown(path)} was about to be written to, and is too large to keep first"
                remedy = "open it read-only, or move it away if the job replaces it"
                return [PreflightGap(what, remedy, ends_the_job=True)]
            status = job.poll()
            ranks = read_findings(self.scratch)
            self._show(ranks)
            if halts := list(self.scratch.values(HALTED)):
                return [PreflightGap(what, remedy, ends_the_job=True) for what, remedy in halts]
            now = time.monotonic()
            cancelled = {rank.rank for rank in ranks if rank.state == "cancelled"}
            is_running = any(_is_awaited(rank, cancelled) for rank in ranks)
            if cancelled and not is_running:
                cancelled_at = cancelled_at or now
                has_all = len(cancelled) >= max(rank.world_size for rank in ranks)
                if has_all or now - cancelled_at > _SECONDS_FOR_UNSEEN_RANKS:
                    return []
            if status:
                what = f"the job failed, with status {status}"
                return [PreflightGap(what, "see its own output for the reason")]
            if status == 0 and not cancelled_at:
                # The command may have left the real job running in the background.
                ended_at = ended_at or now
                may_yet_start = not ranks and now - ended_at < _SECONDS_FOR_A_BACKGROUND_JOB
                if (is_running or may_yet_start) and job_processes(self.settings):
                    continue
                return [] if ranks else [_NO_MODEL]

    def _show(self, ranks: list[RankFindings]) -> None:
        done = [count.batches for rank in ranks for count in rank.loaders]
        if done and any(rank.state == "checking" for rank in ranks):
            planned = sum(rank.planned for rank in ranks)
            self.progress(sum(done), planned or None)
        if any(rank.first for rank in ranks):
            self.on_fault()


def _is_awaited(rank: RankFindings, cancelled: set[int]) -> bool:
    """A cancelled rank's helper may have called a model too, and waits for that rank for ever."""
    is_helper = rank.rank in cancelled and rank.state != "checking"
    return not is_helper and rank.is_at_work
