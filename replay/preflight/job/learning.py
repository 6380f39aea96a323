"""Cut each real step's program out of the trace, and find what in the steps does not follow from their batches."""

from __future__ import annotations

import math
import os
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ...results.finding import Extremes
from ...shadow.run import Pass
from ...shadow.trees import Leaves, instances_in
from ...store.records import TappedOp
from ..findings import WATCH_THE_RUN, Unchecked
from ..program import Callee, Constant, Node, Program, Value, layout_of
from .statistics import is_statistic
from .trace import Event, Memory, Place, RealStep, Traced

_PLAIN = (int, str, bool, type(None))


@dataclass(eq=False)
class Lesson:
    """One step's part of the trace."""

    step: RealStep
    events: list[Event]
    given: set[Traced]  # what those read and do not make
    unknown: set[Traced]  # of these, what belongs to other batches

    @property
    def guards(self) -> frozenset[tuple[Place, str]]:
        return frozenset(
            (e.place, repr(e.node.expected)) for e in self.events if e.node.kind == "guard"
        )

    @property
    def roots(self) -> list[tuple[Place, object]]:
        return [(e.place, _name(e.node)) for e in self.events if e.node.kind in ("call", "check")]

    def integers(self) -> dict[tuple[Place, object], set[tuple[int, ...]]]:
        """The plain ints that each op was given."""
        found = defaultdict(set)
        for event in self.events:
            numbers = instances_in((event.node.args, event.node.kwargs), (int, Value))
            found[event.place, _name(event.node)].add(
                tuple(n for n in numbers if isinstance(n, int))
            )
        return found


def _name(node: Node) -> object:
    function = node.function
    return (
        (function.record.target, function.record.training)
        if isinstance(function, Callee)
        else function
    )


def lesson_of(step: RealStep, trace: list[Event]) -> Lesson:
    """A value that is read after the last check is a statistic, unless the user's code branches on it."""
    last = max((event.number for event in step.roots if event.node.kind != "guard"), default=-1)
    work = {event for event in step.roots if event.node.kind != "guard"}
    guards = [
        event
        for event in step.roots
        if event not in work and (event.number < last or event.is_users_branch)
    ]
    feeding = _lesson_for(step, work, trace).events if guards else []
    return _lesson_for(
        step, work | {guard for guard in guards if not is_statistic(guard, feeding)}, trace
    )


def whole_lessons(lessons: list[Lesson]) -> list[Lesson]:
    """A step that was cut short teaches only if it got as far as the others do, or if there is no other."""
    whole = [lesson for lesson in lessons if not lesson.step.is_cut]
    complete = [set(lesson.roots) for lesson in whole if lesson.step.ran]
    if not complete:
        return lessons
    return [
        each
        for each in lessons
        if each in whole or any(roots <= set(each.roots) for roots in complete)
    ]


def _lesson_for(step: RealStep, roots: set[Event], trace: list[Event]) -> Lesson:
    """The events that ``roots`` depend on."""
    needed: set[Traced] = set()
    unknown: set[Traced] = set()
    memories: set[Memory] = set()
    kept = []
    end = max((root.number for root in roots), default=-1)
    trace = [event for event in trace if event.number <= end]
    for event in reversed(trace):
        writes = event.writes in memories and event.owner in (None, step)
        if event in roots or writes or not needed.isdisjoint(event.node.results.values()):
            kept.append(event)
            needed.difference_update(event.node.results.values())
            unknown |= event.foreign
            own = [value for value in event.reads if value not in event.foreign]
            needed.update(own)
            memories.update(value.memory for value in own)
    return Lesson(step, _with_loop_lengths_pinned(kept[::-1], step, trace), needed, unknown)


def _with_loop_lengths_pinned(
    events: list[Event], step: RealStep, trace: list[Event]
) -> list[Event]:
    """`range(size)` reads a size unseen. Where a function has such a loop, the sizes that it read must not change."""
    repeated = (
        place.code for place, times in Counter(event.place for event in events).items() if times > 1
    )
    looping = {code for code in repeated if "range" in code.co_names}
    pins = []
    for event in trace:
        size = event.node.results.get(())
        is_size = (
            event.node.function is Tensor.size
            and event.owner is step
            and event.place.code in looping
        )
        if is_size and isinstance(size, Traced) and _is_made_in(events, event.reads[0], step):
            pins.append(
                replace(
                    event, node=replace(event.node, kind="guard", results={}, expected=size.was)
                )
            )
    return sorted([*events, *pins], key=lambda event: event.number)


def _is_made_in(events: list[Event], value: Traced, step: RealStep) -> bool:
    return value in step.inputs.values() or any(
        value in event.node.results.values() for event in events
    )


