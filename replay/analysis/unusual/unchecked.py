"""After an illegal memory access, data that CUDA does not check is the fault.

A few kernels, such as CTC's, read out of bounds where others would assert. A job may live through
that, so elsewhere it is only a warning. It becomes the fault where the job died of an illegal
access, on that rank and in that batch.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ...results.finding import Finding
from ...shadow.client import ReplayClient
from ...shadow.protocol import Outcome
from ...store.capture import Capture
from ...store.rank import Batch, Rank
from ...store.records import CallRecord
from ..causes.study import FaultStudy
from ..facts.ending import Ending
from ..facts.inputs import is_integer
from ..survey.surveyor import Surveyor
from ..trace.align import EXACT, Match
from ..trace.attribution import CaptureFinder
from ..trace.trace import BatchCells, Role, Trace


class IllegalAccessSurveyor(Surveyor):
    """A surveyor for which a warning in the batches that the job died in is a fault."""

    def __init__(
        self, capture: Capture, client: ReplayClient, timeout: float, ending: Ending
    ) -> None:
        super().__init__(capture, client, timeout)
        self._fatal: set[Batch] = set()
        for rank in capture.ranks:
            if not ending.may_have_struck(rank.number):
                continue
            for batch in _in_flight(rank):
                self._fatal.add(batch)
                for warning in rank.warnings:
                    if warning.step == batch.step and warning not in batch.faults:
                        batch.faults.append(warning)

    def replay(self, batch: Batch, call: CallRecord, **options: Any) -> Outcome:
        outcome = super().replay(batch, call, **options)
        return with_warning_as_fault(outcome) if batch in self._fatal else outcome


def with_warning_as_fault(outcome: Outcome) -> Outcome:
    """Return the outcome of a call in which an unchecked read is known to be fatal."""
    certain = [warning for warning in outcome.warnings if not warning.after_guess]
    if certain and outcome.fault is None:
        return replace(outcome, fault=certain[0], stop=None)
    return outcome


def _in_flight(rank: Rank) -> list[Batch]:
    """Return the batches that the GPU may have died in.

    A call that was copied from it shows that it still lived.
    """
    last_calls = rank.batches[-1].calls if rank.batches else []
    was_alive = any(not call.on_host for call in last_calls)
    return rank.batches[-1:] if was_alive else rank.batches[-2:]


def traced_by_value(study: FaultStudy) -> FaultStudy:
    """Return ``study`` with the cells and samples of its fault, whose operand was not kept."""
    finding = study.finding
    finder = CaptureFinder(study.surveyor, study.fault, study.tokenizer)
    in_loader = _cells_in(finder.leaves, finding)
    matches = [Match(key, cells, EXACT) for key, cells in in_loader.items()]
    in_inputs = _cells_in({given: given.values for given in finder.inputs}, finding)
    sources = [BatchCells(given, cells) for given, cells in in_inputs.items()]
    sources += map(finder.source_of, matches)
    trace = Trace(finder.inputs, role=Role("label"))
    if not sources:
        return replace(study, trace=trace)
    source = sources[0]
    attribution = finder.by_matches(matches) if matches else finder.by_source(source)
    trace = replace(trace, source=source, attribution=attribution)
    if finding.allowed.offenders(source.values).sum() != finding.count:
        # Its padding is out of range too, and only the op knows it for padding.
        return replace(study, trace=trace)
    fault = replace(study.fault, finding=replace(finding, derived=False))
    return replace(study, fault=fault, trace=replace(trace, operand=source.values))


def _cells_in(arrays: dict[Any, np.ndarray], finding: Finding) -> dict[Any, np.ndarray]:
    """Return the offending cells of each array that can be the operand, padded or end to end."""
    same_shape = {}
    reshaped = {}
    for key, values in arrays.items():
        if not is_integer(values) or values.size < math.prod(finding.shape):
            continue
        read = (finding.min <= values) & (values <= finding.max)
        cells = np.flatnonzero(finding.allowed.offenders(values) & read)
        is_all_of_them = len(cells) == finding.count and values.flat[cells[0]] == finding.value
        if values.shape == finding.shape and values[finding.position] == finding.value:
            first = np.ravel_multi_index(finding.position, finding.shape)
            same_shape[key] = cells if is_all_of_them else np.array([first])
        elif is_all_of_them and (read | (values < 0)).all():
            reshaped[key] = cells
    return same_shape or reshaped
