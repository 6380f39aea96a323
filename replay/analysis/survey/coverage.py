"""What a capture cannot show, whatever its batches say.

Any of it keeps a verdict from being `not-reproduced`.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from ...results.finding import Gap
from ...store.capture import Capture
from ...store.files import DamagedRecord
from ...store.rank import Rank
from ...store.records import Record
from ...text import counted, number_ranges
from ..facts.ending import Ending
from ..facts.inputs import calls_in
from .self_check import unvouched
from .surveyor import damage_gap
from .verdicts import BatchVerdict, check_counts, outcomes_in

_RANKS_READ_WHOLE = 8
_FIGURE = re.compile(r"(?<![\w:])-?\d+")  # but not a line's number, or the end of a name
_LAYER = re.compile(r"(?<=[A-Za-z_]\.)\d+\b|(?<= in )\d+\b")
_BLIND_SPOTS = {
    "compiled-loop": Gap(
        "unseen",
        "code outside the model ran under torch.compile, where fused ops cannot be seen",
        "capture the job with TORCHDYNAMO_DISABLE=1",
    ),
    "cuda-graphs": Gap(
        "unseen",
        "the job used CUDA graphs, of which only the inputs that the host refills can be seen",
        "capture the job without CUDA graphs",
    ),
}
_OLD_TORCH = Gap(
    "unseen",
    "the job's torch is too old to record ops outside the model",
    "capture with torch 2.4 or newer",
)


def missing_ranks(capture: Capture) -> list[int]:
    recorded = {batch.rank for batch in capture.batches}
    return sorted(set(range(capture.world_size)) - recorded)


def name_ranks(ranks: list[int]) -> str:
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {number_ranges(ranks)}"


def other_damage(capture: Capture) -> list[str]:
    """Return damage that leaves nothing unchecked, but can cost a sample's index or a token."""
    found: list[DamagedRecord] = []
    for number, rank in enumerate(capture.ranks):
        records: list[Record] = [fetch for batch in rank.batches for fetch in batch.fetches]
        if number < _RANKS_READ_WHOLE:  # these records are large, and alike on all ranks
            records += _shared_records(rank, found)
        for record in records:
            try:
                record.blobs()
            except DamagedRecord as damage:
                found.append(damage)
    return list(dict.fromkeys(f"{damage}." for damage in found))


def _shared_records(rank: Rank, damaged: list[DamagedRecord]) -> Iterator[Record]:
    digests = {call.model for call in calls_in(rank.batches) if call.model}
    for read, names in ((rank.tokenizer, rank.info.tokenizers), (rank.model, sorted(digests))):
        for name in names:
            try:
                yield read(name)
            except DamagedRecord as damage:
                damaged.append(damage)


def find_gaps(capture: Capture, ending: Ending, verdicts: list[BatchVerdict]) -> list[Gap]:
    """Return all that was not checked, each thing once."""
    gaps = []
    faults = [verdict.fault for verdict in verdicts if verdict.fault]
    for fault in faults:
        if doubt := fault.doubt:
            what = f"{fault.finding.site.describe()} fails in replay, but {doubt.what}"
            gaps.append(replace(doubt, what=what))
    gaps += [gap for verdict in verdicts for gap in verdict.gaps]
    gaps += _in_capture(capture, ending)
    if skipped := [verdict for verdict in verdicts if not verdict.examined]:
        older = counted(len(skipped), "older batch", "older batches")
        gaps.append(Gap("time", f"{older} went unchecked for lack of time", "raise --timeout"))
    if not faults:
        gaps += _unchecked_kernel(ending, verdicts)
    gaps += unvouched(capture, verdicts)
    guard = _guard_that_sees(capture)
    return [replace(gap, remedy=gap.remedy.replace("--guard", guard)) for gap in each_once(gaps)]


def _guard_that_sees(capture: Capture) -> str:
    """Return the flag `--guard`, with what the guard needs to see this job's ops."""
    calls = calls_in(capture.batches)
    needs = []
    if not all(rank.info.tap for rank in capture.ranks):
        needs.append("torch 2.4 or newer")
    is_compiled = any("compiled-model" in rank.info.blind_spots for rank in capture.ranks)
    if is_compiled or any(call.compiled for call in calls):
        needs.append("TORCHDYNAMO_DISABLE=1")
    if any(call.graphed for call in calls):
        needs.append("no CUDA graphs")
    return f"--guard ({' and '.join(needs)}, so that it sees the ops)" if needs else "--guard"


def each_once(gaps: list[Gap]) -> list[Gap]:
    """Return one gap for all that differ only in a batch's figures, or in a layer's number."""
    groups = defaultdict(list)
    for gap in gaps:
        wording = gap.what if gap.kind == "damaged" else _FIGURE.sub("", gap.what)
        groups[wording, gap.remedy].append(gap)
    return list(map(_standing_for, groups.values()))


def _standing_for(group: list[Gap]) -> Gap:
    first = group[0]
    layers = {tuple(_LAYER.findall(gap.what)) for gap in group}
    if len(layers) == 1:
        return first
    others = counted(len(layers) - 1, "other layer")
    return replace(first, what=f"{first.what} (and likewise in {others})")


def _unchecked_kernel(ending: Ending, verdicts: list[BatchVerdict]) -> Iterator[Gap]:
    """Yield a gap if the log names a kernel that no checked op runs."""
    log = ending.log
    if not (log and log.is_device_assert and log.kernel):
        return
    theirs = [verdict for verdict in verdicts if verdict.batch.rank in ending.asserted] or verdicts
    if any(outcome.stop for outcome in outcomes_in(theirs)):
        return  # a replay that stopped has a gap of its own
    if not any(op in log.ops for op, _ in check_counts(theirs)):
        yield Gap(
            "unseen",
            f"the log's assert came from {log.kernel}, and no op that runs it was checked: "
            "it may be in a custom kernel or a backward pass",
            "rerun with CUDA_LAUNCH_BLOCKING=1",
        )


def _in_capture(capture: Capture, ending: Ending) -> Iterator[Gap]:
    if missing := missing_ranks(capture):
        what = f"nothing is recorded for {name_ranks(missing)}"
        yield Gap("missing", what, "give `replay diagnose` the directories of all nodes")
    stopped = [rank.number for rank in capture.ranks if rank.stopped]
    if stopped or ending.capture_stopped:
        where = f" on rank {number_ranges(stopped)}" if stopped else ""
        why = f" ({ending.capture_stopped})" if ending.capture_stopped else ""
        what = f"recording stopped early{where}{why}, so later batches are unknown"
        yield Gap("missing", what, "fix that, and capture again")
    for rank in capture.ranks:
        yield from map(damage_gap, rank.problems)
        if not rank.info.tap:
            yield _OLD_TORCH
        yield from (_BLIND_SPOTS[spot] for spot in rank.info.blind_spots if spot in _BLIND_SPOTS)
