"""Follow a pass's history back from the failing op, and choose the lines to show."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import replace

from torch import Tensor

from ...cuda.limit import Limit
from ...results.finding import DerivationLine, DerivationPart
from ...store.tree import path_name
from ..protocol import Derivation, InputWrite, Root, may_score
from .history import Execution, History, Read, TensorState, storage_of

_MOST_LINES = {"index": 12, "bound": 6}
_LONGEST_TEXT = 200
# The axis of its result that such an op takes from its weight, and where the weight is among its
# tensors.
_LAYER_OPS = {"addmm": (-1, 2), "mm": (-1, 1), "bmm": (-1, 1), "convolution": (1, 1)}
_RESHAPING_OPS = {
    "view",
    "_unsafe_view",
    "reshape",
    "expand",
    "unsqueeze",
    "squeeze",
    "t",
    "transpose",
    "permute",
    "alias",
    "detach",
    "clone",
}
# These move values, and change none.
_COPYING_OPS = _RESHAPING_OPS | {"slice", "select", "split", "unbind", "_to_copy", "lift_fresh"}


def derive_fault(history: History, limit: Limit) -> Derivation:
    """Return how the operand of the op that ended the pass was made, and its bound."""
    if history.last_op is None:
        return Derivation()
    tensors, states, failing = history.last_op
    operand = _position_of(limit.operand, tensors)
    if operand is None:
        return Derivation()
    index = _Walk(history, "index")
    index.follow(states[operand])
    derivation = Derivation(index_roots=index.roots)
    derivation.index_names = _names_of(states[operand], failing)
    derivation.rounds_to = next(filter(None, (state.rounds_to for state in index.states)), None)
    derivation.is_drawn = any(state.is_drawn for state in index.states)
    derivation.writes = list(_writes_to_inputs(history, index))
    if computed_at := _last_computed_at(states[operand]):
        derivation.index_line = index.line(computed_at)

    bound = _Walk(history, "bound")
    indexed = _indexed_tensor([*states[:operand], *states[operand + 1 :]], limit)
    if indexed is not None and limit.bound is not None:
        derivation.indexed = _name_in(failing, indexed)
        is_scores = limit.name == "target"
        derivation.layer = bound.follow_size(indexed, limit.bound, by_convention=is_scores)
        derivation.bound_roots = bound.roots
        if bound.sized_at:
            derivation.bound_line = bound.line(bound.sized_at)

    if failing:
        derivation.lines.append(_line(failing, "op", {*index.states, *bound.states}))
    derivation.lines += index.lines(without={failing})
    derivation.lines += bound.lines(without={failing, *index.executions})
    return derivation


def _last_computed_at(state: TensorState) -> Execution | None:
    computed = _copied_from(state)[-1]
    if not computed.execution and computed.parents:  # it was last written through a view
        computed = computed.parents[0]
    return computed.execution if computed.op not in ("", *_COPYING_OPS) else None


def _writes_to_inputs(history: History, index: _Walk) -> Iterator[InputWrite]:
    for state in index.states:
        if state.written_input is None or state.execution is None:
            continue
        given = history.inputs[state.written_input]
        if state.is_exact and not given.is_floating_point():
            yield InputWrite(state.written_input, index.line(state.execution), given.numpy())


def derive_output(history: History, size: int) -> Derivation:
    """Return how the first of a call's outputs that scores ``size`` choices got that size."""
    found = []
    for output in history.outputs:
        if output.is_floating_point() and may_score(output.shape, size):
            walk = _Walk(history, "bound")
            layer = walk.follow_size(history.state_of(output), size, by_convention=True)
            found.append(Derivation(walk.lines(without=set()), bound_roots=walk.roots, layer=layer))
    first = found[0] if found else Derivation()
    if first.layer is not None:
        layers = dict.fromkeys(other.layer for other in found if other.layer is not None)
        first.like_layers = list(layers)[1:]
    return first


def _position_of(operand: Tensor, tensors: list[Tensor]) -> int | None:
    """Return which of the op's tensors a rule's operand is, or is a view of."""
    memory = storage_of(operand)
    same = (n for n, tensor in enumerate(tensors) if tensor is operand)
    sharing = (n for n, tensor in enumerate(tensors) if storage_of(tensor) == memory)
    return next(same, next(sharing, None))


