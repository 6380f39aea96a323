"""Choose the birth that lasted, among what the ranks recorded and what the batches themselves show."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from ...results.diagnosis import SampleRef
from ...store.capture import Capture
from ...store.nan import Birth, Divergence, Lasted
from ...store.rank import Batch, Rank
from ...store.records import NanRecord
from ..causes.study import FaultStudy
from ..facts.ending import Ending
from ..facts.weights import weight_health
from ..survey.verdicts import BatchVerdict
from .rows import SpoiledData, samples_of, spoiled_data, unusual_data

_STAGES = ("loaded", "forward", "backward", "update")


@dataclass(frozen=True)
class Origin:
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


def find_origin(
    capture: Capture, study: FaultStudy | None, verdicts: list[BatchVerdict], ending: Ending
) -> Origin | None:
    ranks = [rank for rank in capture.ranks if rank.batches]
    health = [(rank, weight_health(rank, rank.batches[-1])) for rank in ranks]
    spoiled = [name for _, weights in health for name in weights.non_finite]
    reached_weights = bool(spoiled) or any(
        rank.nan and rank.nan.lasted == "weights" for rank in ranks
    )
    recorded = [
        (rank, rank.nan) for rank in ranks if rank.nan and (rank.nan.lasted or reached_weights)
    ]
    if recorded:
        return _first_of(recorded, spoiled, capture.world_size)
    if spoiled:
        return _from_weight_samples(
            next(rank for rank, weights in health if weights.non_finite), capture.world_size
        )
    if study:
        return (
            _at_fault(capture.rank(study.fault.batch.rank), study)
            if may_follow_from_nan(study)
            else None
        )
    return (
        None
        if ending.kind in ("success", "out-of-memory")
        else _in_last_batch(capture, verdicts, ending)
    )


def may_follow_from_nan(study: FaultStudy) -> bool:
    """Whether the operand is not finite, or is an index that was computed from floats."""
    trace = study.trace
    if not study.finding.extremes.are_finite:
        return True
    if trace.source:
        return not trace.source.tensor.is_integer and not (trace.source.held < float("inf")).all()
    return study.finding.kind == "index" and not (trace.length or trace.made_by or trace.in_loader)


def explains(origin: Origin, study: FaultStudy) -> bool:
    """An index follows from spoiled weights only if it depends on them, and no batch has passed since."""
    fault = study.fault
    if not may_follow_from_nan(study) or (origin.step or 0) > fault.batch.step:
        return False
    if not study.finding.extremes.are_finite or origin.batch is fault.batch:
        return True
    since = study.weights.non_finite_since
    passed = [
        v
        for v in study.verdicts
        if v.extremes(study.finding.site) and v.batch.rank == fault.batch.rank
    ]
    survived = since is not None and any(
        since <= verdict.batch.step < fault.batch.step for verdict in passed
    )
    return bool(fault.recorded) and origin.lasted == "weights" and not survived


def _is_local(birth: Birth) -> bool:
    """Otherwise it was seen only in gradients or weights, which the ranks share."""
    return birth.stage == "forward" or bool(birth.op or birth.spreads)


def _first_of(
    recorded: list[tuple[Rank, NanRecord]], spoiled: list[str], world_size: int
) -> Origin:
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
    is_known = world_size == 1 or _is_local(record.birth)
    origin = _described(
        rank, record, record.lasted or "weights", record.spoiled or lasting.spoiled or spoiled
    )
    return origin if is_known else replace(origin, rank=None, samples=[])


def _described(rank: Rank, record: NanRecord, lasted: Lasted, spoiled: list[str]) -> Origin:
    birth, batch = (
        record.birth,
        next((batch for batch in rank.batches if batch.step == record.step), None),
    )
    plain = Origin(birth, rank.number, record.step, lasted, batch, record.since, spoiled=spoiled)
    diverged = replace(plain, divergence=record.divergence)
    if batch is None or birth.stage in ("loaded", "update"):
        return diverged
    samples = samples_of(batch, birth.spreads)
    data = None
    if birth.from_outside or birth.stage == "backward":
        # A NaN target that the loss masks still spoils the gradient. But some jobs mask theirs safely in each batch.
        in_these_rows = (
            d for d in spoiled_data(batch) if samples and set(samples) <= set(d.samples)
        )
        anywhere = iter(
            spoiled_data(batch) if birth.input else () if samples else unusual_data(rank, batch)
        )
        data = next(in_these_rows, None) or next(anywhere, None)
    elif birth.module is None and not (birth.spreads or birth.in_loop):
        # Only the batch is known. Data that holds NaN in other batches too may be masked safely.
        others = (
            [] if lasted == "losses" else [other for other in rank.batches if other is not batch]
        )
        usual = {found.field for other in others for found in spoiled_data(other)}
        data = next(
            (found for found in unusual_data(rank, batch) if found.field not in usual), None
        )
    if record.divergence and not (data or birth.input or birth.came_in):
        return diverged  # the rows that overflow first are as sound as any
    return replace(plain, samples=samples or (data.samples if data else []), data=data)


def _from_weight_samples(rank: Rank, world_size: int) -> Origin:
    """Only the few values that each call records are left. They tell the batch if each batch had an update."""
    weights = weight_health(rank, rank.batches[-1])
    samples = {batch.step: batch.calls[0].weights for batch in rank.batches if batch.calls}
    last = weights.finite_until
    is_sure = last is not None and samples.get(last - 1, samples[last]) != samples[last]
    batch = next((batch for batch in rank.batches if batch.step == last), None) if is_sure else None
    return Origin(
        Birth("update"),
        rank.number if world_size == 1 else None,
        last if is_sure else None,
        "weights",
        batch,
        by=weights.non_finite_since
        if weights.non_finite_since is not None
        else rank.batches[-1].step,
        spoiled=weights.non_finite,
        watched=False,
    )


def _at_fault(rank: Rank, study: FaultStudy) -> Origin | None:
    batch, record = study.fault.batch, rank.nan_at_fault
    if record and record.fault_step == batch.step:
        return _described(rank, record, "fault", record.spoiled)
    if data := unusual_data(rank, batch):
        return _in_data(batch, data[0], "fault")
    if study.finding.extremes.are_finite or not study.weights.finite:
        return None
    return Origin(
        Birth("forward"),
        rank.number,
        batch.step,
        "fault",
        batch,
        samples=study.trace.samples,
        watched=False,
    )


def _in_last_batch(capture: Capture, verdicts: list[BatchVerdict], ending: Ending) -> Origin | None:
    """The job died in a batch whose data holds its first NaN, at an op that the replay cannot decide."""
    for verdict in verdicts:
        batch, rank = verdict.batch, capture.rank(verdict.batch.rank)
        died_here = batch is rank.batches[-1] and (
            not ending.asserted or rank.number in ending.asserted
        )
        if died_here and verdict.status != "clean" and (data := unusual_data(rank, batch)):
            return _in_data(batch, data[0], None)
    return None


def _in_data(batch: Batch, data: SpoiledData, lasted: Lasted | None) -> Origin:
    birth = Birth("forward", from_outside=True)
    return Origin(
        birth, batch.rank, batch.step, lasted, batch, samples=data.samples, data=data, watched=False
    )
