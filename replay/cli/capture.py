"""`replay capture`: run a job and record it."""

from __future__ import annotations

import contextlib
import re
import shlex
import socket
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ..store.format import STOPPED_WARNING
from ..store.settings import DEFAULT_DIR, DEFAULT_LAST, DEFAULT_MAX_BYTES, Settings
from ..text import as_argument
from .common import say

if TYPE_CHECKING:
    from ..launch.job import JobExit
    from ..launch.run_folder import RunFolder


def _say(text: str) -> None:
    """Add a line to the job's log. A full disk must not change the job's exit status."""
    with contextlib.suppress(OSError):
        say(text, err=True)


def _byte_count(_context: click.Context, _option: click.Parameter, text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmg]?)(?:i?b)?", text.strip().lower())
    size = int(float(match[1]) * 1024 ** " kmg".index(match[2] or " ")) if match else 0
    if size < 1 << 20:
        raise click.BadParameter("give a size of at least 1M, such as 256M or 2G")
    return size


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--dir",
    "directory",
    type=Path,
    default=DEFAULT_DIR,
    show_default=True,
    help="Where the capture goes.",
)
@click.option(
    "--last",
    type=click.IntRange(1, 10_000),
    default=DEFAULT_LAST,
    show_default=True,
    help="Batches a rank keeps.",
)
@click.option(
    "--max-bytes",
    default=f"{DEFAULT_MAX_BYTES >> 20}M",
    callback=_byte_count,
    show_default=True,
    metavar="SIZE",
    help="Disk that a rank's batches may take.",
)
@click.option(
    "--guard",
    is_flag=True,
    help="Check every asserting op before it launches, and raise in its place.",
)
@click.option(
    "--no-sync",
    is_flag=True,
    help="Record without waiting for the GPU. Only tested on a simulated one.",
)
@click.option(
    "--spool",
    type=Path,
    help="Record on this node-local disk, and move to --dir when the job ends.",
)
@click.option("--keep", is_flag=True, help="Keep the capture of a job that succeeds.")
@click.option(
    "--share",
    is_flag=True,
    help="Let your umask decide who may read the capture, not the owner alone.",
)
@click.option(
    "--no-diagnose",
    is_flag=True,
    help="After a crash, print the diagnose command and do not run it.",
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def capture(
    directory: Path,
    last: int,
    max_bytes: int,
    guard: bool,
    no_sync: bool,
    spool: Path | None,
    keep: bool,
    share: bool,
    no_diagnose: bool,
    command: tuple[str, ...],
) -> None:
    """Run COMMAND unchanged, and keep each rank's last batches.

    Everything from COMMAND on belongs to the job. The exit status is the job's.
    """
    from ..launch.job import CannotStart, run_job
    from ..launch.run_folder import RunFolder
    from ..launch.signals import exit_as, shielded

    if guard and no_sync:
        _say(
            "replay: --no-sync has no effect with --guard, "
            "which waits for each operand before it launches the op."
        )
    folder = settings = None
    try:
        folder = RunFolder(directory, spool, share)
        settings = Settings(
            str(folder.live), last, max_bytes, guard, share, socket.gethostname(), no_sync
        )
    except OSError as error:
        _say(
            f"{STOPPED_WARNING} cannot write to {error.filename}: {error.strerror}. "
            "The job runs without capture."
        )
    with shielded():
        try:
            ending = run_job(list(command), settings)
        except CannotStart as error:
            if folder:
                folder.discard()
            _say(f"replay: cannot run {command[0]}: {error}. Check the command's name and path.")
            exit_as(error.status)
        try:
            if folder and settings and _put_away(folder, settings, command, ending, keep):
                _close_log(folder, ending, diagnose=not no_diagnose)
        except BaseException as error:  # even SystemExit must not change the job's exit status
            place = folder and folder.live
            _say(f"replay: the capture is in {place}, but finishing failed: {error}")
        finally:
            exit_as(ending.status)


def _put_away(
    folder: RunFolder, settings: Settings, command: tuple[str, ...], ending: JobExit, keep: bool
) -> bool:
    """Move the capture to its directory or remove it. Return whether it was kept."""
    from ..launch.job import write_ending
    from ..launch.survivors import surviving_ranks
    from ..store.recovery import is_unsettled, settle_ended_ranks

    settle_ended_ranks(folder.live, settings.share)
    if not folder.has_batches() and not any(map(is_unsettled, folder.live.glob("rank-*"))):
        _say_why_empty(folder, command, ending, settings.no_sync)
        folder.discard()
        return False
    wanted = keep or _has_failed(folder, ending)
    survivors = []
    if (folder.is_spooled or not wanted) and not folder.all_ranks_ended():
        survivors = surviving_ranks(settings)
    if not wanted and not survivors:
        folder.discard()
        return False
    with contextlib.suppress(Exception):  # the batches are still worth having
        write_ending(settings, list(command), ending)
    if not survivors:
        folder.keep()
        return True
    processes = ", ".join(map(str, survivors))
    _say(
        f"replay: processes of the job are still running ({processes}), "
        f"and go on recording into {folder.live}."
    )
    if folder.is_spooled:
        folder.copy()
    return True


def _has_failed(folder: RunFolder, ending: JobExit) -> bool:
    """Whether the job failed, which a launcher's exit status may hide."""
    if ending.status or folder.has_faults() or folder.has_crash():
        return True
    from ..logs import explain_bytes

    return explain_bytes(ending.log).is_device_assert


def _say_why_empty(
    folder: RunFolder, command: tuple[str, ...], ending: JobExit, no_sync: bool
) -> None:
    if STOPPED_WARNING.encode() in ending.log:
        return  # the recorder has said why
    isolating_option = any(re.fullmatch(r"-[A-Za-z]*[IES][A-Za-z]*", word) for word in command[1:4])
    if folder.has_ranks():
        why = "the job ended before its first batch had reached the disk."
        if no_sync:
            why += (
                " Under --no-sync a batch waits for the GPU to get to it: "
                "capture without that option."
            )
    elif "python" in command[0] and isolating_option:
        why = "Python's -I, -E and -S options keep the recorder out. Run without them."
    else:
        why = (
            "no process called a torch.nn.Module or a DataLoader. "
            "If the job does, it ended before that, or PYTHONPATH does not reach it: "
            "run `replay capture` inside the container or on the node."
        )
    _say(f"replay: nothing was recorded: {why}")


def _close_log(folder: RunFolder, ending: JobExit, diagnose: bool) -> None:
    """End the job's log with the report or, if that would add nothing, with its command."""
    from ..launch.signals import interruptible

    command = shlex.join(["replay", "diagnose", as_argument(folder.shown)])
    if diagnose and ending.status and _is_explicable(folder, ending):
        _say(f"replay: running `{command}`. --no-diagnose turns this off.")
        with interruptible():
            _print_diagnosis(folder)
        return
    if ending.status == 0 and folder.has_crash():
        _say("replay: the job exited with 0, but one of its processes failed on the way.")
    _say(f"replay: the last batches are saved. Next: {command}")


def _is_explicable(folder: RunFolder, ending: JobExit) -> bool:
    from ..launch.run_folder import EXPLICABLE
    from ..logs import explain_bytes

    if ending.oom_kills or folder.has_faults() or folder.has_death_to_explain():
        return True
    return explain_bytes(ending.log).failure in EXPLICABLE


def _print_diagnosis(folder: RunFolder) -> None:
    from ..analysis.diagnose import diagnose
    from ..analysis.investigation import Investigation
    from ..postmortem.progress import progress_shown
    from ..report.sections import view_of
    from ..report.terminal import print_view
    from ..store.capture import open_capture

    with Investigation(open_capture([folder.shown])) as investigation:
        with progress_shown(investigation):
            report = diagnose(investigation)
        print_view(view_of(report), stderr=True)
