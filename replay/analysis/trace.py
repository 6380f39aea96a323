"""Follow a fault from the op's operand to input cells, and from those to samples. A wrong row is worse than none."""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..checks.wording import cell
from ..shadow.outcome import Outcome
from ..store.format import Json
from ..store.reader import DamagedRecord, Record
from ..store.tree import leaves, path_name
from .align import ALTERED, EXACT, SLICE, Match, align
from .layout import LoadedBatch, Path
from .survey import Fault, Result, Surveyor

_POSITIONS = re.compile(r"(^|[._])(pos|position|positions|wpe)([._\[]|$)")
_ROWS_FIRST = re.compile(r"(input_ids|attention_mask|labels|token_type_ids|position_ids|pixel_values)$")


@dataclass
class Source:
    """Cells of one tensor of the batch."""

    name: str
    values: np.ndarray
    cells: np.ndarray
    key: str | None = None  # in the call's record
    offset: float = 0  # what was added on the way to the op
    copied: bool = True  # False where the op saw some function of these cells

    @property
    def first(self) -> str:
        return cell(self.name, [int(n) for n in np.unravel_index(self.cells[0], self.values.shape)])


@dataclass
class Length:
    """The fault comes from counting positions, not from any value in the batch."""

    limit: int  # the longest input that fits
    actual: int | None  # None while generating


@dataclass
class Trace:
    operand: np.ndarray | None = None
    source: Source | None = None
    length: Length | None = None
    samples: list[Json] = field(default_factory=list)
    sequences: dict[int, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)  # by row: values, offending
    loader_field: str | None = None
    inputs: dict[str, tuple[str, np.ndarray]] = field(default_factory=dict)  # by name: key and values
    marker: tuple[int, int] | None = None  # for a count: the placeholder's id, and how many a sample may have


def offenders_in(values: np.ndarray, finding: Json) -> np.ndarray:
    values = values if values.dtype.kind == "f" else values.astype(np.int64)
    inside = (values.astype(np.float64) >= finding["low"]) & (values.astype(np.float64) <= float(finding["high"]))
    return ~inside & (values != finding["ignore"])


def call_inputs(call: Record | None) -> dict[str, tuple[str, np.ndarray]]:
    with contextlib.suppress(DamagedRecord):
        arrays = call.arrays() if call else {}
        nodes = leaves(call["inputs"]) if call else ()
        return {path_name(path): (node["key"], arrays[node["key"]]) for path, node in nodes if "key" in node}
    return {}


