"""Run a call under each guess, and draw one outcome from those passes.

Where the model reads a value that depends on its weights, as in ``if scores.max() > 0.5``, a pass
can only guess. So further passes take the other branch there, or the ends of a number's range. A
fault that all of them reach is proven. One that only some reach is a suspect, and the call is clean
only if every pass is.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from ..results.finding import Finding, Gap, PassedOperand, Undecided
from .engine.guesses import Branch, Guesses
from .protocol import USE_GUARD, Outcome, Stop, Tally
from .run import P, ReplayPass
from .stops import branch_that_raised

_MAX_ALTERNATIVES = 16
_MAX_FAILED_CHECKS = 16
_MAX_KERNEL_CALLS = 200
AtSite = TypeVar("AtSite", Finding, Undecided)
UNWRITTEN = Gap(
    "unwritten",
    "its index is uninitialised memory from a torch.empty, which may hold anything on a GPU",
    "write every element before it is read, or start from torch.zeros or torch.full",
)


def replay_fully(run_once: Callable[[Guesses, bool], P]) -> tuple[list[P], Outcome]:
    """Run a pass under each guess, and all of them again if unwritten memory may be to blame.

    ``run_once`` takes the guesses, and whether `torch.empty` is to hold zeros in place of a filler.
    """

    def all_passes(zeroes_empty: bool) -> list[P]:
        first = run_once(Guesses(), zeroes_empty)
        return passes_under_all_guesses(first, lambda guesses: run_once(guesses, zeroes_empty))

    runs = all_passes(zeroes_empty=False)
    outcome = _outcome_of_all(runs)
    if outcome.passed or not any(run.used_filler for run in runs):
        return runs, outcome
    runs = all_passes(zeroes_empty=True)
    for run in runs:
        run.tape.reusable = False
    with_zeros = _outcome_of_all(runs)
    if outcome.fault and not _has_fault(with_zeros, outcome.fault):
        return runs, replace(outcome, doubt=UNWRITTEN)
    return runs, with_zeros


def outcome_of(run: ReplayPass) -> Outcome:
    ledger = run.ledger
    fault = next(iter(ledger.faults), None)
    if fault and fault.op == "one_hot":  # its scatter has a dimension more than the user's operand
        fault = replace(fault, position=fault.position[:-1], shape=fault.shape[:-1])
    unchecked = (name for name, may_assert in ledger.skipped if may_assert)
    outcome = Outcome(
        fault=fault,
        later_faults=ledger.faults[1:],
        undecided=_distinct(ledger.undecided),
        stop=None if fault else run.stop,
        warnings=_distinct(ledger.warnings),
        stepped_over=list(dict(ledger.skipped)),
        unchecked_kernels=list(dict.fromkeys(unchecked)),
        kernel_calls=list(ledger.kernel_calls)[:_MAX_KERNEL_CALLS],
        repeated_layers=run.repeated_layers,
        skipped_dropout=run.skipped_dropout,
        first_non_finite=run.first_non_finite,
        output_shapes=run.output_shapes,
    )
    for check in ledger.checks:
        key = check.site.operand_in_module
        before = outcome.checked.get(key, Tally(0, check.extremes, None))
        extremes = before.extremes.joined(check.extremes)
        outcome.checked[key] = Tally(before.times + 1, extremes, check.bound)
    return outcome


def _distinct(found: list[AtSite]) -> list[AtSite]:
    """Return the first entry of each op and line."""
    firsts: dict[object, AtSite] = {}
    for entry in found:
        firsts.setdefault(entry.site.op_at_line, entry)
    return list(firsts.values())


def _rests_on_guesses(run: ReplayPass) -> bool:
    """Return whether the pass guessed before it came to its fault, or to its end."""
    faults = run.ledger.faults
    return bool(run.guesses) and (not faults or faults[0].after_guess)


def _has_fault(outcome: Outcome, fault: Finding) -> bool:
    return outcome.fault is not None and outcome.fault.is_same_fault(fault)


def passes_under_all_guesses(first: P, rerun: Callable[[Guesses], P]) -> list[P]:
    """Return ``first``, and a pass for each other way to answer what it or a later one guessed."""
    if not _rests_on_guesses(first):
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


def _past_checks(run: P, rerun: Callable[[Guesses], P]) -> P:
    """Return a pass that gets past the model's own checks of values, or else ``run``.

    Where a guess failed such a check, the job that went on had the other answer.
    """
    current = run
    for _ in range(_MAX_FAILED_CHECKS):
        guesses = current.guesses
        branch = _failed_check(current)
        if branch is None or branch.key in guesses.forced:
            break
        forced = {**guesses.forced, branch.key: not branch.answer}
        other = rerun(guesses.anew(forced=forced, checks=guesses.checks | {branch.key}))
        other.ledger.undecided += current.ledger.undecided
        current = other
    return run if _ended_on_a_check(current) else current


def _failed_check(run: ReplayPass) -> Branch | None:
    if run.stop is None or run.stopped_by is None or run.ledger.faults:
        return None
    return branch_that_raised(run.stopped_by, bool(run.stop.raised), run.guesses.latest)


def _ended_on_a_check(run: ReplayPass) -> bool:
    """Whether the model raised on purpose, or torch did on its behalf."""
    if run.stop is None or run.ledger.faults:
        return False
    return bool(run.stop.raised or _failed_check(run))


def _outcome_of_all(runs: Sequence[ReplayPass]) -> Outcome:
    """Return the outcome of the passes under each guess. A result needs all of them behind it.

    A path on which the model itself raises does not count, since the job did not take it.
    """
    first = runs[0]
    finished = [run for run in runs if run.stop is None or run.ledger.faults]
    if not finished or not _rests_on_guesses(first):
        return outcome_of(first)
    # Extreme stand-ins often contradict each other, so their errors say nothing about the model.
    unfinished = [run for run in runs if run not in finished and not run.guesses.lean]
    broken = [run.stop for run in unfinished if not _ended_on_a_check(run)]
    unexplored = first.guesses.has_untried_alternatives
    unsized = next((run.guesses.unsized for run in finished if run.guesses.unsized), None)

    outcomes = [outcome_of(run) for run in finished]
    outcome = next((other for other in outcomes if other.fault), outcomes[0])
    outcome.branches = len(first.guesses.branches)
    undecided = [op for other in outcomes for op in other.undecided]
    line = min([*first.guesses.branches, *first.guesses.numbers])
    if outcome.fault:
        unanimous = all(_has_fault(other, outcome.fault) for other in outcomes)
        if not unanimous or any((broken, unexplored, unsized)):
            why = (
                f"it is reached only for some values of what {line} reads, "
                "and those depend on the weights"
            )
            outcome.doubt = Gap("weights", why, USE_GUARD)
    elif broken:
        outcome.stop = broken[0]
    elif unsized:
        why = (
            f"the size of the result of {unsized} depends on the weights, "
            "so what follows it is not certain"
        )
        outcome.stop = Stop(Gap("weights", why, USE_GUARD))
    elif unexplored:
        why = f"too many branches depend on the weights, as at {line}"
        outcome.stop = Stop(Gap("unreplayable", why, USE_GUARD))
    if not outcome.fault:
        for alike in _differing_in_numbers(finished, first):
            undecided += _sized_by_guesses(alike)
    outcome.undecided = _distinct(undecided)
    unchecked = (name for other in outcomes for name in other.unchecked_kernels)
    outcome.unchecked_kernels = list(dict.fromkeys(unchecked))
    return outcome


def _differing_in_numbers(runs: list[ReplayPass], first: ReplayPass) -> list[list[ReplayPass]]:
    """Groups of runs that took one path with different guessed numbers.

    A loop's count of rounds is one.
    """
    by_path: dict[object, list[ReplayPass]] = {}
    for run in runs:
        path = first.guesses.path() if run.guesses.cut_a_loop else run.guesses.path()
        by_path.setdefault(path, []).append(run)
    guessed_from_the_start = first.guesses.path() if first.guesses.numbers else None
    return [
        alike for path, alike in by_path.items() if len(alike) > 1 or path == guessed_from_the_start
    ]


def _sized_by_guesses(runs: list[ReplayPass]) -> list[Undecided]:
    """Ops whose operand or bound changed with a guessed number, so that passing proves nothing."""
    per_run = [{check for check in run.ledger.checks if check.after_guess} for run in runs]
    everything: set[PassedOperand] = set().union(*per_run)
    variants = Counter(check.site for check in everything)
    unsteady = set()
    for check in everything:
        in_every_run = all(check in checks for checks in per_run if checks)
        if len(per_run) < 2 or (variants[check.site] > 1 and not in_every_run):
            unsteady.add(check.site)
    return [Undecided(site) for site in sorted(unsteady, key=str)]