def _indexed_tensor(others: list[TensorState], limit: Limit) -> TensorState | None:
    if limit.kind == "count":
        of_that_size = (state for state in others[::-1] if math.prod(state.shape) == limit.bound)
        return next(of_that_size, None)
    return others[0] if others and limit.kind == "index" else None


def _copied_from(state: TensorState) -> list[TensorState]:
    """Return ``state``, and the tensors whose very values it holds."""
    chain = [state]
    while chain[-1].op in _COPYING_OPS and chain[-1].parents:
        chain.append(chain[-1].parents[0])
    return chain


def _name_in(execution: Execution | None, state: TensorState) -> str | None:
    chain = _copied_from(state)
    for read in execution.reads if execution else ():
        if read.tensor in chain and not read.is_measured:
            return read.name
    return None


def _names_of(state: TensorState, execution: Execution | None) -> list[str]:
    names = []
    while execution:
        if name := _name_in(execution, state):
            names.append(name.rpartition(".")[2])
        execution = execution.caller
    return list(dict.fromkeys(names))


def _line(
    execution: Execution, part: DerivationPart, tensors: Collection[TensorState]
) -> DerivationLine:
    """Return a line with the numbers that it reads, what it measures, and any of ``tensors``."""
    text = execution.statement.text
    if text and len(text) > _LONGEST_TEXT:
        text = f"{text[:_LONGEST_TEXT]}..."
    reads = [
        read
        for read in execution.reads
        if read.tensor is None or read.is_measured or read.tensor in tensors
    ]
    return DerivationLine(execution.source, text, {read.name: read.shown for read in reads}, part)


