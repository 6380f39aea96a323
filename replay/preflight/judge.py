"""Decide a batch by a program: on a tape where one of this shape fits, and by a full rehearsal where none does."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field, replace

from torch import Tensor

from ..cuda.limit import Limit, describe_breach, measure
from ..results.finding import Finding, Site, Undecided
from ..shadow.engine.guesses import Guesses
from ..shadow.engine.tape import Check, Tape
from ..shadow.full_replay import replay_fully
from ..shadow.protocol import Outcome
from ..shadow.run import JobPlace
from ..shadow.tape_cache import TapeCache
from ..shadow.trees import Leaves
from .findings import FIX_IT, WATCH_THE_RUN, Unchecked
from .program import Node, Program
from .program_run import Rehearsed, rehearse, tape_inputs

_BYTES_A_PATH = 4000
_TAPE_BYTES = 128 << 20
_HOST_DRAWS = Unchecked(
    "the model draws from Python's or NumPy's generator, and each shape was checked with one draw",
    WATCH_THE_RUN,
    blocks_clean=False,
)


@dataclass(frozen=True)
class Breach:
    finding: Finding
    limit: Limit | None = None  # with the operand
    tape: Tape | None = None  # from the batch to the operand


@dataclass(frozen=True)
class Judgement:
    breaches: tuple[Breach, ...] = ()
    unchecked: tuple[Unchecked, ...] = ()
    declined_by: Node | None = None
    ops: frozenset[str] = frozenset()  # that were checked
    output_shapes: tuple[tuple[int, ...], ...] = ()


@dataclass
class _Path:
    """What a rehearsal showed, for every batch of its shape on which its tapes' guards hold."""

    tapes: list[Tape]  # one for each way of guessing
    judgement: Judgement
    sites: list[Site] = field(default_factory=list)  # of the first tape's checks
    failed: frozenset[int] = (
        frozenset()
    )  # what follows a failed check is not on the tape as it would run
    proves_faults: bool = True  # no guess and no unwritten memory took part


class Judge:
    def __init__(self, place: JobPlace) -> None:
        self._place = place
        self._paths: TapeCache[_Path] = TapeCache(_TAPE_BYTES)

    def judge(self, program: Program, leaves: Leaves) -> Judgement:
        inputs = tape_inputs(program, leaves)
        shape = (
            program,
            *[(tensor.shape, tensor.stride(), tensor.dtype) for tensor in inputs.values()],
        )
        for known in self._paths.entries_for(shape):
            if (judgement := _by_tape(known, inputs)) is not None:
                return judgement
        judgement, path = self._by_rehearsal(program, leaves, inputs)
        if path is not None and len(inputs) == len(program.inputs):  # a tape knows of tensors only
            self._paths.add(shape, path, sum(tape.size + _BYTES_A_PATH for tape in path.tapes))
        return judgement

    def rehearse(self, program: Program, leaves: Leaves) -> Rehearsed:
        return rehearse(program, leaves, self._place, Guesses(), zeroes_empty=False)

    def _by_rehearsal(
        self, program: Program, leaves: Leaves, inputs: dict[str, Tensor]
    ) -> tuple[Judgement, _Path | None]:
        """The judgement, and its path if that can judge other batches."""
        runs, outcome = replay_fully(functools.partial(rehearse, program, leaves, self._place))
        first = runs[0]
        is_proven = outcome.fault is not None and not (outcome.doubt or outcome.fault.on_host)
        judgement = Judgement(
            unchecked=tuple(_unchecked(outcome, first)),
            declined_by=None if is_proven else first.declined_by,
            ops=frozenset(op for op, _, _ in outcome.checked),
            output_shapes=tuple(outcome.output_shapes),
        )
        sites = [check.site for check in first.ledger.checks]
        proves_faults = not (first.guesses or any(run.used_filler for run in runs))
        path = _Path([run.tape for run in runs], judgement, sites, proves_faults=proves_faults)
        is_reusable = all(tape.reusable for tape in path.tapes)
        if not is_proven:
            return judgement, path if is_reusable and not outcome.fault else None
        failures = (first.tape.failures(inputs) if first.tape.usable else None) or []
        path.failed = frozenset(failure.number for failure in failures)
        faults = [fault for fault in first.ledger.faults if not fault.on_host]
        proven = [
            fault for number, fault in enumerate(faults) if not (number and fault.after_guess)
        ]
        on_tape = {
            (sites[failure.number], str(_finding(failure, sites).value)): failure
            for failure in failures
        }
        breaches = [
            _breach(fault, on_tape.get((fault.site, str(fault.value))), first.tape)
            for fault in proven
        ]
        return replace(
            judgement, breaches=tuple(breaches), unchecked=()
        ), path if is_reusable and failures else None


def _by_tape(path: _Path, inputs: dict[str, Tensor]) -> Judgement | None:
    failures = path.tapes[0].failures(inputs)
    if failures is None or any(other.failures(inputs) != [] for other in path.tapes[1:]):
        return None
    if not failures:
        return None if path.failed else path.judgement
    if not (
        path.proves_faults
        and path.failed
        and path.failed == {failure.number for failure in failures}
    ):
        return None  # only a rehearsal knows whether an op runs on the device, and what a fault leaves unknown
    breaches = (
        _breach(_finding(failure, path.sites), failure, path.tapes[0]) for failure in failures
    )
    return replace(path.judgement, breaches=tuple(breaches), unchecked=())


def _finding(failure: Check, sites: list[Site]) -> Finding:
    return describe_breach(failure.limit, measure([failure.limit])[0], sites[failure.number])


def _breach(finding: Finding, failure: Check | None, tape: Tape) -> Breach:
    return (
        Breach(finding)
        if failure is None
        else Breach(finding, failure.limit, tape.up_to(failure.number))
    )


def _unchecked(outcome: Outcome, first: Rehearsed) -> list[Unchecked]:
    found = [_HOST_DRAWS] if first.drew_on_host else []
    if outcome.fault and outcome.fault.on_host:
        what = f"the {outcome.fault.site.describe()} gets an index out of range on the host, and will raise an error there"
        return [Unchecked(what, FIX_IT)]
    if outcome.fault and outcome.doubt:
        return [
            Unchecked(
                f"the {outcome.fault.site.describe()} can fail, but {outcome.doubt.what}",
                outcome.doubt.remedy,
            )
        ]
    if outcome.stop and outcome.stop.raised:
        found.append(Unchecked(f"the model will raise {outcome.stop.raised}", FIX_IT))
    elif outcome.stop:
        found.append(Unchecked(outcome.stop.gap.what, WATCH_THE_RUN))
    for name in outcome.unchecked_kernels:
        what = f"the kernel {name} cannot run without its GPU, and it gets indices that its kernel may assert on"
        found.append(Unchecked(what, "run the job under `replay capture`"))
    for warning in outcome.warnings:
        what = f"the {warning.site.describe()} gets values outside {warning.allowed.describe()}, which CUDA does not check"
        found.append(Unchecked(what, "fix the data: the op reads out of bounds"))
    return [*found, *map(_undecided, outcome.undecided)]


def _undecided(op: Undecided) -> Unchecked:
    line = f" ({op.site.source})" if op.site.source and op.site.module is None else ""
    what = f"the {op.site.describe()}{line} gets values that depend on weights, chance or the loop's own Python code"
    return Unchecked(what, WATCH_THE_RUN)
