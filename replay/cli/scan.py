"""`replay scan`: list the other samples that would hit the fault."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path

import click

from ..text import counted, printable
from .diagnose import attempt_option, trust_option

_SHOWN = 20


@click.command()
@click.argument("directory", metavar="DIR", type=Path)
@click.argument("data", type=Path)
@click.option("--json", "as_json", is_flag=True, help="Print every sample as JSON, and nothing else.")
@click.option("--column", help="The column to read.  [default: named after the failing input]")
@click.option("--output", type=Path, metavar="FILE", help="Write every sample to a .csv, .jsonl or .parquet file.")
@trust_option
@attempt_option
def scan(
    directory: Path,
    data: Path,
    as_json: bool,
    column: str | None,
    output: Path | None,
    trust: bool,
    attempt: int | None,
) -> None:
    """List the samples in DATA that would hit the fault captured in DIR.

    DATA is tokenised Parquet, Arrow or JSON Lines, a folder of them, or a saved `datasets` folder.
    """
    import shutil
    import sys
    import tempfile

    from ..errors import ReplayError
    from ..scan.cache import criterion_of
    from ..scan.export import hit_writer
    from ..scan.files import scan_file
    from ..scan.progress import progress_bar
    from ..store.capture import open_capture

    if not data.exists():
        raise ReplayError(f"{data} does not exist. Give a Parquet, Arrow or JSON Lines file, or a dataset folder.")
    criterion = criterion_of(open_capture([directory], attempt), trust)
    rows = found = 0
    shown: list[dict[str, object]] = []
    with contextlib.ExitStack() as stack:
        write = stack.enter_context(hit_writer(output)) if output else None
        # Samples wait on disk, so that memory stays flat and a bad line leaves no half-printed JSON.
        held = stack.enter_context(tempfile.TemporaryFile("w+"))
        with progress_bar("Scanning") as progress:
            for chunk in scan_file(data, criterion, column=column, progress=progress):
                for number, hit in enumerate(chunk.hits if as_json else (), found):
                    held.write(f"{',' * bool(number)}\n    {json.dumps(hit)}")
                if write:
                    write(chunk.hits)
                rows, found, column = rows + chunk.rows_scanned, found + len(chunk.hits), chunk.column
                shown += chunk.hits[: _SHOWN - len(shown)]
        if as_json:
            head = {
                "schema": 1,
                "column": column,
                "test": criterion.describe(),
                "note": criterion.note,
                "rows": rows,
                "count": found,
            }
            sys.stdout.write(json.dumps(head, indent=2)[:-2] + ',\n  "samples": [')
            held.seek(0)
            shutil.copyfileobj(held, sys.stdout)
            sys.stdout.write("\n  ]\n}\n")
            return
    click.echo(
        printable(f"{found} of {counted(rows, 'sample')} would hit this fault: {column} {criterion.describe()}.")
    )
    for hit in shown:
        split = f" of {hit['split']}" if hit["split"] else ""
        where = f" at {hit['position']}" if hit["position"] else ""
        click.echo(printable(f"  row {hit['dataset_index']}{split}: {hit['value']}{where}"))
    if found > len(shown):
        click.echo(f"  and {found - len(shown)} more; --output FILE or --json lists them all")
    if criterion.note:
        click.echo(criterion.note)
