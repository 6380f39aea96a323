"""Check a replay against what the job recorded of the same call. Where they differ, it is no replay of this job."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from ..results.finding import Extremes, Passed, Site, Undecided
from ..store.records import AuditedOp, AuditRecord
from .engine.ledger import Ledger
from .protocol import Difference
from .run import Pass


class _Replayed(NamedTuple):
    site: Site
    size: int
    bound: int | None
    extremes: Extremes | None  # the operand's own if ``exact``, and else what they lie within
    exact: bool = False
    total: int | None = None
    after_guess: bool = False
    follows_hidden_ops: bool = (
        False  # a kernel came just before, in which the job may have run asserting ops
    )


def _replayed(ledger: Ledger) -> Iterator[_Replayed]:
    hidden = False
    for entry in ledger.trail:
        if entry is None:
            hidden = True
            continue
        if isinstance(entry, Undecided):
            size = math.prod(entry.shape or ())
            yield _Replayed(
                entry.site, size, entry.bound, entry.range, False, None, entry.after_guess, hidden
            )
        elif entry < len(ledger.checks):
            check: Passed = ledger.checks[entry]
            facts = check.extremes, check.exact, check.total, check.after_guess
            yield _Replayed(check.site, check.size, check.bound, *facts, hidden)
        hidden = False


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


def _twin_of(ours: _Replayed, theirs: list[AuditedOp]) -> int | None:
    """It need not be the next one: a loop over a set of strings takes another order in each process."""
    alike = ((number, op) for number, op in enumerate(theirs) if _is_same_op(ours, op))
    for tried, (number, op) in enumerate(alike):
        if _has_same_values(ours, op) and (
            not tried or op.lowest is not None
        ):  # no values, no excuse for others
            return number
    return None


def _at(op: AuditedOp) -> str:
    return f"{op.op} at {op.source}" if op.source else op.op


def _differing(ours: _Replayed, theirs: AuditedOp) -> Difference:
    here = ours.site.describe()
    if _name(ours.site.op) != theirs.op:
        return Difference(f"the job ran {_at(theirs)} where the replay runs {here}", None)
    if not _is_same_op(ours, theirs):
        sizes = f"{theirs.size} values and a bound of {theirs.bound} in the job, and {ours.size} and {ours.bound}"
        return Difference(f"{here} had {sizes} in replay", ours.site)
    assert ours.extremes is not None
    job, replay = (
        f"{theirs.lowest}..{theirs.highest}",
        f"{ours.extremes.lowest}..{ours.extremes.highest}",
    )
    if job == replay:
        return Difference(
            f"{here} got other values in the job than in replay, within the same {job}", ours.site
        )
    return Difference(f"{here} got {job} in the job, and {replay} in replay", ours.site)


def first_difference(audit: AuditRecord, runs: list[Pass]) -> Difference | None:
    """``runs`` are the passes under each guess. They agree up to the first guess."""
    first, rest = runs[0], list(audit.ops)
    job_is_whole = audit.returned and not audit.truncated
    for ours in _replayed(first.ledger):
        if ours.after_guess:
            break
        if ours.follows_hidden_ops:
            del rest[: next((n for n, op in enumerate(rest) if _is_same_op(ours, op)), 0)]
        if not rest:
            missing = Difference(
                f"the replay runs {ours.site.describe()}, and the job did not", ours.site
            )
            return missing if job_is_whole else None
        twin = _twin_of(ours, rest)
        if twin is None:
            return _differing(ours, rest[0])
        del rest[twin]
    if first.guesses:
        return _difference_after_guesses(rest, runs, job_is_whole)
    # CUDA's kernel for an op such as topk calls asserting ops of its own, at the line of that op.
    rest = [op for op in rest if op.source is None or op.source not in first.ledger.hiding_lines]
    ended_early = first.stop is not None or first.ledger.faults
    if rest and not ended_early and first.ledger.trail[-1:] != [None]:
        return Difference(f"the job ran {_at(rest[0])}, and the replay does not", None)
    return None


def _difference_after_guesses(
    theirs: list[AuditedOp], runs: list[Pass], job_is_whole: bool
) -> Difference | None:
    """The weights chose the job's path, so only what every guess agrees on can be held against it."""
    finished = [run for run in runs if run.stop is None]
    guessed = [[op for op in _replayed(run.ledger) if op.after_guess] for run in finished]
    if not guessed:
        return None
    steady = (
        set(guessed[0]).intersection(*guessed[1:]) if len(guessed) > 1 and job_is_whole else set()
    )
    for ours in guessed[0]:
        if ours in steady and ours.exact:
            alike = [op for op in theirs if _is_same_op(ours, op)]
            if alike and not any(_has_same_values(ours, op) for op in alike):
                return _differing(ours, alike[0])
    if any(run.ledger.faults or None in run.ledger.trail for run in finished):
        return None
    known = {_name(op.site.op) for ops in guessed for op in ops}
    unknown = next((op for op in theirs if op.op not in known), None)
    return Difference(f"the job ran {_at(unknown)}, and no replay does", None) if unknown else None
