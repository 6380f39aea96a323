"""Find a NaN's birth in the backward pass, from the gradients around singular ops.

An op is singular if it has no slope somewhere. `sqrt(0)` is finite, but its gradient is not. A hook
on such an op keeps the gradient that it was given and those that it made. If the first is finite
and one of the others is not, the NaN was born there.

The graph is searched for such ops only when its size is new. Later steps follow the paths that the
search found, so a model without any, as most transformers are, gets no hook and pays nothing.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ... import torchapi
from ...store.records import Birth
from ..budget import EVIDENCE_SHARE, TimeBudget
from . import autograd
from .autograd import GraphNode
from .finite import RowSums, is_readable, row_sums
from .trace import CallTrace, FoundBirth, place_of

# Ops whose gradient can be infinite at finite arguments, or at a result that the forward pass went
# on to mask.
SINGULAR = frozenset(
    {
        "sqrt",
        "pow",
        "div",
        "reciprocal",
        "exp",
        "log",
        "log2",
        "log10",
        "log1p",
        "logit",
        "xlogy",
        "logsumexp",
        "acos",
        "asin",
        "acosh",
        "atanh",
        "atan2",
        "hypot",
        "erfinv",
        "lgamma",
        "digamma",
        "std",
        "std_mean",
        "linalg_svd",
        "linalg_eigh",
        "linalg_eig",
        "linalg_cholesky_ex",
        "linalg_det",
        "linalg_slogdet",
        "ctc_loss",
    }
)
# So many singular ops get a hook, those nearest the loss first.
_OPS_AT_EACH_STEP = 4
_OPS_AT_A_SEARCH = 32
_MOST_SIZES = 256
_MOST_SPREADS = 6
_HELD_ELEMENTS = 1 << 16  # a larger gradient leaves its row sums
_FREE_SECONDS = 1.0

# Which input to follow at each node from the root on, and the type of the node at the end.
_Path = tuple[list[int], Any]


@dataclass(slots=True)
class Gradient:
    """A gradient that a singular op made or was given or, without ``op``, a model's output got."""

    values: Tensor  # itself, or its row sums
    shape: torch.Size
    op: str | None
    number: int  # of the op's node
    given: Gradient | None = None  # the one from which the op made it
    was_given: bool = False  # to the op, and not made by it
    is_finite: bool = True  # known once the flags have been read


def is_singular(node: GraphNode) -> bool:
    op = autograd.op_of(node)
    if op == "pow":
        exponent = autograd.exponent_of(node)
        return exponent is None or isinstance(exponent, complex) or exponent < 1
    if op == "div":  # not a division by a plain number
        return any(name == "other" and tensor.dim() > 0 for name, tensor in autograd.saved_by(node))
    return op in SINGULAR


class GradientHooks:
    """The hooks that keep gradients, which exist only while one of the job's passes runs."""

    def __init__(self) -> None:
        self._held: list[Gradient] = []
        self._handles: list[Any] = []
        self._paths: dict[int, list[_Path]] = {}  # by a graph's size
        self._latest: list[_Path] = []
        self._budget = TimeBudget(EVIDENCE_SHARE, _FREE_SECONDS)

    def watch_singular_ops(self, root: GraphNode, size: int) -> None:
        """Put hooks on the singular ops below ``root``. Graphs of one ``size`` count as alike."""
        paths = self._paths.get(size)
        if paths is None and self._budget.has_time:
            with self._budget:
                paths = _search(root)
            if len(self._paths) >= _MOST_SIZES:
                self._paths.clear()
            self._paths[size] = self._latest = paths[:_OPS_AT_EACH_STEP]
        for turns, kind in self._latest if paths is None else paths:
            node = root
            try:
                for turn in turns:
                    node = node.next_functions[turn][0]
            except (IndexError, AttributeError):  # this graph is another
                continue
            if type(node) is kind:
                op = autograd.op_of(node)
                hook = functools.partial(self._at_op, op, autograd.number_of(node))
                self._handles.append(node.register_hook(hook))

    def watch_output(self, edge: autograd.Edge) -> None:
        """Keep the gradient of a model's output.

        It shows the rows of a NaN that the loop makes, or that a target brings.
        """

        def hook(gradients: Sequence[Tensor]) -> None:
            self._hold(gradients[edge.output], None, 0)

        self._handles.append(edge.node.register_prehook(hook))

    def remove(self) -> list[Gradient]:
        """Remove the hooks, and return the gradients that they kept, in the order of the pass."""
        for handle in self._handles:
            handle.remove()
        held = self._held
        self._held = []
        self._handles = []
        return held

    def _at_op(self, op: str, number: int, made: Sequence[Tensor], given: Sequence[Tensor]) -> None:
        before = self._hold(given[0], op, number)
        if before is not None:
            before.was_given = True
            for values in made:
                if gradient := self._hold(values, op, number):
                    gradient.given = before

    def _hold(self, values: Tensor, op: str | None, number: int) -> Gradient | None:
        # This runs on autograd's thread, outside the gate. Without it, a birth is only less exact.
        with contextlib.suppress(Exception), torchapi.unobserved():
            if is_readable(values):
                stored = values.untyped_storage().nbytes() // values.element_size()
                is_small = max(values.numel(), stored) <= _HELD_ELEMENTS
                kept = values.detach() if is_small else row_sums(values)
                gradient = Gradient(kept, values.shape, op, number)
                self._held.append(gradient)
                return gradient
        return None