def programs_of(lessons: list[Lesson]) -> tuple[dict[Lesson, Program], list[Unchecked]]:
    """A program for each lesson that adds something, and why those may not stand for later steps."""
    fixed = _plain_fields_that_never_changed(lessons)
    is_constant = _Constants(lessons)
    distinct: list[Lesson] = []
    notes = []
    for lesson in sorted(lessons, key=lambda lesson: len(lesson.guards)):
        if not lesson.events:
            continue
        alike = [other for other in distinct if _takes_the_same_path(other, lesson, fixed)]
        changed = [_changed_integer(other, lesson) for other in alike]
        if all(changed):
            distinct.append(lesson)
            notes += [_varies(place) for place in changed[:1] if place]
    return {lesson: _program(lesson, fixed, is_constant) for lesson in distinct}, notes


def _takes_the_same_path(general: Lesson, lesson: Lesson, fixed: set[Any]) -> bool:
    ours, theirs = general.step.batch.leaves, lesson.step.batch.leaves
    same_batch = layout_of(ours) == layout_of(theirs) and all(
        ours.get(path) == theirs.get(path) for path in fixed
    )
    return same_batch and general.roots == lesson.roots and general.guards <= lesson.guards


def _changed_integer(first: Lesson, second: Lesson) -> Place | None:
    ours, theirs = first.integers(), second.integers()
    return next((key[0] for key in ours if key in theirs and ours[key] != theirs[key]), None)


def _varies(place: Place) -> Unchecked:
    line = f"{os.path.basename(place.code.co_filename)}:{place.line}"
    what = f"the code at {line} passes on a number that changes from step to step, and no tensor shows how"
    return Unchecked(what, WATCH_THE_RUN)


def _plain_fields_that_never_changed(lessons: list[Lesson]) -> set[Any]:
    """The loop can branch on such a field unseen. One that changed, while the steps did not, is only a label."""
    first, *others = [lesson.step.batch.leaves for lesson in lessons[:3]]
    plain = (path for path, leaf in first.items() if type(leaf) in _PLAIN)
    return {
        path
        for path in plain
        if all(type(o.get(path)) in _PLAIN and o.get(path) == first[path] for o in others)
    }


class _Constants:
    """A tensor from outside the trace is a constant only if two steps met the same values at the same line."""

    def __init__(self, lessons: list[Lesson]) -> None:
        outside = [{value.outside for value in lesson.given if value.outside} for lesson in lessons]
        self._same_object = Counter(each for step in outside for each in step)
        self._same_values = Counter(
            identity for step in outside for identity in {each.identity for each in step}
        )

    def __call__(self, value: Traced, leaves: Leaves) -> bool:
        if value.outside is None:
            return False
        # The loop may have made it from a batch's text or lists, which are alike at the start of sorted data.
        only_tensors = all(isinstance(leaf, Tensor) for leaf in leaves.values())
        return self._same_object[value.outside] > 1 or (
            only_tensors and self._same_values[value.outside.identity] > 1
        )


def _program(lesson: Lesson, fixed: set[Any], is_constant: _Constants) -> Program:
    step, leaves = lesson.step, lesson.step.batch.leaves
    read = lesson.given.union(*(event.reads for event in lesson.events))
    inputs: dict[Any, Value] = {
        p: v for p, v in step.inputs.items() if v in read and v not in lesson.unknown
    }
    constants: dict[Value, Constant | float] = {}
    for value in (lesson.given | lesson.unknown).difference(inputs.values()):
        if isinstance(value.was, Constant):
            is_known = value not in lesson.unknown and is_constant(value, leaves)
            constants[value] = value.was if is_known else replace(value.was, values=None)
        elif value.was is not None:
            constants[value] = value.was
    # Where a value was overwritten unseen, what made it must not bring it back.
    nodes = [_without(event.node, lesson.unknown) for event in lesson.events]
    plain = {path: leaves[path] for path in fixed if path in leaves}
    return Program(layout_of(leaves), inputs, nodes, constants, plain, step.on_device)


def _without(node: Node, unknown: set[Traced]) -> Node:
    return replace(
        node, results={path: Value() if v in unknown else v for path, v in node.results.items()}
    )


def unexplained(seen: list[TappedOp], run: Pass) -> TappedOp | None:
    """An op that a model really ran on a batch, and that the rehearsal of that batch does not account for."""
    ledger = run.ledger
    if run.stop or run.guesses or ledger.faults:
        return None
    hulls: dict[tuple[str, int | None], Extremes] = {}
    for check in ledger.checks:
        key = check.site.op, check.bound
        hulls[key] = check.extremes.joined(hulls.get(key, check.extremes))
    for op in seen:
        hull = hulls.get((op.op, op.bound), Extremes(math.inf, -math.inf))
        is_open = op.bound is None or any(
            undecided.site.op == op.op for undecided in ledger.undecided
        )
        is_in_a_kernel = None in ledger.trail and (op.op, op.bound) not in hulls
        if not (
            is_open or is_in_a_kernel or (hull.lowest <= op.lowest and op.highest <= hull.highest)
        ):
            return op
    return None
