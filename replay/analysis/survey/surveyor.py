"""Decide every recorded batch of every rank: by replay inside the model, and by recorded operands outside it."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ...cuda.table import passes_when_compiled
from ...results.finding import Finding, Gap, Undecided
from ...shadow.client import ShadowClient
from ...shadow.edits import Edit
from ...shadow.protocol import USE_GUARD, Derive, Outcome, Request, Stop
from ...store.capture import Capture
from ...store.files import DamagedRecord
from ...store.rank import Batch, Rank
from ...store.records import CallRecord, FaultRecord
from ..wording import possible_values
from .self_check import doubt_refuted_faults, was_survived
from .verdicts import BatchVerdict, Fault

GUARD_OR_WEIGHTS = "capture the job with --guard, or pass the crash's weights with --weights"
_NO_CALLS = Gap(
    "unseen",
    "no call of a model was seen on these batches",
    "call the model itself and not its methods or, if it is compiled, capture the job with TORCHDYNAMO_DISABLE=1",
)
_NO_MODEL = Gap(
    "unreplayable",
    "the job made new models too often for each one to be described",
    "capture the job with --guard",
)


class Progress(NamedTuple):
    done: int  # batches
    total: int
    fault: Fault | None  # the first that was found


class Surveyor:
    def __init__(self, capture: Capture, client: ShadowClient, timeout: float) -> None:
        self.capture, self.client, self._timeout = capture, client, timeout
        self._ranks = {rank.number: rank for rank in capture.ranks}
        self._world_size = capture.world_size
        self.on_progress: Callable[[Progress], None] | None = None

    def replay(
        self,
        batch: Batch,
        call: CallRecord,
        *,
        edits: tuple[Edit, ...] = (),
        weights: Path | None = None,
        stop_at_fault: bool = True,
        trace: bool = False,
        derive: Derive | None = None,
    ) -> Outcome:
        if call.model is None:
            return Outcome(stop=Stop(_NO_MODEL))
        try:
            model = self._ranks[batch.rank].model_path(call.model)
        except DamagedRecord as damage:
            return Outcome(stop=Stop(damage_gap(damage)))
        rank = self._ranks[batch.rank]
        request = Request(
            call,
            model,
            batch.rank,
            self._world_size,
            edits,
            weights,
            stop_at_fault,
            trace,
            derive=derive,
            gpu=rank.info.gpu,
            audit=None if edits else batch.audits.get(call.index),
            job_error=f"{rank.exception.type}: {rank.exception.message}"
            if rank.exception
            else None,
        )
        return self.client.replay(request)

    def survey(self, first: list[int]) -> list[BatchVerdict]:
        """Newest batches first, since a job dies soon after its fault. ``first`` are ranks to begin with."""
        verdicts = {batch: BatchVerdict(batch) for batch in self.capture.batches}
        ages = {
            batch: len(rank.batches) - n
            for rank in self.capture.ranks
            for n, batch in enumerate(rank.batches)
        }
        deadline, starting, found = float("inf"), set(first), None
        for done, batch in enumerate(
            sorted(verdicts, key=lambda b: (not b.faults, ages[b], b.rank not in starting)), 1
        ):
            if time.monotonic() >= deadline:
                break
            self._examine(verdicts[batch])
            deadline = min(deadline, time.monotonic() + self._timeout)
            fault = verdicts[batch].proven
            if found is None and fault and not was_survived(fault, self._ranks[batch.rank]):
                found = fault
            if self.on_progress:
                self.on_progress(Progress(done, len(verdicts), found))
        doubt_refuted_faults(self.capture, list(verdicts.values()))
        for verdict in verdicts.values():
            if verdict.recorded_fault and not verdict.proven:
                verdict.fault = verdict.recorded_fault
        return list(verdicts.values())

    def _examine(self, verdict: BatchVerdict) -> None:
        batch, rank = verdict.batch, self._ranks[verdict.batch.rank]
        verdict.examined = True
        if not batch.records and not (
            rank.exception and "CUDA" not in rank.exception.message and rank.info.tap
        ):
            verdict.gaps.append(_NO_CALLS)
        recorded = next((record for record in batch.faults if _is_whole(record, verdict)), None)
        calls = [call for call in batch.calls if not recorded or call.index < recorded.after_calls]
        for call in calls:
            outcome = self.replay(batch, call)
            verdict.outcomes.append(outcome)
            self.weigh(verdict, call, outcome)
            if verdict.proven:
                break
        if recorded:
            verdict.recorded_fault = Fault(
                recorded.finding, batch, calls[-1] if calls else None, recorded
            )
            if not _replay_came_first(verdict.proven, recorded, rank):
                verdict.fault = verdict.recorded_fault

    def weigh(self, verdict: BatchVerdict, call: CallRecord, outcome: Outcome) -> None:
        """Add what a replay showed to ``verdict``, less what the recorder has already settled."""
        rank = self._ranks[verdict.batch.rank]
        compiled = call.compiled or "compiled-model" in rank.info.blind_spots
        tapped = (
            rank.info.tap and not compiled and not call.graphed
        )  # the recorder saw every op of this call as it ran
        guarded = tapped and rank.info.guard
        if outcome.fault and outcome.fault.on_host and _raised_on_the_host(rank):
            return  # the job stopped here too, with an ordinary error
        if outcome.difference and not guarded:
            verdict.gaps.append(
                Gap(
                    "differs",
                    f"the replay differs from the job: {outcome.difference.what}",
                    USE_GUARD,
                )
            )
        for name in outcome.unchecked_kernels:
            what = f"{name} could not run here, and it gets indices that its kernel may assert on"
            verdict.gaps.append(
                Gap(
                    "unseen", what, "rerun with CUDA_LAUNCH_BLOCKING=1, which blames the right line"
                )
            )
        if outcome.fault:
            doubt = outcome.doubt or (_compiled_doubt(outcome.fault, rank) if compiled else None)
            if not (doubt and guarded):
                verdict.fault = Fault(outcome.fault, verdict.batch, call, doubt=doubt)
        for op in outcome.undecided:
            if not (guarded or (tapped and op.recorded)):
                verdict.undecided.append((call, op))
                verdict.gaps.append(_undecided_gap(op))
        stop = outcome.stop
        if stop and (
            stop.gap.kind == "damaged" or not (guarded or _job_raised_the_same(stop, rank))
        ):
            verdict.gaps.append(stop.gap)


def damage_gap(damage: object) -> Gap:
    return Gap("damaged", str(damage), "copy the capture again")


def _is_whole(record: FaultRecord, verdict: BatchVerdict) -> bool:
    try:
        record.blobs()
    except DamagedRecord as damage:
        verdict.gaps.append(damage_gap(damage))
        return False
    return True


def _replay_came_first(fault: Fault | None, recorded: FaultRecord, rank: Rank) -> bool:
    if fault is None:
        return False
    return (
        fault.finding.is_same_fault(recorded.finding) or not rank.info.guard
    )  # the guard stops at the first fault


def _compiled_doubt(finding: Finding, rank: Rank) -> Gap | None:
    if passes_when_compiled(finding, rank.info.libraries.get("torch")):
        why = "the model was compiled, and Inductor's kernel accepts what the eager one does not"
        return Gap("differs", why, "capture the job with TORCHDYNAMO_DISABLE=1")
    return None


def _raised_on_the_host(rank: Rank) -> bool:
    error = rank.exception
    return (
        error is not None
        and error.type in ("IndexError", "RuntimeError")
        and "CUDA" not in error.message
    )


def _job_raised_the_same(stop: Stop, rank: Rank) -> bool:
    """Then the job stopped where the replay did, and no later op ran."""
    error = rank.exception
    return bool(error and stop.raised and f"{error.type}: {error.message}".startswith(stop.raised))


def _undecided_gap(op: Undecided) -> Gap:
    what = f"{op.site.describe()} gets values that depend on weights or chance"
    if op.range and op.bound:
        what += f": they {possible_values(op.range, op.bound)}"
    return Gap("weights", what, GUARD_OR_WEIGHTS)
