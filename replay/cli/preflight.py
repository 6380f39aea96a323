"""`replay preflight`: find the crash before it happens."""

from __future__ import annotations

from pathlib import Path

import click

from .common import json_option, print_result

_STATUS = {"clean": 0, "will-assert": 1, "inconclusive": 3}


@click.command(context_settings={"allow_interspersed_args": False})
@json_option
@click.option(
    "--max-batches",
    type=click.IntRange(1),
    help="Stop a loader after this many batches on each rank.  [default: "
    "100000 for an endless one, else all]",
)
@click.option(
    "--dir",
    "directory",
    type=Path,
    default="preflight_dir",
    show_default=True,
    help="A folder that all ranks can write to. It keeps the capture, "
    "and the files that the job replaced.",
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def preflight(
    as_json: bool, max_batches: int | None, directory: Path, command: tuple[str, ...]
) -> None:
    """Launch COMMAND, cancel it after its first steps, and check the rest of its data.

    Everything from COMMAND on belongs to the job, whose output goes to stderr. The exit status is
    0 for clean, 1 for will-assert and 3 for inconclusive.
    """
    from ..preflight.launch import preflight_command
    from ..progress import progress_bar
    from ..report.preflight import view_of

    with progress_bar("Preflight") as advance:
        report = preflight_command(list(command), directory, max_batches, advance)
    print_result(report, view_of, as_json)
    click.get_current_context().exit(_STATUS[report.verdict])
