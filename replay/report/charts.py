"""The geometry of the HTML views' charts. templates/charts.html draws it."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from ..results.diagnosis import BatchReport, FaultReport
from ..results.finding import show
from ..text import number_ranges

_MAX_ROWS = 16
_MAX_COLUMNS = 32
_GRID_LEFT = 104
_GRID_TOP = 20
_ROW_HEIGHT = 22
_SEVERITY = ("recorded", "clean", "unchecked", "undecided", "fails")
_CHARACTER_WIDTH = 8


class Cell(NamedTuple):
    """One batch in the grid of ranks and steps."""

    rank: int
    step: int
    status: str  # a batch's status, or "recorded" before any diagnosis


class PlotMark(NamedTuple):
    """Something to draw at a point."""

    x: int
    y: int
    text: str
    title: str = ""
    status: str = ""


@dataclass
class RankMap:
    """That grid, in pixels."""

    width: int
    height: int
    left: int
    cell_width: int
    steps: list[PlotMark]
    ranks: list[PlotMark]
    cells: list[PlotMark]


@dataclass
class BoundPlot:
    """Each batch's extreme against the limit, in pixels."""

    limit: PlotMark
    lowest: str
    highest: str
    steps: list[PlotMark]
    points: list[PlotMark]
    left: int = 64
    width: int = 340
    top: int = 22
    height: int = 104


class _RankRow(NamedTuple):
    """The ranks that share a row of the grid."""

    ranks: list[int]
    statuses: dict[int, str]  # by step

    @property
    def label(self) -> str:
        spelled = number_ranges(self.ranks)
        if len(self.ranks) == 1:
            return f"rank {spelled}"
        return f"ranks {spelled}" if len(spelled) <= 9 else f"{len(self.ranks)} ranks"


def _rows(cells: list[Cell]) -> list[_RankRow]:
    """Return a row for each rank.

    Beyond a screenful, ranks that look alike share one, the failing ones first.
    """
    by_rank: dict[int, dict[int, str]] = defaultdict(dict)
    for cell in cells:
        by_rank[cell.rank][cell.step] = cell.status
    if len(by_rank) <= _MAX_ROWS:
        return [_RankRow([rank], statuses) for rank, statuses in sorted(by_rank.items())]
    alike: dict[tuple[tuple[int, str], ...], list[int]] = defaultdict(list)
    for rank, statuses in sorted(by_rank.items()):
        alike[tuple(sorted(statuses.items()))].append(rank)
    rows = [_RankRow(ranks, dict(statuses)) for statuses, ranks in alike.items()]
    rows.sort(key=_worst_and_earliest)
    if len(rows) <= _MAX_ROWS:
        return rows
    rest = rows[_MAX_ROWS - 1 :]
    marks = [mark for row in rest for mark in row.statuses.items()]
    worst = dict(sorted(marks, key=lambda mark: _SEVERITY.index(mark[1])))
    return [*rows[: _MAX_ROWS - 1], _RankRow([rank for row in rest for rank in row.ranks], worst)]


def _worst_and_earliest(row: _RankRow) -> tuple[int, int]:
    return min((-_SEVERITY.index(status), step) for step, status in row.statuses.items())


def rank_map(cells: list[Cell]) -> RankMap:
    """Return the grid of ranks and steps. Of many steps, the failing and the latest are drawn."""
    rows = _rows(cells)
    steps = sorted({cell.step for cell in cells})
    failing = sorted({cell.step for cell in cells if cell.status == "fails"})[: _MAX_COLUMNS // 2]
    steps = sorted({*failing, *steps[len(failing) - _MAX_COLUMNS :]})
    size = 26 if len(steps) <= 16 else 16
    xs = {step: _GRID_LEFT + column * size for column, step in enumerate(steps)}
    every = math.ceil(_CHARACTER_WIDTH * len(str(steps[-1])) / (size - 2))
    chart = RankMap(
        width=_GRID_LEFT + len(steps) * size + 16,
        height=_GRID_TOP + len(rows) * _ROW_HEIGHT,
        left=_GRID_LEFT,
        cell_width=size - 2,
        steps=[PlotMark(xs[step], 13, str(step)) for step in steps[::every]],
        ranks=[],
        cells=[],
    )
    for number, row in enumerate(rows):
        y = _GRID_TOP + number * _ROW_HEIGHT
        chart.ranks.append(PlotMark(_GRID_LEFT - 8, y + 14, row.label, number_ranges(row.ranks)))
        for step in steps:
            if status := row.statuses.get(step):
                title = f"{row.label}, batch {step}: {status}"
                chart.cells.append(PlotMark(xs[step], y, "", title, status))
    return chart


def bound_plot(batches: list[BatchReport], fault: FaultReport) -> BoundPlot | None:
    """Return the plot, or None without a finite point. Ranks on one spot are drawn once."""
    below = fault.value is not None and fault.value < 0
    limit = 1 if fault.bound is None else fault.bound
    label = "bound"
    if below:
        limit = 0
        label = "lowest allowed"
    ends = [(batch, batch.min if below else batch.max) for batch in batches]
    points = [(batch, end) for batch, end in ends if end is not None and math.isfinite(end)]
    if not points:
        return None
    steps = sorted({batch.step for batch, _ in points})
    low = min(0, limit, *(end for _, end in points))
    high = max(limit, *(end for _, end in points))

    def y_of(value: float) -> int:
        return round(BoundPlot.top + BoundPlot.height * (high - value) / ((high - low) or 1))

    def x_of(step: int) -> int:
        return round(BoundPlot.left + BoundPlot.width * (steps.index(step) + 0.5) / len(steps))

    every = math.ceil(len(steps) * (_CHARACTER_WIDTH * len(str(steps[-1])) + 10) / BoundPlot.width)
    headings = [
        PlotMark(x_of(step), BoundPlot.top + BoundPlot.height + 20, str(step))
        for step in steps[::every]
    ]
    spots = {}
    for batch, end in points:
        status = "fails" if batch.status == "fails" else "dot"
        mark = PlotMark(x_of(batch.step), y_of(end), "", f"batch {batch.step}: {show(end)}", status)
        spots[status, mark.x, mark.y] = mark
    line = PlotMark(BoundPlot.left, y_of(limit), f"{label} {limit}")
    return BoundPlot(line, show(low), show(high), headings, [spots[spot] for spot in sorted(spots)])
