"""Find a NaN's birth in the forward pass, from the values that outlive the pass.

Those are what autograd has saved, and what the job or a checkpoint holds. The walk goes back from a
value that is not finite to the earliest such one, and on until each path meets a finite value. The
ops in between are the candidates, less those that only move values:

    linear      log       view      relu      linear    loss
    finite      gone      gone      NaN       gone      NaN

Here `log`, `view` and `relu` are candidates, and only `log` can make a NaN. Only what flows into
the value counts, so a NaN that was masked on the way does not.
"""

from __future__ import annotations

import gc
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...store.records import Birth, Spread
from . import autograd
from .autograd import Edge, GraphNode
from .finite import RowSums, is_readable, read_row_sums
from .gradients import SINGULAR, is_singular
from .trace import CallTrace, FoundBirth, place_of

# These only move values.
_MOVERS = frozenset(
    {
        "view",
        "unsafe_view",
        "reshape_alias",
        "as_strided",
        "alias",
        "clone",
        "t",
        "transpose",
        "permute",
        "neg",
        "expand",
        "repeat",
        "squeeze",
        "unsqueeze",
        "select",
        "slice",
        "split",
        "split_with_sizes",
        "unbind",
        "cat",
        "stack",
        "index",
        "index_select",
        "gather",
        "relu",
        "native_dropout",
        "backward_hook_function",
    }
)
# These can overflow, but make a NaN only from two values that are not finite.
_SUMS_AND_CASTS = frozenset({"add", "sub", "to_copy"})
_CARRIERS = _MOVERS | _SUMS_AND_CASTS
_ARGUMENTS = frozenset(
    {"self", "other", "input", "target", "mat1", "mat2", "weight", "query", "key", "value"}
)
_SPREADS_AT_EACH_END = 3


def _live_values() -> Iterator[tuple[Edge, Tensor]]:
    """Yield the results of ops that anyone still holds.

    A checkpoint keeps its inputs, and nothing else.
    """
    for found in gc.get_referrers(Tensor):
        if type(found) is Tensor and found.requires_grad and (edge := autograd.edge_of(found)):
            yield edge, found


