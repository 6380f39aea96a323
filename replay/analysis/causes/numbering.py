"""Weigh the evidence that ids are numbered from 1.

An id that equals its bound fits two readings: all ids are one too high, or there is one id more than
the model has. Subtracting 1 changes what every id means, so it takes evidence. The absence of a 0 is
evidence only among enough ids: n of them, over k values, lack it by chance with (1 - 1/k) ** n.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...text import counted
from ..facts.inputs import call_inputs
from ..survey.verdicts import BatchVerdict
from .loop_ops import integer_fields
from .study import FaultStudy

_CHANCE = 0.01
_MOST_ROWS_COUNTED = 4096


@dataclass(frozen=True)
class Numbering:
    """What the recorded ids show, none of which is 0."""

    draws: int  # how many independent ids were seen
    bound: int
    is_whole_dataset: bool = False

    @property
    def starts_at_one(self) -> bool:
        return self.is_whole_dataset or (1 - 1 / self.bound) ** self.draws < _CHANCE

    def describe(self, noun: str) -> str:
        if self.is_whole_dataset:
            return f"No {noun} in the scanned data is 0, so the {noun}s seem to start at 1."
        seen = f"No 0 is among the {counted(self.draws, f'recorded {noun}')}"
        if self.starts_at_one:
            return f"{seen}, which is unlikely to be chance, so the {noun}s seem to start at 1."
        return f"{seen}, but they are too few to tell numbering from 1 from one {noun} too many."


def numbering_of(study: FaultStudy) -> Numbering | None:
    """Return None where the ids cannot start at 1: the offender is not the bound, or some id is 0."""
    if (
        study.size_needed != study.bound + 1
        or study.trace.made_by
        or study.has_changing_bound
        or not study.bound
    ):
        return None
    if study.lowest_in_data is not None:
        return (
            Numbering(0, study.bound, is_whole_dataset=True) if study.lowest_in_data > 0 else None
        )
    draws = 0
    for verdict in study.verdicts:
        seen = verdict.extremes(study.finding.site)
        ids = _ids_in(study, verdict)
        if (seen and seen.lowest < 1) or (ids is not None and (ids == 0).any()):
            return None
        if ids is not None:
            draws += _count_draws(ids)
        elif seen:
            draws += 1 if seen.lowest == seen.highest else 2
    return Numbering(draws, study.bound)


def _ids_in(study: FaultStudy, verdict: BatchVerdict) -> np.ndarray | None:
    trace = study.trace
    if verdict.batch is study.fault.batch:
        return trace.operand
    if trace.source is None or not trace.source.is_direct:
        return None
    if trace.source.tensor.key is None:
        return integer_fields(verdict.batch).get(trace.source.name)
    inputs = (given for call in verdict.batch.calls[:1] for given in call_inputs(call))
    return next((given.values for given in inputs if given.path == trace.source.tensor.path), None)


def _count_draws(ids: np.ndarray) -> int:
    """Count each row's different ids once, since the pixels of one mask are no independent draws."""
    if ids.ndim < 2:
        return int((ids > 0).sum())
    return sum(len(np.unique(row[row > 0])) for row in ids[:_MOST_ROWS_COUNTED])
