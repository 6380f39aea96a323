"""The HTML views: of a report, and of a capture before it is diagnosed.

Every value is escaped, and its control characters are spelled out. A page has no script, and
fetches nothing.
"""

from __future__ import annotations

import functools
import itertools
import re
from importlib import resources
from typing import NamedTuple

import jinja2
from markupsafe import Markup

from ..results.diagnosis import Report
from ..results.sample import Sample
from ..store.capture import Capture, occasion_of
from ..text import counted, printable
from .charts import Cell, bound_plot, rank_map
from .occasion import describe_occasion
from .sections import sample_name, view_of
from .view import Code, Section, View

_DARK = (
    "--paper: #15191e; --ink: #e4e9ee; --soft: #9ba6b2; --line: #3b444e; --panel: #232a32; "
    "--bad: #ff7b70; --good: #56c97f; --unsure: #e3b341; --calm: #28573a; --dot: #79b0f2;"
)
# Without the last two, Jupyter would typeset the user's text between two dollar signs as a formula.
_FRAME_CLASSES = "replay mathjax_ignore tex2jax_ignore"
_COMMAND = re.compile(r"`(replay [a-z]+)`")
_NUMBERED = re.compile(r"\d+\. ")

_SAMPLES_SHOWN = 3
_TOKENS_SHOWN = 128


def _shown(value: object) -> str:
    return value if isinstance(value, Markup) else printable(value)


def _runs(lines: list[str]) -> list[tuple[bool, list[str]]]:
    """The lines in runs, each with whether it is a block of code to copy."""
    return [
        (is_code, list(run))
        for is_code, run in itertools.groupby(lines, lambda line: isinstance(line, Code))
    ]


def _indentation(line: str) -> Markup:
    """The attribute that lays a paragraph out as the terminal does."""
    if _NUMBERED.match(line):
        return Markup(' class="numbered"')
    return Markup(' class="under"' if line.startswith(" ") else "")


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    environment.globals["style"] = Markup(style.replace("DARK", _DARK))
    environment.globals["frame_classes"] = _FRAME_CLASSES
    environment.filters.update(runs=_runs, indentation=_indentation, split_commands=_COMMAND.split)
    return environment


def render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)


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
    title = (
        f"{sample_name(sample).capitalize()}: positions {window[0]} to {window[-1]} of "
        f"{total}{hidden}"
    )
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
