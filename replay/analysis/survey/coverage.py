"""What a capture cannot show, whatever its batches say. Any of it keeps a verdict from being `not-reproduced`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from ...results.finding import Gap
from ...store.capture import Capture
from ...store.files import DamagedRecord
from ...store.rank import Rank
from ...store.records import Record
from ...text import counted, number_ranges
from ..facts.ending import Ending
from .self_check import unvouched
from .surveyor import damage_gap
from .verdicts import BatchVerdict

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
    return sorted(
        set(range(capture.world_size)) - {rank.number for rank in capture.ranks if rank.batches}
    )


def other_damage(capture: Capture) -> list[str]:
    """Damage that leaves nothing unchecked, but can cost a sample's index or a token's name."""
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
    digests = {call.model for batch in rank.batches for call in batch.calls if call.model}
    for read, names in ((rank.tokenizer, rank.info.tokenizers), (rank.model, sorted(digests))):
        for name in names:
            try:
                yield read(name)
            except DamagedRecord as damage:
                damaged.append(damage)


def find_gaps(capture: Capture, ending: Ending, verdicts: list[BatchVerdict]) -> list[Gap]:
    gaps = []
    for fault in filter(None, (verdict.fault for verdict in verdicts)):
        if doubt := fault.doubt:
            what = f"{fault.finding.site.describe()} fails in replay, but {doubt.what}"
            gaps.append(Gap(doubt.kind, what, doubt.remedy))
    gaps += [gap for verdict in verdicts for gap in verdict.gaps]
    gaps += [
        *_in_capture(capture, ending),
        *_in_verdicts(ending, verdicts),
        *unvouched(capture, verdicts),
    ]
    return _with_a_guard_that_sees(each_once(gaps), capture)


def _with_a_guard_that_sees(gaps: list[Gap], capture: Capture) -> list[Gap]:
    """Where a remedy is `--guard`, add what the guard needs to see this job's ops."""
    calls = [call for batch in capture.batches for call in batch.calls]
    infos = [rank.info for rank in capture.ranks]
    needs = []
    if not all(info.tap for info in infos):
        needs.append("torch 2.4 or newer")
    if any(call.compiled for call in calls) or any(
        "compiled-model" in info.blind_spots for info in infos
    ):
        needs.append("TORCHDYNAMO_DISABLE=1")
    if any(call.graphed for call in calls):
        needs.append("no CUDA graphs")
    if not needs:
        return gaps
    guard = f"--guard ({' and '.join(needs)}, so that it sees the ops)"
    return [replace(gap, remedy=gap.remedy.replace("--guard", guard)) for gap in gaps]


def each_once(gaps: list[Gap]) -> list[Gap]:
    """The first of the gaps that differ only in a batch's sizes and values, or in a layer's number."""
    groups: dict[tuple[str, str], list[Gap]] = {}
    for gap in gaps:
        wording = gap.what if gap.kind == "damaged" else _FIGURE.sub("", gap.what)
        groups.setdefault((wording, gap.remedy), []).append(gap)
    return [_standing_for(group) for group in groups.values()]


def _standing_for(group: list[Gap]) -> Gap:
    layers = {tuple(_LAYER.findall(gap.what)) for gap in group}
    if len(layers) == 1:
        return group[0]
    return replace(
        group[0],
        what=f"{group[0].what} (and likewise in {counted(len(layers) - 1, 'other layer')})",
    )


def _in_capture(capture: Capture, ending: Ending) -> Iterator[Gap]:
    if missing := missing_ranks(capture):
        what = f"nothing is recorded for {'rank' if len(missing) == 1 else 'ranks'} {number_ranges(missing)}"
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


def _in_verdicts(ending: Ending, verdicts: list[BatchVerdict]) -> Iterator[Gap]:
    if skipped := sum(not verdict.examined for verdict in verdicts):
        what = f"{counted(skipped, 'older batch', 'older batches')} went unchecked for lack of time"
        yield Gap("time", what, "raise --timeout")
    log = ending.log
    if (
        log
        and log.is_device_assert
        and log.kernel
        and not any(verdict.fault for verdict in verdicts)
    ):
        theirs = [
            verdict for verdict in verdicts if verdict.batch.rank in ending.asserted
        ] or verdicts
        was_checked = {op for verdict in theirs for op, _ in verdict.counts()} & set(log.ops)
        stopped = any(outcome.stop for verdict in theirs for outcome in verdict.outcomes)
        if not was_checked and not stopped:  # a replay that stopped has a gap of its own
            yield Gap(
                "unseen",
                f"the log's assert came from {log.kernel}, and no op that runs it was checked: "
                "it may be in a custom kernel or a backward pass",
                "rerun with CUDA_LAUNCH_BLOCKING=1",
            )
