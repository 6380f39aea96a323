"""Check a replay against the audit, which is what the job recorded of the same call.

Where their asserting ops differ, the replay took another path than the job, and proves nothing
about it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from ..results.finding import Extremes, Site, Undecided
from ..store.records import AuditedOp, AuditRecord
from .engine.ledger import OpLedger
from .protocol import OpDifference
from .run import ReplayPass


class _Replayed(NamedTuple):
    """An asserting op of a replay, in the terms of an audit."""

    site: Site
    size: int
    bound: int | None
    extremes: Extremes | None  # the operand's own if ``exact``, and else what they lie within
    after_guess: bool
    follows_hidden_ops: bool  # a kernel came just before, in which the job may have run such ops
    exact: bool = False
    total: int | None = None


def _replayed(ledger: OpLedger) -> Iterator[_Replayed]:
    hidden = False
    for entry in ledger.sequence:
        if isinstance(entry, Undecided):
            size = math.prod(entry.shape or ())
            yield _Replayed(entry.site, size, entry.bound, entry.range, entry.after_guess, hidden)
        elif entry is not None and entry < len(ledger.checks):
            op = ledger.checks[entry]
            yield _Replayed(
                op.site, op.size, op.bound, op.extremes, op.after_guess, hidden, op.exact, op.total
            )
        hidden = entry is None


def _name(op: str) -> str:
    return "scatter" if op == "one_hot" else op  # the job sees only the scatter


def _is_same_op(ours: _Replayed, theirs: AuditedOp) -> bool:
    return (_name(ours.site.op), ours.size, ours.bound) == (theirs.op, theirs.size, theirs.bound)


def _has_same_values(ours: _Replayed, theirs: AuditedOp) -> bool:
    if theirs.lowest is None or theirs.highest is None or ours.extremes is None:
        return True
    if not ours.exact:
        return ours.extremes.lowest <= theirs.lowest and theirs.highest <= ours.extremes.highest
    same_total = ours.total is None or theirs.total is None or ours.total == theirs.total
    return same_total and ours.extremes == (theirs.lowest, theirs.highest)


def _counterpart(ours: _Replayed, theirs: list[AuditedOp]) -> int | None:
    """Return the position of the job's op that matches ours.

    It need not be the next one: a loop over a set of strings takes another order in each process.
    But a later op must show its values to count.
    """
    is_first = True
    for number, op in enumerate(theirs):
        if not _is_same_op(ours, op):
            continue
        if _has_same_values(ours, op) and (is_first or op.lowest is not None):
            return number
        is_first = False
    return None


def _at(op: AuditedOp) -> str:
    return f"{op.op} at {op.source}" if op.source else op.op


def _differing(ours: _Replayed, theirs: AuditedOp) -> OpDifference:
    here = ours.site.describe()
    if _name(ours.site.op) != theirs.op:
        return OpDifference(f"the job ran {_at(theirs)} where the replay runs {here}")
    if not _is_same_op(ours, theirs):
        job = f"{theirs.size} values and a bound of {theirs.bound}"
        what = f"{here} had {job} in the job, and {ours.size} and {ours.bound} in replay"
        return OpDifference(what, ours.site)
    assert ours.extremes is not None
    job = f"{theirs.lowest}..{theirs.highest}"
    replay = f"{ours.extremes.lowest}..{ours.extremes.highest}"
    if job == replay:
        what = f"{here} got other values in the job than in replay, within the same {job}"
    else:
        what = f"{here} got {job} in the job, and {replay} in replay"
    return OpDifference(what, ours.site)


def first_difference(audit: AuditRecord, runs: list[ReplayPass]) -> OpDifference | None:
    """Return the first op in which the job and a replay differ.

    ``runs`` are the passes under each guess. They agree up to the first guess.
    """
    first = runs[0]
    rest = list(audit.ops)
    job_is_whole = audit.returned and not audit.truncated
    for ours in _replayed(first.ledger):
        if ours.after_guess:
            break
        if ours.follows_hidden_ops:
            del rest[: next((n for n, op in enumerate(rest) if _is_same_op(ours, op)), 0)]
        if not rest:
            what = f"the replay runs {ours.site.describe()}, and the job did not"
            return OpDifference(what, ours.site) if job_is_whole else None
        position = _counterpart(ours, rest)
        if position is None:
            return _differing(ours, rest[0])
        del rest[position]
    if first.guesses:
        return _difference_after_guesses(rest, runs, job_is_whole)
    # CUDA's kernel for an op such as topk calls asserting ops of its own, at the line of that op.
    rest = [op for op in rest if op.source is None or op.source not in first.ledger.hiding_lines]
    ended_early = first.stop is not None or first.ledger.faults
    if rest and not ended_early and first.ledger.sequence[-1:] != [None]:
        return OpDifference(f"the job ran {_at(rest[0])}, and the replay does not")
    return None


def _difference_after_guesses(
    theirs: list[AuditedOp], runs: list[ReplayPass], job_is_whole: bool
) -> OpDifference | None:
    """Compare what every guess agrees on, and no more, since the weights chose the job's path."""
    finished = [run for run in runs if run.stop is None]
    guessed = [[op for op in _replayed(run.ledger) if op.after_guess] for run in finished]
    if not guessed:
        return None
    steady = set()
    if len(guessed) > 1 and job_is_whole:
        steady = set(guessed[0]).intersection(*guessed[1:])
    for ours in guessed[0]:
        if ours in steady and ours.exact:
            alike = [op for op in theirs if _is_same_op(ours, op)]
            if alike and not any(_has_same_values(ours, op) for op in alike):
                return _differing(ours, alike[0])
    if any(run.ledger.faults or None in run.ledger.sequence for run in finished):
        return None
    known = {_name(op.site.op) for ops in guessed for op in ops}
    for op in theirs:
        if op.op not in known:
            return OpDifference(f"the job ran {_at(op)}, and no replay does")
    return None
