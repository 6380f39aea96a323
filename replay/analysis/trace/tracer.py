"""Follow a fault from the op's operand back to the cells of the batch, and to their samples.

A replayed fault has a lineage, which names the input cells that each offending value came from.
A fault that the recorder saw has only its operand, so its cells are searched for by value. Either
way, the cells may turn out to be no sample's: the operand counts positions of an input that is too
long, or generation, the loop or another model made the value. Those cases are ruled out first, so
that no innocent sample is blamed.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...cuda.table import takes_class_labels
from ...shadow.edits import is_within
from ...shadow.protocol import Derivation, InputWrite, Lineage, may_score
from ..facts.fingerprint import Fingerprint
from ..facts.inputs import Input, call_inputs, calls_in, first_inputs, is_float, values_at
from ..survey.verdicts import BatchVerdict, bounds_at, check_counts, clean_batches
from .align import EXACT, SLICE, Match, align
from .attribution import CaptureFinder
from .blame import cells_behind, counts_positions, rows_are_samples, samples_of, trace_count
from .length import is_longest_batch, longest_sample, measure_length, too_long_samples
from .makers import encoder_of, generated_part, sampler_of
from .role import Clues, names_positions, role_of
from .trace import Attribution, BatchCells, Maker, Role, Trace, rows_with_any

_NEAR = 128  # rounding to bfloat16 moves a value by less than one part in so many


class FaultTracer:
    """The search for one fault's `Trace`."""

    def __init__(
        self,
        finder: CaptureFinder,
        model: Fingerprint,
        verdicts: list[BatchVerdict],
        derivation: Derivation,
    ) -> None:
        self.finder = finder
        self.model = model
        self.verdicts = verdicts
        self.derivation = derivation
        self.rank = finder.rank
        self.fault = finder.fault
        self.finding = finder.finding
        self.verdict = next(verdict for verdict in verdicts if verdict.batch is self.fault.batch)
        # What the recorder kept: the operand, its offending rows, and a loss's other operand.
        self.recorded: dict[str, np.ndarray] = {}
        self.lineage: Lineage | None = None
        self.input_tables: frozenset[str] = frozenset()

    def trace(self) -> Trace:
        fault = self.fault
        finder = self.finder
        if fault.recorded:
            self.recorded = fault.recorded.arrays()
        elif fault.call:
            replay = finder.surveyor.replay
            outcome = replay(fault.batch, fault.call, trace=True, weights=fault.weights)
            self.lineage = outcome.lineage
            self.input_tables = outcome.input_tables
        operand = self.lineage.operand if self.lineage else self.recorded.get("operand")
        is_input_table = self.finding.module in self.input_tables
        trace = Trace(finder.inputs, operand, role=self._role(None), is_input_table=is_input_table)
        if fault.recorded and fault.recorded.where == "loader":
            return trace  # it happened while the next batch was being made
        if self.finding.kind == "count" and self.finding.operand == "mask":
            return self._unless_generated(trace_count(finder, trace))
        if operand is not None and not self.finding.derived:
            return self._trace_cells(trace, operand)
        if "rows" in self.recorded:
            return replace(trace, attribution=finder.by_rows(self.recorded["rows"]))
        return trace

    def _trace_cells(self, trace: Trace, operand: np.ndarray) -> Trace:
        finder = self.finder
        wanted = self.finding.allowed.offenders(operand)
        if not wanted.any():
            return trace
        sources, matches = self._find_cells(operand, wanted)
        source = sources[0] if sources else None
        trace = replace(trace, source=source)
        if as_length := self._trace_length(trace, operand, wanted):
            return as_length
        trace = replace(trace, role=self._role(source))
        if write := next(filter(self._is_repeated, self.derivation.writes), None):
            return replace(trace, made_by="loop", repeated_write=write)
        if source is None:
            return self._without_source(trace, operand, wanted)
        if self._was_generated(source):
            return replace(trace, made_by="generation")
        in_loader = matches or finder.find_input_in_loader(source)
        if finder.was_made_by_loop(in_loader):
            return replace(trace, made_by="loop")
        if matches:
            matches += self._same_fault_in_other_samples(matches[0])
            return replace(trace, attribution=finder.by_matches(matches, operand.size))
        if not in_loader and (made := self._from_another_model(trace, source)):
            return made
        return self._with_samples_of(trace, sources)

    def _find_cells(
        self, operand: np.ndarray, wanted: np.ndarray
    ) -> tuple[list[BatchCells], list[Match]]:
        """Return the offenders' cells, and the matches if they were found in the loader's batch."""
        finder = self.finder
        if self.lineage and not self.fault.weights:  # a replay with weights keeps no tape to follow
            sources = cells_behind(finder, self.lineage, wanted)
            return sources or self._among_arrays(operand, wanted, self.lineage), []
        if is_float(operand) and finder.weights_are_bad:
            return [], []
        if matches := finder.find_in_loader(operand, wanted, self.finding.ignore):
            return [finder.source_of(matches[0])], matches
        return self._among_inputs(operand, wanted, finder.inputs), []

    def _generator_of(self, source: BatchCells) -> Maker | None:
        return generated_part(self.rank, self.fault, source.values, self.finder.leaves.values())

    def _unless_generated(self, trace: Trace) -> Trace:
        """Clear the samples of a count, if a model generated the placeholders that are too many."""
        source = trace.source
        if source is None or trace.placeholders is None:
            return trace
        maker = self._generator_of(source)
        if maker is None:
            return trace
        in_prompts = source.mask[:, : maker.prompt_length].sum(1)
        if (in_prompts > trace.placeholders.allowed).any():
            return trace
        return replace(trace, made_by="model", maker=maker, attribution=None)

    def _from_another_model(self, trace: Trace, source: BatchCells) -> Trace | None:
        """Return the trace of an input that the loader did not give, if a model made it."""
        finder = self.finder
        if maker := self._generator_of(source):
            is_in_a_prompt = source.mask[:, : maker.prompt_length].any()
            return None if is_in_a_prompt else replace(trace, made_by="model", maker=maker)
        may_be_drawn = not finder.loaded and self.finding.value >= 0
        if may_be_drawn and (maker := sampler_of(self.rank, self.fault)):
            return replace(trace, made_by="model", maker=maker)
        if maker := encoder_of(self.rank, self.fault, self.verdict, source.values.shape):
            rows = finder.by_rows(rows_with_any(source.mask), by_convention=True)
            return replace(trace, maker=maker, attribution=finder.by_source(source) or rows)
        return None

    def _is_repeated(self, write: InputWrite) -> bool:
        """Return whether undoing the model's write once gives an input like the clean calls'."""
        given = values_at(self.finder.inputs, write.path)
        if given is None or given.shape != write.after.shape:
            return False
        changed = given[given != write.after]
        if changed.size <= 2 or not changed.min() > 0:
            return False
        clean_calls = calls_in(clean_batches(self.verdicts))
        clean = (values_at(call_inputs(call), write.path) for call in clean_calls)
        usual = [values for values in clean if values is not None and values.size]
        if not usual:
            return False
        lowest = min(0, *map(np.min, usual))
        highest = max(map(np.max, usual))
        undone = 2 * given.astype(np.int64) - write.after
        return bool(lowest <= undone.min() and undone.max() <= highest)

    def _among_arrays(
        self, operand: np.ndarray, wanted: np.ndarray, lineage: Lineage
    ) -> list[BatchCells]:
        """Search NumPy arrays and lists, which become tensors by no op that a tape could follow."""
        roots = self.derivation.index_roots
        paths = [root.path for root in roots if root.kind == "input" and root.path]
        untaped = [given for given in self.finder.inputs if given.key not in lineage.depends_on]
        named = [given for given in untaped if any(is_within(given.path, path) for path in paths)]
        if found := self._among_inputs(operand, wanted, named):
            return found
        if self.derivation.index_line and len(paths) != 1:
            return []
        for given in named:  # as where the model pads the lists itself
            cells = np.flatnonzero(np.isin(given.values, operand[wanted]))
            if len(cells):
                found.append(BatchCells(given, cells))
        return found

    def _among_inputs(
        self, operand: np.ndarray, wanted: np.ndarray, inputs: list[Input]
    ) -> list[BatchCells]:
        arrays = {given: given.values for given in inputs}
        matches = align(operand, wanted, arrays, self.finding.ignore)
        return [BatchCells(match.key, match.cells, match.offset) for match in matches[:1]]

    def _with_samples_of(self, trace: Trace, sources: list[BatchCells]) -> Trace:
        attribution = samples_of(self.finder, sources)
        if not rows_are_samples(self.lineage, sources, attribution):
            return replace(trace, source=None)
        trace = replace(trace, attribution=attribution)
        if trace.in_loader and trace.in_loader.is_bucketed and trace.role.evidence == "seems":
            trace = replace(trace, role=Role())  # buckets of a measurement only look like tokens
        return replace(trace, rounded_to=self._rounded_to(trace.in_loader or sources[0]))

    def _rounded_to(self, given: BatchCells) -> str | None:
        """Return the dtype that made an offender of a float that was in range."""
        if not is_float(given.held) or self.finding.allowed.offenders(given.held).any():
            return None
        value = self.finding.value
        is_near = abs(float(given.held[0]) - value) <= abs(value) / _NEAR
        return self.lineage.rounded_to if self.lineage and is_near else None

    def _trace_length(self, trace: Trace, operand: np.ndarray, wanted: np.ndarray) -> Trace | None:
        """Return the trace of an operand that numbers positions, or None for any other."""
        finder = self.finder
        source = trace.source
        role = names_positions(source) if source else None
        if role is None and counts_positions(source, self.lineage):
            role = Role("position")
        if role is None or self.finding.kind != "index":
            return None
        depends_on = self.lineage.depends_on if self.lineage else ()
        length = measure_length(finder, operand, wanted, depends_on)
        if length is None:
            return None
        if length.actual and (axis := finder.axis_of_the_samples(length.actual)):
            return replace(trace, source=None, sample_axis=axis)
        bound_changes = bounds_at(self.verdicts, self.finding.site) - {self.finding.bound, None}
        clean = clean_batches(self.verdicts)
        blamed = too_long_samples(finder, length, wanted, source, depends_on)
        if blamed is None and (bound_changes or is_longest_batch(self.fault.batch, clean)):
            blamed = finder.the_only_sample() or longest_sample(finder, clean)
        trace = replace(trace, attribution=blamed)
        if source and not source.copied:
            trace = replace(trace, source=None)
        if bound_changes and self.fault.recorded:
            return trace  # the table is short, and not the input long
        return replace(trace, role=role, length=length)

    def _without_source(self, trace: Trace, operand: np.ndarray, wanted: np.ndarray) -> Trace:
        """Return the trace of an operand whose values are in no tensor that was kept."""
        finder = self.finder
        fault = self.fault
        is_one_each = operand.shape == (finder.batch_size(),)
        if is_one_each and not finder.loaded and takes_class_labels(self.finding.op):
            return replace(trace, attribution=finder.by_rows(wanted, by_convention=True))
        if found := self._by_probes(operand, wanted):
            return replace(trace, attribution=found, role=self._role(None, from_loader=True))
        may_be_scaled = fault.recorded and not is_float(operand)
        if may_be_scaled and (found := finder.by_arithmetic(operand, wanted)):
            return replace(trace, source=found.in_loader, attribution=found)
        has_true_values = fault.recorded or fault.weights
        if has_true_values and wanted.ndim and self._depends_on_weights(operand):
            found = self._by_target(wanted) or finder.by_rows(rows_with_any(wanted))
        return replace(trace, attribution=found)

    def _by_probes(self, operand: np.ndarray, wanted: np.ndarray) -> Attribution | None:
        """Blame for an operand that is a field of the batch which was too large to keep whole."""
        for loaded in self.finder.loaded:
            owners = loaded.owners_by_probes(operand)
            if owners is not None:
                rows = wanted.reshape(len(owners), -1).any(1)
                samples = np.unique(owners[rows]).tolist()
                return Attribution(list(map(loaded.identify, samples)))
        return None

    def _by_target(self, wanted: np.ndarray) -> Attribution | None:
        """Blame for a loss's input by its target, which lies alike and is in the batch."""
        target = self.recorded.get("twin")
        if target is None or self.finder.weights_are_bad:
            return None
        matches = self.finder.find_in_loader(target, wanted)
        if matches and matches[0].strength <= SLICE:
            return self.finder.by_matches(matches)
        return None

    def _depends_on_weights(self, operand: np.ndarray) -> bool:
        undecided = (op for outcome in self.verdict.outcomes for op in outcome.undecided)
        sites = (op.site.op_in_module for op in undecided)
        return is_float(operand) or self.finding.site.op_in_module in sites

    def _was_generated(self, source: BatchCells) -> bool:
        """Return whether generation put the id in, as a start or pad token that no prompt holds."""
        call = self.fault.call
        if call is None or call.phase != "generate" or call.index == 0 or source.tensor.key is None:
            return False
        prompts = first_inputs(self.fault.batch)
        return not any(np.isin(source.held, given.values).any() for given in prompts)

    def _same_fault_in_other_samples(self, match: Match) -> list[Match]:
        """Return the offenders after the first, at which a loop over the samples stopped.

        They count only if the bound is the same for all.
        """
        number, path = match.key
        loaded = self.finder.loaded[number]
        if bounds_at(self.verdicts, self.finding.site) != {self.finding.bound} or match.offset:
            return []
        matches = []
        for other in loaded.same_field_of_each_sample(path):
            cells = np.flatnonzero(self.finding.allowed.offenders(loaded.arrays[other]))
            if other != path and len(cells):
                matches.append(Match((number, other), cells, EXACT))
        return matches

    def _role(self, source: BatchCells | None, from_loader: bool = False) -> Role:
        finder = self.finder
        inputs = [given.values for given in finder.inputs]
        is_first_input = False
        if source:
            firsts = (inputs or list(finder.leaves.values()))[:1]
            is_first_input = _is_among(source.values, firsts)
            if source.tensor.key is None:
                from_loader = not _is_among(source.values, inputs)
        clues = Clues(
            finding=self.finding,
            source=source,
            model=self.model,
            tokenizer=finder.tokenizer,
            input_tables=self.input_tables,
            names=self.derivation.index_names,
            is_first_input=is_first_input,
            picks_a_score=from_loader and self._indexes_the_scores(),
            has_a_loss=self._has_a_loss(),
        )
        return role_of(clues)

    def _indexes_the_scores(self) -> bool:
        """Return whether the op is the loop's, and has the model's count of scores as its bound."""
        bound = self.finding.bound
        if bound is None or self.finding.module is not None or self.finding.op == "embedding":
            return False
        # Where the op comes before the call, as in mixup, another batch shows the model's output.
        for verdict in (self.verdict, *self.verdicts):
            if verdict.outcomes:
                shapes = verdict.outcomes[-1].output_shapes
                return any(may_score(shape, bound) for shape in shapes)
        return False

    def _has_a_loss(self) -> bool:
        """Return whether the job trains, or scores its outputs against classes."""
        calls = calls_in(self.rank.batches)
        only_infers = all(call.training is False or call.grad is False for call in calls)
        if not calls or not only_infers:
            return True
        return any(takes_class_labels(op) for op, _ in check_counts(self.verdicts))


def _is_among(values: np.ndarray, arrays: list[np.ndarray]) -> bool:
    return any(np.array_equal(values, other) for other in arrays)
