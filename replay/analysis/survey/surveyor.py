"""Decide every recorded batch: by replay inside the model, and by recorded operands outside it."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from ...cuda.table import passes_when_compiled
from ...results.finding import Gap, Undecided
from ...shadow.client import ReplayClient
from ...shadow.protocol import Outcome, Request, Stop
from ...store.capture import Capture
from ...store.files import DamagedRecord
from ...store.rank import Batch, Rank
from ...store.records import CallRecord, FaultRecord
from ..facts.ending import error_text
from .self_check import difference_gap, doubt_refuted_faults, was_survived
from .verdicts import BatchVerdict, Fault, possible_values

GUARD_OR_WEIGHTS = "capture the job with --guard, or pass the crash's weights with --weights"
USE_LAUNCH_BLOCKING = "rerun with CUDA_LAUNCH_BLOCKING=1, which blames the right line"
_NO_CALLS = Gap(
    "unseen",
    "no call of a model was seen on these batches",
    "call the model itself and not its methods or, if it is compiled, "
    "capture the job with TORCHDYNAMO_DISABLE=1",
)
_NO_MODEL = Gap(
    "unreplayable",
    "the job made new models too often for each one to be described",
    "capture the job with --guard",
)
_PASSES_COMPILED = Gap(
    "differs",
    "the model was compiled, and Inductor's kernel accepts what the eager one does not",
    "capture the job with TORCHDYNAMO_DISABLE=1",
)


class SurveyProgress(NamedTuple):
    """How far a survey has come."""

    done: int  # batches
    total: int
    fault: Fault | None  # the first that was found


class Surveyor:
    """Sends a capture's calls to the replay worker, and turns the outcomes into verdicts."""

    def __init__(self, capture: Capture, client: ReplayClient, timeout: float) -> None:
        self.capture = capture
        self.client = client
        self.on_progress: Callable[[SurveyProgress], None] | None = None
        self._timeout = timeout
        self._ranks = {rank.number: rank for rank in capture.ranks}
        self._world_size = capture.world_size

    def replay(self, batch: Batch, call: CallRecord, **options: Any) -> Outcome:
        """Replay one call. ``options`` are fields of the `Request`."""
        rank = self._ranks[batch.rank]
        if call.model is None:
            return Outcome(stop=Stop(_NO_MODEL))
        try:
            request = Request.as_recorded(call, rank, self._world_size)
        except DamagedRecord as damage:
            return Outcome(stop=Stop(damage_gap(damage)))
        request = replace(
            request,
            audit=None if options.get("edits") else batch.audits.get(call.index),
            job_error=error_text(rank.exception) if rank.exception else None,
            **options,
        )
        return self.client.replay(request)

    def survey(self, first: list[int]) -> list[BatchVerdict]:
        """Return a verdict for each batch. ``first`` are the ranks to begin with.

        The newest batches go first, since a job dies soon after its fault. The time limit starts
        after the first batch, which pays for the worker's start.
        """
        verdicts = [BatchVerdict(batch) for batch in self.capture.batches]
        ages = {
            batch: age
            for rank in self.capture.ranks
            for age, batch in enumerate(reversed(rank.batches))
        }

        def urgency(verdict: BatchVerdict) -> tuple[bool, int, bool]:
            batch = verdict.batch
            return not batch.faults, ages[batch], batch.rank not in first

        deadline = math.inf
        found = None
        for done, verdict in enumerate(sorted(verdicts, key=urgency), 1):
            if time.monotonic() >= deadline:
                break
            rank = self._ranks[verdict.batch.rank]
            self._examine(verdict, rank)
            deadline = min(deadline, time.monotonic() + self._timeout)
            if verdict.proven and not was_survived(verdict.proven, rank):
                found = found or verdict.proven
            if self.on_progress:
                self.on_progress(SurveyProgress(done, len(verdicts), found))
        doubt_refuted_faults(self.capture, verdicts)
        for verdict in verdicts:
            if verdict.recorded_fault and not verdict.proven:
                verdict.fault = verdict.recorded_fault
        return verdicts

    def _examine(self, verdict: BatchVerdict, rank: Rank) -> None:
        batch = verdict.batch
        verdict.examined = True
        if not batch.records and not (_host_error(rank) and rank.info.tap):
            verdict.gaps.append(_NO_CALLS)
        recorded = next((record for record in batch.faults if _is_whole(record, verdict)), None)
        calls = [call for call in batch.calls if not recorded or call.index < recorded.after_calls]
        for call in calls:
            self.weigh(verdict, call, self.replay(batch, call))
            if verdict.proven:
                break
        if recorded:
            last_call = calls[-1] if calls else None
            verdict.recorded_fault = Fault(recorded.finding, batch, last_call, recorded)
            replayed = verdict.proven
            is_another = replayed and not replayed.finding.is_same_fault(recorded.finding)
            # The guard stops a job at its first fault, so the replay cannot know of an earlier one.
            if not replayed or (is_another and rank.info.guard):
                verdict.fault = verdict.recorded_fault

    def weigh(self, verdict: BatchVerdict, call: CallRecord, outcome: Outcome) -> None:
        """Add what a replay showed to ``verdict``, less what the recorder has already settled."""
        verdict.outcomes.append(outcome)
        rank = self._ranks[verdict.batch.rank]
        gaps = verdict.gaps
        fault = outcome.fault
        if fault and fault.on_host and _host_error(rank) in ("IndexError", "RuntimeError"):
            return  # the job stopped here too, with an ordinary error
        is_compiled = call.compiled or "compiled-model" in rank.info.blind_spots
        saw_every_op = rank.info.tap and not (is_compiled or call.graphed)
        is_guarded = saw_every_op and rank.info.guard
        if outcome.difference and not is_guarded:
            gaps.append(difference_gap(outcome.difference))
        for name in outcome.unchecked_kernels:
            what = f"{name} could not run here, and it gets indices that its kernel may assert on"
            gaps.append(Gap("unseen", what, USE_LAUNCH_BLOCKING))
        if fault:
            doubt = outcome.doubt
            if is_compiled and passes_when_compiled(fault, rank.info.libraries.get("torch")):
                doubt = doubt or _PASSES_COMPILED
            if not (doubt and is_guarded):
                verdict.fault = Fault(fault, verdict.batch, call, doubt=doubt)
        for op in outcome.undecided:
            was_checked = is_guarded or (saw_every_op and op.recorded)
            if not was_checked:
                verdict.undecided.append((call, op))
                gaps.append(_undecided_gap(op))
        if stop := outcome.stop:
            is_settled = is_guarded or _job_raised_the_same(stop, rank)
            if stop.gap.kind == "damaged" or not is_settled:
                gaps.append(stop.gap)


def damage_gap(damage: object) -> Gap:
    return Gap("damaged", str(damage), "copy the capture again")


def _is_whole(record: FaultRecord, verdict: BatchVerdict) -> bool:
    try:
        record.blobs()
    except DamagedRecord as damage:
        verdict.gaps.append(damage_gap(damage))
        return False
    return True


def _job_raised_the_same(stop: Stop, rank: Rank) -> bool:
    """Return whether the job stopped where the replay did, so that no later op ran."""
    error = rank.exception
    return bool(error and stop.raised and error_text(error).startswith(stop.raised))


def _host_error(rank: Rank) -> str | None:
    """Return the type of the exception that ended a rank, unless it came from CUDA."""
    error = rank.exception
    return error.type if error and "CUDA" not in error.message else None


def _undecided_gap(op: Undecided) -> Gap:
    what = f"{op.site.describe()} gets values that depend on weights or chance"
    if op.range and op.bound:
        what += f": they {possible_values(op.range, op.bound)}"
    return Gap("weights", what, GUARD_OR_WEIGHTS)
