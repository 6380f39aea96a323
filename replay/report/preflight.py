"""The views of a preflight's report: for a terminal, and for a notebook."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Iterator

from ..finding import show
from ..preflight.findings import FaultCount, LoaderCount, Offender, PreflightReport
from ..text import counted, printable
from .sections import Code, Section, sections
from .templating import render

_LABEL_WIDTH = 10
_SHOWN = 6
# The word, and the diagnosis whose colour it takes.
_BANNERS = {
    "will-assert": ("WILL ASSERT", "reproduced"),
    "clean": ("CLEAN", "not-reproduced"),
    "inconclusive": ("INCONCLUSIVE", "inconclusive"),
}
_COLOURS = {"will-assert": "bold red", "clean": "bold green", "inconclusive": "bold yellow"}
_FROM_THE_DIAGNOSIS = ("Where", "Value", "Sample", "Cause", "Fix", "Proof", "Next", "Our bug")


def _sections(report: PreflightReport) -> list[Section]:
    found = [part for part in sections(report.first) if part.label in _FROM_THE_DIAGNOSIS] if report.first else []
    if len(report.faults) > 1 or any(fault.batches > 1 for fault in report.faults):
        found.append(Section("Faults", list(map(_fault, report.faults)), starts_group=True))
    first = report.first.fault if report.first else None
    others = [
        sample for sample in report.samples if not first or (sample.rank, sample.step) != (first.rank, first.step)
    ]
    follows_faults = any(section.label == "Faults" for section in found)
    found.append(Section("Also" if first else "Samples", _offenders(others, report), starts_group=not follows_faults))
    checked = list(map(_loader, report.loaders))
    if report.checked:
        checked.append(f"Ops: {', '.join(report.checked)}.")
    found.append(Section("Checked", checked, starts_group=True))
    notes = [f"{note.what[:1].upper()}{note.what[1:]}. To settle it, {note.remedy}." for note in report.not_checked]
    found.append(Section("Unchecked", _capped(notes)))
    return [section for section in found if section.lines]


def _capped(lines: list[str], total: int | None = None) -> list[str]:
    more = (total or len(lines)) - _SHOWN
    return lines[: _SHOWN + 1] if more <= 1 else [*lines[:_SHOWN], f"and {more:,} more; the JSON lists them"]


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
    samples = "" if count.samples is None else f", {count.samples:,} {'sample' if count.samples == 1 else 'samples'}"
    ran = f"; {counted(count.ran, 'batch', 'batches')} ran for real" if count.ran else ""
    return f"{count.name[:1].upper()}{count.name[1:]}: {read}{samples}{ran}."


def _lines(report: PreflightReport, width: int) -> Iterator[list[tuple[str, str]]]:
    """Each line as pieces of text and their styles. Users' text is never parsed as markup."""
    yield [(_BANNERS[report.verdict][0], _COLOURS[report.verdict]), (f": {printable(report.summary)}", "")]
    for number, section in enumerate(_sections(report)):
        if number == 0 or section.starts_group:
            yield []
        label = section.label
        for line in section.lines:
            wrapped, style = ["    " + printable(line)], "cyan"
            if not isinstance(line, Code):
                indent = "   " if section.label == "Fix" else ""
                wrapper = textwrap.TextWrapper(max(40, width - _LABEL_WIDTH), subsequent_indent=indent)
                wrapper.break_long_words = wrapper.break_on_hyphens = False
                wrapped, style = wrapper.wrap(printable(line)), ""
            for text in wrapped:
                yield [(label.ljust(_LABEL_WIDTH), "bold"), (text, style)]
                label = ""


def preflight_text(report: PreflightReport, width: int = 100) -> str:
    return "\n".join("".join(text for text, _ in line) for line in _lines(report, width))


def print_preflight(report: PreflightReport) -> None:
    from rich.console import Console
    from rich.text import Text

    console = Console(color_system=None if os.environ.get("NO_COLOR") else "auto")
    for line in _lines(report, min(console.width, 120) if console.is_terminal else 100):
        encodable = [(text.encode(console.encoding, "replace").decode(console.encoding), style) for text, style in line]
        console.print(Text.assemble(*encodable), soft_wrap=True)


def preflight_view(report: PreflightReport) -> str:
    banner, kind = _BANNERS[report.verdict]
    return render("preflight.html", banner=banner, kind=kind, summary=report.summary, sections=_sections(report))
