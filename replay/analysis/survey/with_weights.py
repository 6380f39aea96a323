"""Replay again with a checkpoint.

That is slow, so only the batches that real weights can settle get one.
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from ...results.diagnosis import CheckpointReport
from ...results.finding import Gap
from ...shadow.protocol import USE_GUARD, CheckpointMatch, CompareWeights
from ...store.rank import Batch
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
    """Change the verdicts that the weights settle, and return what was seen of the checkpoint."""
    report = CheckpointReport()
    for verdict in _worth_replaying(verdicts, asserted):
        batch = verdict.batch
        call = next((call for call in batch.calls if call.weights), batch.calls[0])
        model = surveyor.capture.rank(batch.rank).model_path(call.model or "")
        match = surveyor.client.compare_weights(CompareWeights(call, model, weights))
        settled = _replay_batch(surveyor, batch, weights, match)
        spoiled = report.first_non_finite
        for outcome in settled.outcomes:
            if spoiled is None:
                spoiled = outcome.first_non_finite
        report = CheckpointReport(match.same, match.missing, spoiled)
        if verdict.proven:
            continue
        has_one_model = len({call.model for call in batch.calls}) == 1
        skipped_dropout = any(outcome.skipped_dropout for outcome in settled.outcomes)
        if settled.fault:
            verdict.fault = replace(settled.fault, weights=weights)
        elif match.same and has_one_model and not skipped_dropout:
            verdict.gaps = list(map(_left_by_the_weights, settled.gaps))
            verdict.undecided = settled.undecided
            _settle_earlier(verdicts, verdict)
    return report


def _left_by_the_weights(gap: Gap) -> Gap:
    """Return the gap without the remedy that has just been tried."""
    return replace(gap, remedy=USE_GUARD) if gap.remedy == GUARD_OR_WEIGHTS else gap


def _worth_replaying(verdicts: list[BatchVerdict], asserted: list[int]) -> list[BatchVerdict]:
    called = [verdict for verdict in verdicts if verdict.batch.calls]
    if failing := [verdict for verdict in called if verdict.proven]:
        return [min(failing, key=lambda verdict: verdict.batch.step)]
    last = {verdict.batch.rank: verdict for verdict in called}
    candidates = [last[rank] for rank in asserted or last if rank in last]
    undecided = [verdict for verdict in candidates if verdict.status == "undecided"]
    return undecided or list(last.values())[:1]


def _replay_batch(
    surveyor: Surveyor, batch: Batch, weights: Path, match: CheckpointMatch
) -> BatchVerdict:
    settled = BatchVerdict(batch, examined=True)
    for call in batch.calls:
        if call.model != batch.calls[0].model:
            continue
        outcome = surveyor.replay(batch, call, weights=weights)
        if outcome.fault and not match.same:
            outcome.doubt = _OTHER_WEIGHTS
        elif outcome.fault and outcome.skipped_dropout:
            outcome.doubt = _OTHER_DROPOUT
        surveyor.weigh(settled, call, outcome)
        if settled.fault:
            break
    return settled


def _settle_earlier(verdicts: list[BatchVerdict], last: BatchVerdict) -> None:
    """Clear the rank's earlier batches.

    They had other weights, but each copy from the GPU that followed them shows that they passed.
    """
    for verdict in verdicts:
        if verdict.batch.rank == last.batch.rank and verdict is not last and verdict.undecided:
            verdict.gaps = [gap for gap in verdict.gaps if gap.kind != "weights"]
            verdict.undecided = []
