"""Follow a fault from the op's operand back to the cells of the batch that it came from, and to their samples."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...cuda.table import takes_class_labels
from ...shadow.derivation.result import Derivation, InputWrite
from ...shadow.edits import is_within
from ...shadow.protocol import Lineage
from ..facts.fingerprint import Fingerprint
from ..facts.inputs import Input, call_inputs
from ..survey.verdicts import BatchVerdict, bounds_at
from .align import EXACT, SLICE, Match, align
from .attribution import Attributor
from .blame import counts_positions, rows_are_samples, samples_of, sources_of
from .counts import trace_count
from .length import is_longest_batch, longest_sample, measure_length, too_long_samples
from .makers import encoder_of, generated_part, sampler_of
from .role import Clues, names_positions, role_of
from .trace import Attribution, Role, Source, Trace, rows_with_any


class Tracer:
    def __init__(
        self,
        attributor: Attributor,
        model: Fingerprint,
        verdicts: list[BatchVerdict],
        derivation: Derivation,
    ) -> None:
        self.derivation = derivation
        self.rank = attributor.surveyor.capture.rank(attributor.fault.batch.rank)
        self.attributor, self.model, self.verdicts = attributor, model, verdicts
        self.fault, self.finding = attributor.fault, attributor.finding
        self.verdict = next(verdict for verdict in verdicts if verdict.batch is self.fault.batch)
        self.recorded: dict[
            str, np.ndarray
        ] = {}  # the operand, its offending rows and its twin, as far as they fit
        self.lineage: Lineage | None = None
        self.input_tables: frozenset[str] = frozenset()

    def trace(self) -> Trace:
        fault, attributor = self.fault, self.attributor
        if fault.recorded:
            self.recorded = fault.recorded.arrays()
        elif fault.call:
            outcome = attributor.surveyor.replay(
                fault.batch, fault.call, trace=True, weights=fault.weights
            )
            self.lineage, self.input_tables = outcome.lineage, outcome.input_tables
        operand = self.lineage.operand if self.lineage else self.recorded.get("operand")
        trace = Trace(attributor.inputs, operand, role=self._role(None))
        trace = replace(trace, is_input_table=self.finding.module in self.input_tables)
        if (
            fault.recorded and fault.recorded.where == "loader"
        ):  # it happened while the next batch was being made
            return trace
        if self.finding.kind == "count" and self.finding.operand == "mask":
            return self._unless_generated(trace_count(attributor, trace))
        if operand is not None and not self.finding.derived:
            return self._trace_cells(trace, operand)
        rows = self.recorded.get("rows")
        return trace if rows is None else replace(trace, attribution=attributor.by_rows(rows))

    def _trace_cells(self, trace: Trace, operand: np.ndarray) -> Trace:
        attributor, wanted = self.attributor, self.finding.allowed.offenders(operand)
        if not wanted.any():
            return trace
        matches: list[Match] = []
        if self.lineage and not self.fault.weights:  # a replay with weights keeps no tape to follow
            sources = sources_of(attributor, self.lineage, wanted) or self._among_arrays(
                operand, wanted
            )
        elif operand.dtype.kind == "f" and attributor.weights_are_bad:
            sources = []
        else:
            matches = attributor.find_in_loader(operand, wanted, self.finding.ignore)
            sources = [attributor.source_of(matches[0])] if matches else []
            sources = sources or self._among_inputs(operand, wanted, attributor.inputs)
        source = sources[0] if sources else None
        trace = replace(trace, source=source)
        if as_length := self._trace_length(trace, operand, wanted):
            return as_length
        trace = replace(trace, role=self._role(source))
        if write := self._repeated_write():
            return replace(trace, made_by="loop", repeated_write=write)
        if source is None:
            return self._without_source(trace, operand, wanted)
        if self._was_generated(source):
            return replace(trace, made_by="generation")
        in_loader = matches or attributor.find_input_in_loader(source)
        if attributor.was_made_by_loop(in_loader):
            return replace(trace, made_by="loop")
        if matches:
            found = attributor.by_matches(
                matches + self._same_fault_in_other_samples(matches[0]), operand.size
            )
            return replace(trace, attribution=found)
        if not in_loader and (made := self._from_another_model(trace, source)):
            return made
        return self._with_samples_of(trace, sources)

    def _unless_generated(self, trace: Trace) -> Trace:
        """For a count: the placeholders that are too many may lie in what a model generated."""
        source, share = trace.source, trace.placeholders
        if source is None or share is None:
            return trace
        maker = generated_part(
            self.rank, self.fault, source.tensor.values, list(self.attributor.leaves.values())
        )
        if maker is None or (source.mask[:, : maker.prompt_length].sum(1) > share.allowed).any():
            return trace
        return replace(trace, made_by="model", maker=maker, attribution=None)

    def _from_another_model(self, trace: Trace, source: Source) -> Trace | None:
        """For an input that the loader did not give."""
        attributor, values = self.attributor, source.tensor.values
        maker = generated_part(self.rank, self.fault, values, list(attributor.leaves.values()))
        if maker:
            is_in_a_prompt = source.mask[:, : maker.prompt_length].any()
            return None if is_in_a_prompt else replace(trace, made_by="model", maker=maker)
        if (
            not attributor.loaded
            and self.finding.value >= 0
            and (maker := sampler_of(self.rank, self.fault))
        ):
            return replace(trace, made_by="model", maker=maker)
        if maker := encoder_of(self.rank, self.fault, self.verdict, values.shape):
            rows = attributor.by_rows(rows_with_any(source.mask), by_convention=True)
            return replace(trace, maker=maker, attribution=attributor.by_source(source) or rows)
        return None

    def _repeated_write(self) -> InputWrite | None:
        """The model's write into its input, if undoing it once brings the input into the range of clean calls."""
        clean = [
            call
            for verdict in self.verdicts
            if verdict.status == "clean"
            for call in verdict.batch.calls
        ]
        for write in self.derivation.writes:
            given = next(
                (given.values for given in self.attributor.inputs if given.path == write.path), None
            )
            if (
                given is None
                or given.shape != write.after.shape
                or np.array_equal(given, write.after)
            ):
                continue
            usual = [
                i.values
                for call in clean
                for i in call_inputs(call)
                if i.path == write.path and i.values.size
            ]
            undone = 2 * given.astype(np.int64) - write.after
            if (
                usual
                and undone.min() >= min(0, *map(np.min, usual))
                and undone.max() <= max(map(np.max, usual))
            ):
                changed = given != write.after
                if given[changed].min() > 0 and changed.sum() > 2:
                    return write
        return None

    def _among_arrays(self, operand: np.ndarray, wanted: np.ndarray) -> list[Source]:
        """For NumPy arrays and lists, which become tensors without any op that a tape could follow."""
        paths = [
            root.path for root in self.derivation.index_roots if root.kind == "input" and root.path
        ]
        taped = self.lineage.depends_on if self.lineage else ()
        inputs = [given for given in self.attributor.inputs if given.key not in taped]
        named = [given for given in inputs if any(is_within(given.path, path) for path in paths)]
        if found := self._among_inputs(operand, wanted, named):
            return found
        if (
            self.derivation.index_line is None or len(paths) == 1
        ):  # as where the model pads the lists itself
            holding = (
                Source(given, np.flatnonzero(np.isin(given.values, operand[wanted])))
                for given in named
            )
            return [source for source in holding if len(source.cells)]
        return []

    def _among_inputs(
        self, operand: np.ndarray, wanted: np.ndarray, inputs: list[Input]
    ) -> list[Source]:
        matches = align(
            operand,
            wanted,
            {n: given.values for n, given in enumerate(inputs)},
            self.finding.ignore,
        )
        return [Source(inputs[match.key], match.cells, match.offset) for match in matches[:1]]

    def _with_samples_of(self, trace: Trace, sources: list[Source]) -> Trace:
        attribution = samples_of(self.attributor, sources)
        if not rows_are_samples(self.lineage, sources, attribution):
            return replace(trace, source=None)
        in_loader = attribution.in_loader if attribution else None
        if in_loader and in_loader.is_bucketed and trace.role.evidence == "seems":
            trace = replace(trace, role=Role())  # buckets of a measurement only look like tokens
        return replace(
            trace, attribution=attribution, rounded_to=self._rounded_to(sources[0], attribution)
        )

    def _rounded_to(self, source: Source, attribution: Attribution | None) -> str | None:
        """The dtype that made an offender of a float that was in range."""
        given = attribution.in_loader if attribution and attribution.in_loader else source
        if given.held.dtype.kind != "f" or self.finding.allowed.offenders(given.held).any():
            return None
        is_near = abs(float(given.held[0]) - self.finding.value) <= abs(self.finding.value) / 128
        return self.lineage.rounded_to if self.lineage and is_near else None

    def _trace_length(self, trace: Trace, operand: np.ndarray, wanted: np.ndarray) -> Trace | None:
        source, lineage, attributor = trace.source, self.lineage, self.attributor
        depends_on = lineage.depends_on if lineage else ()
        role = names_positions(source) if source else None
        if role is None and counts_positions(source, lineage):
            role = Role("position")
        if role is None or self.finding.kind != "index":
            return None
        length = measure_length(attributor, operand, wanted, depends_on)
        if length is None:
            return None
        if length.actual and (axis := attributor.axis_of_the_samples(length.actual)):
            return replace(trace, source=None, sample_axis=axis)
        attribution = too_long_samples(attributor, length, wanted, source, depends_on)
        if attribution is None and (
            self._bound_follows_the_batch() or is_longest_batch(self.fault.batch, self.verdicts)
        ):
            attribution = attributor.the_only_sample() or longest_sample(attributor, self.verdicts)
        source = source if source and source.copied else None
        if self._bound_follows_the_batch() and self.fault.recorded:
            return replace(
                trace, source=source, attribution=attribution
            )  # the table is short, not the input long
        return replace(trace, source=source, role=role, length=length, attribution=attribution)

    def _bound_follows_the_batch(self) -> bool:
        return bool(bounds_at(self.verdicts, self.finding.site) - {self.finding.bound, None})

    def _without_source(self, trace: Trace, operand: np.ndarray, wanted: np.ndarray) -> Trace:
        attributor, finding = self.attributor, self.finding
        found = None
        if (
            not attributor.loaded
            and takes_class_labels(finding.op)
            and operand.shape == (attributor.batch_size(),)
        ):
            found = attributor.by_rows(wanted, by_convention=True)
        elif rows := self._by_probes(operand, wanted):
            return replace(trace, attribution=rows, role=self._role(None, from_loader=True))
        elif (
            self.fault.recorded
            and operand.dtype.kind != "f"
            and (scaled := attributor.by_arithmetic(operand, wanted))
        ):
            return replace(trace, source=scaled.in_loader, attribution=scaled)
        elif (
            (self.fault.recorded or self.fault.weights)
            and wanted.ndim
            and self._depends_on_weights(operand)
        ):
            found = self._by_twin(wanted) or attributor.by_rows(rows_with_any(wanted))
        return replace(trace, attribution=found)

    def _by_probes(self, operand: np.ndarray, wanted: np.ndarray) -> Attribution | None:
        """For an operand that is a field of the batch which was too large to keep whole."""
        for loaded in self.attributor.loaded:
            owners = loaded.owners_by_probes(operand)
            if owners is not None:
                rows = wanted.reshape(len(owners), -1).any(1)
                return Attribution(
                    [loaded.identify(int(sample)) for sample in np.unique(owners[rows])]
                )
        return None

    def _by_twin(self, wanted: np.ndarray) -> Attribution | None:
        """A loss's target lies as its input does, and can be found in the batch."""
        twin = self.recorded.get("twin")
        if twin is None or self.attributor.weights_are_bad:
            return None
        matches = self.attributor.find_in_loader(twin, wanted)
        return (
            self.attributor.by_matches(matches)
            if matches and matches[0].strength <= SLICE
            else None
        )

    def _depends_on_weights(self, operand: np.ndarray) -> bool:
        undecided = (
            op.site.op_in_module for outcome in self.verdict.outcomes for op in outcome.undecided
        )
        return operand.dtype.kind == "f" or self.finding.site.op_in_module in undecided

    def _was_generated(self, source: Source) -> bool:
        """An id that generation put in, as a start or pad token, and that no prompt holds."""
        call = self.fault.call
        if call is None or call.phase != "generate" or call.index == 0 or source.tensor.key is None:
            return False
        return not any(
            np.isin(source.held, given.values).any()
            for given in call_inputs(self.fault.batch.calls[0])
        )

    def _same_fault_in_other_samples(self, match: Match) -> list[Match]:
        """A loop over samples stops at the first bad one. The others count too, if the bound is the same for all."""
        number, path = match.key
        loaded = self.attributor.loaded[number]
        if bounds_at(self.verdicts, self.finding.site) != {self.finding.bound} or match.offset:
            return []
        others = [other for other in loaded.same_field_of_each_sample(path) if other != path]
        offenders = {
            other: np.flatnonzero(self.finding.allowed.offenders(loaded.arrays[other]))
            for other in others
        }
        return [
            Match((number, other), cells, EXACT) for other, cells in offenders.items() if len(cells)
        ]

    def _role(self, source: Source | None, from_loader: bool = False) -> Role:
        attributor = self.attributor
        firsts = [given.values for given in attributor.inputs[:1]] or list(
            attributor.leaves.values()
        )[:1]
        is_first_input = source is not None and any(
            np.array_equal(source.tensor.values, first) for first in firsts
        )
        if source is not None and source.tensor.key is None:
            from_loader = not any(
                np.array_equal(source.tensor.values, given.values) for given in attributor.inputs
            )
        # Where the op comes before the model's call, as in mixup, another batch shows what the model gives.
        outcomes = self.verdict.outcomes or next(
            (other.outcomes for other in self.verdicts if other.outcomes), []
        )
        outputs = [shape for outcome in outcomes[-1:] for shape in outcome.output_shapes]
        scores = any(
            self.finding.bound in (shape[1], shape[-1]) for shape in outputs if len(shape) > 1
        )
        picks_a_score = (
            from_loader
            and scores
            and self.finding.module is None
            and self.finding.op != "embedding"
        )
        clues = Clues(
            finding=self.finding,
            source=source,
            model=self.model,
            tokenizer=attributor.tokenizer,
            input_tables=self.input_tables,
            names=self.derivation.index_names,
            is_first_input=is_first_input,
            picks_a_score=picks_a_score,
            has_a_loss=self._has_a_loss(),
        )
        return role_of(clues)

    def _has_a_loss(self) -> bool:
        """Whether the job trains, or scores its outputs against classes."""
        calls = [call for batch in self.rank.batches for call in batch.calls]
        if not calls or any(
            call.training is not False and call.grad is not False for call in calls
        ):
            return True
        return any(
            takes_class_labels(op) for verdict in self.verdicts for op, _ in verdict.counts()
        )
