"""Try each fix on every recorded batch of every rank. What cannot be tried is said so.

A fix is a list of edits. Model calls are replayed with them. The loop's own code is never rerun, so
its ops are judged by what the recorder saw them get (`loop_ops.py`), and a fault in the loop by its
recorded operand. A clean call that no edit can change for the worse is not replayed again.
"""

from __future__ import annotations

import functools
import re
import time
from collections.abc import Iterator
from dataclasses import asdict, replace

import numpy as np

from ...cuda.table import takes_class_labels
from ...results.diagnosis import NextFault, Proof, Remedy
from ...results.finding import Allowed, BriefFinding, Finding
from ...shadow.edits import Configure, Edit, Grow, Ignore, Resize, Shift, ValueEdit, is_within
from ...shadow.protocol import Outcome
from ...store.records import CallRecord
from ...store.tree import leaves
from ..facts.inputs import call_inputs
from ..survey.verdicts import BatchVerdict, Fault
from .cause import Fix
from .loop_ops import Change, OutputChange, integer_fields, loop_ops_of
from .study import FaultStudy, Trial

_SECONDS_A_FIX = 60
_READ_SCORES = ("gather", "index", "index_select")
_SENTENCES: dict[Proof, str] = {
    "passed": "Tried: every recorded batch passes.",
    "second-fault": "Tried: it clears this fault, and another follows.",
    "failed": "Tried: a recorded batch still fails.",
    "untested": "Untested.",
}
_WORST_FIRST: list[Proof] = ["failed", "second-fault", "untested", "passed"]


def prove(study: FaultStudy, fixes: list[Fix]) -> tuple[list[Remedy], NextFault | None]:
    """Return the fixes as the report lists them, and the fault that waits behind this one, if any."""
    tried = [(fix, try_edits(study, fix.edits)) for fix in fixes]
    tried.sort(key=lambda pair: pair[1].proof == "failed")
    remedies = [Remedy(fix.text, fix.code, fix.price, trial.proof) for fix, trial in tried]
    best = tried[0][1]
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


def try_edits(study: FaultStudy, edits: tuple[Edit, ...]) -> Trial:
    """Return the worst that any recorded batch shows with ``edits``. The failing batch goes first."""
    if not edits:
        return Trial("untested")
    if edits not in study.trials:
        study.trials[edits] = _worst_trial(study, edits)
    return study.trials[edits]


def _worst_trial(study: FaultStudy, edits: tuple[Edit, ...]) -> Trial:
    prover = _Prover(study, edits)
    deadline = time.monotonic() + _SECONDS_A_FIX
    worst = Trial("passed")
    for verdict in sorted(
        study.verdicts, key=lambda verdict: verdict.batch is not study.fault.batch
    ):
        trials = [worst, *prover.trials_of(verdict)]
        worst = min(trials, key=lambda trial: _WORST_FIRST.index(trial.proof))
        if worst.proof != "passed":
            break
        if time.monotonic() > deadline:
            return Trial("untested")
    return worst


