"""Decide a batch by a program: on a tape where one of this shape fits, and by a full rehearsal where none does."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from ..cuda.limit import Limit, describe_breach, measure
from ..finding import Finding, Site, Undecided
from ..shadow.engine.guesses import Guesses
from ..shadow.engine.tape import Tape
from ..shadow.outcomes import outcome_of_all, passes_under_all_guesses
from ..shadow.protocol import Outcome
from ..shadow.run import Pass
from .findings import Unchecked
from .program import Node, Program
from .rehearsal import Rehearsed, Surroundings, rehearse, tape_inputs
from .structure import Leaves
from .tapes import Failure, QuickTape

_PATHS_A_SHAPE = 8
_TAPE_BYTES = 128 << 20
WATCH_THE_RUN = "run the job under `replay capture --guard`, which checks every op as it runs"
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

    tapes: list[QuickTape]  # one for each way of guessing
    judgement: Judgement
    sites: list[Site] = field(default_factory=list)  # of the first tape's checks
    failed: frozenset[int] = frozenset()  # what follows a failed check is not on the tape as it would run
    proves_faults: bool = True  # no guess and no unwritten memory took part


class Judge:
    def __init__(self, where: Surroundings) -> None:
        self.where = where
        self.rehearsals = 0
        self._paths: OrderedDict[Any, list[_Path]] = OrderedDict()
        self._bytes = 0

    def judge(self, program: Program, leaves: Leaves) -> Judgement:
        inputs = tape_inputs(program, leaves)
        shape = program, *[(tensor.shape, tensor.stride(), tensor.dtype) for tensor in inputs.values()]
        for known in self._paths.get(shape, ()):
            if (judgement := _by_tape(known, inputs)) is not None:
                return judgement
        judgement, path = self._by_rehearsal(program, leaves, inputs)
        if path is not None and len(inputs) == len(program.inputs):  # a tape knows of tensors only
            self._keep(shape, path)
        return judgement

    def rehearse(self, program: Program, leaves: Leaves) -> Rehearsed:
        return rehearse(program, leaves, self.where, Guesses(), zeroes_empty=False)

    def _rehearse_all(self, program: Program, leaves: Leaves, zeroes_empty: bool) -> tuple[Rehearsed, list[Pass]]:
        self.rehearsals += 1
        first = rehearse(program, leaves, self.where, Guesses(), zeroes_empty)
        return first, passes_under_all_guesses(
            first.run, lambda guesses: rehearse(program, leaves, self.where, guesses, zeroes_empty).run
        )

    def _by_rehearsal(
        self, program: Program, leaves: Leaves, inputs: dict[str, Tensor]
    ) -> tuple[Judgement, _Path | None]:
        first, runs = self._rehearse_all(program, leaves, zeroes_empty=False)
        outcome, used_filler = outcome_of_all(runs), any(run.used_filler for run in runs)
        unchecked = _unchecked(outcome, first)
        is_proven = outcome.fault is not None and not (outcome.doubt or outcome.fault.on_host)
        if outcome.fault and is_proven and used_filler:
            again = outcome_of_all(self._rehearse_all(program, leaves, zeroes_empty=True)[1]).fault
            if again is None or not again.is_same_fault(outcome.fault):
                what = (
                    f"the {outcome.fault.site.describe()} takes its index from memory that `torch.empty` left unwritten"
                )
                is_proven, unchecked = False, [Unchecked(what, "write every element before it is read")]
        tapes = [QuickTape(run.tape) for run in runs]
        judgement = Judgement(
            unchecked=tuple(unchecked),
            declined_by=None if is_proven else first.declined_by,
            ops=frozenset(op for op, _, _ in outcome.checked),
            output_shapes=tuple(outcome.output_shapes),
        )
        sites = [check.site for check in first.run.ledger.checks]
        path = _Path(tapes, judgement, sites, proves_faults=not (first.run.guesses or used_filler))
        is_reusable = all(run.tape.reusable for run in runs)
        if not is_proven:
            return judgement, path if is_reusable and not outcome.fault else None
        failures = (tapes[0].failures(inputs) if first.run.tape.usable else None) or []
        path.failed = frozenset(failure.check for failure in failures)
        faults = [fault for fault in first.run.ledger.faults if not fault.on_host]
        proven = [fault for number, fault in enumerate(faults) if not (number and fault.after_guess)]
        on_tape = {(sites[failure.check], str(_finding(failure, sites).value)): failure for failure in failures}
        breaches = [_breach(fault, on_tape.get((fault.site, str(fault.value))), tapes[0]) for fault in proven]
        return replace(judgement, breaches=tuple(breaches), unchecked=()), path if is_reusable and failures else None

    def _keep(self, shape: Any, path: _Path) -> None:
        kept = self._paths.pop(shape, [])
        self._bytes -= _size(kept)
        self._paths[shape] = kept = [path, *kept][:_PATHS_A_SHAPE]
        self._bytes += _size(kept)
        while self._bytes > _TAPE_BYTES:
            self._bytes -= _size(self._paths.popitem(last=False)[1])


def _size(paths: list[_Path]) -> int:
    return sum(tape.size + 4000 for path in paths for tape in path.tapes)


def _by_tape(path: _Path, inputs: dict[str, Tensor]) -> Judgement | None:
    failures = path.tapes[0].failures(inputs)
    if failures is None or any(other.failures(inputs) != [] for other in path.tapes[1:]):
        return None
    if not failures:
        return None if path.failed else path.judgement
    if not (path.proves_faults and path.failed and path.failed == {failure.check for failure in failures}):
        return None  # only a rehearsal knows whether an op runs on the device, and what a fault leaves unknown
    breaches = (_breach(_finding(failure, path.sites), failure, path.tapes[0]) for failure in failures)
    return replace(path.judgement, breaches=tuple(breaches), unchecked=())


def _finding(failure: Failure, sites: list[Site]) -> Finding:
    return describe_breach(failure.limit, measure([failure.limit])[0], sites[failure.check])


def _breach(finding: Finding, failure: Failure | None, tape: QuickTape) -> Breach:
    return Breach(finding) if failure is None else Breach(finding, failure.limit, tape.up_to(failure.check))


def _unchecked(outcome: Outcome, first: Rehearsed) -> list[Unchecked]:
    found = [_HOST_DRAWS] if first.drew_on_host else []
    if outcome.fault and outcome.fault.on_host:
        what = (
            f"the {outcome.fault.site.describe()} gets an index out of range on the host, and will raise an error there"
        )
        return [Unchecked(what, "fix that, and run the preflight again")]
    if outcome.fault and outcome.doubt:
        return [Unchecked(f"the {outcome.fault.site.describe()} can fail, but {outcome.doubt.what}", WATCH_THE_RUN)]
    if outcome.stop and outcome.stop.raised:
        found.append(Unchecked(f"the model will raise {outcome.stop.raised}", "fix that, and run the preflight again"))
    elif outcome.stop:
        found.append(Unchecked(outcome.stop.gap.what, WATCH_THE_RUN))
    for name in outcome.unchecked_kernels:
        what = f"the kernel {name} cannot run without its GPU, and it gets indices that its kernel may assert on"
        found.append(Unchecked(what, "run the job under `replay capture`"))
    for warning in outcome.warnings:
        what = (
            f"the {warning.site.describe()} gets values outside {warning.allowed.describe()}, which CUDA does not check"
        )
        found.append(Unchecked(what, "fix the data: the op reads out of bounds"))
    return [*found, *map(_undecided, outcome.undecided)]


def _undecided(op: Undecided) -> Unchecked:
    line = f" ({op.site.source})" if op.site.source and op.site.module is None else ""
    what = f"the {op.site.describe()}{line} gets values that depend on weights, chance or the loop's own Python code"
    return Unchecked(what, WATCH_THE_RUN)
