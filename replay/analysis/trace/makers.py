"""Tell whether another model, and not the data, made the values that a call was given."""

from __future__ import annotations

import math

import numpy as np

from ...store.rank import Rank
from ...store.records import CallRecord
from ..facts.fingerprint import Fingerprint
from ..facts.inputs import call_inputs
from ..survey.verdicts import BatchVerdict, Fault
from .trace import Maker


def generated_part(
    rank: Rank, fault: Fault, values: np.ndarray, loaded: list[np.ndarray]
) -> Maker | None:
    """Return the model that generated the end of each row of ``values``, which start with its prompts."""
    generating = [call for call in _earlier_calls(rank, fault) if call.phase == "generate"]
    if not generating or values.ndim != 2:
        return None
    firsts = (call for call in generating if call.index == generating[0].index)
    prompts = [*loaded, *(given.values for call in firsts for given in call_inputs(call))]
    widths = [prompt.shape[1] for prompt in prompts if _start_with(values, prompt)]
    return Maker(_class_of(rank, generating[-1]), prompt_length=max(widths)) if widths else None


def _start_with(values: np.ndarray, prompts: np.ndarray) -> bool:
    if (
        prompts.ndim != 2
        or prompts.dtype.kind not in "iu"
        or not 1 < prompts.shape[1] < values.shape[1]
    ):
        return False
    known = set(map(tuple, prompts.tolist()))
    return all(tuple(row) in known for row in values[:, : prompts.shape[1]].tolist())


def sampler_of(rank: Rank, fault: Fault) -> Maker | None:
    """Return the model from whose scores the job has just drawn ids, if it could draw the offender."""
    recent = [
        batch for batch in rank.batches if fault.batch.step - 1 <= batch.step <= fault.batch.step
    ]
    widths = [
        op.width for batch in recent for op in batch.tapped if op.op == "multinomial" and op.width
    ]
    choices = [width for width in widths if width > fault.finding.max]
    return Maker(None, choices=choices[-1]) if choices else None


def encoder_of(
    rank: Rank, fault: Fault, verdict: BatchVerdict, shape: tuple[int, ...]
) -> Maker | None:
    """Return another model that ran on the loader's batch, and returned something of this shape."""
    failing = fault.call
    fetched = {digest for fetch in fault.batch.fetches for digest in fetch.file.digests.values()}
    for call, outcome in zip(fault.batch.calls, verdict.outcomes):
        if failing is None or call.index >= failing.index or call.phase == "generate":
            return None
        is_other = (call.model, call.target) != (failing.model, failing.target)
        got_the_batch = bool(fetched & set(call.file.digests.values()))
        if (
            is_other
            and got_the_batch
            and any(_gives(output, shape) for output in outcome.output_shapes)
        ):
            return Maker(_class_of(rank, call))
    return None


def _gives(output: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Return whether ``shape`` is the output's, flattened or not, or that of a choice among its scores."""
    if not output or not shape or output[0] != shape[0]:
        return False
    size = math.prod(output)
    return math.prod(shape) in (size, *(size // length for length in output[1:] if length))


def _earlier_calls(rank: Rank, fault: Fault) -> list[CallRecord]:
    """Return the calls before the fault on the same batch. Without a loader, a step may end between them."""
    oldest = fault.batch.step if fault.batch.fetches else fault.batch.step - 1
    calls = (
        call
        for batch in rank.batches
        if oldest <= batch.step <= fault.batch.step
        for call in batch.calls
    )
    return [call for call in calls if call.seq < fault.record.seq]


def _class_of(rank: Rank, call: CallRecord) -> str | None:
    return Fingerprint(rank, call).class_name(call.target)
