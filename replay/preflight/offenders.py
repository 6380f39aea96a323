"""Put a failing batch to the diagnosis's way of blaming samples."""

from __future__ import annotations

import functools
from collections.abc import Callable

from ..analysis.facts.inputs import Input
from ..analysis.trace.attribution import SampleFinder
from ..analysis.trace.blame import blame
from ..analysis.trace.layout import LoadedBatch
from ..analysis.trace.trace import Length
from ..results.diagnosis import SampleRef
from ..results.finding import Site
from ..shadow.lineage import lineage_of
from ..shadow.trees import Leaves, Path
from ..store.tree import TreePath
from ..store.tree import leaves as recorded_leaves
from .batches import Batch
from .judge import Breach, Judge
from .program import Program
from .program_run import tape_inputs


class Culprits:
    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        # The field and axis that make a batch too long for an op, and the length that fits.
        self._longest: dict[tuple[Program, Site, int | None], tuple[Path, int, int] | None] = {}

    def samples(
        self, program: Program, batch: Batch, breaches: tuple[Breach, ...]
    ) -> list[list[SampleRef]]:
        """The samples behind each breach."""
        fields = _Fields(batch)
        tensors = tape_inputs(program, batch.leaves)
        paths = {
            str(number): path for number, path in enumerate(program.inputs) if path in fields.stored
        }
        inputs = [fields.as_input(path, key) for key, path in paths.items()]
        found = []
        for breach in breaches:
            attribution = None
            if breach.limit is not None and breach.tape is not None:
                lineage = lineage_of(breach.finding.op, breach.limit, breach.tape, tensors, paths)
                finder = SampleFinder(breach.finding, inputs, [fields.loaded])
                attribution = blame(
                    finder, lineage, functools.partial(self._length, program, fields, breach)
                )
            found.append(attribution.samples if attribution else [])
        return found

    def _length(self, program: Program, fields: _Fields, breach: Breach) -> Length | None:
        key = program, breach.finding.site, breach.finding.bound
        if key not in self._longest:
            self._longest[key] = self._longest_that_fits(program, fields, breach.finding.site)
        found = self._longest[key]
        if found is None:
            return None
        path, axis, limit = found
        return Length(limit, fields.leaves[path].shape[axis])

    def _longest_that_fits(
        self, program: Program, fields: _Fields, site: Site
    ) -> tuple[Path, int, int] | None:
        """A field, one of its axes, and the length to which cutting that ends the fault."""

        def fails(width: int, length: int) -> bool | None:
            judgement = self._judge.judge(program, fields.cut(width, length))
            if any(breach.finding.site == site for breach in judgement.breaches):
                return True
            return False if site.op in judgement.ops and not judgement.declined_by else None

        for path, axis, width in fields.lengthwise_axes(program):
            length = _last_passing(width, functools.partial(fails, width))
            if length is not None:
                return path, axis, length
        return None


def _last_passing(failing: int, fails: Callable[[int], bool | None]) -> int | None:
    """Bisect. A length at which the op is not reached at all counts as too short, and is no answer."""
    passing = 0
    is_shown = False
    while failing - passing > 1:
        middle = (passing + failing) // 2
        verdict = fails(middle)
        if verdict:
            failing = middle
        else:
            passing = middle
            is_shown = verdict is False
    return passing if is_shown else None


class _Fields:
    """A batch's tensors, with the evidence of which sample each cell came from."""

    def __init__(self, batch: Batch) -> None:
        fetch, blobs, keys = batch.encoded()
        recorded = {leaf.key: leaf.path for leaf in recorded_leaves(fetch.batch)}
        self.leaves = batch.leaves
        self.loaded = LoadedBatch(fetch, {key: blob.to_array() for key, blob in blobs.items()})
        self.stored: dict[Path, TreePath] = {path: recorded[key] for path, key in keys.items()}

    def as_input(self, path: Path, key: str) -> Input:
        stored = self.stored[path]
        return Input(stored, key, self.loaded.arrays[stored])

    def lengthwise_axes(self, program: Program) -> list[tuple[Path, int, int]]:
        """Axes along which a sample extends: one of each size, the longest first."""
        found: dict[int, tuple[Path, int, int]] = {}
        for path in program.inputs:
            layout = self.loaded.layout(self.stored[path]) if path in self.stored else None
            if layout is None:
                continue
            for axis, size in enumerate(self.leaves[path].shape):
                if axis != layout.axis:
                    found.setdefault(size, (path, axis, size))
        return [found[size] for size in sorted(found, reverse=True)]

    def cut(self, width: int, length: int) -> Leaves:
        """The leaves, with every lengthwise axis of this width shortened."""
        shorter = dict(self.leaves)
        for path, stored in self.stored.items():
            layout = self.loaded.layout(stored)
            for axis, size in enumerate(self.leaves[path].shape):
                if size == width and not (layout and layout.axis == axis):
                    shorter[path] = shorter[path].narrow(axis, 0, length).contiguous()
        return shorter
