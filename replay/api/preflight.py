"""Check a loader's batches against a model before training."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import ReplayError
from ..jsonform import Json
from ..preflight.findings import PreflightReport
from .diagnosis import Diagnosis, Fields

if TYPE_CHECKING:
    from torch.nn import Module


class Preflight:
    """The report of `replay preflight --json`. Each key is an attribute, as in ``result.samples[0].dataset_index``."""

    def __init__(self, report: PreflightReport) -> None:
        self._report = report
        values = report.to_json()
        self.schema, self.verdict, self.summary = report.schema, report.verdict, report.summary
        self.first = Diagnosis(report.first) if report.first else None
        self.samples = list(map(Fields, values["samples"]))
        self.faults = list(map(Fields, values["faults"]))
        self.loaders = list(map(Fields, values["loaders"]))
        self.not_checked = list(map(Fields, values["not_checked"]))
        self.checked, self.world_size = report.checked, report.world_size
        self.kept = list(map(Fields, values["kept"]))
        self.scan_command = report.scan_command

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
    """Find every batch of ``loader`` on which ``model`` would assert on a GPU. No weight is used, and no GPU.

    ``model`` may be on the meta device, or be a class or function that builds it without arguments. A batch that is a
    mapping is passed by name, and a tuple fills the arguments that ``forward`` requires. ``step(model, batch)`` takes
    the place of that, and can hold the loop's loss too. A loader without a length stops at 100,000 batches, unless
    ``max_batches`` says otherwise.
    """
    from ..preflight.direct import preflight_directly
    from ..preflight.given import model_from
    from ..progress import progress_bar
    from .recording import unrecorded

    if max_batches is not None and max_batches < 1:
        raise ReplayError(f"max_batches is {max_batches}. Give 1 or more.")
    if step is not None and not callable(step):
        raise ReplayError(
            f"step is a {type(step).__name__}. Pass a function of the model and a batch."
        )
    with (
        tempfile.TemporaryDirectory(prefix="replay-") as folder,
        unrecorded(),
        progress_bar("Preflight") as advance,
    ):
        return Preflight(
            preflight_directly(model_from(model), loader, step, max_batches, Path(folder), advance)
        )
