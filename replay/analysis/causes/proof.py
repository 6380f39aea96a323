"""Try each fix on every recorded batch of every rank. What cannot be tried is said so.

A fix is a list of edits, such as "grow this table to 52 rows". Model calls are replayed with
them. The loop's own code is never rerun, so its ops are judged by what the recorder saw them get
(`loop_ops.py`), and a fault in the loop by its recorded operand. A clean call that no edit can
change for the worse is not replayed again.
"""

from __future__ import annotations

import functools
import re
import time
from collections.abc import Iterator
from dataclasses import asdict, replace

import numpy as np

from ...results.diagnosis import NextFault, Proof, Remedy
from ...results.finding import Allowed, BriefFinding, Finding
from ...shadow.edits import Configure, Edit, Grow, Ignore, Resize, Shift, ValueEdit, is_within
from ...shadow.protocol import Outcome
from ...store.records import CallRecord
from ...store.tree import leaves
from ..facts.inputs import call_inputs, callee, integer_fields
from ..survey.verdicts import BatchVerdict, Fault
from .cause import Fix
from .loop_ops import LoopChange, OutputChange, loop_ops_of
from .study import FaultStudy, FixTrial

_SECONDS_A_FIX = 60
_SENTENCES: dict[Proof, str] = {
    "passed": "Tried: every recorded batch passes.",
    "second-fault": "Tried: it clears this fault, and another follows.",
    "failed": "Tried: a recorded batch still fails.",
    "untested": "Untested.",
}
_PASSED = FixTrial("passed")
_FAILED = FixTrial("failed")
_UNTESTED = FixTrial("untested")
_WORST_FIRST: list[Proof] = ["failed", "second-fault", "untested", "passed"]


def prove(study: FaultStudy, fixes: list[Fix]) -> tuple[list[Remedy], NextFault | None]:
    """Return the fixes as the report lists them, and any fault that waits behind this one."""
    tried = [(fix, try_edits(study, fix.edits)) for fix in fixes]
    tried.sort(key=lambda pair: pair[1].proof == "failed")
    remedies = [Remedy(fix.text, fix.code, fix.price, trial.proof) for fix, trial in tried]
    _, best = tried[0]
    if best.proof == "untested":
        return remedies, _later_fault(study)
    return remedies, best.next_fault


def _later_fault(study: FaultStudy) -> NextFault | None:
    fault = study.fault
    if fault.call is None or fault.recorded:
        return None
    later = study.surveyor.replay(fault.batch, fault.call, stop_at_fault=False).later_faults
    others = (other for other in later if other.op != study.op and not other.after_guess)
    return next((_next_fault(other.brief, other.describe()) for other in others), None)


def _next_fault(fault: BriefFinding, summary: str) -> NextFault:
    return NextFault(**asdict(fault), summary=summary)


def try_edits(study: FaultStudy, edits: tuple[Edit, ...]) -> FixTrial:
    """Return the worst that any recorded batch shows with ``edits``.

    The failing batch goes first.
    """
    if not edits:
        return _UNTESTED
    if edits not in study.trials:
        study.trials[edits] = _worst_trial(study, edits)
    return study.trials[edits]


def _worst_trial(study: FaultStudy, edits: tuple[Edit, ...]) -> FixTrial:
    prover = _Prover(study, edits)
    deadline = time.monotonic() + _SECONDS_A_FIX
    failing = study.fault.batch
    for verdict in sorted(study.verdicts, key=lambda verdict: verdict.batch is not failing):
        trials = [_PASSED, *prover.trials_of(verdict)]
        worst = min(trials, key=lambda trial: _WORST_FIRST.index(trial.proof))
        if worst.proof != "passed":
            return worst
        if time.monotonic() > deadline:
            return _UNTESTED
    return _PASSED


