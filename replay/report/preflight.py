"""A preflight's report in words."""

from __future__ import annotations

from collections.abc import Iterator

from ..results.finding import show
from ..results.preflight import (
    FaultCount,
    KeptFile,
    LoaderCount,
    Offender,
    PreflightReport,
    counted_batches,
)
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


def view_of(report: PreflightReport) -> View:
    parts = [*_findings(report), *_coverage(report)]
    return View(*_BANNERS[report.verdict], report.summary, [part for part in parts if part.lines])


def _findings(report: PreflightReport) -> Iterator[Section]:
    """The diagnosis of the first fault, and then the other faults and samples."""
    samples = report.samples
    if report.first:
        yield from (part for part in sections(report.first) if part.label in _FROM_THE_DIAGNOSIS)
        first = report.first.fault
        samples = [each for each in samples if (each.rank, each.step) != (first.rank, first.step)]
    has_many = len(report.faults) > 1 or any(fault.batches > 1 for fault in report.faults)
    if has_many:
        yield Section("Faults", list(map(_fault, report.faults)), starts_group=True)
    lines = [_offender(sample, report) for sample in samples[: _SHOWN + 1]]
    label = "Also" if report.first else "Samples"
    yield Section(label, _capped(lines, len(samples)), starts_group=not has_many)


def _coverage(report: PreflightReport) -> Iterator[Section]:
    """What was checked, what was not, and which files were kept."""
    checked = list(map(_loader, report.loaders))
    if report.checked:
        checked.append(f"Ops: {', '.join(report.checked)}.")
    yield Section("Checked", checked, starts_group=True)
    gaps = [f"{_capitalised(gap.what)}. To settle it, {gap.remedy}." for gap in report.not_checked]
    yield Section("Unchecked", _capped(gaps))
    if report.scan_command and not report.first:
        yield Section("Next", [Code(report.scan_command)])
    yield Section("Kept", _capped(list(map(_kept, report.kept))), starts_group=True)


def _capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def _kept(file: KeptFile) -> str:
    if file.copy is None:
        return (
            f"The job changed {file.path} in place, unseen, "
            "and it was too large to copy beforehand."
        )
    return f"The job deleted or changed {file.path}. It is kept as {file.copy}."


def _capped(lines: list[str], total: int | None = None) -> list[str]:
    """The first lines, and how many more there are, if that saves any."""
    more = (total or len(lines)) - _SHOWN
    if more <= 1:
        return lines
    return [*lines[:_SHOWN], f"and {more:,} more; the JSON lists them"]


def _site(op: str, module: str | None) -> str:
    if module is None:
        return f"{op} in the loop"
    return f"{op} in {module or 'the model itself'}"


def _fault(fault: FaultCount) -> str:
    where = _site(fault.op, fault.module)
    if fault.source:
        where += f" ({fault.source})"
    values = f"values {show(fault.lowest)}..{show(fault.highest)}, allowed {fault.allowed}"
    text = f"{where}: {counted_batches(fault.batches)}; {values}."
    if fault.unattributed:
        text += f" No sample could be named in {fault.unattributed:,}."
    return text


def _offender(sample: Offender, report: PreflightReport) -> str:
    name = f"batch row {sample.batch_row}"
    if sample.dataset_index is not None:
        name = f"dataset row {sample.dataset_index}"
    elif sample.stream_position is not None:
        name = f"position {sample.stream_position} of the stream"
    details: list[str] = []
    if len(report.loaders) > 1 and sample.phase:
        details.append(sample.phase)
    if report.world_size > 1:
        details.append(f"rank {sample.rank}")
    details.append(f"batch {sample.step}")
    if len(report.faults) > 1:
        details.append(_site(sample.op, sample.module))
    text = f"{name} ({', '.join(details)})"
    return f"{text}; {sample.origin}" if sample.origin else text


def _loader(count: LoaderCount) -> str:
    text = counted_batches(count.batches)
    if count.complete:
        text = f"its {text}" if count.batches == 1 else f"all {text}"
    elif count.total is not None:
        text += f" of {count.total:,}"
    if count.samples is not None:
        noun = "sample" if count.samples == 1 else "samples"
        text += f", {count.samples:,} {noun}"
    if count.ran:
        text += f"; {counted(count.ran, 'batch', 'batches')} ran for real"
    return f"{_capitalised(count.name)}: {text}."
