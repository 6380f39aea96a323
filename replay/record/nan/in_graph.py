"""Find a birth in the forward pass from the values that are still alive as the backward pass begins.

Those are what autograd has saved, and what the job or a checkpoint holds. The walk goes back from a
value that is not finite to the earliest such one, and on until each path meets a finite value. The
ops in between are the candidates. Only what flows into the value counts, so a NaN that was masked
on the way does not.
"""

from __future__ import annotations

import gc
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...store.nan import Birth, Spread
from . import autograd
from .autograd import Edge, Node
from .gradients import SINGULAR, is_singular
from .marks import Mark, is_readable, mark_of
from .trace import CallTrace, Found, place_of

# These only move values.
_MOVERS = frozenset(
    {
        *(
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
        ),
        *(
            "expand",
            "repeat",
            "squeeze",
            "unsqueeze",
            "select",
            "slice",
            "split",
            "split_with_sizes",
            "unbind",
        ),
        *(
            "cat",
            "stack",
            "index",
            "index_select",
            "gather",
            "relu",
            "native_dropout",
            "backward_hook_function",
        ),
    }
)
# These can overflow, but make a NaN only from two values that are not finite.
_SUMS_AND_CASTS = frozenset({"add", "sub", "to_copy"})
_ARGUMENTS = frozenset(
    {"self", "other", "input", "target", "mat1", "mat2", "weight", "query", "key", "value"}
)
_SPREADS_AT_EACH_END = 3


def _live_values() -> Iterator[tuple[Edge, Tensor]]:
    """The results of ops that anyone still holds. A checkpoint keeps its inputs, and nothing else."""
    for found in gc.get_referrers(Tensor):
        if type(found) is Tensor and found.requires_grad and (edge := autograd.edge_of(found)):
            yield edge, found


