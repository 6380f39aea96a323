"""`replay scan`: list the other samples that would hit the fault."""

from __future__ import annotations

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import IO, TYPE_CHECKING

import click

from ..errors import ReplayError
from .common import attempt_option, say, trust_option

if TYPE_CHECKING:
    from ..scan.clean_copy import CleanCopy
    from ..scan.files import FileScan
    from ..scan.hits import Hit

_SHOWN = 20


@click.command()
@click.argument("directory", metavar="DIR", type=Path)
@click.argument("data", nargs=-1, required=True, type=Path)
@click.option(
    "--json", "as_json", is_flag=True, help="Print every sample as JSON, and nothing else."
)
@click.option(
    "--column",
    help="The column to read; a+b joins text columns.  [default: named after the failing input]",
)
@click.option(
    "--dtype", metavar="TYPE", help="The type of a flat token file's numbers, such as uint16."
)
@click.option(
    "--format",
    metavar="NAME",
    help="The format of a file whose suffix does not say, such as csv.",
)
@click.option(
    "--tokenizer",
    metavar="NAME_OR_DIR",
    help="Tokenise text with this.  [default: the captured one]",
)
@click.option(
    "--clean-copy", type=Path, metavar="PATH", help="Write DATA here without its offending samples."
)
@click.option(
    "--output",
    type=Path,
    metavar="FILE",
    help="Write every sample to a .csv, .jsonl or .parquet file.",
)
@trust_option
@attempt_option
def scan(
    directory: Path,
    data: tuple[Path, ...],
    as_json: bool,
    clean_copy: Path | None,
    output: Path | None,
    trust: bool,
    attempt: int | None,
    **reading: str | None,
) -> None:
    """List the samples in DATA that would hit the fault captured in DIR.

    DATA is files or folders of Parquet, Arrow, JSON, CSV, text, NumPy arrays, flat tokens or masks,
    or a `datasets` folder or cache. Text and chats are tokenised with the captured tokenizer. If
    the capture has no fault, the test is all that its models need of their inputs.
    """
    from ..analysis.investigation import Investigation
    from ..overwriting import refuse_overwrite
    from ..progress import progress_bar
    from ..scan import summary
    from ..scan.clean_copy import CleanCopy
    from ..scan.derive import criteria_for
    from ..scan.files import FileScan, ScanOptions
    from ..scan.shards import find_shards
    from ..store.capture import open_capture

    # What can be refused at once comes before the diagnosis, which takes seconds.
    if missing := next((path for path in data if not path.exists()), None):
        raise ReplayError(f"{missing} does not exist. Give a data file, or a folder of them.")
    options = ScanOptions(**reading)
    if output is not None:
        linked = [shard.path for shard in find_shards(data)]  # some lie behind linked folders
        refuse_overwrite(output, [*data, *linked], [directory])
        if clean_copy is not None and output.resolve().is_relative_to(clean_copy.resolve()):
            raise ReplayError(
                f"--output {output} would be written into the clean copy. Choose another file."
            )
    copy = None if clean_copy is None else CleanCopy(data, clean_copy, [directory], options.format)
    capture = open_capture([directory], attempt)
    with Investigation(capture, trust) as investigation:
        criteria = criteria_for(investigation)

    # Samples wait on disk, so that memory stays flat and a bad line leaves no half-printed JSON.
    with tempfile.TemporaryFile("w+") as held:
        with progress_bar("Scanning") as progress:
            search = FileScan(data, criteria, options, capture, progress)
            shown = _collect(search, held if as_json else None, output, copy)
        if copy:
            say(*copy.warnings(search), err=as_json)
        if not as_json:
            say(*summary.summary_lines(search, shown))
        copied = copy.write(search) if copy else None
        if as_json:
            _print_json(summary.summary_json(search, copied), held)
            return
    if copied and clean_copy:
        say(summary.describe_copy(copied))
        if copied.dropped and (rerun := summary.rerun_command(capture, data, clean_copy)):
            say("To train on it:", f"  {rerun}")
    elif _dropping_would_help(search):
        flags = [f"--{name}={value}" for name, value in vars(options).items() if value is not None]
        if trust:
            flags.append("--trust")
        if attempt:
            flags.append(f"--attempt={attempt}")
        command = summary.copy_command(capture, directory, data, flags)
        say("To write the data without them:", f"  {command}")


def _collect(
    search: FileScan, held: IO[str] | None, output: Path | None, copy: CleanCopy | None
) -> list[Hit]:
    """Run the scan, hand each hit to those that want it, and return the first few."""
    from ..scan.export import hit_writer

    shown: list[Hit] = []
    with hit_writer(output) if output else contextlib.nullcontext() as write:
        for hits in search:
            if held:
                held.writelines(f",\n    {json.dumps(hit.to_json())}" for hit in hits)
            if write:
                write(hits)
            if copy:
                copy.drop(hits)
            shown += hits[: _SHOWN - len(shown)]
    return shown


def _dropping_would_help(search: FileScan) -> bool:
    from ..scan.clean_copy import has_clean_copy

    are_few = 0 < search.found * 2 <= search.totals.rows
    return are_few and not search.totals.criterion.wrong_mend and has_clean_copy(search)


def _print_json(summary: dict[str, object], samples: IO[str]) -> None:
    """Print the summary with its samples. ``samples`` holds each one's JSON after a comma."""
    sys.stdout.write(json.dumps(summary, indent=2).removesuffix("\n}") + ',\n  "samples": [')
    samples.seek(0)
    samples.read(1)
    shutil.copyfileobj(samples, sys.stdout)
    sys.stdout.write("\n  ]\n}\n")
