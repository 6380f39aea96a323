"""From cells or rows of a tensor to the samples that they belong to. A wrong row is worse than none."""

from __future__ import annotations

import contextlib
from dataclasses import replace

import numpy as np

from ...frameworks.transformers_models import BATCH_FIRST_ARGUMENTS
from ...results.diagnosis import SampleRef
from ...results.finding import Finding, Undecided
from ...shadow.edits import Axis, Resize
from ...store.files import DamagedRecord
from ...store.rank import Batch
from ...store.records import CallRecord
from ...store.tree import TreePath, leaves
from ..facts.inputs import Input, call_inputs
from ..facts.tokens import Tokenizer
from ..survey.surveyor import Surveyor
from ..survey.verdicts import Fault
from .align import ALTERED, EXACT, Match, align, align_by_order, keeps_order
from .layout import LoadedBatch
from .texts import samples_holding
from .trace import Attribution, Sequence, Source, rows_with_any

LeafKey = tuple[int, TreePath]  # which of the step's loader batches, and where in it
_REPEATS_FOR_A_MAPPING = 4


class SampleFinder:
    """Finds the samples behind a fault, from one step's tensors alone.

    Each ``by_`` method returns the samples that its kind of evidence shows, or None.
    """

    tokenizer: Tokenizer | None = None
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
        """The first dimension of the call's inputs: of those that transformers names, or else of all."""
        shaped = [given for given in self.inputs if given.values.ndim]
        named = [given for given in shaped if given.name.endswith(BATCH_FIRST_ARGUMENTS)]
        sizes = {len(given.values) for given in named or shaped}
        return sizes.pop() if len(sizes) == 1 else None

    def source_of(self, match: Match) -> Source:
        return Source(Input(match.key[1], None, self.leaves[match.key]), match.cells, match.offset)

    def find_in_loader(
        self, values: np.ndarray, wanted: np.ndarray, ignore: int | None = None
    ) -> list[Match]:
        return align(values, wanted, self.leaves, ignore)

    def find_input_in_loader(self, source: Source) -> list[Match]:
        """Where the loader had an input's cells. Few cells say little alone, so earlier batches count too."""
        values, mask = source.tensor.values, source.mask
        if matches := self.find_in_loader(values, mask):
            return matches
        for key, field in self.leaves.items():
            if field.shape == values.shape and np.array_equal(field != values, mask):
                unchanged = [
                    before
                    for before, after in self._in_all_batches(source, key)
                    if np.array_equal(before, after)
                ]
                if any(before.min() != before.max() for before in unchanged):
                    return [Match(key, source.cells, ALTERED, written_over=True)]
        return []

    def axis_of_the_samples(self, size: int) -> tuple[Input, int] | None:
        """An input's axis of ``size``, if every axis of that size in the loader's batch holds its samples."""
        found = None
        for (number, path), values in self.leaves.items():
            axes = [axis for axis, length in enumerate(values.shape) if length == size]
            layout = self.loaded[number].layout(path) if axes else None
            if axes and (
                layout is None or [layout.axis] != axes or self.loaded[number].size != size
            ):
                return None
            same = (given for given in self.inputs if axes and np.array_equal(given.values, values))
            found = found or next(((given, axes[0]) for given in same), None)
        return found

    def was_made_by_loop(self, matches: list[Match]) -> bool:
        """Whether the loop wrote the offenders over the loader's values, at places that the data did not choose."""
        if not matches or not all(match.written_over for match in matches):
            return False
        held = self.source_of(matches[0])
        if self.finding.allowed.offenders(held.held).all():
            return False  # one bad value became another
        for values in self.leaves.values():
            if values.shape == held.mask.shape:
                chosen_by = values[held.mask][0]
                is_mark = len(held.cells) > 1 or set(np.unique(values)) == {0, 1}
                if is_mark and np.array_equal(values == chosen_by, held.mask):
                    return False  # a mask or a pad id picked the places
        return True

    def by_source(self, source: Source) -> Attribution | None:
        """For cells of one of the call's inputs."""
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
        """Rival places must name the same samples. Tensors that each belong to one sample add up."""
        claims: dict[int | None, set[tuple[int, int]]] = {}
        sequences: dict[int, Sequence] = {}
        in_loader = None
        for number, match in enumerate(matches):
            batch, path = match.key
            layout, values = self.loaded[batch].layout(path), self.leaves[match.key]
            if layout is None:
                continue
            owners = np.unique(layout.owner_of(values.shape, match.cells))
            is_part = layout.axis is None or (
                match.strength == ALTERED and values.size < operand_size
            )
            claims.setdefault(None if is_part else number, set()).update(
                (batch, int(owner)) for owner in owners
            )
            in_loader = in_loader or self.source_of(match)
            all_owners = layout.owner_of(values.shape, np.arange(values.size))
            for owner in owners:
                mine = np.flatnonzero(all_owners == owner)
                sequences.setdefault(
                    int(owner), Sequence(values.reshape(-1)[mine], np.isin(mine, match.cells))
                )
        if len({frozenset(claim) for claim in claims.values()}) != 1:
            return None
        samples = [
            self.loaded[batch].identify(sample) for batch, sample in sorted(claims.popitem()[1])
        ]
        return Attribution(samples, sequences, in_loader)

    def _by_mapping(self, source: Source) -> Attribution | None:
        """For an input that the loop looked up, cell by cell, from a field of the loader's batch."""
        shape = source.tensor.values.shape
        for key, values in self.leaves.items():
            if values.shape == shape and self._is_function_of(source, key):
                found = self.by_matches([Match(key, source.cells, EXACT)])
                if found and found.in_loader:
                    return replace(found, in_loader=replace(found.in_loader, copied=False))
        return None

    def by_arithmetic(self, operand: np.ndarray, wanted: np.ndarray) -> Attribution | None:
        """For an operand that the loop scaled, rounded or put into buckets, from a field of the loader's batch."""
        found = self.by_matches(align_by_order(operand, wanted, self.leaves))
        if found is None or found.in_loader is None:
            return None
        return replace(found, in_loader=replace(found.in_loader, copied=False))

    def _is_function_of(self, source: Source, key: LeafKey) -> bool:
        """Whether each value of that field always became the same value of the input, in all recorded batches."""
        batches = self._in_all_batches(source, key)
        pairs = [np.stack([before.reshape(-1), after.reshape(-1)], 1) for before, after in batches]
        if not pairs:
            return False
        seen = np.concatenate(pairs)
        if keeps_order(seen[:, 0], seen[:, 1]):
            return True
        distinct = np.unique(seen, axis=0)
        is_function = len(distinct) == len(np.unique(distinct[:, 0]))
        is_informative = len(np.unique(distinct[:, 1])) > 2
        return (
            is_function and is_informative and len(seen) - len(distinct) >= _REPEATS_FOR_A_MAPPING
        )

    def _by_token(self, source: Source) -> Attribution | None:
        """For a loader that yields text: the samples that spell out the offending added token."""
        tokenizer, value = self.tokenizer, self.finding.value
        token = tokenizer.token(value) if tokenizer and value in tokenizer.added else None
        if token is None or len(self.loaded) != 1 or source.mask.ndim != 2:
            return None
        holders = samples_holding(self.loaded[0].fetch, token)
        rows = int(source.mask.any(1).sum())
        if not holders or rows % len(holders):  # a prompt may be repeated for several completions
            return None
        return Attribution([self.loaded[0].identify(sample) for sample in holders])

    def _by_place(self, source: Source) -> Attribution | None:
        """For an input whose rows are the batch's by convention."""
        values, size = source.tensor.values, self.batch_size()
        if not values.ndim or len(values) != size:
            return None
        conventional = len(source.tensor.path) == 1 and any(
            i.name.endswith(BATCH_FIRST_ARGUMENTS) for i in self.inputs
        )
        one_each = values.ndim == 1 and len(self.inputs) > 1
        has_numbers = any(batch.shapes for batch in self.loaded)
        if has_numbers:  # then a value that no sample holds is the loop's own
            integers = [
                leaf for leaf in self.leaves.values() if leaf.dtype.kind in "iu" and leaf.ndim > 1
            ]
            one_each = False
            conventional &= not (integers and source.copied) or any(
                np.isin(source.held, v).any() for v in integers
            )
        if not (conventional or one_each):
            return None
        rows = source.mask.reshape(size, -1)
        found = self.by_rows(rows_with_any(rows), by_convention=True)
        if found and values.ndim == 2 and not self.loaded:
            sequences = {
                int(row): Sequence(values[row], rows[row]) for row in np.flatnonzero(rows.any(1))
            }
            return replace(found, sequences=sequences)
        return found

    def by_rows(self, rows: np.ndarray, by_convention: bool = False) -> Attribution | None:
        """For an operand that the model computed: its first dimension must be shown to be the batch's."""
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
        if len(rows) != len(owners) or not (
            by_convention or self._first_axis_is_the_batch(len(rows))
        ):
            return None
        return Attribution(
            [self.loaded[0].identify(int(sample)) for sample in np.unique(owners[rows])]
        )

    def the_only_sample(self) -> Attribution | None:
        """For a fault that is known to follow from the batch."""
        if len(self.loaded) != 1 or self.loaded[0].size != 1 or self.may_be_another_batch:
            return None
        return Attribution([self.loaded[0].identify(0)])

    def _first_axis_is_the_batch(self, count: int) -> bool:
        finding = self.finding
        if count not in finding.shape[1:] or count == 1 or finding.op == "multinomial":
            return True
        # Another axis has the same size. Replay with one sample fewer, and see which one shrinks.
        return (count - 1, *finding.shape[1:]) in self._shapes_with_fewer_samples(count)

    def _ran_on_other_data(self) -> bool:
        return False

    def _in_all_batches(self, source: Source, key: LeafKey) -> list[tuple[np.ndarray, np.ndarray]]:
        """That field of the loader's, and that input of the model's, in each batch that has both."""
        return []

    def _shapes_with_fewer_samples(self, count: int) -> list[tuple[int, ...] | None]:
        """Of the faulty op's operand and the model's outputs, when one of ``count`` samples is left out."""
        return []


