"""Cut each real step's program out of the trace, and find what does not follow from its batch.

A step's program is its model calls and checks, with every op that feeds them: a backward slice of
the trace. Steps that took the same path share one program. Comparing them also shows what the
trace cannot: a tensor from outside is a constant only if two steps met the same one, and a plain
number that differs between two steps came from somewhere unseen, which is reported as a gap.
"""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ...results.finding import Extremes
from ...results.preflight import PreflightGap
from ...shadow.run import ReplayPass
from ...shadow.trees import Leaves, instances_in
from ...store.records import TappedOp
from ..findings import WATCH_THE_RUN
from ..program import Callee, Constant, Node, Program, Value, layout_of
from .statistics import is_statistic
from .trace import Instruction, Memory, RealStep, Traced, TraceEvent

_PLAIN = (int, str, bool, type(None))


@dataclass(eq=False)
class StepTrace:
    """One step's part of the trace."""

    step: RealStep
    events: list[TraceEvent]
    given: set[Traced]  # what those read and do not make
    unknown: set[Traced]  # of these, what belongs to other batches

    @property
    def conditions(self) -> frozenset[tuple[Instruction, str]]:
        met = (event for event in self.events if event.node.kind == "condition")
        return frozenset((event.instruction, repr(event.node.expected)) for event in met)

    @property
    def roots(self) -> list[tuple[Instruction, object]]:
        work = (event for event in self.events if event.node.kind in ("call", "check"))
        return [(event.instruction, _name(event.node)) for event in work]

    def integers(self) -> dict[tuple[Instruction, object], set[tuple[int, ...]]]:
        """Return the plain ints that each op was given."""
        found = defaultdict(set)
        for event in self.events:
            items = instances_in((event.node.args, event.node.kwargs), (int, Value))
            numbers = tuple(item for item in items if isinstance(item, int))
            found[event.instruction, _name(event.node)].add(numbers)
        return found


def _name(node: Node) -> object:
    if isinstance(node.function, Callee):
        return node.function.record.target, node.function.record.training
    return node.function


def step_trace(step: RealStep, events: list[TraceEvent]) -> StepTrace:
    """Return the step's calls and checks, the conditions that steer them, and all that those read.

    A value that is read after the last check is a statistic, unless the user's code branches on it.
    """
    work = {event for event in step.roots if event.node.kind != "condition"}
    last = max((event.number for event in work), default=-1)
    conditions = [event for event in step.roots if event not in work]
    conditions = [event for event in conditions if event.number < last or event.is_users_branch]
    feeding = _dependencies(step, work, events).events if conditions else []
    steering = {event for event in conditions if not is_statistic(event, feeding)}
    return _dependencies(step, work | steering, events)


def whole_traces(traces: list[StepTrace]) -> list[StepTrace]:
    """Leave out a step that was cut short, unless it got as far as another, or there is none."""
    complete = [set(trace.roots) for trace in traces if trace.step.ran and not trace.step.is_cut]
    if not complete:
        return traces
    return [
        trace
        for trace in traces
        if not trace.step.is_cut or any(map(set(trace.roots).issuperset, complete))
    ]


def _dependencies(step: RealStep, roots: set[TraceEvent], events: list[TraceEvent]) -> StepTrace:
    """The events that ``roots`` depend on."""
    needed: set[Traced] = set()
    unknown: set[Traced] = set()
    memories: set[Memory] = set()
    kept = []
    end = max((root.number for root in roots), default=-1)
    events = [event for event in events if event.number <= end]
    for event in reversed(events):
        writes = event.writes in memories and event.owner in (None, step)
        if event in roots or writes or not needed.isdisjoint(event.node.results.values()):
            kept.append(event)
            needed.difference_update(event.node.results.values())
            unknown |= event.foreign
            own = [value for value in event.reads if value not in event.foreign]
            needed.update(own)
            memories.update(value.memory for value in own)
    return StepTrace(step, _with_loop_lengths_pinned(kept[::-1], step, events), needed, unknown)


def _with_loop_lengths_pinned(
    events: list[TraceEvent], step: RealStep, all_events: list[TraceEvent]
) -> list[TraceEvent]:
    """Add a condition for each size that a function with a loop has read.

    `range(size)` reads a size unseen, so another size would mean another number of rounds.
    """
    times = Counter(event.instruction for event in events)
    repeating = {instruction.code for instruction in times if times[instruction] > 1}
    looping = {code for code in repeating if "range" in code.co_names}
    pins = []
    for event in all_events:
        if event.node.function is not Tensor.size or event.owner is not step:
            continue
        size = event.node.results.get(())
        is_in_a_loop = event.instruction.code in looping
        if is_in_a_loop and isinstance(size, Traced) and _is_made_in(events, event.reads[0], step):
            condition = replace(event.node, kind="condition", results={}, expected=size.seen)
            pins.append(replace(event, node=condition))
    return sorted([*events, *pins], key=lambda event: event.number)


def _is_made_in(events: list[TraceEvent], value: Traced, step: RealStep) -> bool:
    if value in step.inputs.values():
        return True
    return any(value in event.node.results.values() for event in events)


