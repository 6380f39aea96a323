"""Weigh the evidence that ids are numbered from 1, or that labels are other codes than 0, 1, 2.

An id that equals its bound fits two readings: all ids are one too high, or there is one id more
than the model has. Subtracting 1 changes what every id means, so it takes evidence. The absence of
a 0 is evidence only among enough ids. The chance that n of them, over k values, lack it is
(1 - 1/k) ** n: with 10 classes, 43% for 8 labels, and 0.1% for 64.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...store.rank import Batch
from ...text import counted
from ..facts.inputs import first_inputs, integer_fields, values_at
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
        return self.is_whole_dataset or _is_no_chance(self.bound, self.draws)

    def describe(self, noun: str) -> str:
        if self.is_whole_dataset:
            return f"No {noun} in the scanned data is 0, so the {noun}s seem to start at 1."
        seen = f"No 0 is among the {counted(self.draws, f'recorded {noun}')}"
        if self.starts_at_one:
            return f"{seen}, which is unlikely to be chance, so the {noun}s seem to start at 1."
        return f"{seen}, but they are too few to tell numbering from 1 from one {noun} too many."


def _is_no_chance(values: int, draws: int) -> bool:
    """Return whether so many draws would hardly miss a given one of so many values."""
    return (1 - 1 / values) ** draws < _CHANCE


class ClassCodes(NamedTuple):
    """The different labels that were recorded, where the model has a class for each of them."""

    codes: tuple[int, ...]
    are_the_classes: bool  # they are as many as the classes, and all seem to be in regular use


def class_codes(study: FaultStudy) -> ClassCodes | None:
    """Return the codes of samples that have one label each, such as -1 and 1, or 3 and 5."""
    source = study.source
    if source is None or not source.is_direct or source.values.ndim != 1:
        return None
    batches = (_ids_in(study, verdict.batch) for verdict in study.verdicts)
    seen = np.concatenate([[], *(ids.reshape(-1) for ids in batches if ids is not None)])
    labels = seen[seen != study.finding.ignore].astype(np.int64)
    codes = tuple(np.unique(labels).tolist())
    if not 0 < len(codes) <= study.bound:
        return None
    # Among skewed classes, one stray label would look like the code of a rare class.
    is_frequent = study.finding.allowed.offenders(labels).mean() >= 0.5 / study.bound
    is_complete = len(codes) == study.bound > 1 and _is_no_chance(study.bound, labels.size)
    return ClassCodes(codes, bool(is_complete and is_frequent))


def numbering_of(study: FaultStudy) -> Numbering | None:
    """Return the evidence, or None if the offender is not the bound, or some id is 0."""
    if not study.bound or study.size_needed != study.bound + 1:
        return None
    if study.trace.made_by or study.has_changing_bound:
        return None
    if study.lowest_in_data is not None:
        whole = Numbering(0, study.bound, is_whole_dataset=True)
        return whole if study.lowest_in_data > 0 else None
    draws = 0
    for verdict in study.verdicts:
        seen = verdict.extremes(study.site)
        if seen and seen.lowest < 1:
            return None
        ids = _ids_in(study, verdict.batch)
        if ids is None:
            draws += len(set(seen or ()))
        elif 0 in ids:
            return None
        else:
            draws += _count_draws(ids)
    return Numbering(draws, study.bound)


def _ids_in(study: FaultStudy, batch: Batch) -> np.ndarray | None:
    source = study.source
    if batch is study.fault.batch:
        return study.trace.operand
    if source is None or not source.is_direct:
        return None
    if source.tensor.key is None:
        return integer_fields(batch).get(source.name)
    return values_at(first_inputs(batch), source.tensor.path)


def _count_draws(ids: np.ndarray) -> int:
    """Count each row's different ids once: the pixels of one mask are no independent draws."""
    if ids.ndim < 2:
        return int((ids > 0).sum())
    return sum(len(np.unique(row[row > 0])) for row in ids[:_MOST_ROWS_COUNTED])
