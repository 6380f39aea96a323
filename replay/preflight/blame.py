"""Which samples of a failing batch cause a fault. A wrong row is worse than none."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from torch import Tensor

from ..analysis.trace.layout import LoadedBatch
from ..diagnosis import SampleRef
from ..finding import Site
from ..shadow.lineage import _Probe
from ..store.tree import TreePath
from ..store.tree import leaves as recorded_leaves
from .batches import Batch
from .judge import Breach, Judge
from .program import Program
from .rehearsal import tape_inputs
from .structure import Leaves, Path

_SHORTEST_COUNT = 3


class Blame:
    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._longest: dict[tuple[Program, Site, int | None], tuple[Path, int, int] | None] = {}

    def samples(self, program: Program, batch: Batch, breaches: tuple[Breach, ...]) -> list[list[SampleRef]]:
        """The samples behind each breach."""
        fetch, blobs, keys = batch.encoded()
        loaded = LoadedBatch(fetch, {key: blob.to_array() for key, blob in blobs.items()})
        stored = {leaf.key: leaf.path for leaf in recorded_leaves(fetch.batch)}
        view = _View(batch.leaves, loaded, {path: stored[key] for path, key in keys.items()})
        return [[loaded.identify(row) for row in sorted(self._rows(program, view, breach))] for breach in breaches]

    def _rows(self, program: Program, view: _View, breach: Breach) -> set[int]:
        limit, tape = breach.limit, breach.tape
        if limit is None or tape is None:
            return set()
        depends_on = tape.last_operand_inputs()
        if limit.kind == "count" and limit.name == "mask":
            rows = view.owners_of_rows(_greedy_rows(breach, limit.operand))
        elif limit.derive is not None:
            rows = set()
        elif not depends_on or _counts_alike_in_all_rows(limit.operand, limit.high):
            rows = self._too_long(program, view, breach)
        else:
            paths = list(program.inputs)
            probe = _Probe(tape, tape_inputs(program, view.leaves), depends_on, limit)
            origins = probe.by_marks() or probe.by_repair() or probe.by_rows()
            rows = set().union(*(view.owners(paths[int(origin.key)], origin.cells) for origin in origins))
            if not origins and tape.last_operand_history().counted:
                rows = self._too_long(program, view, breach)
        return {0} if not rows and depends_on and view.loaded.size == 1 else rows

    def _too_long(self, program: Program, view: _View, breach: Breach) -> set[int]:
        """Every row was padded to the long one's length, and only the long one is to blame."""
        key = program, breach.finding.site, breach.finding.bound
        if key not in self._longest:
            self._longest[key] = self._longest_that_fits(program, view, breach.finding.site)
        found = self._longest[key]
        return set() if found is None else view.longer_than(*found)

    def _longest_that_fits(self, program: Program, view: _View, site: Site) -> tuple[Path, int, int] | None:
        """A field, one of its axes, and the length to which cutting that ends the fault."""

        def fails(width: int, length: int) -> bool | None:
            judgement = self._judge.judge(program, view.cut(width, length))
            if any(breach.finding.site == site for breach in judgement.breaches):
                return True
            return False if site.op in judgement.ops and not judgement.declined_by else None

        for path, axis, width in view.lengthwise_axes(program):
            if (length := _last_passing(width, lambda length, width=width: fails(width, length))) is not None:  # type: ignore[misc]
                return path, axis, length
        return None


def _last_passing(failing: int, fails: Callable[[int], bool | None]) -> int | None:
    """Bisect. A length at which the op is not reached at all counts as too short, and is no answer."""
    passing, is_shown = 0, False
    while failing - passing > 1:
        middle = (passing + failing) // 2
        verdict = fails(middle)
        if verdict:
            failing = middle
        else:
            passing, is_shown = middle, verdict is False
    return passing if is_shown else None


def _counts_alike_in_all_rows(operand: Tensor, high: float) -> bool:
    """Such positions were counted over the padding too."""
    if not operand.dim() or operand.shape[-1] < _SHORTEST_COUNT:
        return False
    rows = operand.reshape(-1, operand.shape[-1])
    return bool((rows == rows[0]).all() and (rows[0].diff() == 1).all() and rows[0, 0] <= high < rows[0, -1])


def _greedy_rows(breach: Breach, mask: Tensor) -> np.ndarray:
    """The rows of a mask that ask for more than their share, if all the others ask for exactly theirs."""
    if mask.dim() < 2:
        return np.zeros(0, bool)
    asked = mask.reshape(len(mask), -1).sum(1).numpy()
    asked = asked * (breach.finding.value / asked.sum())
    share = (breach.finding.bound or 0) / len(mask)
    return (asked > share) & bool((asked >= share).all())


class _View:
    """A batch's tensors, with the evidence of which sample each cell came from."""

    def __init__(self, leaves: Leaves, loaded: LoadedBatch, stored: dict[Path, TreePath]) -> None:
        self.leaves, self.loaded, self._stored = leaves, loaded, stored

    def owners(self, path: Path, cells: np.ndarray) -> set[int]:
        layout = self.loaded.layout(self._stored[path]) if path in self._stored else None
        return set() if layout is None else set(layout.owner_of(tuple(self.leaves[path].shape), cells).tolist())

    def owners_of_rows(self, rows: np.ndarray) -> set[int]:
        owners = self.loaded.row_owners()
        return set(owners[rows].tolist()) if owners is not None and len(owners) == len(rows) else set()

    def lengthwise_axes(self, program: Program) -> list[tuple[Path, int, int]]:
        """Axes along which a sample extends: one of each size, the longest first."""
        found: dict[int, tuple[Path, int, int]] = {}
        for path in program.inputs:
            layout = self.loaded.layout(self._stored[path]) if path in self._stored else None
            for axis, size in enumerate(self.leaves[path].shape if layout else ()):
                if layout and axis != layout.axis:
                    found.setdefault(size, (path, axis, size))
        return [found[size] for size in sorted(found, reverse=True)]

    def cut(self, width: int, length: int) -> Leaves:
        shorter = dict(self.leaves)
        for path, stored in self._stored.items():
            layout = self.loaded.layout(stored)
            for axis, size in enumerate(self.leaves[path].shape):
                if size == width and not (layout and layout.axis == axis):
                    shorter[path] = shorter[path].narrow(axis, 0, length).contiguous()
        return shorter

    def longer_than(self, path: Path, axis: int, length: int) -> set[int]:
        layout = self.loaded.layout(self._stored[path]) if path in self._stored else None
        if layout is None or self.leaves[path].shape[axis] <= length:
            return set()
        if self.loaded.size == 1 or layout.axis is None:
            return set(layout.owners[:1].tolist())
        lengths = self._lengths(path, axis, layout.axis, layout.lengths)
        return set() if lengths is None else set(layout.owners[lengths > length].tolist())

    def _lengths(self, path: Path, axis: int, across: int, sizes: np.ndarray | None) -> np.ndarray | None:
        """Each row's length without padding: by a mask, or else by the elements that its sample had."""
        tensor = self.leaves[path]
        for other in self._stored:
            mask, name = self.leaves[other], str(other[-1:])
            if mask.shape == tensor.shape[:2] and {axis, across} == {0, 1}:
                if "padding_mask" in name:
                    return (mask == 0).sum(axis).numpy()
                if "attention_mask" in name:
                    return (mask != 0).sum(axis).numpy()
        return None if sizes is None else sizes // (tensor.numel() // tensor.shape[across] // tensor.shape[axis])
