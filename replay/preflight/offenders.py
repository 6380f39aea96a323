"""Name the samples that make a batch fail, in the way that a diagnosis does."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from ..analysis.facts.inputs import Input
from ..analysis.trace.attribution import SampleFinder
from ..analysis.trace.blame import blame
from ..analysis.trace.layout import LoadedBatch
from ..analysis.trace.trace import Length
from ..results.finding import Finding, Site
from ..results.sample import SampleRef
from ..shadow.lineage import lineage_of
from ..shadow.trees import LeafPath, Leaves
from ..store.tree import TreePath
from ..store.tree import leaves as recorded_leaves
from .batches import LoaderBatch
from .judge import Breach, Judge
from .program import Program
from .program_run import tape_inputs


class _LengthLimit(NamedTuple):
    """The field and axis that make a batch too long for an op, and the length that fits."""

    path: LeafPath
    axis: int
    longest: int


class OffenderFinder:
    """The way from a batch's breaches to its samples. It remembers the lengths that it finds."""

    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._limits: dict[tuple[Program, Site, int | None], _LengthLimit | None] = {}

    def samples(
        self, program: Program, batch: LoaderBatch, breaches: tuple[Breach, ...]
    ) -> list[list[SampleRef]]:
        """The samples behind each breach."""
        fields = _BatchFields(batch)
        tensors = tape_inputs(program, batch.leaves)
        paths = {
            str(number): path for number, path in enumerate(program.inputs) if path in fields.stored
        }
        inputs = [fields.as_input(path, key) for key, path in paths.items()]

        def behind(breach: Breach) -> list[SampleRef]:
            if breach.limit is None or breach.tape is None:
                return []
            finding = breach.finding
            lineage = lineage_of(finding.op, breach.limit, breach.tape, tensors, paths)
            finder = SampleFinder(finding, inputs, [fields.loaded])
            attribution = blame(finder, lineage, lambda: self._length(program, fields, finding))
            return attribution.samples if attribution else []

        return list(map(behind, breaches))

    def _length(self, program: Program, fields: _BatchFields, finding: Finding) -> Length | None:
        key = program, finding.site, finding.bound
        if key not in self._limits:
            self._limits[key] = self._find_limit(program, fields, finding.site)
        limit = self._limits[key]
        if limit is None:
            return None
        return Length(limit.longest, fields.leaves[limit.path].shape[limit.axis])

    def _find_limit(
        self, program: Program, fields: _BatchFields, site: Site
    ) -> _LengthLimit | None:
        """Cut the batch along each of its axes, until the fault ends."""

        def fails(width: int, length: int) -> bool | None:
            judgement = self._judge.judge(program, fields.cut(width, length))
            if any(breach.finding.site == site for breach in judgement.breaches):
                return True
            if site.op in judgement.ops and not judgement.declined_by:
                return False
            return None

        for path, axis, width in fields.lengthwise_axes(program):
            longest = _last_passing(width, functools.partial(fails, width))
            if longest is not None:
                return _LengthLimit(path, axis, longest)
        return None


def _last_passing(failing: int, fails: Callable[[int], bool | None]) -> int | None:
    """The greatest length that passes, by bisection.

    ``fails`` gives None where the op is not reached. That counts as too short, and is no answer.
    """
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


class _BatchFields:
    """A batch's tensors, with the evidence of which sample each cell came from."""

    def __init__(self, batch: LoaderBatch) -> None:
        fetch, blobs, keys = batch.encoded()
        recorded = {leaf.key: leaf.path for leaf in recorded_leaves(fetch.batch)}
        self.leaves = batch.leaves
        self.loaded = LoadedBatch(fetch, {key: blob.to_array() for key, blob in blobs.items()})
        self.stored: dict[LeafPath, TreePath] = {path: recorded[key] for path, key in keys.items()}

    def as_input(self, path: LeafPath, key: str) -> Input:
        stored = self.stored[path]
        return Input(stored, key, self.loaded.arrays[stored])

    def lengthwise_axes(self, program: Program) -> list[tuple[LeafPath, int, int]]:
        """Axes along which a sample extends: one of each size, the longest first."""
        found: dict[int, tuple[LeafPath, int, int]] = {}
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