def programs_of(traces: list[StepTrace]) -> tuple[dict[StepTrace, Program], list[PreflightGap]]:
    """Return a program for each distinct step, and why those may not stand for later steps."""
    fixed = _plain_fields_that_never_changed(traces)
    is_constant = _Constants(traces)
    distinct: list[StepTrace] = []
    gaps = []
    for trace in sorted(traces, key=lambda trace: len(trace.conditions)):
        if not trace.events:
            continue
        alike = [other for other in distinct if _takes_the_same_path(other, trace, fixed)]
        changed = [_changed_integer(other, trace) for other in alike]
        if all(changed):
            distinct.append(trace)
            gaps += [_varies(instruction) for instruction in changed[:1] if instruction]
    return {trace: _program(trace, fixed, is_constant) for trace in distinct}, gaps


def _takes_the_same_path(general: StepTrace, trace: StepTrace, fixed: set[Any]) -> bool:
    ours = general.step.batch.leaves
    theirs = trace.step.batch.leaves
    if layout_of(ours) != layout_of(theirs):
        return False
    if any(ours.get(path) != theirs.get(path) for path in fixed):
        return False
    return general.roots == trace.roots and general.conditions <= trace.conditions


def _changed_integer(first: StepTrace, second: StepTrace) -> Instruction | None:
    """Return an instruction that got other plain ints in the two steps."""
    theirs = second.integers()
    for (instruction, name), numbers in first.integers().items():
        if theirs.get((instruction, name), numbers) != numbers:
            return instruction
    return None


def _varies(instruction: Instruction) -> PreflightGap:
    line = f"{os.path.basename(instruction.code.co_filename)}:{instruction.line}"
    what = (
        f"the code at {line} passes on a number that changes from step to step, "
        "and no tensor shows how"
    )
    return PreflightGap(what, WATCH_THE_RUN)


def _plain_fields_that_never_changed(traces: list[StepTrace]) -> set[Any]:
    """Return the batch's ints and strings on which the loop may have branched unseen.

    One that changed, while the steps did not, is only a label.
    """
    first, *others = [trace.step.batch.leaves for trace in traces[:3]]
    fixed = set()
    for path, leaf in first.items():
        values = [leaf, *(other.get(path) for other in others)]
        if all(type(value) in _PLAIN and value == leaf for value in values):
            fixed.add(path)
    return fixed


class _Constants:
    """The tensors from outside the trace that two steps met at one line, with the same values."""

    def __init__(self, traces: list[StepTrace]) -> None:
        self._same_object: Counter[object] = Counter()
        self._same_values: Counter[object] = Counter()
        for trace in traces:
            outside = {value.outside for value in trace.given if value.outside}
            self._same_object.update(outside)
            self._same_values.update({tensor.identity for tensor in outside})

    def __call__(self, value: Traced, leaves: Leaves) -> bool:
        if value.outside is None:
            return False
        if self._same_object[value.outside] > 1:
            return True
        # The loop may have made it from a batch's text or lists, alike at the start of sorted data.
        only_tensors = all(isinstance(leaf, Tensor) for leaf in leaves.values())
        return only_tensors and self._same_values[value.outside.identity] > 1


def _program(trace: StepTrace, fixed: set[Any], is_constant: _Constants) -> Program:
    step = trace.step
    leaves = step.batch.leaves
    read = trace.given.union(*(event.reads for event in trace.events))
    known = read - trace.unknown
    inputs: dict[Any, Value] = {path: leaf for path, leaf in step.inputs.items() if leaf in known}
    constants: dict[Value, Constant | float] = {}
    for value in (trace.given | trace.unknown).difference(inputs.values()):
        if isinstance(value.seen, Constant):
            is_known = value not in trace.unknown and is_constant(value, leaves)
            constants[value] = value.seen if is_known else replace(value.seen, values=None)
        elif value.seen is not None:
            constants[value] = value.seen
    # Where a value was overwritten unseen, what made it must not bring it back.
    nodes = [_without(event.node, trace.unknown) for event in trace.events]
    plain = {path: leaves[path] for path in fixed if path in leaves}
    return Program(layout_of(leaves), inputs, nodes, constants, plain, step.on_device)


def _without(node: Node, unknown: set[Traced]) -> Node:
    results = {path: Value() if made in unknown else made for path, made in node.results.items()}
    return replace(node, results=results)


def unexplained(seen: list[TappedOp], run: ReplayPass) -> TappedOp | None:
    """Return an op that a model really ran on a batch, and that its program does not explain."""
    ledger = run.ledger
    if run.stop or run.guesses or ledger.faults:
        return None
    replayed: dict[tuple[str, int | None], Extremes] = {}
    for check in ledger.checks:
        key = check.site.op, check.bound
        replayed[key] = check.extremes.joined(replayed.get(key, check.extremes))
    undecided = {op.site.op for op in ledger.undecided}
    has_a_hidden_kernel = None in ledger.sequence
    for op in seen:
        if op.bound is None or op.op in undecided:
            continue
        extremes = replayed.get((op.op, op.bound))
        if extremes is None:
            is_explained = has_a_hidden_kernel
        else:
            is_explained = extremes.lowest <= op.lowest and op.highest <= extremes.highest
        if not is_explained:
            return op
    return None