class Attributor(SampleFinder):
    """A finder for a fault in a capture, where other batches and further replays are evidence too."""

    def __init__(
        self, surveyor: Surveyor, fault: Fault, tokenizer: Tokenizer | None, weights_are_bad: bool
    ) -> None:
        loaded = []
        for fetch in fault.batch.fetches:
            with contextlib.suppress(DamagedRecord):  # it costs the dataset index, and nothing else
                loaded.append(LoadedBatch(fetch, fetch.arrays(), tokenizer))
        super().__init__(fault.finding, call_inputs(fault.call), loaded)
        self.surveyor = surveyor
        self.fault = fault
        self.tokenizer = tokenizer
        self.weights_are_bad = weights_are_bad
        self.is_generation = fault.record.phase == "generate"
        self.may_be_another_batch = fault.batch.assumed_fetch

    @classmethod
    def for_call(
        cls, surveyor: Surveyor, batch: Batch, call: CallRecord, op: Undecided, value: int
    ) -> Attributor:
        """For a value that an undecided op may get."""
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
        return cls(surveyor, Fault(finding, batch, call), None, weights_are_bad=False)

    def _ran_on_other_data(self) -> bool:
        """The model got this batch earlier, and something else now, as a discriminator gets fakes."""
        call, batch = self.fault.call, self.fault.batch
        if call is None or call.phase == "generate":
            return False
        fetched = {digest for fetch in batch.fetches for digest in fetch.file.digests.values()}
        earlier = [other for other in batch.calls if other.index < call.index]
        repeated = any(
            (other.model, other.target) == (call.model, call.target) for other in earlier
        )
        return repeated and not fetched & set(call.file.digests.values())

    def _in_all_batches(self, source: Source, key: LeafKey) -> list[tuple[np.ndarray, np.ndarray]]:
        pairs = []
        for batch in self.surveyor.capture.rank(self.fault.batch.rank).batches:
            if len(batch.fetches) <= key[0] or not batch.calls or batch.assumed_fetch:
                continue
            with contextlib.suppress(DamagedRecord):
                fetch = batch.fetches[key[0]]
                before = LoadedBatch(fetch, fetch.arrays()).arrays.get(key[1])
                index = self.fault.call.index if self.fault.call else 0
                inputs = (
                    given
                    for call in batch.calls
                    if call.index == index
                    for given in call_inputs(call)
                )
                after = next(
                    (given.values for given in inputs if given.path == source.tensor.path), None
                )
                if before is not None and after is not None and before.shape == after.shape:
                    pairs.append((before, after))
        return pairs

    def _shapes_with_fewer_samples(self, count: int) -> list[tuple[int, ...] | None]:
        fault = self.fault
        if fault.call is None:
            return []
        axes = tuple(
            Axis(leaf.path, 0) for leaf in leaves(fault.call.inputs) if leaf.shape[:1] == (count,)
        )
        outcome = self.surveyor.replay(
            fault.batch, fault.call, edits=(Resize(axes, most=count - 1),)
        )
        site = fault.finding.site.op_in_module
        return [
            *(op.shape for op in outcome.undecided if op.site.op_in_module == site),
            *outcome.output_shapes,
        ]