class Graph:
    """What lies above ``root``, whose ``value`` is not finite."""

    def __init__(self, root: Edge, value: Tensor, traces: Sequence[CallTrace]) -> None:
        self._root = root
        self._traces = traces
        self._nodes = dict.fromkeys(autograd.newest_first([root.node]))
        self.values: dict[Edge, Tensor] = {root: value}
        self.constants: dict[Node, list[Tensor]] = {}  # saved arguments without a gradient
        self._marks: dict[int, tuple[Tensor, Mark]] = {}
        for edge, tensor in _live_values():
            if edge.node in self._nodes and is_readable(tensor):
                self.values.setdefault(edge, tensor)
        for node in self._nodes:
            for name, tensor in autograd.saved_by(node):
                if is_readable(tensor):
                    self._file(node, name, tensor)

    def _file(self, node: Node, name: str, tensor: Tensor) -> None:
        if edge := autograd.edge_of(tensor):
            self.values.setdefault(edge, tensor)
        elif name == "result":
            self.values.setdefault(Edge(node, 0), tensor)
        elif name in _ARGUMENTS and not tensor.requires_grad:
            self.constants.setdefault(node, []).append(tensor)

    def mark(self, tensor: Tensor) -> Mark:
        if id(tensor) not in self._marks:
            self._marks[id(tensor)] = tensor, mark_of(tensor)
        return self._marks[id(tensor)][1]

    def is_bad(self, edge: Edge) -> bool | None:
        """None where the value is gone. A -inf is a mask's, unless a logarithm or the like made it."""
        leaf = autograd.leaf_of(edge.node)
        if leaf is not None and isinstance(leaf, torch.nn.Parameter):
            return False  # the weights have been looked at
        value = self.values.get(edge) if leaf is None else leaf
        if value is None or not is_readable(value):
            return None
        mark = self.mark(value)
        return mark.is_spoiled or (not mark.is_finite and autograd.op_of(edge.node) in SINGULAR)

    def above(self, start: Edge) -> tuple[list[Node], list[Edge]]:
        """Go up until each path meets a finite value. Returns the nodes on the way, and the bad values."""
        nodes, seen, bad = [start.node], {start.node}, {start: None}
        for node in nodes:
            for edge in autograd.inputs_of(node):
                is_bad = self.is_bad(edge)
                if is_bad:
                    bad[edge] = None
                if (
                    is_bad is not False
                    and edge.node not in seen
                    and autograd.leaf_of(edge.node) is None
                ):
                    seen.add(edge.node)
                    nodes.append(edge.node)
        return nodes, list(bad)

    def only_carries(self, node: Node, has_nan: bool) -> bool:
        op = autograd.op_of(node)
        if autograd.takes_a_constant(node) or op not in _MOVERS | _SUMS_AND_CASTS:
            return False
        return op in _MOVERS or (
            has_nan and [self.is_bad(edge) for edge in autograd.inputs_of(node)].count(None) == 1
        )

    def spread(self, edge: Edge) -> Spread:
        """A linear layer keeps its input with the batch and the positions folded together."""
        value, shape = self.values[edge], autograd.shape_before_view(edge.node)
        if shape and value.dim() == 2 and len(shape) > 2 and math.prod(shape[:-1]) == len(value):
            value = value.reshape(shape)
        return self.mark(value).spread()

    def outputs_of_last_call(self) -> list[Edge]:
        """The values that the loop took from the model."""
        if not self._traces:
            return []
        last = self._traces[-1]
        in_loop = [node for node in self._nodes if last.end <= autograd.number_of(node)]
        taken = (edge for node in in_loop for edge in autograd.inputs_of(node))
        return list(
            dict.fromkeys(
                edge for edge in taken if last.first <= autograd.number_of(edge.node) < last.end
            )
        )[:2]

    def birth(self) -> Found:
        bad = sorted(self.above(self._root)[1], key=lambda edge: autograd.number_of(edge.node))
        computed = [edge for edge in bad if autograd.leaf_of(edge.node) is None]
        nodes, entered = self.above(computed[0])
        shaped = [edge for edge in computed if self.values[edge].dim()]
        ends = dict.fromkeys([*shaped[:_SPREADS_AT_EACH_END], *shaped[-_SPREADS_AT_EACH_END:]])
        spreads = [self.spread(edge) for edge in ends]

        users = [
            node
            for node in nodes
            if any(self.mark(held).is_spoiled for held in self.constants.get(node, ()))
        ]
        users += [node for node in nodes if set(autograd.inputs_of(node)) & set(entered[1:])]
        if users:
            found = self._came_in(min(users, key=autograd.number_of), spreads)
        else:
            found = self._made_by_one_of(nodes, computed[0], spreads)
        if found.birth.from_outside and found.trace and not found.birth.in_loop:
            for name, given in found.trace.live_inputs():
                if (mark := mark_of(given)).is_spoiled:
                    birth = Birth(
                        "forward", from_outside=True, input=name, spreads=[mark.spread(), *spreads]
                    )
                    return Found(birth, found.trace)
        return found

    def _came_in(self, user: Node, spreads: list[Spread]) -> Found:
        """It was made where autograd does not look, and not in the op that first saved it."""
        place, trace = place_of([autograd.number_of(user)], self._traces)
        birth = Birth(
            "forward", seen_in=place.module, from_outside=True, came_in=True, spreads=spreads
        )
        return Found(
            replace(birth, used_by=None if autograd.is_custom(user) else autograd.op_of(user)),
            trace,
        )

    def _made_by_one_of(self, nodes: list[Node], earliest: Edge, spreads: list[Spread]) -> Found:
        has_nan = self.mark(self.values[earliest]).has_nan
        makers = [node for node in nodes if not self.only_carries(node, has_nan)] or nodes
        place, trace = place_of(list(map(autograd.number_of, makers)), self._traces)
        hides_modules = any(autograd.is_custom(node) and _runs_modules(node) for node in makers)
        module = place.module
        if hides_modules and len(makers) == 1 and trace:
            module = trace.checkpointed_layer(autograd.number_of(earliest.node)) or module
        # A constant that autograd has not kept, such as one that is added, may have brought it.
        has_unseen_constant = any(
            autograd.takes_a_constant(node) and node not in self.constants for node in makers
        )
        is_one_op = len(makers) == 1 and not autograd.is_custom(makers[0])
        op = autograd.op_of(makers[0]) if is_one_op and not _may_add_it(makers[0]) else None
        singular = {autograd.op_of(node) for node in makers if is_singular(node)}
        is_likely = len(singular) == 1 and not (op or place.narrowed or has_unseen_constant)
        birth = replace(
            place,
            module=module,
            op=op,
            likely_op=singular.pop() if is_likely else None,
            narrowed=place.narrowed or hides_modules,
            from_outside=any(map(autograd.takes_a_constant, makers))
            or not autograd.inputs_of(nodes[-1]),
            spreads=spreads,
        )
        return Found(birth, trace)


def _runs_modules(node: Node) -> bool:
    return any(word in autograd.op_of(node) for word in ("checkpoint", "compiled", "graphed"))


def _may_add_it(node: Node) -> bool:
    """Whether it merges in a constant that it does not save, and which may have held the NaN."""
    return autograd.takes_a_constant(node) and autograd.op_of(node) in _MOVERS | _SUMS_AND_CASTS | {
        "where"
    }


def latest_bad_value(operand: Tensor, traces: Sequence[CallTrace]) -> Tensor | None:
    """For an op that is about to assert: its operand, or else the latest module output, if that is not finite."""
    latest = operand if is_readable(operand) else None
    if latest is None and traces:
        ends = {end - 1 for _, first, end in traces[-1].inner_calls() if first < end}
        ends.add(traces[-1].end - 1)
        numbered = ((autograd.number_of(edge.node), value) for edge, value in _live_values())
        outputs = {
            number: value for number, value in numbered if number in ends and is_readable(value)
        }
        latest = outputs[max(outputs)] if outputs else None
    return latest if latest is not None and mark_of(latest).is_spoiled else None
