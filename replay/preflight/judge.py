"""Judge a batch by a program, at little more cost than reading it.

A full replay of a step takes milliseconds to seconds, and a loader may have millions of batches.
So the first batch of each shape is replayed, and leaves a tape: the few ops that lead from its
tensors to its checks. For ``embedding(ids + 2)`` that is one addition and one range test. Further
batches of that shape run only the tape.

A tape speaks for a batch only where a replay would say the same. If the batch takes another branch,
or fails at other checks than the replayed one did, it is replayed too, and leaves a tape of its
own. So the first batch with an id that is too large costs a replay, and the second does not.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from ..cuda.limit import Limit, describe_breach, measure
from ..results.finding import Finding, Site
from ..results.preflight import PreflightGap
from ..shadow.engine.guesses import Guesses
from ..shadow.engine.tape import Tape, TapeCache, TapeCheck
from ..shadow.outcomes import replay_fully
from ..shadow.protocol import Outcome
from ..shadow.run import JobPlace
from ..shadow.trees import Leaves
from .findings import FIX_IT, WATCH_THE_RUN
from .program import Node, Program
from .program_run import ProgramResult, run_program, tape_inputs
from .second_runs import SecondRuns

_OVERHEAD_BYTES = 4000  # of a tape, beside its tensors
_TAPE_BYTES = 128 << 20
_HOST_DRAWS = PreflightGap(
    "the model draws from Python's or NumPy's generator, and each shape was checked with one draw",
    WATCH_THE_RUN,
    blocks_clean=False,
)


@dataclass(frozen=True)
class Breach:
    """A proven fault, and what is needed to trace it to its samples."""

    finding: Finding
    limit: Limit | None = None  # with the operand
    tape: Tape | None = None  # from the batch to the operand


@dataclass(frozen=True)
class BatchJudgement:
    """What one program makes of one batch."""

    breaches: tuple[Breach, ...] = ()
    gaps: tuple[PreflightGap, ...] = ()
    declined_by: Node | None = None  # where the batch leaves the program's path
    ops: frozenset[str] = frozenset()  # that were checked
    output_shapes: tuple[tuple[int, ...], ...] = ()


@dataclass
class _TapedRun:
    """What a replay showed, for every batch of its shape that takes the same branches."""

    tapes: list[Tape]  # one for each way of guessing
    judgement: BatchJudgement
    sites: list[Site]  # of the first tape's checks
    proves_faults: bool  # no guess and no unwritten memory took part
    # The checks that failed. What follows them is not on the tape as it would run without that.
    failed: frozenset[int] = frozenset()

    def judge(self, inputs: dict[str, Tensor]) -> BatchJudgement | None:
        """The judgement of another batch, or None if that needs a replay."""
        failures = self.tapes[0].failures(inputs)
        if failures is None or any(other.failures(inputs) != [] for other in self.tapes[1:]):
            return None
        # Only a replay knows whether an op runs on the device, and what a fault leaves unknown.
        if self.failed != {failure.number for failure in failures}:
            return None
        if not failures:
            return self.judgement
        if not self.proves_faults:
            return None
        breaches = [self.breach(self.finding(failure), failure) for failure in failures]
        return replace(self.judgement, breaches=tuple(breaches), gaps=())

    def finding(self, failure: TapeCheck) -> Finding:
        site = self.sites[failure.number]
        return describe_breach(failure.limit, measure([failure.limit])[0], site)

    def breach(self, finding: Finding, failure: TapeCheck | None) -> Breach:
        if failure is None:
            return Breach(finding)
        return Breach(finding, failure.limit, self.tapes[0].up_to(failure.number))


class Judge:
    """The judge of one rank's batches, with the tapes that it has gathered."""

    def __init__(self, place: JobPlace) -> None:
        self._place = place
        self._taped: TapeCache[_TapedRun] = TapeCache(_TAPE_BYTES)
        self._second_runs = SecondRuns(place)

    def judge(self, program: Program, leaves: Leaves) -> BatchJudgement:
        inputs = tape_inputs(program, leaves)
        shapes = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in inputs.values()]
        key = (program, *shapes)
        for known in self._taped.entries_for(key):
            if judgement := known.judge(inputs):
                return judgement
        judgement, taped = self._by_replay(program, leaves, inputs)
        has_only_tensors = len(inputs) == len(program.inputs)  # a tape knows of nothing else
        if taped and has_only_tensors and all(tape.reusable for tape in taped.tapes):
            self._taped.add(key, taped, sum(tape.size + _OVERHEAD_BYTES for tape in taped.tapes))
        return judgement

    def run_program(self, program: Program, leaves: Leaves) -> ProgramResult:
        return run_program(program, leaves, self._place, Guesses(), zeroes_empty=False)

    def _by_replay(
        self, program: Program, leaves: Leaves, inputs: dict[str, Tensor]
    ) -> tuple[BatchJudgement, _TapedRun | None]:
        """The judgement, and the run's tapes unless it has a fault that they do not show."""
        runs, outcome = replay_fully(functools.partial(run_program, program, leaves, self._place))
        first = runs[0]
        is_proven = outcome.fault is not None and not (outcome.doubt or outcome.fault.on_host)
        gaps = list(_gaps_of(outcome, first))
        if outcome.passed and first.declined_by is None:
            gaps += self._second_runs.gaps(program, leaves, first)
        judgement = BatchJudgement(
            gaps=tuple(gaps),
            declined_by=None if is_proven else first.declined_by,
            ops=frozenset(op for op, _, _ in outcome.checked),
            output_shapes=tuple(outcome.output_shapes),
        )
        taped = _TapedRun(
            [run.tape for run in runs],
            judgement,
            sites=[check.site for check in first.ledger.checks],
            proves_faults=not (first.guesses or any(run.used_filler for run in runs)),
        )
        if not is_proven:
            return judgement, None if outcome.fault else taped

        on_tape = {}
        if first.tape.usable:
            for failure in first.tape.failures(inputs) or []:
                taped.failed |= {failure.number}
                on_tape[_identity(taped.finding(failure))] = failure
        faults = [fault for fault in first.ledger.faults if not fault.on_host]
        proven = faults[:1] + [fault for fault in faults[1:] if not fault.after_guess]
        breaches = [taped.breach(fault, on_tape.get(_identity(fault))) for fault in proven]
        return replace(judgement, breaches=tuple(breaches), gaps=()), taped if on_tape else None


