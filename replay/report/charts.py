"""The geometry of the HTML views' charts. templates/charts.html draws it."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from ..results.diagnosis import BatchReport, FaultReport
from ..results.finding import show
from ..text import number_ranges

_MAX_ROWS, _MAX_COLUMNS = 16, 32
_SEVERITY = ("recorded", "clean", "unchecked", "undecided", "fails")
_CHARACTER_WIDTH = 8


class Cell(NamedTuple):
    rank: int
    step: int
    status: str  # a batch's status, or "recorded" before any diagnosis


class Mark(NamedTuple):
    """Something to draw at a point."""

    x: int
    y: int
    text: str
    title: str = ""
    status: str = ""


@dataclass
class RankMap:
    width: int
    height: int
    left: int
    cell_width: int
    steps: list[Mark]
    ranks: list[Mark]
    cells: list[Mark]


@dataclass
class BoundPlot:
    limit: Mark
    lowest: str
    highest: str
    steps: list[Mark]
    points: list[Mark]
    left: int = 64
    width: int = 340
    top: int = 22
    height: int = 104


class _Row(NamedTuple):
    ranks: list[int]
    statuses: dict[int, str]  # by step

    @property
    def label(self) -> str:
        spelled = number_ranges(self.ranks)
        if len(self.ranks) == 1:
            return f"rank {spelled}"
        return f"ranks {spelled}" if len(spelled) <= 9 else f"{len(self.ranks)} ranks"


def _rows(cells: list[Cell]) -> list[_Row]:
    """A row for each rank. Beyond a screenful, ranks that look alike share one, the failing ones first."""
    by_rank: dict[int, dict[int, str]] = defaultdict(dict)
    for cell in cells:
        by_rank[cell.rank][cell.step] = cell.status
    if len(by_rank) <= _MAX_ROWS:
        return [_Row([rank], statuses) for rank, statuses in sorted(by_rank.items())]
    alike: dict[tuple[tuple[int, str], ...], list[int]] = defaultdict(list)
    for rank, statuses in sorted(by_rank.items()):
        alike[tuple(sorted(statuses.items()))].append(rank)
    rows = [_Row(ranks, dict(statuses)) for statuses, ranks in alike.items()]
    rows.sort(
        key=lambda row: min(
            (-_SEVERITY.index(status), step) for step, status in row.statuses.items()
        )
    )
    if len(rows) > _MAX_ROWS:
        rest = rows[_MAX_ROWS - 1 :]
        worst_last = sorted(
            (item for row in rest for item in row.statuses.items()),
            key=lambda i: _SEVERITY.index(i[1]),
        )
        rows[_MAX_ROWS - 1 :] = [
            _Row([rank for row in rest for rank in row.ranks], dict(worst_last))
        ]
    return rows


def rank_map(cells: list[Cell]) -> RankMap:
    rows = _rows(cells)
    steps = sorted({cell.step for cell in cells})
    failing = sorted({cell.step for cell in cells if cell.status == "fails"})[: _MAX_COLUMNS // 2]
    steps = sorted({*failing, *steps[len(failing) - _MAX_COLUMNS :]})
    left, top, pitch = 104, 20, 22
    size = 26 if len(steps) <= 16 else 16
    xs = {step: left + column * size for column, step in enumerate(steps)}
    every = math.ceil(_CHARACTER_WIDTH * len(str(steps[-1])) / (size - 2))
    headings = [Mark(xs[step], 13, str(step)) for step in steps[::every]]
    chart = RankMap(
        left + len(steps) * size + 16, top + len(rows) * pitch, left, size - 2, headings, [], []
    )
    for number, row in enumerate(rows):
        y = top + number * pitch
        chart.ranks.append(Mark(left - 8, y + 14, row.label, number_ranges(row.ranks)))
        for step in steps:
            if status := row.statuses.get(step):
                chart.cells.append(
                    Mark(xs[step], y, "", f"{row.label}, batch {step}: {status}", status)
                )
    return chart


def bound_plot(batches: list[BatchReport], fault: FaultReport) -> BoundPlot | None:
    """Each batch's extreme against the limit. Ranks that land on the same spot are drawn once."""
    below = fault.value is not None and fault.value < 0
    limit, label = (1 if fault.bound is None else fault.bound), "bound"
    if below:
        limit, label = 0, "lowest allowed"
    ends = [(batch, batch.min if below else batch.max) for batch in batches]
    points = [(batch, end) for batch, end in ends if end is not None and math.isfinite(end)]
    if not points:
        return None
    steps = sorted({batch.step for batch, _ in points})
    low, high = min(0, limit, *(end for _, end in points)), max(limit, *(end for _, end in points))

    def y_of(value: float) -> int:
        return round(BoundPlot.top + BoundPlot.height * (high - value) / ((high - low) or 1))

    def x_of(step: int) -> int:
        return round(BoundPlot.left + BoundPlot.width * (steps.index(step) + 0.5) / len(steps))

    every = math.ceil(len(steps) * (_CHARACTER_WIDTH * len(str(steps[-1])) + 10) / BoundPlot.width)
    headings = [
        Mark(x_of(step), BoundPlot.top + BoundPlot.height + 20, str(step))
        for step in steps[::every]
    ]
    spots = {}
    for batch, end in points:
        status = "fails" if batch.status == "fails" else "dot"
        mark = Mark(x_of(batch.step), y_of(end), "", f"batch {batch.step}: {show(end)}", status)
        spots[status, mark.x, mark.y] = mark
    line = Mark(BoundPlot.left, y_of(limit), f"{label} {limit}")
    return BoundPlot(line, show(low), show(high), headings, [spots[spot] for spot in sorted(spots)])