def _search(root: GraphNode) -> list[_Path]:
    """The shortest paths to the singular ops that a backward pass meets first."""
    reached = autograd.nodes_below(root)
    paths = []
    singular = sorted(filter(is_singular, reached), key=autograd.number_of, reverse=True)
    for node in singular[:_OPS_AT_A_SEARCH]:
        turns = []
        above = node
        while step := reached[above]:
            above, turn = step
            turns.append(turn)
        paths.append((turns[::-1], type(node)))
    return paths


def flags_of(gradients: list[Gradient], device: torch.device) -> Tensor:
    """Return one float32 for each gradient, which is finite if the gradient is."""
    largest = autograd.largest_magnitudes([gradient.values for gradient in gradients])
    if len({flag.device for flag in largest}) > 1:
        largest = [flag.to(device, non_blocking=device.type != "cpu") for flag in largest]
    return torch.stack(largest).float()


def backward_birth(
    gradients: list[Gradient], flags: Sequence[float], traces: Sequence[CallTrace], may_block: bool
) -> FoundBirth | None:
    """Return where the first gradient that is not finite was made, or None if all are finite.

    ``flags`` are the values of `flags_of`. Finding the rows takes a blocking copy.
    """
    for gradient, flag in zip(gradients, flags):
        gradient.is_finite = math.isfinite(flag)
    bad = [gradient for gradient in gradients if not gradient.is_finite and not gradient.was_given]
    if not bad:
        return None
    readable = [each for each in bad if each.shape and (may_block or each.values.is_cpu)]
    spreads = []
    for gradient in readable[:_MOST_SPREADS]:
        is_whole = gradient.values.shape == gradient.shape
        sums = row_sums(gradient.values) if is_whole else gradient.values
        spreads.append(RowSums(sums, gradient.shape).spread())
    first = bad[0]
    if first.given is None or not first.given.is_finite:
        return FoundBirth(Birth("backward", spreads=spreads), traces[-1] if traces else None)
    found = place_of([first.number], traces, "backward")
    return FoundBirth(replace(found.birth, op=first.op, spreads=spreads), found.trace)


def completed(forward: Birth, backward: FoundBirth | None) -> Birth:
    """Return a forward birth with the op and the rows that the backward pass adds to it.

    An op that made a NaN of finite values, such as 0 / 0, does the same to its gradient, and in the
    same rows.
    """
    if backward is None or forward.input:
        return forward
    birth = backward.birth
    op = forward.op
    is_exact = not (forward.narrowed or birth.narrowed or forward.came_in)
    if is_exact and (birth.module, birth.in_loop) == (forward.module, forward.in_loop):
        op = op or birth.op
    spreads = forward.spreads
    if forward.in_loop or not spreads:
        spreads = [*spreads, *birth.spreads]
    return replace(forward, op=op, likely_op=None if op else forward.likely_op, spreads=spreads)