def _identity(finding: Finding) -> tuple[Site, str]:
    return finding.site, str(finding.value)  # as text, since NaN equals no NaN


def _gaps_of(outcome: Outcome, first: ProgramResult) -> Iterator[PreflightGap]:
    """What a replay leaves open, unless it proves a fault."""
    fault = outcome.fault
    if fault and fault.on_host:
        what = (
            f"the {fault.site.describe()} gets an index out of range on the host, "
            "and will raise an error there"
        )
        yield PreflightGap(what, FIX_IT)
        return
    if fault and outcome.doubt:
        what = f"the {fault.site.describe()} can fail, but {outcome.doubt.what}"
        yield PreflightGap(what, outcome.doubt.remedy)
        return
    if first.drew_on_host:
        yield _HOST_DRAWS
    if outcome.stop and outcome.stop.raised:
        yield PreflightGap(f"the model will raise {outcome.stop.raised}", FIX_IT)
    elif outcome.stop:
        yield PreflightGap(outcome.stop.gap.what, WATCH_THE_RUN)
    for name in outcome.unchecked_kernels:
        what = (
            f"the kernel {name} cannot run without its GPU, "
            "and it gets indices that its kernel may assert on"
        )
        yield PreflightGap(what, "run the job under `replay capture`")
    for warning in outcome.warnings:
        what = (
            f"the {warning.site.describe()} gets values outside {warning.allowed.describe()}, "
            "which CUDA does not check"
        )
        yield PreflightGap(what, "fix the data: the op reads out of bounds")
    for op in outcome.undecided:
        where = op.site.describe()
        if op.site.source and op.site.module is None:
            where += f" ({op.site.source})"
        what = (
            f"the {where} gets values that depend on weights, chance or the loop's own Python code"
        )
        yield PreflightGap(what, WATCH_THE_RUN)
