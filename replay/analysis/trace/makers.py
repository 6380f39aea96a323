"""Tell whether another model, and not the data, made the values that a call was given."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from ...store.rank import Batch, Rank
from ...store.records import CallRecord
from ..facts.fingerprint import Fingerprint
from ..facts.inputs import call_inputs, callee, calls_in, got_the_batch, is_integer
from ..survey.verdicts import BatchVerdict, Fault
from .trace import Maker


def generated_part(
    rank: Rank, fault: Fault, values: np.ndarray, loaded: Iterable[np.ndarray]
) -> Maker | None:
    """Return the model that generated the rows' ends, if the rows start with its prompts."""
    generating = [call for call in _earlier_calls(rank, fault) if call.phase == "generate"]
    if not generating or values.ndim != 2:
        return None
    firsts = (call for call in generating if call.index == generating[0].index)
    prompts = [*loaded, *(given.values for call in firsts for given in call_inputs(call))]
    widths = [prompt.shape[1] for prompt in prompts if _start_with(values, prompt)]
    return Maker(_class_of(rank, generating[-1]), prompt_length=max(widths)) if widths else None


def _start_with(values: np.ndarray, prompts: np.ndarray) -> bool:
    if prompts.ndim != 2 or not is_integer(prompts):
        return False
    width = prompts.shape[1]
    if not 1 < width < values.shape[1]:
        return False
    known = set(map(tuple, prompts.tolist()))
    return known.issuperset(map(tuple, values[:, :width].tolist()))


def sampler_of(rank: Rank, fault: Fault) -> Maker | None:
    """Return the model from whose scores ids were just drawn, if the offender could be one."""
    tapped = (op for batch in _batches_since(rank, fault, steps=1) for op in batch.tapped)
    widths = [op.width for op in tapped if op.op == "multinomial" and op.width]
    choices = [width for width in widths if width > fault.finding.max]
    return Maker(None, choices=choices[-1]) if choices else None


def encoder_of(
    rank: Rank, fault: Fault, verdict: BatchVerdict, shape: tuple[int, ...]
) -> Maker | None:
    """Return another model that ran on the loader's batch, and returned something of this shape."""
    failing = fault.call
    for call, outcome in verdict.replays:
        if failing is None or call.index >= failing.index or call.phase == "generate":
            return None
        if callee(call) == callee(failing) or not got_the_batch(call, fault.batch):
            continue
        if any(_gives(output, shape) for output in outcome.output_shapes):
            return Maker(_class_of(rank, call))
    return None


def _gives(output: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Return whether ``shape`` is the output's, flattened or not, or a choice's among scores."""
    if not output or not shape or output[0] != shape[0]:
        return False
    size = math.prod(output)
    return math.prod(shape) in (size, *(size // length for length in output[1:] if length))


def _batches_since(rank: Rank, fault: Fault, steps: int) -> list[Batch]:
    """Return the fault's batch, after those of so many steps before it."""
    return [batch for batch in rank.batches if 0 <= fault.batch.step - batch.step <= steps]


def _earlier_calls(rank: Rank, fault: Fault) -> list[CallRecord]:
    """Return the calls before the fault on the same batch.

    Without a loader, a step may end between them.
    """
    batches = _batches_since(rank, fault, steps=0 if fault.batch.fetches else 1)
    return [call for call in calls_in(batches) if call.seq < fault.record.seq]


def _class_of(rank: Rank, call: CallRecord) -> str | None:
    return Fingerprint(rank, call).class_name(call.target)
