"""`replay.preflight` and its result."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from ..jsonform import Json
from ..results.check import Fields, with_attributes
from ..results.preflight import PreflightReport
from .diagnosis import Diagnosis

if TYPE_CHECKING:
    from torch.nn import Module


class Preflight:
    """The report of `replay preflight --json`.

    Each key is an attribute, as in ``result.samples[0].dataset_index``.
    """

    schema: int
    verdict: str
    summary: str
    samples: list[Fields]
    faults: list[Fields]
    loaders: list[Fields]
    checked: list[str]
    not_checked: list[Fields]
    world_size: int
    kept: list[Fields]
    scan_command: str | None

    def __init__(self, report: PreflightReport) -> None:
        self._report = report
        vars(self).update(with_attributes(report.to_json()))
        self.first = Diagnosis(report.first) if report.first else None

    def to_dict(self) -> Json:
        return self._report.to_json()

    def __repr__(self) -> str:
        from ..report.preflight import view_of
        from ..report.terminal import view_text

        return view_text(view_of(self._report))

    def _repr_html_(self) -> str:
        from ..report.page import view_html
        from ..report.preflight import view_of

        return view_html(view_of(self._report))


def preflight(
    model: Module | Callable[[], Module],
    loader: Iterable[Any],
    *,
    step: Callable[[Any, Any], Any] | None = None,
    max_batches: int | None = None,
) -> Preflight:
    """Find every batch of ``loader`` on which ``model`` would assert on a GPU.

    No weight is used, and no GPU. ``model`` may be on the meta device, or be a class or function
    that builds it without arguments. A batch that is a mapping is passed by name, and a tuple fills
    the arguments that ``forward`` requires. ``step(model, batch)`` takes the place of that, and can
    hold the loop's loss too. A loader without a length stops at 100,000 batches, unless
    ``max_batches`` says otherwise.
    """
    from ..inprocess import unrecorded
    from ..preflight.direct import preflight_directly

    with unrecorded():
        return Preflight(preflight_directly(model, loader, step, max_batches))