class Tracer:
    def __init__(self, surveyor: Surveyor, fault: Fault, results: list[Result], weights_are_bad: bool) -> None:
        self._surveyor, self._fault, self._finding = surveyor, fault, fault.finding
        self._results, self._weights_are_bad = results, weights_are_bad
        self._loaded: list[LoadedBatch] = []
        for fetch in fault.batch.fetches:
            with contextlib.suppress(DamagedRecord):  # it costs the dataset index, and nothing else
                self._loaded.append(LoadedBatch(fetch.body, fetch.arrays()))
        self._leaves = {
            (n, path): values for n, batch in enumerate(self._loaded) for path, values in batch.arrays.items()
        }
        self._twin: np.ndarray | None = None
        self.trace = Trace(inputs=call_inputs(fault.call))

    def run(self) -> Trace:
        fault, trace, outcome, rows = self._fault, self.trace, Outcome(), None
        if fault.recorded:
            arrays = fault.recorded.arrays()
            trace.operand, rows = arrays.get("operand"), arrays.get("rows")
            self._twin = arrays.get("twin")
            if fault.recorded["where"] == "loader":  # it happened while the next batch was being made
                return trace
        elif fault.call:
            outcome = self._surveyor.replay(fault.batch, fault.call, trace=True, weights=fault.weights)
            trace.operand = outcome.operand
        if self._finding["op"] == "masked_scatter":
            self._blame_count()
        elif trace.operand is not None and not self._finding["derived"]:
            self._blame_cells(trace.operand, outcome)
        elif rows is not None:
            self._blame_rows(rows)
        return trace

    def _blame_cells(self, operand: np.ndarray, outcome: Outcome) -> None:
        trace, wanted = self.trace, offenders_in(operand, self._finding)
        if origin := outcome.origin:
            name, values = next((name, v) for name, (key, v) in trace.inputs.items() if key == origin["key"])
            offset = (
                float(operand[wanted][0]) - float(values.reshape(-1)[origin["cells"][0]]) if origin["copied"] else 0
            )
            trace.source = Source(name, values, origin["cells"], origin["key"], offset, origin["copied"])
        elif self._fault.recorded and self._match_recorded(operand, wanted):
            return
        counted = not trace.source or not trace.source.copied or _POSITIONS.search(trace.source.name)
        if counted and self._finding["kind"] == "index" and self._blame_length(operand, wanted, outcome):
            return
        if trace.source:
            self._blame_source(trace.source)
        elif (
            (self._fault.recorded or self._fault.weights)
            and wanted.ndim
            and (operand.dtype.kind == "f" or self._depends_on_weights())
        ):
            matches = [] if self._twin is None or self._weights_are_bad else align(self._twin, wanted, self._leaves)
            if not (matches and matches[0].strength <= SLICE and self._blame_matches(matches)):
                self._blame_rows(wanted.reshape(len(wanted), -1).any(1))

    def _depends_on_weights(self) -> bool:
        result = next(result for result in self._results if result.batch is self._fault.batch)
        site = self._finding["op"], self._finding["module"]
        return any((op["op"], op["module"]) == site for outcome in result.outcomes for op in outcome.undecided)

    def _match_recorded(self, operand: np.ndarray, wanted: np.ndarray) -> bool:
        """An op outside the model: look for its operand in what the loader gave, then in what the model got."""
        trace, ignore = self.trace, self._finding["ignore"]
        if operand.dtype.kind == "f" and self._weights_are_bad:
            return False
        if matches := align(operand, wanted, self._leaves, ignore):
            match = matches[0]
            trace.source = Source(path_name(match.key[1]), self._leaves[match.key], match.cells, offset=match.offset)
            self._blame_matches(matches + self._same_fault_in_other_samples(match))
            return not _POSITIONS.search(trace.source.name)
        if matches := align(operand, wanted, {name: values for name, (_, values) in trace.inputs.items()}, ignore):
            key, values = trace.inputs[matches[0].key]
            trace.source = Source(matches[0].key, values, matches[0].cells, key, matches[0].offset)
        return False

    def _same_fault_in_other_samples(self, match: Match) -> list[Match]:
        """A loop over samples stops at the first bad one. The others count too, if the bound is the same for all."""
        site = [self._finding[key] for key in ("op", "operand", "source")]
        bounds = {row[3] for r in self._results if r.batch.ops for row in r.batch.ops["ops"] if row[:3] == site}
        layout = self._loaded[match.key[0]].layout(match.key[1])
        if bounds != {self._finding["bound"]} or match.offset or not layout or layout.axis is not None:
            return []

        def pattern(path: Path) -> list[Any]:
            return [None if key == layout.owners[0] and at == index else key for at, key in enumerate(path)]

        index = max((at for at, key in enumerate(match.key[1]) if key == layout.owners[0]), default=-1)
        wanted = pattern(match.key[1])
        family = [k for k in self._leaves if k[0] == match.key[0] and len(k[1]) == len(wanted) and k != match.key]
        family = [k for k in family if all(ours is None or ours == theirs for ours, theirs in zip(wanted, k[1]))]
        found = [Match(key, np.flatnonzero(offenders_in(self._leaves[key], self._finding)), EXACT) for key in family]
        return [other for other in found if len(other.cells)]

    def _blame_source(self, source: Source) -> None:
        wanted = np.zeros(source.values.size, bool)
        wanted[source.cells] = True
        matches = align(source.values, wanted, self._leaves)
        if matches and self._blame_matches(matches):
            return
        if source.values.ndim and (_ROWS_FIRST.search(source.name) or source.values.shape == (self._batch_size(),)):
            rows = wanted.reshape(len(source.values), -1)
            self._blame_rows(rows.any(1), by_convention=True)
            for sample in self.trace.samples if source.values.ndim == 2 and not self._loaded else ():
                self.trace.sequences[sample["batch_row"]] = (
                    source.values[sample["batch_row"]],
                    rows[sample["batch_row"]],
                )

    def _batch_size(self) -> int | None:
        sizes = {values.shape[0] for _, values in self.trace.inputs.values() if values.ndim}
        return sizes.pop() if len(sizes) == 1 and len(self.trace.inputs) > 1 else None

    def _blame_matches(self, matches: list[Match]) -> bool:
        """Rival places must name the same samples. Tensors that each belong to one sample add up."""
        claims: dict[Any, set[tuple[int, int]]] = {}
        for number, match in enumerate(matches):
            layout, values = self._loaded[match.key[0]].layout(match.key[1]), self._leaves[match.key]
            if layout is None:
                continue
            owners = layout.owner_of(values.shape, match.cells)
            joined = (
                layout.axis is None
                or match.strength == ALTERED
                and values.size < getattr(self.trace.operand, "size", 0)
            )  # noqa: RUF021
            claims.setdefault("parts" if joined else number, set()).update((match.key[0], int(n)) for n in owners)
            self.trace.loader_field = self.trace.loader_field or path_name(match.key[1])
            all_owners = layout.owner_of(values.shape, np.arange(values.size))
            for sample in np.unique(owners):
                mine = np.flatnonzero(all_owners == sample)
                self.trace.sequences.setdefault(int(sample), (values.reshape(-1)[mine], np.isin(mine, match.cells)))
        if len({frozenset(claim) for claim in claims.values()}) != 1:
            self.trace.sequences.clear()
            return False
        self.trace.samples = [self._loaded[n].identify(sample) for n, sample in sorted(claims.popitem()[1])]
        return True

    def _blame_rows(self, rows: Any, by_convention: bool = False) -> None:
        """For an operand that the model computed: its first dimension must be shown to be the batch's."""
        if self._weights_are_bad:
            return  # an earlier batch did that, and these samples are innocent
        if not self._loaded and (by_convention or self._finding["op"] == "multinomial"):
            self.trace.samples = [
                {"batch_row": int(n), "dataset_index": None, "stream_position": None} for n in np.flatnonzero(rows)
            ]
        elif len(self._loaded) == 1 and not self._fault.batch.assumed_fetch:
            owners = self._loaded[0].row_owners()
            if owners is None:
                return
            if self._fault.record["phase"] == "generate" and len(rows) % len(owners) == 0:
                owners = np.repeat(owners, len(rows) // len(owners))  # each prompt's beams lie together
            if len(rows) == len(owners) and (by_convention or self._first_axis_is_the_batch(len(rows))):
                self.trace.samples = [self._loaded[0].identify(int(n)) for n in np.unique(owners[rows])]

    def _first_axis_is_the_batch(self, count: int) -> bool:
        finding, fault = self._finding, self._fault
        if finding["shape"][1:].count(count) == 0 or count == 1 or finding["op"] == "multinomial":
            return True
        if fault.call is None:
            return False
        # Another axis has the same size. Replay with one sample fewer, and see which one shrinks.
        cut = {"edit": "cut", "size": count, "to": count - 1, "samples": True}
        outcome = self._surveyor.replay(fault.batch, fault.call, edits=[cut])
        shapes = [
            op.get("shape")
            for op in outcome.undecided
            if (op["op"], op["module"]) == (finding["op"], finding["module"])
        ]
        return [count - 1, *finding["shape"][1:]] in shapes or [
            count - 1,
            *finding["shape"][1:],
        ] in outcome.output_shapes

    def _blame_length(self, operand: np.ndarray, wanted: np.ndarray, outcome: Outcome) -> bool:
        bound, trace = self._finding["bound"], self.trace
        flat, first = operand.reshape(-1).astype(np.int64), int(np.flatnonzero(wanted)[0])
        breaks = np.flatnonzero(np.diff(flat[: first + 1]) != 1)
        start = int(flat[breaks[-1] + 1 if len(breaks) else 0])
        generating = self._fault.record["phase"] == "generate"
        if flat[first] < bound or not (
            start <= 2 < bound or (generating and flat[first] <= bound + 1 and operand.shape[-1:] <= (1,))
        ):
            return False
        if start > 2:  # one position a step, after the cache
            trace.length = Length(bound, None)
            return True
        ids = [(name, key, v) for name, (key, v) in trace.inputs.items() if v.dtype.kind in "iub" and v.ndim]
        used = [entry for entry in ids if entry[1] in (outcome.depends_on or ())]
        counted = int(flat.max()) - start + 1
        sizes = {size for *_, values in used or ids for size in values.shape if size >= counted}
        prefix = 0 if sizes else min((counted - max(v.shape) for *_, v in ids), default=0)  # positions the model added
        trace.length = Length(bound - start - prefix, min(sizes, default=counted - prefix))
        twin = next((entry for entry in used if entry[2].shape == operand.shape), None)
        if (
            trace.source
            and trace.source.copied
            and operand.size == trace.source.values.size
            and self._is_ragged(trace.source)
        ):
            self._blame_source(trace.source)
        elif twin:  # each row counts its own tokens
            self._blame_source(Source(twin[0], twin[2], np.flatnonzero(wanted), twin[1]))
        else:
            self._blame_long_rows([entry for entry in ids if trace.length.actual in entry[2].shape], trace.length)
        trace.source = trace.source if trace.source and trace.source.copied else None
        return True

    @staticmethod
    def _is_ragged(source: Source) -> bool:
        """Given positions that are the same in every row were counted over the padding too."""
        rows = np.atleast_2d(source.values)
        return len(rows) == 1 and bool((np.diff(rows[0]) < 0).any()) or bool((rows != rows[0]).any())  # noqa: RUF021

    def _blame_long_rows(self, ids: list[tuple[str, str, np.ndarray]], length: Length) -> None:
        """Every row was padded to the long one's length, and only the long one is to blame."""
        for name, key, values in ids:
            if "mask" in name and values.ndim == 2 and values.shape[1] == length.actual:
                mask = values != 0 if "padding_mask" not in name else values == 0
                beyond = mask & (mask.cumsum(1) > length.limit)
                tokens = next(
                    (e for e in ids if e[2].shape == values.shape and "mask" not in e[0]), (name, key, values)
                )
                if beyond.any():
                    self._blame_source(Source(tokens[0], tokens[2], np.flatnonzero(beyond), tokens[1]))
                return
        for _, _, values in ids:
            for match in align(values, np.ones(values.size, bool), self._leaves)[:1]:
                layout, leaf = self._loaded[match.key[0]].layout(match.key[1]), self._leaves[match.key]
                if layout and layout.axis is not None and layout.lengths is not None and leaf.ndim == 2:
                    fits = leaf.shape[1 - layout.axis] - ((length.actual or 0) - length.limit)
                    positions = np.indices(leaf.shape)
                    beyond = (positions[1 - layout.axis] >= fits) & (layout.lengths > fits)[positions[layout.axis]]
                    if beyond.any():
                        self._blame_matches([Match(match.key, np.flatnonzero(beyond), EXACT)])
                    return

    def _blame_count(self) -> None:
        """Blame the rows that ask for more than their share, if all the others ask for exactly that."""
        mask, trace = self.trace.operand, self.trace
        if mask is None or mask.ndim < 2:
            return
        wanted = mask.reshape(len(mask), -1).sum(1) * (self._finding["value"] / mask.sum())
        share = self._finding["bound"] / len(mask)
        slots: Any = mask.reshape(*mask.shape[:2], -1).any(2)
        greedy = wanted > share
        for name, (key, values) in trace.inputs.items():
            marker: Any = np.unique(values[slots]) if values.shape == slots.shape else ()
            if len(marker) == 1 and np.array_equal(values == marker[0], slots):
                trace.source = Source(name, values, np.flatnonzero(slots & greedy[:, None]), key, copied=False)
                if (wanted[~greedy] == share).all():
                    trace.marker = int(marker[0]), int(share * slots.sum() / self._finding["value"])
                    self._blame_source(trace.source)
                return
        if (wanted[~greedy] == share).all():
            self._blame_rows(greedy)
