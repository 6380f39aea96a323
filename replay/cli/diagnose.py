"""`replay diagnose`: replay a capture on the CPU and report."""

from __future__ import annotations

import contextlib
from pathlib import Path

import click

from ..errors import ReplayError
from ..overwriting import refuse_overwrite, write_report
from ..store.settings import DEFAULT_DIR
from .common import attempt_option, json_option, print_result, say, trust_option


@click.command()
@click.argument("directories", metavar="[DIR]...", nargs=-1, type=Path)
@json_option
@click.option(
    "--weights",
    type=Path,
    help="Also replay with this checkpoint: safetensors, torch.save, PEFT, "
    "distributed or DeepSpeed ZeRO.",
)
@click.option(
    "--replay", "always_replay", is_flag=True, help="Replay even after out of memory or a timeout."
)
@trust_option
@attempt_option
@click.option("--show-text", is_flag=True, help="Show the text of the samples that are to blame.")
@click.option(
    "--html", type=Path, metavar="FILE", help="Write the report as one self-contained page."
)
@click.option(
    "--export",
    type=Path,
    metavar="FILE",
    help="Write a script that hits the same op, with no private data.",
)
@click.option("--pdb", "debug", is_flag=True, help="Open the debugger at the failing op.")
@click.option(
    "--timeout",
    type=click.FloatRange(1, 1e6),
    default=120,
    show_default=True,
    help="Seconds that replays may take.",
)
def diagnose(
    directories: tuple[Path, ...],
    as_json: bool,
    weights: Path | None,
    always_replay: bool,
    trust: bool,
    attempt: int | None,
    show_text: bool,
    html: Path | None,
    export: Path | None,
    debug: bool,
    timeout: float,
) -> None:
    """Name the op, module, sample and cause behind the crash in DIR (default: crash_dir).

    Give one DIR for each node if they did not share a folder.
    """
    from ..shadow.client import ReplayClient

    if debug and as_json:
        raise ReplayError(
            "--pdb writes to stdout, which --json keeps for the report. Use one at a time."
        )
    captures = directories or (Path(DEFAULT_DIR),)
    for output in filter(None, (html, export)):
        refuse_overwrite(output, inputs=filter(None, [weights]), captures=captures)
    with contextlib.closing(ReplayClient(trust, timeout)) as client:
        client.start()  # importing torch is most of the wait, so it begins before anything else
        from ..analysis.diagnose import diagnose as diagnose_capture
        from ..analysis.investigation import Investigation
        from ..postmortem.progress import progress_shown
        from ..report.sections import view_of
        from ..store.capture import open_capture

        capture = open_capture(captures, attempt)
        investigation = Investigation(capture, trust, weights, timeout, client)
        always_replay = any((always_replay, debug, export))
        with progress_shown(investigation):
            report = diagnose_capture(investigation, show_text, always_replay=always_replay)

    print_result(report, view_of, as_json)
    if html:
        from ..report.page import whole_page

        _write(html, whole_page(report))
    if export:
        from ..report.script import standalone_script

        fault = investigation.fault
        _write(export, standalone_script(fault.finding if fault else None))
    if debug:
        from ..postmortem.debugger import debug_fault

        debug_fault(investigation)


def _write(path: Path, text: str) -> None:
    write_report(path, text)
    say(f"replay: wrote {path}", err=True)
