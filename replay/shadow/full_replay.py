"""Replay in full: under each guess, and again where unwritten memory may be to blame."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..results.finding import Gap
from .engine.guesses import Guesses
from .outcomes import outcome_of_all, passes_under_all_guesses
from .protocol import Outcome
from .run import P, Pass

UNWRITTEN = Gap(
    "unwritten",
    "its index is uninitialised memory from a torch.empty, which may hold anything on a GPU",
    "write every element before it is read, or start from torch.zeros or torch.full",
)


def replay_fully(run_once: Callable[[Guesses, bool], P]) -> tuple[list[P], Outcome]:
    """Run a pass under each guess, and all of them again if unwritten memory may be to blame.

    ``run_once`` takes the guesses, and whether `torch.empty` is to hold zeros in place of a filler.
    """
    runs = _all_passes(run_once, zeroes_empty=False)
    outcome = outcome_of_all(runs)
    if outcome.passed or not any(run.used_filler for run in runs):
        return runs, outcome
    runs = _all_passes(run_once, zeroes_empty=True)
    for run in runs:
        run.tape.reusable = False
    with_zeros = outcome_of_all(runs)
    if outcome.fault is None or (
        with_zeros.fault and with_zeros.fault.is_same_fault(outcome.fault)
    ):
        return runs, with_zeros
    return runs, replace(outcome, doubt=UNWRITTEN)


def _all_passes(run_once: Callable[[Guesses, bool], Pass], zeroes_empty: bool) -> list[Any]:
    first = run_once(Guesses(), zeroes_empty)
    return passes_under_all_guesses(first, lambda guesses: run_once(guesses, zeroes_empty))
