"""After an illegal memory access: what a custom kernel was given that it may not survive.

Such a kernel checks nothing, and it cannot run here. Two kinds of argument are known to send one
out of bounds: a tensor too large for 32-bit addressing, and offsets that end past the tensor that
they divide. Either counts only if no earlier batch gave the kernel the like and passed. A kernel
that the replay cannot see may still get the model's inputs or outputs, so those are judged too.
"""

from __future__ import annotations

import itertools
import math
import operator
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...results.diagnosis import Suspect, Unusual
from ...results.finding import Gap
from ...results.sample import Sample
from ...shadow.protocol import KernelArgument, KernelCall
from ...store.rank import Batch
from ...store.records import CallRecord
from ...store.tree import leaves
from ..facts.ending import Ending
from ..facts.inputs import call_inputs
from ..survey.verdicts import BatchVerdict, at_batch
from ..trace.layout import samples_at

CUSTOM_KERNEL = Gap(
    "unseen",
    "whether a custom kernel survives what it was given cannot be checked on a CPU",
    "rerun with CUDA_LAUNCH_BLOCKING=1, which blames the right line",
)
_INT32_ELEMENTS = 2**31
_NAMES_OFFSETS = re.compile(r"cu_|cumul|offset|indptr|ptr$|start_loc")
_INPUTS = "the model's inputs"
_OUTPUTS = "the model's outputs"

_Extent = tuple[int, int]  # which argument, and how many of its leading axes are taken together


def find_kernel_suspects(
    verdicts: list[BatchVerdict], ending: Ending, leads: list[Unusual]
) -> list[Suspect]:
    """Return the risky arguments of each rank's last batch.

    ``leads`` name the samples that made a batch large.
    """
    last = {verdict.batch.rank: verdict for verdict in verdicts if verdict.batch.calls}
    passed: dict[object, list[KernelCall]] = defaultdict(list)
    for verdict in verdicts:
        if verdict is not last.get(verdict.batch.rank):
            for call in _calls(verdict):
                passed[_site(call)].append(call)
    large = {(lead.rank, lead.step): lead.samples for lead in leads}
    # Only the first kernel with each risk is named, since later ones get the same tensors.
    by_risk: dict[str, Suspect] = {}
    for rank, verdict in last.items():
        if not ending.may_have_struck(rank):
            continue
        batch = verdict.batch
        for call in _calls(verdict):
            earlier = passed[_site(call)]
            if found := _overrun(call, earlier, batch):
                by_risk.setdefault("offsets", _placed(found, call, batch))
            if found := _too_large(call, earlier, large.get((rank, batch.step), [])):
                by_risk.setdefault("size", _placed(found, call, batch))
    return list(by_risk.values())


def _site(call: KernelCall) -> object:
    return call.kernel, call.source, tuple(argument.name for argument in call.arguments)


def _placed(suspect: Suspect, call: KernelCall, batch: Batch) -> Suspect:
    suspect = replace(at_batch(suspect, batch), source=call.source)
    if call.kernel in (_INPUTS, _OUTPUTS):
        why = f"among {call.kernel}, {suspect.why}. No kernel was seen to get it"
        return replace(suspect, why=why)
    return replace(suspect, op=call.kernel, module=call.module)


def _calls(verdict: BatchVerdict) -> Iterator[KernelCall]:
    """Yield the kernels that the replay saw, and then stand-ins for those that it may not have."""
    for outcome in verdict.outcomes:
        yield from outcome.kernel_calls
    for call in verdict.batch.calls:
        offsets = _possible_offsets(call)
        inputs = [KernelArgument(leaf.name, leaf.shape, None) for leaf in leaves(call.inputs)]
        inputs += [KernelArgument(name, (), _end_of(values)) for name, values in offsets.items()]
        yield KernelCall(_INPUTS, None, call.source, tuple(inputs))
    for call, outcome in verdict.replays:
        outputs = (KernelArgument("", tuple(shape), None) for shape in outcome.output_shapes)
        yield KernelCall(_OUTPUTS, None, call.source, tuple(outputs))


