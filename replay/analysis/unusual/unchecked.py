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
from ...shadow.client import ShadowClient
from ...shadow.protocol import Outcome
from ...store.capture import Capture
from ...store.rank import Batch, Rank
from ...store.records import CallRecord
from ..causes.study import FaultStudy
from ..facts.ending import Ending
from ..survey.surveyor import Surveyor
from ..trace.align import EXACT, Match
from ..trace.attribution import Attributor
from ..trace.trace import Role, Source, Trace


class IllegalAccessSurveyor(Surveyor):
    """A surveyor for which a warning in the batches that the job died in is a fault."""

    def __init__(
        self, capture: Capture, client: ShadowClient, timeout: float, ending: Ending
    ) -> None:
        super().__init__(capture, client, timeout)
        self._fatal: set[Batch] = set()
        for rank in capture.ranks:
            if ending.struck and rank.number not in ending.struck:
                continue
            for batch in _in_flight(rank):
                self._fatal.add(batch)
                batch.faults += [
                    r for r in rank.warnings if r.step == batch.step and r not in batch.faults
                ]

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
    """Return the batches that the GPU may have died in. A call that was copied from it shows that it still lived."""
    last_calls = rank.batches[-1].calls if rank.batches else []
    was_alive = any(not call.on_host for call in last_calls)
    return rank.batches[-1:] if was_alive else rank.batches[-2:]


def traced_by_value(surveyor: Surveyor, study: FaultStudy) -> FaultStudy:
    """Return ``study`` with the cells and samples of its fault, whose operand was not kept."""
    finding = study.finding
    attributor = Attributor(surveyor, study.fault, study.tokenizer, weights_are_bad=False)
    matches = [
        Match(key, cells, EXACT) for key, cells in _cells_in(attributor.leaves, finding).items()
    ]
    given = _cells_in({given: given.values for given in attributor.inputs}, finding)
    sources = [Source(tensor, cells) for tensor, cells in given.items()]
    sources += map(attributor.source_of, matches)
    trace = Trace(attributor.inputs, role=Role("label"))
    if not sources:
        return replace(study, trace=trace)
    source = sources[0]
    attribution = attributor.by_matches(matches) if matches else attributor.by_source(source)
    trace = replace(trace, source=source, attribution=attribution)
    if finding.allowed.offenders(source.tensor.values).sum() != finding.count:
        return replace(
            study, trace=trace
        )  # its padding is out of range too, and only the op knows it for padding
    fault = replace(study.fault, finding=replace(finding, derived=False))
    return replace(study, fault=fault, trace=replace(trace, operand=source.tensor.values))


def _cells_in(arrays: dict[Any, np.ndarray], finding: Finding) -> dict[Any, np.ndarray]:
    """Return the offending cells of each array that can be the operand, padded or end to end."""
    same_shape = {}
    reshaped = {}
    for key, values in arrays.items():
        if values.dtype.kind not in "iu" or values.size < math.prod(finding.shape):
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
