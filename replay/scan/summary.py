"""What a scan of files prints: its report, its JSON, and the commands to run next."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..jsonform import to_json
from ..results.finding import show
from ..store.capture import Capture
from ..text import as_argument, counted
from .clean_copy import Copied
from .files import FileScan
from .hits import TOTALS_ROW, Hit, Omission, Totals
from .stored_values import doubt_on_so_many

_GAPS_SHOWN = 10
_PLACES_SHOWN = 3

_NAMES_DATA = re.compile(r"data|train|valid|eval|corpus|input", re.IGNORECASE)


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
    smallest, largest = test.extremes or (None, None)
    return {
        "column": ", ".join(test.columns) or None,
        "test": test.criterion.describe(),
        "rows": test.rows,
        "count": test.found,
        "smallest": to_json(smallest),
        "largest": to_json(largest),
        "size_needed": test.size_needed,
        "lowest_seen": to_json(test.lowest),
        "added": test.criterion.added,
        "shift": test.criterion.shift,
    }


def summary_lines(scan: FileScan, shown: list[Hit]) -> list[str]:
    """Return the report, which lists the hits in ``shown``."""
    lines = [_headline(test) for test in scan.tests]
    lines += [f"  {_describe_hit(hit, scan)}" for hit in shown]
    if more := scan.found - len(shown):
        lines.append(f"  and {more} more; --output FILE or --json lists them all")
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


def _sizes(test: Totals) -> Iterator[str]:
    """Yield what the offenders say about the size that a fix needs."""
    if test.extremes is None:
        return
    criterion = test.criterion
    smallest, largest = test.extremes
    if smallest != largest:
        what = "value" if criterion.kind == "range" else criterion.kind
        yield f"The offending {what}s run from {show(smallest)} to {show(largest)}."
    is_off_by_one = largest == criterion.high + 1 and not criterion.holds_tokens
    if is_off_by_one and test.lowest is not None:
        lowest = show(test.lowest)
        line = f"The lowest value in any row is {lowest}"
        if test.lowest == criterion.low + 1:
            line += f", so the values seem to count from {lowest}: subtract 1 from each"
        yield f"{line}."
    if meaning := criterion.marker_meaning(largest):
        yield f"{show(largest)} is {meaning}, so a larger size is not the fix."
    if size := test.size_needed:
        yield (
            f"To take {show(largest)} as it is, "
            f"the size must grow from {criterion.bound} to {size}."
        )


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
    first = scan.totals
    if doubt := doubt_on_so_many(first.criterion, first.found, first.rows):
        doubts.append(doubt)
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
            tokens = counted(abs(criterion.added), "token")
            direction = "longer" if criterion.added > 0 else "shorter"
            notes.append(
                f"The model takes {show(criterion.high + criterion.added)} tokens, and the capture "
                f"shows inputs {tokens} {direction} than their rows."
            )
        if criterion.shift:
            direction = "lower" if criterion.shift > 0 else "higher"
            notes.append(
                f"The job's recorded samples are {abs(criterion.shift)} {direction} than their "
                "rows, so the range was moved to fit the stored values."
            )
        if criterion.kind == "length" and test.found and not criterion.is_of_a_fault:
            notes.append(
                "A long row does no harm if your code truncates it or packs it into blocks."
            )
        if test.totals_rows:
            notes.append(
                "A row of totals is no sample, though a loader reads it as one. Delete it; "
                "it sizes no fix."
            )
        notes += test.notes
    for test in scan.untested:
        question = f"{test.criterion.field} {test.criterion.describe()}"
        notes.append(f"Not tested, whether {question}: {test.gaps[0].reason}.")
    return list(dict.fromkeys(notes))


def _describe_hit(hit: Hit, scan: FileScan) -> str:
    failed = (test for test in scan.tests if test.criterion.describe() == hit.note)
    criterion = next(failed, scan.totals).criterion
    row = f"row {hit.dataset_index}"
    if hit.split is not None:
        row += f" of {hit.split}"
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


def copy_command(
    capture: Capture, directory: Path, data: Sequence[Path], options: Sequence[str]
) -> str:
    """Return the scan again with --clean-copy.

    If the job's command names the folder that holds the data, the copy is of that folder.
    """
    folders = {path.resolve().parent for path in data}
    arguments = _data_arguments(_job_command(capture)).values()
    holders = [path for path in arguments if {path.resolve()} == folders]
    paths = holders[:1] or data
    # Not beside the data, where a loader that reads the whole folder would find both.
    name = paths[0].resolve().name if len(paths) == 1 else "data"
    target = f"clean-{name}"
    number = 1
    while os.path.lexists(target):
        number += 1
        target = f"clean{number}-{name}"
    words = map(as_argument, (directory, *paths))
    return shlex.join(["replay", "scan", *words, *options, "--clean-copy", target])


def rerun_command(capture: Capture, data: Sequence[Path], copy: Path) -> str | None:
    """Return the job's command with the copy in place of the data, or None if it names none."""
    if len(data) != 1:
        return None
    command = _job_command(capture)
    changed = list(command)
    root = data[0].resolve()
    for at, path in _data_arguments(command).items():
        if path.resolve().is_relative_to(root):
            option, equals, _ = command[at].rpartition("=")
            changed[at] = f"{option}{equals}{copy / path.resolve().relative_to(root)}"
    return shlex.join(changed) if changed != command else None


def _job_command(capture: Capture) -> list[str]:
    return list(capture.jobs[0].command) if capture.jobs else []


def _data_arguments(command: list[str]) -> dict[int, Path]:
    """Return the paths that a command gives as data, by their place in it.

    The working folder is no dataset, and neither is a script or what an option such as
    --output_dir names.
    """
    found = {}
    for at, word in enumerate(command[1:], 1):
        option, _, value = word.rpartition("=")
        if not option and command[at - 1].startswith("-"):
            option = command[at - 1]
        if value.endswith(".py") or (option and not _NAMES_DATA.search(option)):
            continue
        if os.path.exists(value) and not Path.cwd().is_relative_to(Path(value).resolve()):
            found[at] = Path(value)
    return found
