"""`replay preflight`: find the crash before it happens."""

from __future__ import annotations

import json
import shutil
import socket
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ..errors import ReplayError
from ..store.settings import Settings

if TYPE_CHECKING:
    from ..launch.job import JobExit
    from ..preflight.findings import PreflightReport, Unchecked

_STATUS = {"clean": 0, "will-assert": 1, "inconclusive": 3}


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON, and nothing else.")
@click.option(
    "--max-batches",
    type=click.IntRange(1),
    help="Stop a loader after this many batches on each rank.  [default: 100000 for a stream, else all]",
)
@click.option(
    "--dir",
    "directory",
    type=Path,
    default="preflight_dir",
    show_default=True,
    help="A folder that all ranks can write to. It keeps the capture of the first crash.",
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def preflight(as_json: bool, max_batches: int | None, directory: Path, command: tuple[str, ...]) -> None:
    """Run COMMAND's first steps, and check the rest of its data without training.

    Everything from COMMAND on belongs to the job, whose output goes to stderr. No checkpoint is saved. The exit status
    is 0 for clean, 1 for will-assert and 3 for inconclusive.
    """
    report = _run(list(command), directory, max_batches)
    if as_json:
        click.echo(json.dumps(report.to_json(), indent=2))
    else:
        from ..report.preflight import print_preflight

        print_preflight(report)
    click.get_current_context().exit(_STATUS[report.verdict])


def _run(command: list[str], directory: Path, max_batches: int | None) -> PreflightReport:
    from ..launch.job import CannotStart, run_job
    from ..launch.run_folder import RunFolder
    from ..launch.signals import interruptible
    from ..preflight.conclusion import conclude
    from ..preflight.findings import read_findings
    from ..preflight.watching import wait_for_ranks, watched
    from ..scan.progress import progress_bar
    from ..shadow.client import ShadowClient

    try:
        folder = RunFolder(directory, None, share=False)
    except OSError as error:
        raise ReplayError(f"cannot write to {error.filename}: {error.strerror}. Give --dir another folder.") from None
    settings = Settings(
        str(folder.live), guard=True, host=socket.gethostname(), preflight=True, max_batches=max_batches
    )
    client, report = ShadowClient(trusted=True), None
    try:
        with progress_bar("Preflight") as advance, watched(folder.live, advance, client.start), interruptible():
            ending = run_job(command, settings)
            interrupted = bool(ending.received) or not wait_for_ranks(settings)
        if interrupted:
            client.close()  # the signal has reached its process too
        ranks = read_findings(folder.live)
        notes = [] if interrupted else _about_the_ending(ending, saw_a_model=bool(ranks))
        report = conclude(folder.live, ranks, notes, interrupted, client)
    except CannotStart as error:
        raise ReplayError(f"cannot run {command[0]}: {error}. Check the command's name and path.") from None
    finally:
        client.close()
        if report is None or report.first is None:
            folder.discard()
    for scratch in (*folder.live.glob("ahead-*"), *folder.live.glob("unsaved-*")):
        shutil.rmtree(scratch) if scratch.is_dir() else scratch.unlink()
    return report


def _about_the_ending(ending: JobExit, saw_a_model: bool) -> list[Unchecked]:
    from ..preflight.findings import Unchecked

    if ending.status != 0:
        return [Unchecked(f"the job failed, with status {ending.status}", "see its own output for the reason")]
    if not saw_a_model:
        remedy = "run the preflight where PYTHONPATH reaches the job: inside its container, and without -I, -E or -S"
        return [Unchecked("no process was seen to call a torch.nn.Module", remedy)]
    return []