def _possible_offsets(call: CallRecord) -> dict[str, np.ndarray]:
    """Return each row of integers among the inputs, and its offsets if it held lengths."""
    found = {}
    for given in call_inputs(call):
        if given.is_integer and given.values.ndim == 1 and given.values.size:
            found[given.name] = given.values
            if not _NAMES_OFFSETS.search(given.name):
                found[f"{given.name}.cumsum(0)"] = np.cumsum(np.append(0, given.values))
    return found


def _end_of(offsets: np.ndarray) -> int | None:
    """Return None for values that cannot be offsets."""
    if len(offsets) < 2 or offsets[0] < 0 or (offsets[1:] < offsets[:-1]).any():
        return None
    return int(offsets[-1])


def _described(argument: KernelArgument) -> str:
    return f"{argument.name or 'a tensor'} of shape {list(argument.shape)}"


def _elements(argument: KernelArgument) -> int:
    return math.prod(argument.shape)


def _too_large(
    call: KernelCall, earlier: list[KernelCall], samples: list[Sample]
) -> Suspect | None:
    if not call.arguments:
        return None
    largest = max(call.arguments, key=_elements)
    size = _elements(largest)
    passed = (_elements(argument) for other in earlier for argument in other.arguments)
    if size < _INT32_ELEMENTS or size <= max(passed, default=0):
        return None
    why = f"{_described(largest)} has {size:,} elements, and a 32-bit address overflows at 2**31"
    return Suspect(why=why, value=size, bound=_INT32_ELEMENTS, samples=samples)


def _extents(call: KernelCall, but: int) -> dict[_Extent, int]:
    """Return the lengths that offsets could divide: a tensor's rows, or several axes as rows."""
    return {
        (number, axes): length
        for number, argument in enumerate(call.arguments)
        for axes, length in enumerate(itertools.accumulate(argument.shape, operator.mul), 1)
        if number != but
    }


def _overrun(call: KernelCall, earlier: list[KernelCall], batch: Batch) -> Suspect | None:
    for number, offsets in enumerate(call.arguments):
        end = offsets.offsets_end
        extents = _extents(call, but=number)
        if end is None or end in extents.values():
            continue
        divided = _divided(call, number, earlier)
        if divided is None or end <= extents.get(divided, end):
            continue
        tensor = _described(call.arguments[divided[0]])
        why = (
            f"{offsets.name or 'a list of offsets'} ends at {end:,}, "
            f"past the {extents[divided]:,} rows of {tensor}"
        )
        return Suspect(why=why, value=end, bound=extents[divided], samples=_misstated(batch, end))
    return None


def _divided(call: KernelCall, number: int, earlier: list[KernelCall]) -> _Extent | None:
    """Return the length that argument ``number`` divides, if it holds offsets at all."""
    extents = _extents(call, but=number)
    before = [
        (other.arguments[number].offsets_end, _extents(other, but=number)) for other in earlier
    ]
    for extent in extents:
        ended_there = [end is not None and end == lengths.get(extent) for end, lengths in before]
        if ended_there and all(ended_there):
            return extent
    name = call.arguments[number].name
    others = [other for other, _ in extents if call.arguments[other].name != name]
    if not others or not _NAMES_OFFSETS.search(name):
        return None
    largest = max(others, key=lambda other: _elements(call.arguments[other]))
    shape = call.arguments[largest].shape
    is_packed_in_one_row = len(shape) > 1 and shape[0] == 1
    rows = (largest, 2 if is_packed_in_one_row else 1)
    if not before and len(shape) > 1 and not is_packed_in_one_row and call.kernel == _INPUTS:
        rows = (largest, 2)  # the model may yet flatten a padded batch
    was_passed = any((end or 0) > lengths.get(rows, 0) for end, lengths in before)
    return None if was_passed else rows


def _misstated(batch: Batch, end: int) -> list[Sample]:
    """Return the samples whose length the batch's offsets give wrongly, if most are right."""
    if len(batch.fetches) != 1 or batch.assumed_fetch:
        return []
    fetch = batch.fetches[0]
    samples = fetch.samples or []
    for offsets in _possible_offsets(batch.calls[0]).values():
        if _end_of(offsets) != end or len(offsets) != len(samples) + 1:
            continue
        wrong = [
            number
            for number, stated in enumerate(np.diff(offsets).tolist())
            if all(stated not in field.shape[:1] for field in samples[number])
        ]
        if 2 * len(wrong) <= len(samples):
            return samples_at(fetch, wrong)
    return []
