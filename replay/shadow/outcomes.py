"""Turn one pass, or passes under several guesses, into an outcome."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from ..results.finding import Finding, Gap, Passed, Undecided
from .engine.guesses import Branch, Guesses
from .protocol import USE_GUARD, Outcome, Stop, Tally
from .run import Pass
from .stops import branch_that_raised

_MAX_ALTERNATIVES = 16
_MAX_FAILED_CHECKS = 16
_MAX_KERNEL_CALLS = 200
AtSite = TypeVar("AtSite", Finding, Undecided)


def outcome_of(run: Pass) -> Outcome:
    ledger = run.ledger
    fault = next(iter(ledger.faults), None)
    if (
        fault and fault.op == "one_hot"
    ):  # its scatter has one more dimension than the user's operand
        fault = replace(fault, position=fault.position[:-1], shape=fault.shape[:-1])
    outcome = Outcome(
        fault=fault,
        later_faults=ledger.faults[1:],
        undecided=_distinct(ledger.undecided),
        stop=None if fault else run.stop,
        warnings=_distinct(ledger.warnings),
        stepped_over=list(dict(ledger.skipped)),
        unchecked_kernels=list(
            dict.fromkeys(name for name, may_assert in ledger.skipped if may_assert)
        ),
        kernel_calls=list(ledger.kernel_calls)[:_MAX_KERNEL_CALLS],
        repeated_layers=run.repeated_layers,
        skipped_dropout=run.skipped_dropout,
        first_non_finite=run.first_non_finite,
        output_shapes=run.output_shapes,
    )
    for check in ledger.checks:
        key = check.site.operand_in_module
        before = outcome.checked.get(key, Tally(0, check.extremes, None))
        outcome.checked[key] = Tally(
            before.times + 1, before.extremes.joined(check.extremes), check.bound
        )
    return outcome


def _distinct(found: list[AtSite]) -> list[AtSite]:
    """The first of each line."""
    firsts: dict[object, AtSite] = {}
    for entry in found:
        firsts.setdefault(entry.site.op_at_line, entry)
    return list(firsts.values())


def passes_under_all_guesses(first: Pass, rerun: Callable[[Guesses], Pass]) -> list[Pass]:
    """Only ``first``, if it guessed nothing before its fault."""
    if not first.guesses or (first.ledger.faults and not first.ledger.faults[0].after_guess):
        return [first]
    first = _past_checks(first, rerun)
    runs = [first]
    untried = first.guesses.alternatives()
    explored = first.guesses.met()
    while untried and len(runs) <= _MAX_ALTERNATIVES:
        runs.append(_past_checks(rerun(untried.pop(0)), rerun))
        untried += runs[-1].guesses.alternatives(explored)
        explored |= runs[-1].guesses.met()
    first.guesses.has_untried_alternatives = bool(untried)
    return runs


def _past_checks(run: Pass, rerun: Callable[[Guesses], Pass]) -> Pass:
    """Where a guess failed a check of values, the job that went on had the other answer.

    Returns a pass that gives those answers, or ``run`` if they do not help.
    """
    current = run
    for _ in range(_MAX_FAILED_CHECKS):
        guesses = current.guesses
        branch = _failed_check(current)
        if branch is None or branch.key in guesses.forced:
            break
        forced = {**guesses.forced, branch.key: not branch.answer}
        other = rerun(
            Guesses(forced, guesses.lean, guesses.seed, checks=guesses.checks | {branch.key})
        )
        other.guesses.checks = guesses.checks | {branch.key}
        other.ledger.undecided += current.ledger.undecided
        current = other
    return run if _ended_on_a_check(current) else current


def _failed_check(run: Pass) -> Branch | None:
    if run.stop is None or run.stopped_by is None or run.ledger.faults:
        return None
    return branch_that_raised(run.stopped_by, bool(run.stop.raised), run.guesses.latest)


def _ended_on_a_check(run: Pass) -> bool:
    """Whether the model raised on purpose, or torch did on its behalf."""
    return bool(run.stop and not run.ledger.faults and (run.stop.raised or _failed_check(run)))


def outcome_of_all(runs: list[Pass]) -> Outcome:
    """A result stands only if every guess leads to it. A path on which the model itself raises is no rival."""
    first = runs[0]
    finished = [run for run in runs if run.stop is None or run.ledger.faults]
    if (
        not first.guesses
        or not finished
        or (first.ledger.faults and not first.ledger.faults[0].after_guess)
    ):
        return outcome_of(first)
    # Extreme stand-ins often contradict each other, so their errors say nothing about the model.
    unfinished = [run for run in runs if run not in finished and not run.guesses.lean]
    broken = [run.stop for run in unfinished if not _ended_on_a_check(run)]
    unexplored = first.guesses.has_untried_alternatives
    unsized = next((run.guesses.unsized for run in finished if run.guesses.unsized), None)

    outcomes = [outcome_of(run) for run in finished]
    outcome = replace(next((other for other in outcomes if other.fault), outcomes[0]))
    outcome.branches = len(first.guesses.branches)
    undecided = [op for other in outcomes for op in other.undecided]
    line = min([*first.guesses.branches, *first.guesses.numbers])
    if outcome.fault:
        unanimous = all(
            other.fault and other.fault.is_same_fault(outcome.fault) for other in outcomes
        )
        if broken or unexplored or unsized or not unanimous:
            why = f"it is reached only for some values of what {line} reads, and those depend on the weights"
            outcome.doubt = Gap("weights", why, USE_GUARD)
    elif broken:
        outcome.stop = broken[0]
    elif unsized:
        what = f"the size of the result of {unsized} depends on the weights, so what follows it is not certain"
        outcome.stop = Stop(Gap("weights", what, USE_GUARD))
    elif unexplored:
        outcome.stop = Stop(
            Gap("unreplayable", f"too many branches depend on the weights, as at {line}", USE_GUARD)
        )
    if not outcome.fault:
        for alike in _differing_in_numbers(finished, first):
            undecided += _sized_by_guesses(alike)
    outcome.undecided = _distinct(undecided)
    outcome.unchecked_kernels = list(
        dict.fromkeys(name for other in outcomes for name in other.unchecked_kernels)
    )
    return outcome


def _differing_in_numbers(runs: list[Pass], first: Pass) -> list[list[Pass]]:
    """Groups of runs that took one path with different guessed numbers. A loop's count of rounds is one."""
    by_path: dict[object, list[Pass]] = {}
    for run in runs:
        path = first.guesses.path() if run.guesses.cut_a_loop else run.guesses.path()
        by_path.setdefault(path, []).append(run)
    guessed_from_the_start = first.guesses.path() if first.guesses.numbers else None
    return [
        alike for path, alike in by_path.items() if len(alike) > 1 or path == guessed_from_the_start
    ]


def _sized_by_guesses(runs: list[Pass]) -> list[Undecided]:
    """Ops whose operand or bound changed with a guessed number, so that passing proves nothing."""
    per_run = [{check for check in run.ledger.checks if check.after_guess} for run in runs]
    everything: set[Passed] = set().union(*per_run)
    variants = Counter(check.site for check in everything)
    unsteady = set()
    for check in everything:
        in_every_run = all(check in checks for checks in per_run if checks)
        if len(per_run) < 2 or (variants[check.site] > 1 and not in_every_run):
            unsteady.add(check.site)
    return [Undecided(site) for site in sorted(unsteady, key=str)]
