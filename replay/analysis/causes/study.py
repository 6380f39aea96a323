"""Everything that is known about one fault, for the cause rules to read."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

from ...frameworks.option_names import FlagPurpose, flag_for
from ...results.diagnosis import NextFault, Proof, WeightsReport
from ...results.finding import Extremes, Finding
from ...shadow.derivation.result import Derivation
from ...shadow.edits import Edit, Grow
from ...shadow.protocol import Derive, InternalError, Outcome
from ...store.records import CallRecord, SourcesRecord
from ...store.sources import sources_of
from ...store.tree import TreePath
from ..facts.fingerprint import Fingerprint
from ..facts.tokens import Tokenizer, tokenizer_for
from ..facts.weights import weight_health
from ..survey.surveyor import Surveyor
from ..survey.verdicts import BatchVerdict, Fault, bounds_at
from ..trace.attribution import Attributor
from ..trace.trace import Trace
from ..trace.tracer import Tracer


class PassingCall(NamedTuple):
    verdict: BatchVerdict
    call: CallRecord
    outcome: Outcome


class Trial(NamedTuple):
    """What trying a fix showed."""

    proof: Proof
    next_fault: NextFault | None = None


@dataclass
class FaultStudy:
    fault: Fault
    model: Fingerprint
    tokenizer: Tokenizer | None
    weights: WeightsReport
    verdicts: list[BatchVerdict]
    surveyor: Surveyor
    trace: Trace = field(default_factory=Trace)
    derivation: Derivation = field(default_factory=Derivation)
    lowest_in_data: float | None = (
        None  # of the operand's values, once the whole dataset has been scanned
    )
    # A rule may try a fix before the report does.
    trials: dict[tuple[Edit, ...], Trial] = field(default_factory=dict, init=False)

    @property
    def finding(self) -> Finding:
        return self.fault.finding

    @property
    def op(self) -> str:
        return self.finding.op

    @property
    def index(self) -> int:
        """The offending value of an op that takes indices."""
        return int(self.finding.value)

    @property
    def bound(self) -> int:
        return self.finding.bound or 0

    @property
    def size_needed(self) -> int:
        """The smallest bound that every recorded batch fits."""
        faults = filter(None, (verdict.proven for verdict in self.verdicts))
        alike = [
            f.finding
            for f in faults
            if (f.finding.site, f.finding.bound) == (self.finding.site, self.bound)
        ]
        return int(max(finding.max for finding in (self.finding, *alike))) + 1

    @property
    def can_be_replayed(self) -> bool:
        """Whether a replay without weights reaches the fault."""
        return self.fault.call is not None and not self.fault.recorded and not self.fault.weights

    @property
    def subject(self) -> str:
        """The operand, as the user knows it."""
        return (
            self.trace.source.name
            if self.trace.source
            else f"the {self.finding.operand} of {self.op_in_prose}"
        )

    @property
    def op_in_prose(self) -> str:
        """Nobody knows a subscript by its op's name."""
        return {"index": "`x[i]`", "index_put": "`x[i] = v`"}.get(self.op, self.op)

    @property
    def source_paths(self) -> tuple[TreePath, ...]:
        """The inputs that hold the offending values, for an edit to change."""
        source = self.trace.source
        if source is None or not source.tensor.key or not source.is_direct:
            return ()
        return tuple(
            given.path for given in self.trace.inputs if given.values is source.tensor.values
        )

    @property
    def is_vocabulary(self) -> bool:
        """Whether the operand holds token ids, as inputs or as a language model's labels."""
        kind = self.trace.role.kind
        return kind == "token" or (
            kind == "label" and self.model.setting("vocab_size") == self.bound
        )

    @functools.cached_property
    def clean(self) -> list[BatchVerdict]:
        return [verdict for verdict in self.verdicts if verdict.status == "clean"]

    @functools.cached_property
    def passing_calls(self) -> list[PassingCall]:
        """The recorded calls of the failing call's module whose replay passed."""
        failing = self.fault.call
        if failing is None:
            return []
        replayed = (
            PassingCall(verdict, call, outcome)
            for verdict in self.verdicts
            for call, outcome in zip(verdict.batch.calls, verdict.outcomes)
        )
        called = failing.model, failing.target
        return [
            one
            for one in replayed
            if one.outcome.passed and (one.call.model, one.call.target) == called
        ]

    def seen_in_clean_batches(self) -> Extremes | None:
        seen = [
            extremes for verdict in self.clean if (extremes := verdict.extremes(self.finding.site))
        ]
        return functools.reduce(Extremes.joined, seen) if seen else None

    @property
    def has_changing_bound(self) -> bool:
        """Whether the size that the op indexes differs from batch to batch, or is an input's."""
        roots = [] if self.derivation.bound_line else self.derivation.bound_roots
        is_an_inputs = any(root.kind == "size" and root.path for root in roots)
        return is_an_inputs or bool(
            bounds_at(self.verdicts, self.finding.site) - {self.finding.bound}
        )

    def why_not_scannable(self) -> str | None:
        """None if each sample of a dataset can be judged alone."""
        trace = self.trace
        if trace.made_by is None and ((trace.length and trace.length.actual) or trace.placeholders):
            return None
        is_copy = (
            trace.source is not None
            and trace.source.copied
            and (not trace.in_loader or trace.in_loader.copied)
        )
        if (
            not is_copy
            or self.finding.derived
            or trace.length
            or trace.made_by
            or trace.rounded_to
            or trace.maker
        ):
            return f"this fault's {self.op} does not take its values from the samples, so no scan can find it"
        if bounds_at(self.verdicts, self.finding.site) - {self.finding.bound}:
            return f"the size that {self.op} indexes changes from batch to batch, so a sample cannot be judged alone"
        return None

    def paths_holding(self, value: int) -> tuple[TreePath, ...]:
        return tuple(
            given.path
            for given in self.trace.inputs
            if given.is_integer and (given.values == value).any()
        )

    @functools.cached_property
    def sources(self) -> SourcesRecord:
        return sources_of(self.surveyor.capture.rank(self.fault.batch.rank))

    def derive(self, edits: tuple[Edit, ...] = (), output_size: int | None = None) -> Derivation:
        """Replay the failing call, and return how its fault was made, or else that size of its output."""
        if self.fault.call is None:
            return Derivation()
        lines = self.sources.lines
        wanted = Derive({(line.file, line.number): line.text for line in lines}, output_size)
        outcome = self.surveyor.replay(
            self.fault.batch, self.fault.call, edits=edits, derive=wanted
        )
        if outcome.stop and outcome.stop.traceback:
            raise InternalError(outcome.stop.traceback)
        return outcome.derivation or Derivation()

    def flag(self, purpose: FlagPurpose) -> str | None:
        """Return the flag of the job's own command that sets this, if it has one."""
        return flag_for(purpose, self.sources.flags)

    @property
    def is_computed(self) -> bool:
        """Whether the derivation shows code that worked the index out, which is then no value of the batch."""
        source = self.trace.source
        if self.can_be_replayed:
            return self.derivation.index_line is not None and not (source and source.is_direct)
        return source is not None and not source.copied and bool(self.derivation.lines)

    @property
    def is_table(self) -> bool:
        return self.op in ("embedding", "embedding_bag")

    @property
    def bound_layer(self) -> str | None:
        """The module whose parameter has the bound as its size."""
        if self.derivation.layer is not None:
            return self.derivation.layer
        if self.is_table:
            return self.finding.module
        is_scored = self.trace.role.kind == "label" and not self.derivation.bound_line
        return self.output_layer if is_scored else None

    @functools.cached_property
    def output_derivation(self) -> Derivation:
        """How the model's scores got the bound as their size, if they have it."""
        if self.can_be_replayed and not self.is_table:
            return (
                self.derivation
            )  # the call ends at this fault, so another replay would show the same
        table = self.derivation.layer if self.is_table else None
        edits = () if table is None else (Grow((table,), self.bound, self.size_needed),)
        # With the table grown, the call returns its scores, or fails in a loss that has them.
        return self.derive(edits, output_size=self.bound)

    @functools.cached_property
    def output_layer(self) -> str | None:
        """The layer that scores as many choices as the bound."""
        layer = self.output_derivation.layer
        if layer is not None and layer not in self.model.tables():
            return layer
        return self.model.head_of(self.bound)


