"""Notice an index that depends on more than its batch: on the model's state, or on a host's draw.

Each batch is judged from one state of the model and of Python's and NumPy's generators. So a
queue's pointer would never be seen to run past its end. A replayed batch is therefore run a second
time: right after the first batch, with nothing restored in between, and under another seed. If an
op then gets other values, or fails, its batches cannot be judged one by one. A batch norm's counter
changes no index, and so leaves no gap.
"""

from __future__ import annotations

import random
import weakref
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from ..results.finding import Extremes, Site
from ..results.preflight import PreflightGap
from ..shadow.engine.guesses import Guesses
from ..shadow.engine.ledger import OpLedger
from ..shadow.run import JobPlace
from ..shadow.trees import Leaves
from .batches import random_state_kept
from .findings import WATCH_THE_RUN
from .program import Program
from .program_run import ProgramResult, inputs_copied, run_program

# They end after so many in a row that changed nothing, since each costs two replays.
_RUNS_WITHOUT_EFFECT = 4


@dataclass
class _Trials:
    """How the second runs of one program stand."""

    first_batch: Leaves
    left: int = _RUNS_WITHOUT_EFFECT


class SecondRuns:
    """The second runs of each program."""

    def __init__(self, place: JobPlace) -> None:
        self._place = place
        self._trials: weakref.WeakKeyDictionary[Program, _Trials] = weakref.WeakKeyDictionary()

    def gaps(self, program: Program, leaves: Leaves, alone: ProgramResult) -> list[PreflightGap]:
        """Return what is left open for a batch, whose run ``alone`` has passed."""
        if program not in self._trials:
            self._trials[program] = _Trials(inputs_copied(program, leaves))
        trials = self._trials[program]
        # One other draw may give the same index by chance.
        for seed in range(trials.left if alone.drew_on_host else min(trials.left, 1)):
            second = self._run(program, leaves, trials.first_batch, seed)
            if site := _first_to_differ(alone.ledger, second):
                trials.left = 0
                return [_gap(site, alone.drew_on_host)]
            may_matter_later = second.checks != alone.ledger.checks and not alone.drew_on_host
            trials.left = _RUNS_WITHOUT_EFFECT if may_matter_later else trials.left - 1
        return []

    def _run(self, program: Program, leaves: Leaves, after: Leaves, seed: int) -> OpLedger:
        with random_state_kept():
            random.seed(seed)
            np.random.seed(seed)
            return run_program(program, leaves, self._place, Guesses(), False, after).ledger


def _gap(site: Site, drew_on_host: bool) -> PreflightGap:
    cause = "what earlier calls leave in the model"
    if drew_on_host:
        cause = f"a draw from Python's or NumPy's generator, or on {cause}"
    what = f"the {site.describe()} depends on {cause}, so batches cannot be judged one by one"
    return PreflightGap(what, WATCH_THE_RUN)


def _first_to_differ(alone: OpLedger, second: OpLedger) -> Site | None:
    """Return an op that fails, is undecided or gets other values only in the second run."""
    open_alone = {op.site for op in alone.undecided}
    sites = [fault.site for fault in second.faults]
    sites += [op.site for op in second.undecided if op.site not in open_alone]
    usual = _extremes_by_site(alone)
    for site, extremes in _extremes_by_site(second).items():
        if site in usual and not extremes <= usual[site]:
            sites.append(site)
    return next(iter(sites), None)


def _extremes_by_site(ledger: OpLedger) -> dict[Site, set[Extremes]]:
    seen = defaultdict(set)
    for check in ledger.checks:
        seen[check.site].add(check.extremes)
    return seen
