"""The HTML views: of a report, and of a capture before it is diagnosed. No script, and nothing is fetched."""

from __future__ import annotations

from typing import NamedTuple

from ..results.diagnosis import Report, Sample
from ..store.capture import Capture
from ..store.occasion import occasion_of
from ..text import counted
from .charts import Cell, bound_plot, rank_map
from .occasion import describe_occasion
from .sections import sample_name, view_of
from .templating import render
from .view import Code, Section, View

_SAMPLES_SHOWN, _TOKENS_SHOWN = 3, 128


class _Strip(NamedTuple):
    """A window on one sample's positions."""

    title: str
    positions: range
    offending: set[int]
    tokens: list[str] | None


def _strip(sample: Sample) -> _Strip | None:
    if not sample.offending or not sample.padded_to:
        return None
    total = sample.padded_to
    start = max(0, min(min(sample.offending) - _TOKENS_SHOWN // 2, total - _TOKENS_SHOWN))
    window = range(start, min(total, start + _TOKENS_SHOWN))
    hidden = "" if sample.tokens else "; text hidden"
    title = f"{sample_name(sample).capitalize()}: positions {window[0]} to {window[-1]} of {total}{hidden}"
    return _Strip(title, window, set(sample.offending), sample.tokens)


def _render_report(template: str, report: Report) -> str:
    fault = report.fault
    measure = "position" if report.cause and report.cause.id == "sequence-too-long" else "value"
    extreme = "Lowest" if fault.value is not None and fault.value < 0 else "Largest"
    return render(
        template,
        report=report,
        view=view_of(report),
        ranks=rank_map([Cell(batch.rank, batch.step, batch.status) for batch in report.batches]),
        plot=bound_plot(report.batches, fault) if report.verdict == "reproduced" else None,
        plot_title=f"{extreme} {measure} in each batch",
        strips=list(filter(None, map(_strip, report.samples[:_SAMPLES_SHOWN]))),
    )


def view_html(view: View) -> str:
    """Return a result that has no figures."""
    return render("view.html", view=view)


def diagnosis_view(report: Report) -> str:
    return _render_report("diagnosis.html", report)


def whole_page(report: Report) -> str:
    return _render_report("page.html", report) + "\n"


def capture_view(capture: Capture) -> str:
    info = capture.ranks[0].info
    versions = ", ".join(f"{name} {version}" for name, version in info.libraries.items())
    facts = [
        Section("When", [describe_occasion(occasion_of(capture), with_age=True)]),
        Section("Folder", [", ".join(map(str, capture.paths))]),
        Section("Stack", [f"Python {info.python}, {versions}"]),
        Section("Next", [Code("crash.diagnose()")]),
    ]
    cells = [
        Cell(batch.rank, batch.step, "fails" if batch.faults else "recorded")
        for batch in capture.batches
    ]
    size = f"{counted(len(cells), 'batch', 'batches')} on {counted(len(capture.ranks), 'rank')}"
    return render("capture.html", size=size, sections=facts, ranks=rank_map(cells))
