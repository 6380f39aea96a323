"""What the capture shows of the weights: whether they were finite, and since when they were not."""

from __future__ import annotations

import contextlib

import numpy as np

from ...results.diagnosis import WeightsReport
from ...store.format import DTYPES
from ...store.rank import Batch, Rank
from ...store.records import CallRecord
from ...store.writer import Blob


def _sampled_non_finite(call: CallRecord) -> list[str]:
    names = []
    for sample in call.weights:
        with contextlib.suppress(ValueError):
            blob = Blob.of(sample.dtype, (-1,), bytes.fromhex(sample.data))
            if sample.dtype in DTYPES and not np.isfinite(blob.to_array()).all():
                names.append(sample.name)
    return names


def weight_health(rank: Rank, until: Batch) -> WeightsReport:
    steps = [batch for batch in rank.batches if batch.step <= until.step and batch.calls]
    bad = {
        batch.step: [name for call in batch.calls for name in _sampled_non_finite(call)]
        for batch in steps
    }
    scanned = next(
        (fault.bad_weights for fault in until.faults if fault.bad_weights is not None), None
    )
    since = min((step for step, names in bad.items() if names), default=None)
    names = scanned or bad.get(until.step) or []
    finite = None
    if names or scanned is not None:
        finite = not names
    finite_until = max((step for step in bad if since is not None and step < since), default=None)
    return WeightsReport(finite, list(dict.fromkeys(names))[:20], since, finite_until)