class _Prover:
    """Tries one fix, batch by batch."""

    def __init__(self, study: FaultStudy, edits: tuple[Edit, ...]) -> None:
        self._study = study
        self._edits = edits
        self._value_edits = [edit for edit in edits if isinstance(edit, ValueEdit)]
        self._grows = any(isinstance(edit, Grow) and edit.layers for edit in edits)
        self._grown_calls: set[object] = (
            set()
        )  # the kinds of clean call that ran with the grown model
        phase = study.fault.batch.phase
        alike = [verdict.batch for verdict in study.verdicts if verdict.batch.phase == phase]
        self._loop_ops = loop_ops_of(alike, without=study.finding.site)

    def trials_of(self, verdict: BatchVerdict) -> Iterator[Trial]:
        fault = verdict.proven
        is_by_operand = fault is not None and bool(fault.recorded or fault.weights)
        if fault and is_by_operand:
            yield self._on_operand(fault)
        elif self._study.fault.recorded:
            yield self._on_extremes(verdict)
        for call in verdict.batch.calls:
            holds_the_fault = fault is not None and call is fault.call
            if holds_the_fault and is_by_operand and fault and fault.finding.module is not None:
                break
            if (
                (holds_the_fault and not is_by_operand)
                or not verdict.examined
                or self._may_change(call)
            ):
                yield self._on_call(verdict, call)
            if holds_the_fault:
                break  # later calls got what a dead device made
        if verdict.batch.phase == self._study.fault.batch.phase and (fault or self._value_edits):
            yield from self._on_loop(verdict)

    # Model calls

    def _may_change(self, call: CallRecord) -> bool:
        """Return whether the fix could make a call fail that passed."""
        failing = self._study.fault.call
        if failing is None or (call.model, call.target) != (failing.model, failing.target):
            return False
        if any(isinstance(edit, Configure) or _changes_inputs(edit, call) for edit in self._edits):
            return True
        # Larger tables pass whatever smaller ones did. One call of a kind shows whether the shapes still fit.
        kind = call.phase, call.training, call.function
        is_new_kind = self._grows and kind not in self._grown_calls
        self._grown_calls.add(kind)
        return is_new_kind

    def _on_call(self, verdict: BatchVerdict, call: CallRecord) -> Trial:
        study = self._study
        if any(
            isinstance(edit, Ignore) or (isinstance(edit, ValueEdit) and not edit.paths)
            for edit in self._edits
        ):
            return Trial(
                "passed" if study.fault.recorded else "untested"
            )  # no call's input changes
        outcome = study.surveyor.replay(verdict.batch, call, edits=self._edits)
        if outcome.fault and not outcome.doubt:
            return self._after_fault(outcome.fault)
        site = study.finding.site
        if not outcome.passed or any(
            op.site.op_in_module == site.op_in_module for op in outcome.undecided
        ):
            return Trial("untested")
        return Trial("failed" if self._now_wraps(verdict, outcome) else "passed")

    def _after_fault(self, finding: Finding) -> Trial:
        study = self._study
        if finding.site.op_in_module != study.finding.site.op_in_module:
            return Trial("second-fault", _next_fault(finding.brief, finding.describe()))
        # A bound that has not moved shows only that our edit missed what the fix's code would have changed.
        is_missed = finding.bound == study.bound and any(
            isinstance(edit, Grow) for edit in self._edits
        )
        return Trial("untested" if is_missed else "failed")

    def _now_wraps(self, verdict: BatchVerdict, outcome: Outcome) -> bool:
        """Return whether the fix made an index negative, which some ops count from the end."""
        site = self._study.finding.site
        before = verdict.extremes(site)
        after = outcome.checked.get(site.operand_in_module)
        return (
            before is not None and after is not None and after.extremes.lowest < 0 <= before.lowest
        )

    # Recorded operands

    def _on_operand(self, fault: Fault) -> Trial:
        finding = fault.finding
        if finding.site.operand_at_line != self._study.finding.site.operand_at_line:
            return Trial("second-fault", _next_fault(finding.brief, finding.describe()))
        if fault.batch is self._study.fault.batch:
            operand = self._study.trace.operand
        else:
            operand = fault.recorded.arrays().get("operand") if fault.recorded else None
        return Trial("untested") if operand is None else self._on_values(operand, finding.allowed)

    def _on_extremes(self, verdict: BatchVerdict) -> Trial:
        """Judge a batch that passed the faulty line, by the lowest and highest value that the line got."""
        study = self._study
        seen = verdict.extremes(study.finding.site)
        if seen is None or not (
            self._value_edits or any(isinstance(edit, Ignore) for edit in self._edits)
        ):
            return Trial("passed")
        values = integer_fields(verdict.batch).get(study.trace.loader_field or "", np.array([]))
        skipped = values[values == study.finding.ignore][:1]  # the extremes leave those out
        return self._on_values(np.concatenate([np.array(seen), skipped]), study.finding.allowed)

    @property
    def _bound_is_a_layers(self) -> bool:
        """Whether a recorded op reads a table or scores. The size of a `one_hot` may be written out in the loop."""
        study = self._study
        return study.is_table or takes_class_labels(study.op) or study.op in _READ_SCORES

    def _on_values(self, values: np.ndarray, allowed: Allowed) -> Trial:
        before = values = values.astype(np.int64)
        for edit in self._edits:
            if isinstance(edit, ValueEdit):
                values = np.where(values == allowed.ignore, values, edit.apply(values))
            elif isinstance(edit, Grow) and self._bound_is_a_layers:
                allowed = replace(allowed, high=edit.new - 1)
            elif isinstance(edit, Ignore):
                allowed = replace(allowed, ignore=edit.value)
            else:
                return Trial("untested")
        wraps = (values < 0) & (before >= 0) & (values != allowed.ignore)
        return Trial("failed" if allowed.offenders(values).any() or wraps.any() else "passed")

    # The loop's other ops

    def _on_loop(self, verdict: BatchVerdict) -> Iterator[Trial]:
        for op in self._loop_ops:
            judgement = op.judge(verdict.batch, self._change)
            if judgement.fault:
                yield Trial("second-fault", _next_fault(judgement.fault, judgement.text))
            elif judgement.passed is None:
                yield Trial("untested")

    @functools.cached_property
    def _change(self) -> Change:
        outputs = self._output_change() if self._grows else None
        return Change(self._grows, outputs, self._new_values if self._value_edits else None)

    def _output_change(self) -> OutputChange | None:
        for verdict, call, before in self._study.passing_calls[-1:]:
            after = self._study.surveyor.replay(verdict.batch, call, edits=self._edits)
            if after.passed:
                return OutputChange(before.output_shapes, after.output_shapes)
        return None

    def _new_values(self, name: str, values: np.ndarray) -> np.ndarray:
        for edit in self._value_edits:
            if name in self._edited_fields or (
                self._study.is_vocabulary and not isinstance(edit, Shift)
            ):
                values = edit.apply(values)
        return values

    @functools.cached_property
    def _edited_fields(self) -> set[str | None]:
        """The names of the batch's fields from which the edited values come."""
        trace = self._study.trace
        return {trace.loader_field, trace.source.name if trace.source else None}


def _changes_inputs(edit: Edit, call: CallRecord) -> bool:
    if isinstance(edit, Resize):
        shapes = (
            (leaf.shape, axis.dim)
            for leaf in leaves(call.inputs)
            for axis in edit.axes
            if is_within(leaf.path, axis.path)
        )
        return any(
            not edit.least <= size <= edit.most
            for shape, dim in shapes
            for size in shape[dim : dim + 1]
        )
    if not isinstance(edit, ValueEdit):
        return False
    named = (
        given
        for given in call_inputs(call)
        if any(is_within(given.path, path) for path in edit.paths)
    )
    return any(
        not np.array_equal(edit.apply(given.values.astype(np.float64)), given.values)
        for given in named
    )


def as_sentence(remedy: Remedy) -> str:
    statements = re.sub(
        r":\n +", ": ", remedy.code or ""
    ).splitlines()  # a block of one line joins its header
    code = f": {' and '.join(f'`{line}`' for line in statements)}" if statements else ""
    price = f" Price: {remedy.price}." if remedy.price else ""
    return f"{remedy.text}{code}.{price} {_SENTENCES[remedy.proof]}"