def _recorded_derivation(sources: SourcesRecord, fault: Fault) -> Derivation:
    """Return the lines that the job noted as the operand broke its rule."""
    finding = fault.finding
    for noted in sources.faults:
        if (noted.op, noted.source, noted.extremes) == (
            finding.op,
            finding.source,
            finding.extremes,
        ):
            names = [noted.index.rpartition(".")[2]] if noted.index else []
            return Derivation(noted.lines, index_names=names, indexed=noted.indexed)
    return Derivation()


def study_fault(
    surveyor: Surveyor, fault: Fault, verdicts: list[BatchVerdict], trace: bool = True
) -> FaultStudy:
    rank = surveyor.capture.rank(fault.batch.rank)
    weights = weight_health(rank, fault.batch)
    tokenizer = tokenizer_for(rank, fault.finding.value)
    latest_call = next((call for batch in reversed(rank.batches) for call in batch.calls), None)
    model = Fingerprint(rank, fault.call or latest_call)
    study = FaultStudy(fault, model, tokenizer, weights, verdicts, surveyor)
    if trace:
        if study.can_be_replayed:
            study.derivation = study.derive()
        else:
            study.derivation = _recorded_derivation(study.sources, fault)
        attributor = Attributor(surveyor, fault, tokenizer, weights_are_bad=weights.finite is False)
        study.trace = Tracer(attributor, model, verdicts, study.derivation).trace()
    return study
