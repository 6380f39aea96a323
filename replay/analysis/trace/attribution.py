"""From cells or rows of a tensor to the samples that they belong to.

A fault is found in an op's operand, but the user needs rows of their data. Between the two lie
the model, the training loop and the collate function. The replay's lineage leads from the operand
to cells of the call's inputs. This module takes those cells on to the loader's batch, by their
values (`align`), and from there to their samples, by how the batch was collated (`layout`).

For example, a loop passes `batch[:, :-1]` to the model, and cell [2, 5] of that input is out of
range. The input is a slice of the loader's batch and of no other field, that field's first axis
holds the samples, and so the third sample is blamed.

Where two readings of the evidence name different samples, none is named: a wrong row is worse.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ...frameworks.transformers_models import BATCH_FIRST_ARGUMENTS
from ...results.finding import Finding, Undecided
from ...results.sample import SampleRef
from ...shadow.edits import Axis, Resize
from ...store.files import DamagedRecord
from ...store.rank import Batch
from ...store.records import CallRecord
from ...store.tree import TreePath, leaves
from ..facts.inputs import (
    Input,
    axes_of_size,
    call_inputs,
    callee,
    got_the_batch,
    is_integer,
    values_at,
)
from ..facts.tokens import Vocabulary
from ..survey.surveyor import Surveyor
from ..survey.verdicts import Fault
from .align import ALTERED, EXACT, Match, align, align_by_order, keeps_order
from .collation import samples_holding
from .layout import LoadedBatch, SampleLayout, read_fetches
from .trace import Attribution, BatchCells, SamplePart, rows_with_any

LeafKey = tuple[int, TreePath]  # which of the step's loader batches, and where in it
FieldAndInput = tuple[np.ndarray, np.ndarray]
_REPEATS_FOR_A_MAPPING = 4


class SampleFinder:
    """Finds the samples behind a fault, from one step's tensors alone.

    Each ``by_`` method returns the samples that its kind of evidence shows, or None.
    """

    tokenizer: Vocabulary | None = None
    weights_are_bad = False
    is_generation = False
    may_be_another_batch = False  # the loader's batch is only assumed to be the step's

    def __init__(self, finding: Finding, inputs: list[Input], loaded: list[LoadedBatch]) -> None:
        self.finding = finding
        self.inputs = inputs
        self.loaded = loaded
        self.leaves: dict[LeafKey, np.ndarray] = {
            (number, path): values
            for number, batch in enumerate(loaded)
            for path, values in batch.arrays.items()
        }

    def batch_size(self) -> int | None:
        """Return the inputs' first dimension. Those that transformers names decide, if any."""
        shaped = [given for given in self.inputs if given.values.ndim]
        named = [given for given in shaped if given.name.endswith(BATCH_FIRST_ARGUMENTS)]
        sizes = {len(given.values) for given in named or shaped}
        return sizes.pop() if len(sizes) == 1 else None

    def source_of(self, match: Match) -> BatchCells:
        _, path = match.key
        return BatchCells(Input(path, None, self.leaves[match.key]), match.cells, match.offset)

    def layout_of(self, key: LeafKey) -> SampleLayout | None:
        number, path = key
        return self.loaded[number].layout(path)

    def find_in_loader(
        self, values: np.ndarray, wanted: np.ndarray, ignore: int | None = None
    ) -> list[Match]:
        return align(values, wanted, self.leaves, ignore)

    def find_input_in_loader(self, source: BatchCells) -> list[Match]:
        """Return where the loader had an input's cells.

        Few cells say little alone, so earlier batches count too.
        """
        values = source.values
        if matches := self.find_in_loader(values, source.mask):
            return matches
        for key, field in self.leaves.items():
            if field.shape != values.shape or not np.array_equal(field != values, source.mask):
                continue
            for before, after in self._in_all_batches(source, key):
                if np.array_equal(before, after) and before.min() != before.max():
                    return [Match(key, source.cells, ALTERED, written_over=True)]
        return []

    def axis_of_the_samples(self, size: int) -> tuple[Input, int] | None:
        """Return an input's axis of ``size``, if all such axes of the loader's hold the samples."""
        found = None
        for key, values in self.leaves.items():
            axes = axes_of_size(values.shape, size)
            if not axes:
                continue
            layout = self.layout_of(key)
            if layout is None or [layout.axis] != axes or self.loaded[key[0]].size != size:
                return None
            for given in self.inputs:
                if not found and np.array_equal(given.values, values):
                    found = given, axes[0]
        return found

    def was_made_by_loop(self, matches: list[Match]) -> bool:
        """Return whether the loop wrote the offenders, at places that the data did not choose."""
        if not matches or not all(match.written_over for match in matches):
            return False
        before = self.source_of(matches[0])
        if self.finding.allowed.offenders(before.held).all():
            return False  # one bad value became another
        mask = before.mask
        for values in self.leaves.values():
            if values.shape != mask.shape:
                continue
            is_mark = len(before.cells) > 1 or set(np.unique(values)) == {0, 1}
            if is_mark and np.array_equal(values == values[mask][0], mask):
                return False  # a mask or a pad id picked the places
        return True

    def by_source(self, source: BatchCells) -> Attribution | None:
        """Blame by cells of one of the call's inputs."""
        matches = self.find_input_in_loader(source)
        if self.was_made_by_loop(matches):
            return None
        return (
            self.by_matches(matches)
            or self._by_mapping(source)
            or self._by_token(source)
            or self._by_place(source)
        )

    def by_matches(self, matches: list[Match], operand_size: int = 0) -> Attribution | None:
        """Blame by cells of the loader's batch.

        Rival matches must name the same samples. Those that are each a part of the operand add up.
        """
        claims: dict[int | None, set[tuple[int, int]]] = defaultdict(set)
        parts: dict[int, SamplePart] = {}
        in_loader = None
        for number, match in enumerate(matches):
            layout = self.layout_of(match.key)
            if layout is None:
                continue
            in_loader = in_loader or self.source_of(match)
            values = self.leaves[match.key]
            is_joined_with_others = match.strength == ALTERED and values.size < operand_size
            claim = claims[None if layout.axis is None or is_joined_with_others else number]
            owners = layout.owner_of(values.shape, np.arange(values.size))
            for owner in map(int, np.unique(owners[match.cells])):
                claim.add((match.key[0], owner))
                cells = np.flatnonzero(owners == owner)
                parts.setdefault(owner, SamplePart(values.flat[cells], np.isin(cells, match.cells)))
        if len(set(map(frozenset, claims.values()))) != 1:
            return None
        _, claim = claims.popitem()
        samples = [self.loaded[batch].identify(sample) for batch, sample in sorted(claim)]
        return Attribution(samples, parts, in_loader)

    def _by_computed(self, matches: list[Match]) -> Attribution | None:
        """Blame by cells of the loader's batch from which the loop computed the offenders."""
        found = self.by_matches(matches)
        if found is None or found.in_loader is None:
            return None
        return replace(found, in_loader=replace(found.in_loader, copied=False))

    def _by_mapping(self, source: BatchCells) -> Attribution | None:
        """Blame for an input that the loop looked up, cell by cell, from a field of the batch."""
        for key, values in self.leaves.items():
            is_mapped = values.shape == source.values.shape and self._is_function_of(source, key)
            if is_mapped and (found := self._by_computed([Match(key, source.cells, EXACT)])):
                return found
        return None

    def by_arithmetic(self, operand: np.ndarray, wanted: np.ndarray) -> Attribution | None:
        """Blame for an operand that is a field of the batch, scaled, rounded or in buckets."""
        return self._by_computed(align_by_order(operand, wanted, self.leaves))

    def _is_function_of(self, source: BatchCells, key: LeafKey) -> bool:
        """Return whether each value of that field always became the same value of the input."""
        batches = self._in_all_batches(source, key)
        if not batches:
            return False
        pairs = np.concatenate([np.stack([old.ravel(), new.ravel()], 1) for old, new in batches])
        if keeps_order(pairs[:, 0], pairs[:, 1]):
            return True
        distinct = np.unique(pairs, axis=0)
        is_function = len(distinct) == len(np.unique(distinct[:, 0]))
        is_informative = len(np.unique(distinct[:, 1])) > 2
        repeats = len(pairs) - len(distinct)
        return is_function and is_informative and repeats >= _REPEATS_FOR_A_MAPPING

    def _by_token(self, source: BatchCells) -> Attribution | None:
        """Blame the texts that spell out the offending added token, for a loader of text."""
        value = self.finding.value
        if self.tokenizer is None or value not in self.tokenizer.added:
            return None
        token = self.tokenizer.token(value)
        if token is None or len(self.loaded) != 1 or source.mask.ndim != 2:
            return None
        holders = samples_holding(self.loaded[0].fetch, token)
        rows = int(source.mask.any(1).sum())
        if not holders or rows % len(holders):  # a prompt may be repeated for several completions
            return None
        return self._in_first_batch(holders)

    def _in_first_batch(self, samples: Iterable[int]) -> Attribution:
        return Attribution([self.loaded[0].identify(int(sample)) for sample in samples])

    def _by_place(self, source: BatchCells) -> Attribution | None:
        """Blame for an input whose rows are the batch's by convention."""
        values = source.values
        if not values.ndim or len(values) != self.batch_size():
            return None
        if not self._has_a_row_for_each_sample(source):
            return None
        mask = source.mask
        rows = rows_with_any(mask)
        found = self.by_rows(rows, by_convention=True)
        if found and values.ndim == 2 and not self.loaded:
            parts = {int(row): SamplePart(values[row], mask[row]) for row in np.flatnonzero(rows)}
            return replace(found, parts=parts)
        return found

    def _has_a_row_for_each_sample(self, source: BatchCells) -> bool:
        follows_transformers = any(i.name.endswith(BATCH_FIRST_ARGUMENTS) for i in self.inputs)
        is_batch_first = follows_transformers and len(source.tensor.path) == 1
        if not any(batch.shapes for batch in self.loaded):
            return is_batch_first or (source.values.ndim == 1 and len(self.inputs) > 1)
        # The loader gave numbers, so a value that no sample holds is the loop's own.
        ids = [field for field in self.leaves.values() if is_integer(field) and field.ndim > 1]
        if ids and source.copied:
            return is_batch_first and any(np.isin(source.held, field).any() for field in ids)
        return is_batch_first

    def by_rows(self, rows: np.ndarray, by_convention: bool = False) -> Attribution | None:
        """Blame by rows of a computed operand, if its first axis is shown to be the batch's."""
        if self.weights_are_bad:
            return None  # an earlier batch did that, and these samples are innocent
        if not self.loaded and (by_convention or self.finding.op == "multinomial"):
            return Attribution([SampleRef(batch_row=int(row)) for row in np.flatnonzero(rows)])
        if len(self.loaded) != 1 or self.may_be_another_batch or self._ran_on_other_data():
            return None
        owners = self.loaded[0].row_owners()
        if owners is None:
            return None
        if self.is_generation and len(rows) % len(owners) == 0:
            owners = np.repeat(owners, len(rows) // len(owners))  # each prompt's beams lie together
        if len(rows) != len(owners):
            return None
        if by_convention or self._first_axis_is_the_batch(len(rows)):
            return self._in_first_batch(np.unique(owners[rows]))
        return None

    def the_only_sample(self) -> Attribution | None:
        """Blame a batch's only sample, for a fault that is known to follow from the batch."""
        if len(self.loaded) != 1 or self.loaded[0].size != 1 or self.may_be_another_batch:
            return None
        return self._in_first_batch([0])

    def _first_axis_is_the_batch(self, count: int) -> bool:
        finding = self.finding
        if count not in finding.shape[1:] or count == 1 or finding.op == "multinomial":
            return True
        # Another axis has the same size. Replay with one sample fewer, and see which one shrinks.
        return (count - 1, *finding.shape[1:]) in self._shapes_with_fewer_samples(count)

    def _ran_on_other_data(self) -> bool:
        return False

    def _in_all_batches(self, source: BatchCells, key: LeafKey) -> list[FieldAndInput]:
        """Return that field of the loader's and that input, for each batch that has both."""
        return []

    def _shapes_with_fewer_samples(self, count: int) -> list[tuple[int, ...] | None]:
        """Return the shapes of the faulty operand and of the outputs, with one sample left out."""
        return []


class CaptureFinder(SampleFinder):
    """A finder for a fault in a capture, where other batches and replays are evidence too."""

    def __init__(
        self, surveyor: Surveyor, fault: Fault, tokenizer: Vocabulary | None = None
    ) -> None:
        loaded = read_fetches(fault.batch.fetches, tokenizer)
        super().__init__(fault.finding, call_inputs(fault.call), loaded)
        self.surveyor = surveyor
        self.fault = fault
        self.rank = surveyor.capture.rank(fault.batch.rank)
        self.tokenizer = tokenizer
        self.is_generation = fault.record.phase == "generate"
        self.may_be_another_batch = fault.batch.assumed_fetch

    @classmethod
    def for_undecided(
        cls, surveyor: Surveyor, batch: Batch, call: CallRecord, op: Undecided, value: int
    ) -> CaptureFinder:
        """Return a finder for a value that an undecided op may get."""
        bound = op.bound or 0
        finding = Finding(
            **vars(op.site),
            kind="index",
            shape=op.shape or (),
            dtype="int64",
            derived=False,
            value=value,
            position=(),
            bound=bound,
            low=0,
            high=bound - 1,
            ignore=None,
            count=1,
            min=value,
            max=value,
            unchecked=False,
        )
        return cls(surveyor, Fault(finding, batch, call))

    def _ran_on_other_data(self) -> bool:
        """Return whether the model got this batch earlier, and now gets others, such as fakes."""
        call = self.fault.call
        batch = self.fault.batch
        if call is None or call.phase == "generate" or got_the_batch(call, batch):
            return False
        earlier = (other for other in batch.calls if other.index < call.index)
        return callee(call) in map(callee, earlier)

    def _in_all_batches(self, source: BatchCells, key: LeafKey) -> list[FieldAndInput]:
        number, path = key
        index = self.fault.call.index if self.fault.call else 0
        pairs = []
        for batch in self.rank.batches:
            if len(batch.fetches) <= number or not batch.calls or batch.assumed_fetch:
                continue
            with contextlib.suppress(DamagedRecord):
                fetch = batch.fetches[number]
                before = LoadedBatch(fetch, fetch.arrays()).arrays.get(path)
                call = next((call for call in batch.calls if call.index == index), None)
                after = values_at(call_inputs(call), source.tensor.path)
                if before is not None and after is not None and before.shape == after.shape:
                    pairs.append((before, after))
        return pairs

    def _shapes_with_fewer_samples(self, count: int) -> list[tuple[int, ...] | None]:
        call = self.fault.call
        if call is None:
            return []
        axes = [Axis(leaf.path, 0) for leaf in leaves(call.inputs) if leaf.shape[:1] == (count,)]
        fewer = Resize(tuple(axes), most=count - 1)
        outcome = self.surveyor.replay(self.fault.batch, call, edits=(fewer,))
        site = self.finding.site.op_in_module
        operands = [op.shape for op in outcome.undecided if op.site.op_in_module == site]
        return [*operands, *outcome.output_shapes]