class GraphWalk:
    """The part of autograd's graph that leads to ``root``, whose ``value`` is not finite."""

    def __init__(self, root: Edge, value: Tensor, traces: Sequence[CallTrace]) -> None:
        self._root = root
        self._traces = traces
        reached = autograd.nodes_below(root.node)
        self._nodes = sorted(reached, key=autograd.number_of, reverse=True)  # as a pass runs them
        self._values: dict[Edge, Tensor] = {root: value}
        self._constants: dict[GraphNode, list[Tensor]] = {}  # saved arguments without a gradient
        self._sums: dict[int, tuple[Tensor, RowSums]] = {}
        for edge, tensor in _live_values():
            if edge.node in reached and is_readable(tensor):
                self._values.setdefault(edge, tensor)
        for node in self._nodes:
            for name, tensor in autograd.saved_by(node):
                if is_readable(tensor):
                    self._note_saved(node, name, tensor)

    def _note_saved(self, node: GraphNode, name: str, tensor: Tensor) -> None:
        if edge := autograd.edge_of(tensor):
            self._values.setdefault(edge, tensor)
        elif name == "result":
            self._values.setdefault(Edge(node, 0), tensor)
        elif name in _ARGUMENTS and not tensor.requires_grad:
            self._constants.setdefault(node, []).append(tensor)

    def _sums_of(self, tensor: Tensor) -> RowSums:
        if id(tensor) not in self._sums:
            self._sums[id(tensor)] = tensor, read_row_sums(tensor)
        return self._sums[id(tensor)][1]

    def _is_bad(self, edge: Edge) -> bool | None:
        """Whether a value is not finite, or None where it is gone.

        A -inf is taken for a mask's, unless a logarithm or the like made it.
        """
        leaf = autograd.leaf_of(edge.node)
        if isinstance(leaf, torch.nn.Parameter):
            return False  # the weights have been looked at
        value = self._values.get(edge) if leaf is None else leaf
        if value is None or not is_readable(value):
            return None
        sums = self._sums_of(value)
        return sums.is_spoiled or (not sums.is_finite and autograd.op_of(edge.node) in SINGULAR)

    def _above(self, start: Edge) -> tuple[list[GraphNode], list[Edge]]:
        """Go up until each path meets a finite value.

        Returns the nodes on the way, and the bad values.
        """
        nodes = [start.node]
        seen = {start.node}
        bad = {start: None}
        for node in nodes:
            for edge in autograd.inputs_of(node):
                is_bad = self._is_bad(edge)
                if is_bad:
                    bad[edge] = None
                is_new = edge.node not in seen and autograd.leaf_of(edge.node) is None
                if is_new and is_bad is not False:
                    seen.add(edge.node)
                    nodes.append(edge.node)
        return nodes, list(bad)

    def _only_carries(self, node: GraphNode, has_nan: bool) -> bool:
        """Whether an op can only have passed the bad value on."""
        op = autograd.op_of(node)
        if autograd.takes_a_constant(node) or op not in _CARRIERS:
            return False
        if op in _MOVERS:
            return True
        return has_nan and list(map(self._is_bad, autograd.inputs_of(node))).count(None) == 1

    def _spread(self, edge: Edge) -> Spread:
        """Return the rows in which a value is not finite."""
        value = self._values[edge]
        # A linear layer keeps its input with the batch and the positions folded together.
        shape = autograd.shape_before_view(edge.node)
        if shape and value.dim() == 2 and len(shape) > 2 and math.prod(shape[:-1]) == len(value):
            value = value.reshape(shape)
        return self._sums_of(value).spread()

    def outputs_of_last_call(self) -> list[Edge]:
        """The values that the loop took from the model."""
        if not self._traces:
            return []
        last = self._traces[-1]
        in_loop = [node for node in self._nodes if last.end <= autograd.number_of(node)]
        taken = (edge for node in in_loop for edge in autograd.inputs_of(node))
        outputs = [edge for edge in taken if last.first <= autograd.number_of(edge.node) < last.end]
        return list(dict.fromkeys(outputs))[:2]

    def birth(self) -> FoundBirth:
        bad = sorted(self._above(self._root)[1], key=lambda edge: autograd.number_of(edge.node))
        computed = [edge for edge in bad if autograd.leaf_of(edge.node) is None]
        nodes, entered = self._above(computed[0])
        shaped = [edge for edge in computed if self._values[edge].dim()]
        ends = dict.fromkeys([*shaped[:_SPREADS_AT_EACH_END], *shaped[-_SPREADS_AT_EACH_END:]])
        spreads = [self._spread(edge) for edge in ends]

        # The ops that took a bad value from outside the graph.
        users = [
            node
            for node in nodes
            if any(self._sums_of(held).is_spoiled for held in self._constants.get(node, ()))
        ]
        users += [node for node in nodes if set(autograd.inputs_of(node)) & set(entered[1:])]
        if users:
            found = self._came_in(min(users, key=autograd.number_of), spreads)
        else:
            found = self._made_by_one_of(nodes, computed[0], spreads)
        if found.birth.from_outside and found.trace and not found.birth.in_loop:
            for name, given in found.trace.live_inputs():
                if (sums := read_row_sums(given)).is_spoiled:
                    spreads = [sums.spread(), *spreads]
                    birth = Birth("forward", from_outside=True, input=name, spreads=spreads)
                    return FoundBirth(birth, found.trace)
        return found

    def _came_in(self, user: GraphNode, spreads: list[Spread]) -> FoundBirth:
        """Return the birth of a NaN that ``user`` was given from where autograd does not look."""
        place, trace = place_of([autograd.number_of(user)], self._traces)
        birth = Birth(
            "forward",
            seen_in=place.module,
            used_by=None if autograd.is_custom(user) else autograd.op_of(user),
            from_outside=True,
            came_in=True,
            spreads=spreads,
        )
        return FoundBirth(birth, trace)

    def _made_by_one_of(
        self, nodes: list[GraphNode], earliest: Edge, spreads: list[Spread]
    ) -> FoundBirth:
        has_nan = self._sums_of(self._values[earliest]).has_nan
        makers = [node for node in nodes if not self._only_carries(node, has_nan)] or nodes
        place, trace = place_of(list(map(autograd.number_of, makers)), self._traces)
        hides_modules = any(autograd.is_custom(node) and _runs_modules(node) for node in makers)
        module = place.module
        if hides_modules and len(makers) == 1 and trace:
            module = trace.checkpointed_layer(autograd.number_of(earliest.node)) or module
        # A constant that autograd has not kept, such as one that is added, may have brought it.
        has_unseen_constant = any(
            autograd.takes_a_constant(node) and node not in self._constants for node in makers
        )
        is_one_op = len(makers) == 1 and not autograd.is_custom(makers[0])
        op = autograd.op_of(makers[0]) if is_one_op and not _may_add_it(makers[0]) else None
        singular = {autograd.op_of(node) for node in makers if is_singular(node)}
        is_likely = len(singular) == 1 and not (op or place.narrowed or has_unseen_constant)
        takes_constants = any(map(autograd.takes_a_constant, makers))
        birth = replace(
            place,
            module=module,
            op=op,
            likely_op=singular.pop() if is_likely else None,
            narrowed=place.narrowed or hides_modules,
            from_outside=takes_constants or not autograd.inputs_of(nodes[-1]),
            spreads=spreads,
        )
        return FoundBirth(birth, trace)


def _runs_modules(node: GraphNode) -> bool:
    return any(word in autograd.op_of(node) for word in ("checkpoint", "compiled", "graphed"))


def _may_add_it(node: GraphNode) -> bool:
    """Whether it merges in a constant that it does not save, and which may have held the NaN."""
    return autograd.takes_a_constant(node) and autograd.op_of(node) in _CARRIERS | {"where"}


def latest_bad_value(operand: Tensor, traces: Sequence[CallTrace]) -> Tensor | None:
    """Return the value from which to walk back at an op that is about to assert, if it has a NaN.

    That is its operand or, for an index, the latest output of a module.
    """
    latest = operand if is_readable(operand) else None
    if latest is None and traces:
        ends = {end - 1 for _, first, end in traces[-1].inner_calls() if first < end}
        ends.add(traces[-1].end - 1)
        numbered = ((autograd.number_of(edge.node), value) for edge, value in _live_values())
        outputs = {
            number: value for number, value in numbered if number in ends and is_readable(value)
        }
        latest = outputs[max(outputs)] if outputs else None
    return latest if latest is not None and read_row_sums(latest).is_spoiled else None
