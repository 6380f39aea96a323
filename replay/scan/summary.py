"""Put a scan of files into words, and into JSON."""

from __future__ import annotations

from ..results.finding import show
from ..text import counted
from .clean_copy import Copied
from .files import TOTALS_ROW, FileScan
from .hits import Hit, Omission, Totals, reportable

_GAPS_SHOWN = 10
_PLACES_SHOWN = 3


def summary_json(scan: FileScan, copied: Copied | None = None) -> dict[str, object]:
    """Return every key but `samples`, which is written as a stream."""
    doubts = _doubts(scan)
    gaps = _gaps(scan)
    return {
        "schema": 1,
        **_test_json(scan.totals),
        "count": scan.found,
        "note": scan.totals.criterion.note,
        "complete": not doubts and not gaps,
        "may_miss": doubts,
        "not_checked": [gap.to_json() for gap in gaps],
        "notes": _notes(scan),
        "tests": [_test_json(test) for test in scan.tests],
        "clean_copy": copied._asdict() if copied else None,
    }


def _test_json(test: Totals) -> dict[str, object]:
    extremes = test.extremes
    return {
        "column": ", ".join(test.columns) or None,
        "test": test.criterion.describe(),
        "rows": test.rows,
        "count": test.found,
        "smallest": None if extremes is None else reportable(extremes.lowest),
        "largest": None if extremes is None else reportable(extremes.highest),
        "size_needed": test.size_needed,
        "lowest_seen": None if test.lowest is None else reportable(test.lowest),
        "added": test.criterion.added,
    }


def summary_lines(scan: FileScan, shown: list[Hit]) -> list[str]:
    """Return the report, which lists the hits in ``shown``."""
    lines = [_headline(test) for test in scan.tests]
    lines += [f"  {_describe_hit(hit, scan)}" for hit in shown]
    if scan.found > len(shown):
        lines.append(
            f"  and {scan.found - len(shown)} more; --output FILE or --json lists them all"
        )
    for test in scan.tests:
        lines += _sizes(test)
    lines += caveats(scan)
    note = scan.totals.criterion.note
    if note and note not in _doubts(scan):
        lines.append(note)
    return lines


def _headline(test: Totals) -> str:
    checked = " and ".join(counted(number, unit) for unit, number in test.checked.items())
    if test.gaps:
        checked = f"the {checked} that could be checked"
    subject = ", ".join(test.columns) or "the data"
    outcome = "would hit this fault" if test.criterion.is_of_a_fault else "would fail"
    return f"{test.found} of {checked} {outcome}: {subject} {test.criterion.describe()}."


def _sizes(test: Totals) -> list[str]:
    extremes, criterion = test.extremes, test.criterion
    if extremes is None:
        return []
    lines = []
    if extremes.lowest != extremes.highest:
        what = {"range": "values", "length": "lengths", "count": "counts"}[criterion.kind]
        lines.append(
            f"The offending {what} run from {show(extremes.lowest)} to {show(extremes.highest)}."
        )
    if (
        test.lowest is not None
        and not criterion.holds_tokens
        and extremes.highest == criterion.high + 1
    ):
        lowest = f"The lowest value in any row is {show(test.lowest)}"
        if test.lowest == criterion.low + 1:
            lines.append(
                f"{lowest}, so the values seem to count from {show(test.lowest)}: subtract 1 from each."
            )
        else:
            lines.append(f"{lowest}.")
    if meaning := criterion.marker_meaning(extremes.highest):
        lines.append(f"{show(extremes.highest)} is {meaning}, so a larger size is not the fix.")
    if size := test.size_needed:
        lines.append(
            f"To take {show(extremes.highest)} as it is, the size must grow from {criterion.bound} to {size}."
        )
    return lines


def caveats(scan: FileScan) -> list[str]:
    """Return what was not checked, why the list may lack a sample, and how the data was read."""
    lines = []
    gaps = _gaps(scan)
    for gap in gaps[:_GAPS_SHOWN]:
        places = [spot.describe() for spot in gap.first[:_PLACES_SHOWN]]
        if gap.count > len(places):
            places.append("...")
        lines.append(
            f"Not checked: {counted(gap.count, gap.what)} ({'; '.join(places)}): {gap.reason}."
        )
    if len(gaps) > _GAPS_SHOWN:
        lines.append(f"Not checked, for {len(gaps) - _GAPS_SHOWN} more reasons: --json lists them.")
    lines += [f"The list may not be complete. {doubt}" for doubt in _doubts(scan)]
    return [*lines, *_notes(scan)]


def describe_copy(copied: Copied) -> str:
    text = f"Wrote {copied.path}: {counted(copied.dropped, 'row')} dropped, {copied.kept} kept"
    text += f", of which {copied.rows_not_checked} could not be checked."
    if copied.files_not_checked:
        text += (
            f" It also holds {counted(copied.files_not_checked, 'file')} that could not be checked."
        )
    return text


def _gaps(scan: FileScan) -> list[Omission]:
    return list({(gap.what, gap.reason): gap for test in scan.tests for gap in test.gaps}.values())


def _doubts(scan: FileScan) -> list[str]:
    doubts = [doubt for test in scan.tests for doubt in test.doubts]
    if not scan.found and not doubts and scan.totals.criterion.is_of_a_fault:
        doubts.append(
            "No row holds what the job crashed on. If this is the data that it read, "
            "its code makes the offender, and crash.scan(loader) finds the samples."
        )
    return list(dict.fromkeys(doubts))


def _notes(scan: FileScan) -> list[str]:
    notes = []
    for test in scan.tests:
        criterion = test.criterion
        if criterion.added:
            change = f"{counted(abs(criterion.added), 'token')} {'longer' if criterion.added > 0 else 'shorter'}"
            limit = show(criterion.high + criterion.added)
            notes.append(
                f"The model takes {limit} tokens, and the capture shows inputs {change} than their rows."
            )
        if criterion.kind == "length" and test.found and not criterion.is_of_a_fault:
            notes.append(
                "A long row does no harm if your code truncates it or packs it into blocks."
            )
        if test.totals_rows:
            notes.append(
                "A row of totals is no sample, though a loader reads it as one. Delete it; it sizes no fix."
            )
        notes += test.notes
    for criterion, reason in scan.untested:
        notes.append(f"Not tested, whether {criterion.field} {criterion.describe()}: {reason}.")
    return list(dict.fromkeys(notes))


def _describe_hit(hit: Hit, scan: FileScan) -> str:
    failed = (test for test in scan.tests if test.criterion.describe() == hit.note)
    criterion = next(failed, scan.totals).criterion
    row = (
        f"row {hit.dataset_index}"
        if hit.split is None
        else f"row {hit.dataset_index} of {hit.split}"
    )
    if hit.offset is not None:
        where = f"{hit.file}, offset {hit.offset}"
    elif hit.line is not None:
        where = f"{hit.file}, line {hit.line} ({row})"
    elif hit.file_row in (0, hit.dataset_index):
        where = f"{hit.file} ({row})"
    else:
        where = f"{hit.file}, its row {hit.file_row} ({row})"
    if hit.note == TOTALS_ROW:
        return f"{where}: {hit.value}, in {TOTALS_ROW}"
    if criterion.kind == "length":
        return f"{where}: length {hit.value}"
    if criterion.kind == "count":
        return f"{where}: {hit.value} times"
    return f"{where}: {hit.value} at {hit.position}" if hit.position else f"{where}: {hit.value}"
