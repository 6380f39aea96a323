"""Everything that is known about one fault, for the cause rules to read."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...frameworks.option_names import FlagPurpose, flag_for
from ...results.diagnosis import NextFault, Proof, WeightsReport
from ...results.finding import Extremes, Finding, Site
from ...shadow.edits import Edit, Grow
from ...shadow.protocol import Derivation, Derive, InternalError, Outcome
from ...store.rank import Rank, sources_of
from ...store.records import CallRecord, SourcesRecord
from ...store.tree import TreePath
from ..facts.fingerprint import Fingerprint, weight_health
from ..facts.inputs import callee, inputs_holding
from ..facts.tokens import Vocabulary, tokenizer_for
from ..survey.surveyor import Surveyor
from ..survey.verdicts import BatchVerdict, Fault, bounds_at, proven_faults
from ..trace.attribution import CaptureFinder
from ..trace.trace import BatchCells, RoleKind, Trace
from ..trace.tracer import FaultTracer
from .loop_ops import reads_scores


class PassingCall(NamedTuple):
    """A recorded call whose replay broke no rule."""

    verdict: BatchVerdict
    call: CallRecord
    outcome: Outcome


class FixTrial(NamedTuple):
    """What trying a fix showed."""

    proof: Proof
    next_fault: NextFault | None = None


@dataclass
class FaultStudy:
    """A fault, the evidence around it, and the means to replay it with changes.

    A new study knows only what the capture states. `traced` adds where the operand came from.
    """

    surveyor: Surveyor
    fault: Fault
    verdicts: list[BatchVerdict]
    trace: Trace = field(default_factory=Trace)
    derivation: Derivation = field(default_factory=Derivation)
    lowest_in_data: float | None = None  # of the operand's values, after a scan of all the data
    # A rule may try a fix before the report does.
    trials: dict[tuple[Edit, ...], FixTrial] = field(default_factory=dict, init=False)
    experiments: dict[Edit, Outcome] = field(default_factory=dict, init=False)

    @property
    def rank(self) -> Rank:
        return self.surveyor.capture.rank(self.fault.batch.rank)

    @cached_property
    def model(self) -> Fingerprint:
        """The model that failed or, for a fault before any call, the rank's latest."""
        called = (batch.calls[0] for batch in reversed(self.rank.batches) if batch.calls)
        return Fingerprint(self.rank, self.fault.call or next(called, None))

    @cached_property
    def tokenizer(self) -> Vocabulary | None:
        return tokenizer_for(self.rank, self.finding.value)

    @cached_property
    def weights(self) -> WeightsReport:
        return weight_health(self.rank, self.fault.batch)

    @cached_property
    def sources(self) -> SourcesRecord:
        return sources_of(self.rank)

    @property
    def finding(self) -> Finding:
        return self.fault.finding

    @property
    def site(self) -> Site:
        return self.finding.site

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
    def offending_values(self) -> list[float]:
        """The different values that break the rule. Empty if the operand is not known."""
        operand = self.trace.operand
        if operand is None:
            return []
        return list(np.unique(operand[self.finding.allowed.offenders(operand)]))

    @property
    def source(self) -> BatchCells | None:
        return self.trace.source

    @property
    def role(self) -> RoleKind:
        return self.trace.role.kind

    @property
    def token(self) -> str | None:
        """What the tokenizer calls the offending value, were it a token id."""
        return self.tokenizer.token(self.finding.value) if self.tokenizer else None

    @property
    def size_needed(self) -> int:
        """The smallest bound that every recorded batch fits."""
        largest = self.finding.max
        for fault in proven_faults(self.verdicts):
            if (fault.finding.site, fault.finding.bound) == (self.site, self.bound):
                largest = max(largest, fault.finding.max)
        return int(largest) + 1

    @property
    def can_be_replayed(self) -> bool:
        """Whether a replay without weights reaches the fault."""
        return self.fault.call is not None and not self.fault.recorded and not self.fault.weights

    @property
    def subject(self) -> str:
        """The operand, as the user knows it."""
        if self.source:
            return self.source.name
        return f"the {self.finding.operand} of {self.op_in_prose}"

    @property
    def op_in_prose(self) -> str:
        """The op, as the user wrote it: nobody knows a subscript by its op's name."""
        return {"index": "`x[i]`", "index_put": "`x[i] = v`"}.get(self.op, self.op)

    @property
    def source_paths(self) -> tuple[TreePath, ...]:
        """The inputs that hold the offending values, for an edit to change."""
        source = self.source
        if source is None or not source.tensor.key or not source.is_direct:
            return ()
        return tuple(given.path for given in self.trace.inputs if given.values is source.values)

    @property
    def is_vocabulary(self) -> bool:
        """Whether the operand holds token ids, as inputs or as a language model's labels."""
        if self.role == "label":
            return self.model.setting("vocab_size") == self.bound
        return self.role == "token"

    @cached_property
    def clean(self) -> list[BatchVerdict]:
        return [verdict for verdict in self.verdicts if verdict.status == "clean"]

    @cached_property
    def passing_calls(self) -> list[PassingCall]:
        """The recorded calls of the failing call's module whose replay passed."""
        failing = self.fault.call
        if failing is None:
            return []
        return [
            PassingCall(verdict, call, outcome)
            for verdict in self.verdicts
            for call, outcome in verdict.replays
            if outcome.passed and callee(call) == callee(failing)
        ]

    def seen_in_clean_batches(self) -> Extremes | None:
        seen = [extremes for verdict in self.clean if (extremes := verdict.extremes(self.site))]
        return functools.reduce(Extremes.joined, seen) if seen else None

    @property
    def other_bounds(self) -> set[int | None]:
        """The bounds that the op had in passing checks, beside the one that it failed at."""
        return bounds_at(self.verdicts, self.site) - {self.finding.bound}

    @property
    def has_changing_bound(self) -> bool:
        """Whether the size that the op indexes differs from batch to batch, or is an input's."""
        if self.other_bounds:
            return True
        if self.derivation.bound_line:
            return False
        return any(root.kind == "size" and root.path for root in self.derivation.bound_roots)

    def why_not_scannable(self) -> str | None:
        """Return why a dataset's samples cannot each be judged alone, or None if they can."""
        trace = self.trace
        is_too_long = trace.length and trace.length.actual
        if trace.made_by is None and (is_too_long or trace.placeholders):
            return None
        if self.finding.derived or not trace.is_copy_of_the_data:
            return (
                f"this fault's {self.op} does not take its values from the samples, "
                "so no scan can find it"
            )
        if self.other_bounds:
            return (
                f"the size that {self.op} indexes changes from batch to batch, "
                "so a sample cannot be judged alone"
            )
        return None

    def paths_holding(self, value: int) -> tuple[TreePath, ...]:
        return tuple(given.path for given in inputs_holding(self.trace.inputs, value))

    def derive(self, edits: tuple[Edit, ...] = (), output_size: int | None = None) -> Derivation:
        """Replay the call, and return how its fault was made, or else that size of its output."""
        call = self.fault.call
        if call is None:
            return Derivation()
        texts = {(line.file, line.number): line.text for line in self.sources.lines}
        wanted = Derive(texts, output_size)
        outcome = self.surveyor.replay(self.fault.batch, call, edits=edits, derive=wanted)
        if outcome.stop and outcome.stop.traceback:
            raise InternalError(outcome.stop.traceback)
        return outcome.derivation or Derivation()

    def flag(self, purpose: FlagPurpose) -> str | None:
        """Return the flag of the job's own command that sets this, if it has one."""
        return flag_for(purpose, self.sources.flags)

    @property
    def is_computed(self) -> bool:
        """Whether the derivation shows code that worked the index out, so no sample holds it."""
        source = self.source
        if self.can_be_replayed:
            is_given = source is not None and source.is_direct
            return self.derivation.index_line is not None and not is_given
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
        if self.role == "label" and not self.derivation.bound_line:
            return self.output_layer
        return None

    @cached_property
    def output_derivation(self) -> Derivation:
        """How the model's scores got the bound as their size, if they have it."""
        if self.can_be_replayed and not self.is_table:
            return self.derivation  # the call ends at this fault, so a replay would show the same
        edits: tuple[Edit, ...] = ()
        if self.is_table and self.derivation.layer is not None:
            # With the table grown, the call returns its scores, or fails in a loss that has them.
            edits = (Grow((self.derivation.layer,), self.bound, self.size_needed),)
        return self.derive(edits, output_size=self.bound)

    @property
    def bound_follows_a_layer(self) -> bool:
        """Whether a recorded op reads a table or scores, so that a wider layer raises its bound."""
        shape = self.finding.shape
        width = shape[-1] if shape else None
        return self.is_table or reads_scores(self.op, self.finding.operand, width)

    @property
    def like_layers(self) -> list[str]:
        """The other output layers that may as well have made the scores of a loss in the loop."""
        if self.role != "label" or self.can_be_replayed:
            return []
        return self.output_derivation.like_layers

    @cached_property
    def output_layer(self) -> str | None:
        """The layer that scores as many choices as the bound."""
        layer = self.output_derivation.layer
        if layer is not None and not self.model.is_part_of_a_table(layer):
            return layer
        return self.model.head_of(self.bound)


def _recorded_derivation(sources: SourcesRecord, finding: Finding) -> Derivation:
    """Return the lines that the job noted as the operand broke its rule."""
    wanted = finding.op, finding.source, finding.extremes
    for noted in sources.faults:
        if (noted.op, noted.source, noted.extremes) == wanted:
            names = [noted.index.rpartition(".")[2]] if noted.index else []
            return Derivation(noted.lines, index_names=names, indexed=noted.indexed)
    return Derivation()


def traced(study: FaultStudy) -> FaultStudy:
    """Return the study with its derivation and its trace, which each take a replay."""
    if study.can_be_replayed:
        derivation = study.derive()
    else:
        derivation = _recorded_derivation(study.sources, study.finding)
    finder = CaptureFinder(study.surveyor, study.fault, study.tokenizer)
    finder.weights_are_bad = study.weights.finite is False
    tracer = FaultTracer(finder, study.model, study.verdicts, derivation)
    # Filled in and not copied, since a copy would read the model and the tokenizer again.
    study.trace = tracer.trace()
    study.derivation = derivation
    return study