class _Walk:
    """The statements and the roots behind one value or one size, collected nearest first."""

    def __init__(self, history: History, part: DerivationPart) -> None:
        self.executions: dict[Execution, None] = {}
        self.states: dict[TensorState, None] = {}
        self.roots: list[Root] = []
        self.sized_at: Execution | None = None
        self._history = history
        self._part = part
        self._with_numbers: set[Execution] = set()
        self._waiting: deque[TensorState | Execution] = deque()

    def lines(self, without: set[Execution | None]) -> list[DerivationLine]:
        """Return the nearest lines, the latest first. A line that a loop repeats is given once."""
        nearest: dict[str, Execution] = {}
        for execution in self.executions:
            if execution not in without and len(nearest) < _MOST_LINES[self._part]:
                nearest.setdefault(execution.source, execution)
        latest_first = sorted(nearest.values(), key=lambda execution: -execution.order)
        return [self.line(execution) for execution in latest_first]

    def line(self, execution: Execution) -> DerivationLine:
        return _line(execution, self._part, self.states)

    def follow(self, start: TensorState | Execution) -> None:
        """Visit all that a tensor's values, or a statement's numbers, were made from."""
        self._waiting.append(start)
        while self._waiting:
            item = self._waiting.popleft()
            if isinstance(item, Execution):
                self._visit_numbers(item)
            elif item not in self.states:
                self._visit_tensor(item)

    def follow_size(self, state: TensorState, size: int, by_convention: bool) -> str | None:
        """Go back to where an axis of ``size`` first appears, and return the module that has it.

        That is None unless it is a parameter's axis. Where several axes have that size, only a
        convention can say that it is the scores' axis.
        """
        is_ambiguous = state.shape.count(size) > 1 and not by_convention
        while not state.root and not is_ambiguous and (parent := _parent_with(state, size)):
            if state.op in _LAYER_OPS and state.execution:
                self.executions[state.execution] = None
            self.states[state] = None
            state = parent
        self.states[state] = None
        if state.root:
            self._add_root(_as_size(state.root))
            return state.root.name.rpartition(".")[0] if state.root.kind == "parameter" else None
        if state.execution and not is_ambiguous:
            self.sized_at = state.execution
            self.executions[state.execution] = None
            for parent in [] if state.op.startswith("new_") else state.parents:
                self.states[parent] = None
                self._add_size_root(parent, state.execution)
            self.follow(state.execution)
        return None

    def _visit_tensor(self, state: TensorState) -> None:
        self.states[state] = None
        if state.root:
            self._add_root(state.root)
        if state.execution and state.op not in _RESHAPING_OPS:
            self.executions[state.execution] = None
            if state.takes_numbers:
                self._waiting.append(state.execution)
        for position, parent in enumerate(state.parents):
            gives_its_shape = position == 0 and state.op.endswith("_like")
            if gives_its_shape:
                self._add_size_root(parent, state.execution)
            elif parent.is_exact and not state.op.startswith("new_"):
                self._waiting.append(parent)

    def _visit_numbers(self, execution: Execution) -> None:
        if execution in self._with_numbers:
            return
        self._with_numbers.add(execution)
        self.executions[execution] = None
        self._waiting += execution.results
        self._waiting += execution.tensors_read
        for read in execution.reads:
            self._visit_read(execution, read)

    def _visit_read(self, execution: Execution, read: Read) -> None:
        if read.tensor:
            if read.is_measured:
                self._add_size_root(read.tensor, execution)
        elif read.root:
            self._add_root(_as_size(read.root) if read.is_measured else read.root)
        elif read.assigned_by:
            self._waiting.append(read.assigned_by)
        elif read.is_argument:
            self._visit_argument(execution.caller, read)

    def _visit_argument(self, caller: Execution | None, argument: Read) -> None:
        if caller is None:
            if (argument.name,) in self._history.inputs:
                self._add_root(Root("input", argument.name, argument.shown, (argument.name,)))
            return
        passed = [read for read in caller.reads if read.shown == argument.shown and not read.tensor]
        named_alike = [read for read in passed if read.name == argument.name]
        for read in named_alike or passed:
            self._visit_read(caller, read)
        if not passed and caller.statement.forwards:
            self._visit_argument(caller.caller, argument)
        elif not passed:  # the caller worked it out in the call itself
            self._waiting.append(caller)

    def _add_size_root(self, state: TensorState, execution: Execution | None) -> None:
        """Name the input or buffer that has this tensor's shape, or else the tensor itself."""
        origin = state
        while not origin.root:
            alike = (parent for parent in origin.parents if parent.shape == origin.shape)
            parent = next(alike, None)
            if parent is None:
                break
            origin = parent
        shape = f"shape {list(state.shape)}"
        if origin.root:
            name = path_name(origin.root.path) if origin.root.path else origin.root.name
            self._add_root(Root("size", name, shape, origin.root.path))
        elif local_name := _name_of_any_read(execution, state):
            self._add_root(Root("size", local_name, shape))

    def _add_root(self, root: Root) -> None:
        if all((root.kind, root.name) != (known.kind, known.name) for known in self.roots):
            self.roots.append(root)


def _as_size(root: Root) -> Root:
    """Return the root for a use of only its size. For an input, that is another kind."""
    return replace(root, kind="size") if root.kind == "input" else root


def _name_of_any_read(execution: Execution | None, state: TensorState) -> str | None:
    reads = execution.reads if execution else []
    return next((read.name for read in reads if read.tensor is state), None)


def _parent_with(state: TensorState, size: int) -> TensorState | None:
    """Return the tensor from which ``state`` took its axis of ``size``."""
    if state.op in _LAYER_OPS:
        axis, weight = _LAYER_OPS[state.op]
        if state.shape[axis] == size:
            return state.parents[weight]
    if state.op.startswith("new_"):
        return None
    parents = [*state.parents, *_input_of_linear(state)]
    return next((parent for parent in parents if size in parent.shape), None)


def _input_of_linear(state: TensorState) -> list[TensorState]:
    """Return what a linear layer was given, if ``state`` is its result.

    The layer joins all axes but the last for its product, and parts them again afterwards.
    """
    if state.op not in _RESHAPING_OPS or not state.parents:
        return []
    product = state.parents[0]
    if product.op not in ("addmm", "mm"):
        return []
    joined = _copied_from(product.parents[-2])
    return [given for given in joined if given.shape[:-1] == state.shape[:-1]]
