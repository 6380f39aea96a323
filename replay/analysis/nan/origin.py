"""Choose the birth of the NaN that lasted, from the ranks' records and from their batches.

Ranks share gradients, so one rank's NaN soon shows on all. Each rank records the first that it
saw. A birth in a rank's own forward pass or loss counts before one seen only in gradients or
weights, and then the earliest counts. Without such records, the weight samples in each call, or a
NaN in the last batch's data, show less.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from ...results.diagnosis import WeightsReport
from ...results.sample import SampleRef
from ...store.capture import Capture
from ...store.rank import Batch, Rank
from ...store.records import Birth, Divergence, Lasted, NanRecord
from ..causes.study import FaultStudy
from ..facts.ending import Ending
from ..facts.fingerprint import weight_health
from ..survey.verdicts import BatchVerdict
from .rows import SpoiledData, samples_at_birth, spoiled_data, unusual_data

_STAGES = ("loaded", "forward", "backward", "update")


@dataclass(frozen=True)
class NanSource:
    """Where and when a NaN was born, and which data it came from."""

    birth: Birth
    rank: int | None
    step: int | None
    lasted: Lasted | None
    batch: Batch | None = None
    since: int | None = None  # an earlier step that it may belong to
    by: int | None = None  # without a step: one by which it had been born
    samples: list[SampleRef] = field(default_factory=list)
    data: SpoiledData | None = None
    spoiled: list[str] = field(default_factory=list)  # weights or statistics
    divergence: Divergence | None = None
    watched: bool = True  # the recorder saw the birth. Otherwise it is inferred from the batches.

    @property
    def has_evidence(self) -> bool:
        """Whether the recorder saw the birth, or a batch holds it."""
        return self.watched or self.data is not None


def find_origin(
    capture: Capture, study: FaultStudy | None, verdicts: list[BatchVerdict], ending: Ending
) -> NanSource | None:
    """Return the source of the NaN that mattered to the job, or None if none did."""
    ranks = [rank for rank in capture.ranks if rank.batches]
    health = [(rank, weight_health(rank, rank.batches[-1])) for rank in ranks]
    spoiled = [name for _, weights in health for name in weights.non_finite]
    recorded = [(rank, rank.nan) for rank in ranks if rank.nan]
    if not spoiled and all(record.lasted != "weights" for _, record in recorded):
        recorded = [(rank, record) for rank, record in recorded if record.lasted]
    if recorded:
        return _first_of(recorded, spoiled, capture.world_size)
    for rank, weights in health:
        if weights.non_finite:
            return _from_weight_samples(rank, weights, capture.world_size)
    if study:
        return _at_fault(study) if may_follow_from_nan(study) else None
    if ending.kind in ("success", "out-of-memory"):
        return None
    return _in_last_batch(capture, verdicts, ending)


def may_follow_from_nan(study: FaultStudy) -> bool:
    """Return whether the operand is not finite, or is an index that was computed from floats."""
    trace = study.trace
    if not study.finding.extremes.are_finite:
        return True
    if trace.source:
        return not trace.source.tensor.is_integer and not (trace.source.held < math.inf).all()
    return study.finding.kind == "index" and not (trace.length or trace.made_by or trace.in_loader)


def explains(origin: NanSource, study: FaultStudy) -> bool:
    """Return whether the fault follows from this NaN.

    An index follows from spoiled weights only if it depends on them, and no batch has passed since.
    """
    failing = study.fault.batch
    if not may_follow_from_nan(study) or (origin.step or 0) > failing.step:
        return False
    if not study.finding.extremes.are_finite or origin.batch is failing:
        return True
    if not study.fault.recorded or origin.lasted != "weights":
        return False
    since = study.weights.non_finite_since
    if since is None:
        return True
    passed = [verdict.batch for verdict in study.verdicts if verdict.extremes(study.site)]
    steps = [batch.step for batch in passed if batch.rank == failing.rank]
    return not any(since <= step < failing.step for step in steps)


def _is_local(birth: Birth) -> bool:
    """Return False for a birth seen only in gradients or weights, which the ranks share."""
    return birth.stage == "forward" or bool(birth.op or birth.spreads)


def _first_of(
    recorded: list[tuple[Rank, NanRecord]], spoiled: list[str], world_size: int
) -> NanSource:
    def precedence(entry: tuple[Rank, NanRecord]) -> tuple[object, ...]:
        rank, record = entry
        birth = record.birth
        in_all_rows = not any(s.first and len(s.first) < s.shape[0] for s in birth.spreads[:1])
        return (
            not _is_local(birth),
            record.step,
            _STAGES.index(birth.stage),
            not birth.input,
            in_all_rows,
            rank.number,
        )

    rank, record = min(recorded, key=precedence)
    lasting = next((other for _, other in recorded if other.lasted and other.spoiled), record)
    spoiled = record.spoiled or lasting.spoiled or spoiled
    origin = _described(rank, record, record.lasted or "weights", spoiled)
    if world_size == 1 or _is_local(record.birth):
        return origin
    return replace(origin, rank=None, samples=[])


def _batch_at(rank: Rank, step: int | None) -> Batch | None:
    return next((batch for batch in rank.batches if batch.step == step), None)


def _described(rank: Rank, record: NanRecord, lasted: Lasted, spoiled: list[str]) -> NanSource:
    birth = record.birth
    batch = _batch_at(rank, record.step)
    plain = NanSource(birth, rank.number, record.step, lasted, batch, record.since, spoiled=spoiled)
    diverged = replace(plain, divergence=record.divergence)
    if batch is None or birth.stage in ("loaded", "update"):
        return diverged
    samples = samples_at_birth(batch, birth.spreads)
    data = next(_data_behind(birth, rank, batch, samples, lasted), None)
    if record.divergence and not (data or birth.input or birth.came_in):
        return diverged  # the rows that overflow first are as sound as any
    if data and not samples:
        samples = data.samples
    return replace(plain, samples=samples, data=data)


def _data_behind(
    birth: Birth, rank: Rank, batch: Batch, samples: list[SampleRef], lasted: Lasted
) -> Iterator[SpoiledData]:
    """Yield the fields of the batch that the NaN may have come from, the likeliest first."""
    if birth.from_outside or birth.stage == "backward":
        # A NaN target that the loss masks still spoils the gradient. But some jobs mask theirs
        # safely in each batch.
        if samples:
            yield from (data for data in spoiled_data(batch) if set(samples) <= set(data.samples))
        if birth.input:
            yield from spoiled_data(batch)
        elif not samples:
            yield from unusual_data(rank, batch)
    elif birth.module is None and not (birth.spreads or birth.in_loop):
        # Only the batch is known. Data that holds NaN in other batches too may be masked safely.
        usual = set()
        if lasted != "losses":
            others = (other for other in rank.batches if other is not batch)
            usual = {data.field for other in others for data in spoiled_data(other)}
        yield from (data for data in unusual_data(rank, batch) if data.field not in usual)


def _from_weight_samples(rank: Rank, weights: WeightsReport, world_size: int) -> NanSource:
    """Return what the few weights in each call's record show.

    They tell the batch only if each batch had an update.
    """
    samples = {batch.step: batch.calls[0].weights for batch in rank.batches if batch.calls}
    step = weights.finite_until
    if step is not None and samples.get(step - 1, samples[step]) == samples[step]:
        step = None
    by = weights.non_finite_since
    return NanSource(
        Birth("update"),
        rank.number if world_size == 1 else None,
        step,
        "weights",
        _batch_at(rank, step),
        by=rank.batches[-1].step if by is None else by,
        spoiled=weights.non_finite,
        watched=False,
    )


def _at_fault(study: FaultStudy) -> NanSource | None:
    rank = study.rank
    batch = study.fault.batch
    record = rank.nan_at_fault
    if record and record.fault_step == batch.step:
        return _described(rank, record, "fault", record.spoiled)
    if data := unusual_data(rank, batch):
        return _in_data(batch, data[0], "fault")
    if study.finding.extremes.are_finite or not study.weights.finite:
        return None
    source = NanSource(Birth("forward"), rank.number, batch.step, "fault", batch, watched=False)
    return replace(source, samples=study.trace.samples)


def _in_last_batch(
    capture: Capture, verdicts: list[BatchVerdict], ending: Ending
) -> NanSource | None:
    """Return the first NaN in a rank's data, if it died in that batch at an undecided op."""
    for verdict in verdicts:
        batch = verdict.batch
        rank = capture.rank(batch.rank)
        if batch is not rank.batches[-1] or verdict.status == "clean":
            continue
        if ending.asserted and rank.number not in ending.asserted:
            continue
        if data := unusual_data(rank, batch):
            return _in_data(batch, data[0], None)
    return None


def _in_data(batch: Batch, data: SpoiledData, lasted: Lasted | None) -> NanSource:
    birth = Birth("forward", from_outside=True)
    return NanSource(
        birth, batch.rank, batch.step, lasted, batch, samples=data.samples, data=data, watched=False
    )
