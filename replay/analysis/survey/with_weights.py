"""Replay again with a checkpoint. That is slow, so only the batches that real weights can settle get one."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from ...results.diagnosis import CheckpointReport
from ...results.finding import Gap
from ...shadow.protocol import USE_GUARD, CompareWeights
from .surveyor import GUARD_OR_WEIGHTS, Surveyor
from .verdicts import BatchVerdict

_OTHER_WEIGHTS = Gap(
    "weights",
    "it appears with the given weights, which are not shown to be those of the crash",
    GUARD_OR_WEIGHTS,
)
_OTHER_DROPOUT = Gap(
    "weights", "it appears without dropout, whose mask on the GPU cannot be drawn again", USE_GUARD
)


def replay_with_weights(
    surveyor: Surveyor, weights: Path, verdicts: list[BatchVerdict], asserted: list[int]
) -> CheckpointReport:
    """Changes the verdicts that the weights settle."""
    report = CheckpointReport()
    for verdict in _worth_replaying(verdicts, asserted):
        batch = verdict.batch
        call = next((call for call in batch.calls if call.weights), batch.calls[0])
        model = surveyor.capture.rank(batch.rank).model_path(call.model or "")
        match = surveyor.client.compare_weights(CompareWeights(call, model, weights))
        settled = _replay_batch(surveyor, verdict, weights, bool(match.same))
        spoiled = [
            report.first_non_finite,
            *(outcome.first_non_finite for outcome in settled.outcomes),
        ]
        report = CheckpointReport(
            match.same, match.missing, next((m for m in spoiled if m is not None), None)
        )
        if verdict.proven:
            continue
        one_model = len({call.model for call in batch.calls}) == 1
        if settled.fault:
            verdict.fault = replace(settled.fault, weights=weights)
        elif (
            match.same
            and one_model
            and not any(outcome.skipped_dropout for outcome in settled.outcomes)
        ):
            verdict.gaps = [_left_by_the_weights(gap) for gap in settled.gaps]
            verdict.undecided = settled.undecided
            _settle_earlier(verdicts, verdict)
    return report


def _left_by_the_weights(gap: Gap) -> Gap:
    """The crash's weights have been tried, so they are no remedy."""
    return replace(gap, remedy=USE_GUARD) if gap.remedy == GUARD_OR_WEIGHTS else gap


def _worth_replaying(verdicts: list[BatchVerdict], asserted: list[int]) -> list[BatchVerdict]:
    called = [verdict for verdict in verdicts if verdict.batch.calls]
    if failing := [verdict for verdict in called if verdict.proven]:
        return [min(failing, key=lambda verdict: verdict.batch.step)]
    last = {verdict.batch.rank: verdict for verdict in called}
    undecided = [
        last[rank] for rank in asserted or last if rank in last and last[rank].status == "undecided"
    ]
    return undecided or list(last.values())[:1]


def _replay_batch(
    surveyor: Surveyor, verdict: BatchVerdict, weights: Path, same: bool
) -> BatchVerdict:
    batch = verdict.batch
    settled = BatchVerdict(batch, examined=True)
    for call in batch.calls:
        if call.model != batch.calls[0].model:
            continue
        outcome = surveyor.replay(batch, call, weights=weights)
        if outcome.fault and not same:
            outcome.doubt = _OTHER_WEIGHTS
        elif outcome.fault and outcome.skipped_dropout:
            outcome.doubt = _OTHER_DROPOUT
        settled.outcomes.append(outcome)
        surveyor.weigh(settled, call, outcome)
        if settled.fault:
            break
    return settled


def _settle_earlier(verdicts: list[BatchVerdict], last: BatchVerdict) -> None:
    """The rank's earlier batches had other weights, but each copy that followed them shows that they passed."""
    for verdict in verdicts:
        if verdict.batch.rank == last.batch.rank and verdict is not last and verdict.undecided:
            verdict.gaps, verdict.undecided = (
                [gap for gap in verdict.gaps if gap.kind != "weights"],
                [],
            )
