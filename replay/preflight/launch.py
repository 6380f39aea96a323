"""Launch the job, follow its ranks from outside, and end its whole process tree once they are checked."""

from __future__ import annotations

import os
import shutil
import socket
import subprocess
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ..errors import ReplayError
from ..launch.job import CannotStart, forget_exported, start_job
from ..launch.relay import Relay
from ..launch.run_folder import RunFolder
from ..launch.signals import interruptible, shielded
from ..launch.survivors import end_processes, job_processes
from ..shadow.client import ShadowClient
from ..store.format import SUFFIX
from ..store.settings import Settings
from .conclusion import conclude
from .findings import INTERRUPTED, Kept, PreflightReport, RankFindings, Unchecked, read_findings
from .keeping import Keeper
from .scratch import COLLECTED, HALTED, LAUNCHED, WATCHING, Scratch

Progress = Callable[[int, int | None], None]
_SECONDS_BETWEEN_LOOKS = 0.2
_SECONDS_FOR_UNSEEN_RANKS = 10.0
_SECONDS_FOR_A_BACKGROUND_JOB = 60.0
_NO_MODEL = Unchecked(
    "no process was seen to call a torch.nn.Module",
    "run the preflight where PYTHONPATH reaches the job: inside its container, and without -I, -E or -S",
)


def preflight_command(
    command: list[str], directory: Path, max_batches: int | None, progress: Progress
) -> PreflightReport:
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
    client = ShadowClient(trusted=True)
    try:
        ending = _Launch(settings, scratch, progress, on_fault=client.start).run(
            command, folder.directory
        )
        with shielded():
            kept = Keeper(scratch).collect(str(folder.live / "kept"))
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
    return replace(report, kept=[Kept(_shown(path), copy and _shown(copy)) for path, copy in kept])


def _tidy(folder: RunFolder, scratch: Scratch, report: PreflightReport | None) -> None:
    """Leave the files that were kept, and a capture that the report refers to."""
    if report is not None or scratch.marked_at(
        COLLECTED
    ):  # otherwise it may hold a file's only copy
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


class _Launch:
    def __init__(
        self, settings: Settings, scratch: Scratch, progress: Progress, on_fault: Callable[[], None]
    ) -> None:
        self._settings = settings
        self._scratch = scratch
        self._progress = progress
        self._on_fault = on_fault

    def run(self, command: list[str], directory: Path) -> list[Unchecked]:
        """What is amiss with how the job ended. None of its processes is left."""
        job = None
        relay = Relay()
        try:
            with interruptible():
                named = (word.rpartition("=")[2] for word in command[1:])
                Keeper(self._scratch).take_precautions(
                    [os.curdir, *filter(os.path.exists, named)], str(directory)
                )
                self._mark_launch()
                job = start_job(command, self._settings, relay)
                return self._wait(job)
        except KeyboardInterrupt:
            return [INTERRUPTED]
        finally:
            with shielded():
                end_processes(self._settings, job.pid if job and job.poll() is None else None)
                if job:
                    job.wait()
                relay.finish()
                forget_exported(self._settings)

    def _mark_launch(self) -> None:
        """The marker must be newer than a file that was written a moment ago, by a clock of coarse ticks."""
        time.sleep(0.02)
        self._scratch.mark(LAUNCHED)
        self._scratch.mark(WATCHING)

    def _wait(self, job: subprocess.Popen[bytes]) -> list[Unchecked]:
        ended_at = cancelled_at = None
        while True:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            os.utime(self._scratch.path(WATCHING))
            status = job.poll()
            ranks = read_findings(self._scratch)
            self._show(ranks)
            if halts := [
                Unchecked(what, remedy, ends_the_job=True)
                for what, remedy in self._scratch.values(HALTED)
            ]:
                return halts
            now = time.monotonic()
            cancelled = {rank.rank for rank in ranks if rank.state == "cancelled"}
            # A helper of a cancelled rank may have called a model too, and will wait for that rank for ever.
            awaited = (
                rank for rank in ranks if rank.state == "checking" or rank.rank not in cancelled
            )
            is_running = any(rank.is_at_work for rank in awaited)
            if cancelled and not is_running:
                cancelled_at = cancelled_at or now
                has_all = len(cancelled) >= max(rank.world_size for rank in ranks)
                if has_all or now - cancelled_at > _SECONDS_FOR_UNSEEN_RANKS:
                    return []
            if status:
                return [
                    Unchecked(
                        f"the job failed, with status {status}", "see its own output for the reason"
                    )
                ]
            if status == 0 and not cancelled_at:
                ended_at = ended_at or now
                is_awaited = is_running or now - ended_at < _SECONDS_FOR_A_BACKGROUND_JOB * (
                    not ranks
                )
                if not (is_awaited and job_processes(self._settings)):
                    return [] if ranks else [_NO_MODEL]

    def _show(self, ranks: list[RankFindings]) -> None:
        counts = [count for rank in ranks for count in rank.loaders]
        if any(rank.state == "checking" for rank in ranks) and counts:
            self._progress(
                sum(count.batches for count in counts), sum(rank.planned for rank in ranks) or None
            )
        if any(rank.first for rank in ranks):
            self._on_fault()
