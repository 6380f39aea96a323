"""`Crash.scan`: a table of the offending samples in a loader, a dataset, or files."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from ..errors import ReplayError
from ..inprocess import say
from ..progress import progress_bar
from ..scan.clean_copy import CleanCopy
from ..scan.criterion import Criterion, criteria_for_column
from ..scan.files import FileScan, ScanOptions
from ..scan.hits import HIT_FIELDS
from ..scan.summary import caveats, describe_copy, summary_json
from ..store.capture import Capture
from .tables import table

_LOADER_COLUMNS = ["dataset_index", "stream_position", "batch", "batch_row", "source_index", "name"]


def file_table(
    path: Path,
    criteria: list[Criterion],
    capture: Capture,
    options: ScanOptions,
    clean_copy: Path | None,
) -> pd.DataFrame:
    """Return a row for each hit.

    The other keys of `replay scan --json` are in the table's ``attrs``.
    """
    copy = (
        None if clean_copy is None else CleanCopy([path], clean_copy, capture.paths, options.format)
    )
    with progress_bar("Scanning") as progress:
        scan = FileScan([path], criteria, options, capture, progress)
        hits = [hit for found in scan for hit in found]
    for caveat in caveats(scan):  # an empty table alone would read as an all-clear
        say(f"replay: {caveat}")
    copied = None
    if copy is not None:
        copy.drop(hits)
        for warning in copy.warnings(scan):
            say(f"replay: {warning}")
        copied = copy.write(scan)
        say(f"replay: {describe_copy(copied)}")
    frame = table([hit.to_json() for hit in hits], list(HIT_FIELDS))
    frame = frame.astype(dict.fromkeys(("line", "offset", "file_row"), "Int64"))
    frame.attrs.update(summary_json(scan, copied).items())
    return frame


def loader_table(
    data: Iterable[Any], criteria: list[Criterion], column: str | None
) -> pd.DataFrame:
    """Return a row for each offending sample. Each test takes a pass of its own."""
    from ..scan.loader import scan_loader  # it needs torch, which a scan of files does not

    if column is not None:
        criteria = criteria_for_column(criteria, column)
    # An iterator can be read only once.
    held = list(data) if isinstance(data, Iterator) and len(criteria) > 1 else None
    results = []
    for criterion in criteria:
        # Unless a field is named, a sample's only field would be taken for this one.
        names = criterion.columns if criterion.needs_own_column and column is None else (column,)
        for name in names:
            try:
                with progress_bar("Scanning") as progress:
                    hits = scan_loader(
                        data if held is None else iter(held), criterion, name, progress
                    )
            except ReplayError:
                if name == column:
                    raise
            else:
                results.append((criterion, hits))
                break
        else:
            say(
                f"replay: Not tested, whether {criterion.field} {criterion.describe()}: "
                "the data has no such field."
            )
    criterion, hits = next((result for result in results if result[1]), results[0])
    largest = max((hit["largest"] for hit in hits if not math.isnan(hit["largest"])), default=None)
    if len(results) > 1:
        by_sample = {_sample_key(hit): hit for _, found in reversed(results) for hit in found}
        hits = sorted(by_sample.values(), key=_sample_key)
    if criterion.kind == "length":
        for doubt in criterion.doubts:
            say(f"replay: The list may not be complete. {doubt}")
    frame = table(hits, [*_LOADER_COLUMNS, "position", "value", "count"])
    frame.attrs.update(
        test=criterion.describe(), count=len(hits), largest=largest, added=criterion.added
    )
    frame.attrs["size_needed"] = criterion.size_needed(largest)
    return frame


def _sample_key(hit: dict[str, Any]) -> tuple[int, ...]:
    """A shuffling loader puts a sample into another batch on each pass."""
    if hit.get("dataset_index") is not None:
        return (hit["dataset_index"],)
    return hit["batch"], hit.get("batch_row") or 0