class _Prover:
    """The trial of one fix, batch by batch."""

    def __init__(self, study: FaultStudy, edits: tuple[Edit, ...]) -> None:
        self._study = study
        self._edits = edits
        self._value_edits = [edit for edit in edits if isinstance(edit, ValueEdit)]
        self._grows = any(isinstance(edit, Grow) and edit.layers for edit in edits)
        self._grown_calls: set[object] = set()  # kinds of clean call that ran with larger tables
        phase = study.fault.batch.phase
        alike = [verdict.batch for verdict in study.verdicts if verdict.batch.phase == phase]
        self._loop_ops = loop_ops_of(alike, without=study.site)

    def _has(self, kind: type[Edit]) -> bool:
        return any(isinstance(edit, kind) for edit in self._edits)

    def trials_of(self, verdict: BatchVerdict) -> Iterator[FixTrial]:
        """Yield a trial for each operand, call and op of the loop that the fix may affect."""
        fault = verdict.proven
        is_by_operand = False  # no replay without weights reaches this batch's fault
        if fault and (fault.recorded or fault.weights):
            is_by_operand = True
            yield self._on_operand(fault)
        elif self._study.fault.recorded:
            yield self._on_extremes(verdict)
        for call in verdict.batch.calls:
            if fault is None or call is not fault.call:
                if not verdict.examined or self._may_change(call):
                    yield self._on_call(verdict, call)
                continue
            is_before_the_fault = fault.finding.module is None
            if not is_by_operand or (is_before_the_fault and self._may_change(call)):
                yield self._on_call(verdict, call)
            break  # later calls got what a dead device made
        if verdict.batch.phase == self._study.fault.batch.phase and (fault or self._value_edits):
            yield from self._on_loop(verdict)

    # Model calls

    def _may_change(self, call: CallRecord) -> bool:
        """Return whether the fix could make a call fail that passed."""
        failing = self._study.fault.call
        if failing is None or callee(call) != callee(failing):
            return False
        if self._has(Configure) or any(_changes_inputs(edit, call) for edit in self._edits):
            return True
        # Larger tables pass whatever smaller ones did. One call of a kind shows that shapes fit.
        kind = call.phase, call.training, call.function
        is_new_kind = self._grows and kind not in self._grown_calls
        self._grown_calls.add(kind)
        return is_new_kind

    def _on_call(self, verdict: BatchVerdict, call: CallRecord) -> FixTrial:
        study = self._study
        changes_only_the_loop = self._has(Ignore) or any(not e.paths for e in self._value_edits)
        if changes_only_the_loop:
            return _PASSED if study.fault.recorded else _UNTESTED
        outcome = study.surveyor.replay(verdict.batch, call, edits=self._edits)
        if outcome.fault and not outcome.doubt:
            return self._after_fault(outcome.fault)
        undecided = (op.site.op_in_module for op in outcome.undecided)
        if not outcome.passed or study.site.op_in_module in undecided:
            return _UNTESTED
        return _FAILED if self._now_wraps(verdict, outcome) else _PASSED

    def _after_fault(self, finding: Finding) -> FixTrial:
        study = self._study
        if finding.site.op_in_module != study.site.op_in_module:
            return FixTrial("second-fault", _next_fault(finding.brief, finding.describe()))
        # A bound that has not moved shows only that our edit missed what the fix's code changes.
        return _UNTESTED if finding.bound == study.bound and self._has(Grow) else _FAILED

    def _now_wraps(self, verdict: BatchVerdict, outcome: Outcome) -> bool:
        """Return whether the fix made an index negative, which some ops count from the end."""
        site = self._study.site
        before = verdict.extremes(site)
        after = outcome.checked.get(site.operand_in_module)
        if before is None or after is None:
            return False
        return after.extremes.lowest < 0 <= before.lowest

    # Recorded operands

    def _on_operand(self, fault: Fault) -> FixTrial:
        study = self._study
        finding = fault.finding
        if finding.site.operand_at_line != study.site.operand_at_line:
            return FixTrial("second-fault", _next_fault(finding.brief, finding.describe()))
        operand = None
        if fault.batch is study.fault.batch:
            operand = study.trace.operand
        elif fault.recorded:
            operand = fault.recorded.arrays().get("operand")
        return _UNTESTED if operand is None else self._on_values(operand, finding.allowed)

    def _on_extremes(self, verdict: BatchVerdict) -> FixTrial:
        """Judge a batch that passed the faulty line, by the extremes that the line got."""
        study = self._study
        seen = verdict.extremes(study.site)
        if seen is None or not (self._value_edits or self._has(Ignore)):
            return _PASSED
        values = integer_fields(verdict.batch).get(study.trace.loader_field or "", np.array([]))
        skipped = values[values == study.finding.ignore][:1]  # the extremes leave those out
        return self._on_values(np.concatenate([np.array(seen), skipped]), study.finding.allowed)

    def _on_values(self, values: np.ndarray, allowed: Allowed) -> FixTrial:
        before = values = values.astype(np.int64)
        for edit in self._edits:
            if isinstance(edit, ValueEdit):
                values = np.where(values == allowed.ignore, values, edit.apply(values))
            elif isinstance(edit, Grow) and edit.layers and self._study.bound_follows_a_layer:
                allowed = replace(allowed, high=edit.new - 1)
            elif isinstance(edit, Ignore):
                allowed = replace(allowed, ignore=edit.value)
            else:
                return _UNTESTED
        wraps = (values < 0) & (before >= 0) & (values != allowed.ignore)
        return _FAILED if allowed.offenders(values).any() or wraps.any() else _PASSED

    # The loop's other ops

    def _on_loop(self, verdict: BatchVerdict) -> Iterator[FixTrial]:
        for op in self._loop_ops:
            judgement = op.judge(verdict.batch, self._change)
            if judgement.fault:
                yield FixTrial("second-fault", _next_fault(judgement.fault, judgement.text))
            elif judgement.passed is None:
                yield _UNTESTED

    @functools.cached_property
    def _change(self) -> LoopChange:
        outputs = self._output_change() if self._grows else None
        return LoopChange(self._grows, outputs, self._new_values if self._value_edits else None)

    def _output_change(self) -> OutputChange | None:
        for verdict, call, before in self._study.passing_calls[-1:]:
            after = self._study.surveyor.replay(verdict.batch, call, edits=self._edits)
            if after.passed:
                return OutputChange(before.output_shapes, after.output_shapes)
        return None

    def _new_values(self, name: str, values: np.ndarray) -> np.ndarray:
        study = self._study
        is_edited = name in (study.trace.loader_field, study.source and study.source.name)
        for edit in self._value_edits:
            # A token is replaced in every field that holds tokens.
            if is_edited or (study.is_vocabulary and not isinstance(edit, Shift)):
                values = edit.apply(values)
        return values


def _changes_inputs(edit: Edit, call: CallRecord) -> bool:
    if isinstance(edit, Resize):
        for leaf in leaves(call.inputs):
            dims = [axis.dim for axis in edit.axes if is_within(leaf.path, axis.path)]
            sizes = [leaf.shape[dim] for dim in dims if dim < len(leaf.shape)]
            if any(not edit.least <= size <= edit.most for size in sizes):
                return True
    elif isinstance(edit, ValueEdit):
        for given in call_inputs(call):
            is_edited = any(is_within(given.path, path) for path in edit.paths)
            values = given.values
            if is_edited and not np.array_equal(edit.apply(values.astype(np.float64)), values):
                return True
    return False


def as_sentence(remedy: Remedy) -> str:
    """Return a fix with its code, its price and its proof, on one line."""
    sentence = remedy.text
    if remedy.code:
        statements = re.sub(r":\n +", ": ", remedy.code).splitlines()  # a block joins its header
        sentence += ": " + " and ".join(f"`{line}`" for line in statements)
    if remedy.price:
        sentence += f". Price: {remedy.price}"
    return f"{sentence}. {_SENTENCES[remedy.proof]}"
