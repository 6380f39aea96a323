"""A preflight's report in words."""

from __future__ import annotations

from ..preflight.findings import FaultCount, Kept, LoaderCount, Offender, PreflightReport
from ..results.finding import show
from ..text import counted
from .sections import sections
from .view import Code, Section, Tone, View

_SHOWN = 6
# The word, and the diagnosis whose colour it takes.
_BANNERS: dict[str, tuple[str, Tone]] = {
    "will-assert": ("WILL ASSERT", "reproduced"),
    "clean": ("CLEAN", "not-reproduced"),
    "inconclusive": ("INCONCLUSIVE", "inconclusive"),
}
_FROM_THE_DIAGNOSIS = ("Where", "Value", "Sample", "Cause", "Fix", "Proof", "Next", "Our bug")


def _sections(report: PreflightReport) -> list[Section]:
    found = (
        [part for part in sections(report.first) if part.label in _FROM_THE_DIAGNOSIS]
        if report.first
        else []
    )
    if len(report.faults) > 1 or any(fault.batches > 1 for fault in report.faults):
        found.append(Section("Faults", list(map(_fault, report.faults)), starts_group=True))
    first = report.first.fault if report.first else None
    others = [
        sample
        for sample in report.samples
        if not first or (sample.rank, sample.step) != (first.rank, first.step)
    ]
    follows_faults = any(section.label == "Faults" for section in found)
    found.append(
        Section(
            "Also" if first else "Samples",
            _offenders(others, report),
            starts_group=not follows_faults,
        )
    )
    checked = list(map(_loader, report.loaders))
    if report.checked:
        checked.append(f"Ops: {', '.join(report.checked)}.")
    found.append(Section("Checked", checked, starts_group=True))
    notes = [
        f"{note.what[:1].upper()}{note.what[1:]}. To settle it, {note.remedy}."
        for note in report.not_checked
    ]
    found.append(Section("Unchecked", _capped(notes)))
    if report.scan_command and not report.first:
        found.append(Section("Next", [Code(report.scan_command)]))
    found.append(Section("Kept", _capped(list(map(_kept, report.kept))), starts_group=True))
    return [section for section in found if section.lines]


def _kept(file: Kept) -> str:
    if file.copy is None:
        return f"The job changed {file.path} in place, unseen, and it was too large to copy beforehand."
    return f"The job deleted or changed {file.path}. It is kept as {file.copy}."


def _capped(lines: list[str], total: int | None = None) -> list[str]:
    more = (total or len(lines)) - _SHOWN
    return (
        lines[: _SHOWN + 1]
        if more <= 1
        else [*lines[:_SHOWN], f"and {more:,} more; the JSON lists them"]
    )


def _site(op: str, module: str | None) -> str:
    if module is None:
        return f"{op} in the loop"
    return f"{op} in {module or 'the model itself'}"


def _batches(count: int) -> str:
    return f"{count:,} {'batch' if count == 1 else 'batches'}"


def _fault(fault: FaultCount) -> str:
    line = f" ({fault.source})" if fault.source else ""
    unnamed = f" No sample could be named in {fault.unattributed:,}." if fault.unattributed else ""
    values = f"values {show(fault.lowest)}..{show(fault.highest)}, allowed {fault.allowed}"
    return f"{_site(fault.op, fault.module)}{line}: {_batches(fault.batches)}; {values}.{unnamed}"


def _offenders(samples: list[Offender], report: PreflightReport) -> list[str]:
    lines = []
    for sample in samples[: _SHOWN + 1]:
        name = f"batch row {sample.batch_row}"
        if sample.dataset_index is not None:
            name = f"dataset row {sample.dataset_index}"
        elif sample.stream_position is not None:
            name = f"position {sample.stream_position} of the stream"
        details = [f"batch {sample.step}"]
        if report.world_size > 1:
            details.insert(0, f"rank {sample.rank}")
        if len(report.loaders) > 1 and sample.phase:
            details.insert(0, sample.phase)
        if len(report.faults) > 1:
            details.append(_site(sample.op, sample.module))
        lines.append("; ".join(filter(None, [f"{name} ({', '.join(details)})", sample.origin])))
    return _capped(lines, len(samples))


def _loader(count: LoaderCount) -> str:
    if count.complete:
        read = f"all {_batches(count.batches)}" if count.batches > 1 else "its 1 batch"
    else:
        read = _batches(count.batches) + ("" if count.total is None else f" of {count.total:,}")
    samples = (
        ""
        if count.samples is None
        else f", {count.samples:,} {'sample' if count.samples == 1 else 'samples'}"
    )
    ran = f"; {counted(count.ran, 'batch', 'batches')} ran for real" if count.ran else ""
    return f"{count.name[:1].upper()}{count.name[1:]}: {read}{samples}{ran}."


def view_of(report: PreflightReport) -> View:
    return View(*_BANNERS[report.verdict], report.summary, _sections(report))
