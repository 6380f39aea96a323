"""The Python API: a thin layer over what the command line uses."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..analysis.diagnose import diagnose
from ..analysis.facts.scanned import Scanned
from ..analysis.investigation import Investigation
from ..errors import ReplayError
from ..frameworks.cells import running_shell
from ..inprocess import say, unrecorded
from ..postmortem.progress import progress_shown
from ..report.occasion import describe_occasion
from ..results.check import Check
from ..store.capture import Capture, occasion_of, open_capture
from ..store.latest import latest_directory
from ..store.rank import Batch
from ..text import counted, number_ranges, printable
from .diagnosis import Diagnosis

if TYPE_CHECKING:
    import pandas as pd
    import torch

AnyPath = str | os.PathLike[str]


def load(
    path: AnyPath | Sequence[AnyPath] | None = None,
    *,
    trust: bool = False,
    attempt: int | None = None,
) -> Crash:
    """Open a capture directory, or one for each node. This runs no code from it.

    Without a path, open the latest capture: the one that `replay.capture` last kept here, or
    `crash_dir`. ``trust`` lets later replays load model code that your key did not sign.
    """
    if path is None:
        path = latest_directory()
    paths = [path] if isinstance(path, (str, os.PathLike)) else path
    return Crash(open_capture([Path(entry) for entry in paths], attempt), trust)


class Crash:
    """One attempt of a job, as `load` returns it."""

    def __init__(self, capture: Capture, trust: bool) -> None:
        self._capture = capture
        self._trust = trust
        self._latest = Investigation(capture, trust)
        self._scanned: Scanned | None = None  # the most that any scan needed

    @contextlib.contextmanager
    def _investigation(self) -> Iterator[Investigation]:
        """The one that `diagnose` last chose.

        Its results are kept, and its process ends with each `with` block.
        """
        if self._latest.ran_out_of_time:  # a busy moment must not settle the matter for good
            self._latest = Investigation(self._capture, self._latest.trust, self._latest.weights)
        with self._latest as investigation, progress_shown(investigation):
            yield investigation

    @property
    def batches(self) -> pd.DataFrame:
        """A row for each recorded batch."""
        from ..postmortem.tables import batches_table

        return batches_table(self._capture)

    @property
    def samples(self) -> pd.DataFrame:
        """A row for each sample of the batches that came from a DataLoader.

        ``culprit`` marks those to blame, which takes a replay. A notebook runs that now. Elsewhere
        the column is null until a method has.
        """
        from ..postmortem.tables import samples_table

        if not (self._latest.has_run or running_shell()):
            return samples_table(self._capture, None)
        with self._investigation() as investigation:
            return samples_table(self._capture, investigation)

    def batch(
        self, rank: int = 0, step: int | None = None, *, call: int = 0, loader: bool = False
    ) -> Any:
        """The model's inputs by argument name, as CPU tensors. The default step is the rank's last.

        ``call`` chooses among the batch's kept model calls, and ``loader`` returns what the
        DataLoader yielded. A tensor that was over the byte budget comes back on the meta device.
        """
        from ..shadow.model.inputs import recorded_values

        batch = self._find(rank, step)
        if loader or not batch.calls:
            if not batch.fetches:
                raise ReplayError(
                    f"step {batch.step} of rank {rank} holds no DataLoader batch. "
                    "See `crash.batches`."
                )
            return recorded_values(batch.fetches[0])
        if not -len(batch.calls) <= call < len(batch.calls):
            raise ReplayError(
                f"step {batch.step} keeps {counted(len(batch.calls), 'call')}. "
                "Choose among those, from 0."
            )
        return recorded_values(batch.calls[call])

    def _find(self, rank: int, step: int | None) -> Batch:
        batches = [batch for batch in self._capture.batches if batch.rank == rank]
        if not batches:
            ranks = number_ranges([r.number for r in self._capture.ranks if r.batches])
            raise ReplayError(f"the capture has no rank {rank}. Choose among {ranks}.")
        found = [batch for batch in batches if step in (None, batch.step)]
        if not found:
            raise ReplayError(
                f"rank {rank} has no step {step}. Choose among "
                f"{number_ranges([b.step for b in batches])}."
            )
        return found[-1]

    def diagnose(
        self, *, weights: AnyPath | None = None, trust: bool = False, show_text: bool = False
    ) -> Diagnosis:
        """Replay the batches in a subprocess. The arguments are the flags of `replay diagnose`.

        `bisect`, `scan`, `check` and `debug` go on with the ``weights`` and ``trust`` of the latest
        diagnosis.
        """
        wanted = (trust or self._trust, None if weights is None else Path(weights).resolve())
        if wanted != (self._latest.trust, self._latest.weights):
            self._latest = Investigation(self._capture, *wanted)
        with self._investigation() as investigation:
            return Diagnosis(diagnose(investigation, show_text, self._scanned))

    def bisect(self) -> pd.DataFrame:
        """A row for each batch, and for a failing batch one for each sample that is to blame."""
        from ..postmortem.tables import bisection_table

        with self._investigation() as investigation:
            return bisection_table(investigation)

    def scan(
        self,
        data: Iterable[Any] | AnyPath,
        column: str | None = None,
        dtype: str | None = None,
        *,
        format: str | None = None,
        tokenizer: AnyPath | None = None,
        clean_copy: AnyPath | None = None,
    ) -> pd.DataFrame:
        """Every sample that would hit this fault, in a DataLoader, a dataset or a data file.

        The other arguments are the flags of `replay scan`. Without a fault, the test is all that
        the models need of their inputs. Afterwards, `diagnose` gives a fix that fits the largest
        value found, and `check` holds a model to it.
        """
        from ..postmortem.scanning import file_table, loader_table
        from ..scan.derive import criteria_for
        from ..scan.files import ScanOptions

        options = ScanOptions(
            column, dtype, format, None if tokenizer is None else os.fspath(tokenizer)
        )
        is_path = isinstance(data, (str, os.PathLike))
        if not is_path and (clean_copy is not None or tokenizer is not None or format is not None):
            raise ReplayError(
                "clean_copy, tokenizer and format are for stored data. "
                "Pass the path of its file or folder."
            )
        with self._investigation() as investigation:
            criteria = criteria_for(investigation)
        with unrecorded():
            if isinstance(data, (str, os.PathLike)):
                target = None if clean_copy is None else Path(clean_copy)
                found = file_table(Path(data), criteria, self._capture, options, target)
            else:
                found = loader_table(data, criteria, column)
        criterion = criteria[0]
        if criterion.is_of_a_fault and (size := found.attrs["size_needed"]):
            largest = found.attrs["largest"] + found.attrs["added"]
            lowest = found.attrs.get("lowest_seen")
            if lowest is not None:
                lowest -= found.attrs["shift"]
            scanned = Scanned(largest, size, criterion.kind == "length", lowest)
            self._note_scan(scanned, criterion.bound)
        return found

    def _note_scan(self, scanned: Scanned, bound: int | None) -> None:
        if self._scanned is None or scanned.size_needed > self._scanned.size_needed:
            self._scanned = scanned
        if running_shell():
            growth = f"the size must grow from {bound} to {scanned.size_needed}"
            say(f"replay: the scan found {scanned.describe()}. To take them as they are, {growth}.")

    def check(self, model: torch.nn.Module | None = None, batch: Any = None) -> Check:
        """Whether the failing batch passes with your fixed ``model``, ``batch``, or both.

        The model is only read, and may be on the meta device.
        ``batch`` has the form that `Crash.batch` returns.
        """
        from ..check.recheck import recheck

        with self._investigation() as investigation, unrecorded():
            return recheck(investigation, model, batch, self._scanned)

    def debug(self) -> None:
        """Open the debugger at the failing op.

        The model's code runs in this process, if it is trusted.
        """
        from ..postmortem.debugger import debug_fault

        with self._investigation() as investigation, unrecorded():
            debug_fault(investigation)

    def __repr__(self) -> str:
        capture = self._capture
        steps = number_ranges(sorted({batch.step for batch in capture.batches}))
        size = (
            f"{counted(len(capture.batches), 'batch', 'batches')} on "
            f"{counted(len(capture.ranks), 'rank')}"
        )
        when = describe_occasion(occasion_of(capture), with_age=True)
        return printable(
            f"<Crash {', '.join(map(str, capture.paths))}: {size}, steps {steps}; {when}>"
        )

    def _repr_html_(self) -> str:
        from ..report.page import capture_view

        return capture_view(self._capture)
