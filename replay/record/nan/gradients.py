"""Find a birth in the backward pass, from the gradients around the ops that have no slope somewhere.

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
from ...store.nan import Birth
from ..budget import EVIDENCE_SHARE, TimeBudget
from . import autograd
from .autograd import Node
from .marks import Mark, is_readable, row_sums
from .trace import CallTrace, Found, place_of

# Ops whose gradient can be infinite at finite arguments, or at a result that the forward pass went on to mask.
SINGULAR = frozenset(
    {
        *(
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
        ),
        *(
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
        ),
        *(
            "linalg_svd",
            "linalg_eigh",
            "linalg_eig",
            "linalg_cholesky_ex",
            "linalg_det",
            "linalg_slogdet",
            "ctc_loss",
        ),
    }
)
_OPS_AT_EACH_STEP, _OPS_AT_A_SEARCH = 4, 32  # those nearest the loss
_MOST_SIZES = 256
_HELD_ELEMENTS = 1 << 16  # a larger gradient leaves its row sums
_FREE_SECONDS = 1.0

_Path = tuple[
    list[int], Any
]  # which input to follow at each node from the root on, and what lies at the end


@dataclass(slots=True)
class Gradient:
    """One that a singular op made or was given, or without ``op`` that of a model's output."""

    values: Tensor  # itself, or its row sums
    shape: torch.Size
    op: str | None
    number: int
    given: Gradient | None = None
    was_given: bool = False
    is_finite: bool = True  # known once the flags have been read


def is_singular(node: Node) -> bool:
    op = autograd.op_of(node)
    if op == "pow":
        exponent = autograd.exponent_of(node)
        return exponent is None or isinstance(exponent, complex) or exponent < 1
    if op == "div":  # not a division by a plain number
        return any(name == "other" and tensor.dim() > 0 for name, tensor in autograd.saved_by(node))
    return op in SINGULAR


class GradientHooks:
    """They exist only while one of the job's backward passes runs."""

    def __init__(self) -> None:
        self._held: list[Gradient] = []
        self._handles: list[Any] = []
        self._paths: dict[int, list[_Path]] = {}  # by a graph's size
        self._latest: list[_Path] = []
        self._budget = TimeBudget(EVIDENCE_SHARE, _FREE_SECONDS)

    def watch_singular_ops(self, root: Node, size: int) -> None:
        """Graphs of one ``size`` are taken to be alike."""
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
                hook = functools.partial(
                    self._at_op, autograd.op_of(node), autograd.number_of(node)
                )
                self._handles.append(node.register_hook(hook))

    def watch_output(self, edge: autograd.Edge) -> None:
        """The gradient of a model's output shows the rows of a NaN that the loop makes, or that a target brings."""

        def hook(gradients: Sequence[Tensor]) -> None:
            self._hold(gradients[edge.output], None, 0)

        self._handles.append(edge.node.register_prehook(hook))

    def remove(self) -> list[Gradient]:
        """Returns the gradients, in the order of the pass."""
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
                size = max(
                    values.numel(), values.untyped_storage().nbytes() // values.element_size()
                )
                is_small = size <= _HELD_ELEMENTS
                self._held.append(
                    Gradient(
                        values.detach() if is_small else row_sums(values), values.shape, op, number
                    )
                )
                return self._held[-1]
        return None


def _search(root: Node) -> list[_Path]:
    """The shortest paths to the singular ops that a backward pass meets first."""
    reached: dict[Node, tuple[Node, int] | None] = {root: None}
    nodes = [root]
    for node in nodes:
        for turn, (below, _) in enumerate(node.next_functions):
            if below is not None and below not in reached:
                reached[below] = node, turn
                nodes.append(below)
    paths = []
    for node in sorted(filter(is_singular, nodes), key=autograd.number_of, reverse=True)[
        :_OPS_AT_A_SEARCH
    ]:
        turns = []
        step = reached[node]
        while step is not None:
            turns.append(step[1])
            step = reached[step[0]]
        paths.append((turns[::-1], type(node)))
    return paths


def flags_of(gradients: list[Gradient], device: torch.device) -> Tensor:
    """One float32 for each, which is finite if the gradient is."""
    largest = autograd.largest_magnitudes([gradient.values for gradient in gradients])
    if len({flag.device for flag in largest}) > 1:
        largest = [flag.to(device, non_blocking=device.type != "cpu") for flag in largest]
    return torch.stack(largest).float()


def backward_birth(
    gradients: list[Gradient], flags: Sequence[float], traces: Sequence[CallTrace], may_block: bool
) -> Found | None:
    """None if each gradient is finite. Its rows take a blocking copy."""
    for gradient, flag in zip(gradients, flags):
        gradient.is_finite = math.isfinite(flag)
    bad = [gradient for gradient in gradients if not gradient.is_finite and not gradient.was_given]
    if not bad:
        return None
    shown = [
        gradient for gradient in bad if gradient.shape and (may_block or gradient.values.is_cpu)
    ][:6]
    sums = [row_sums(g.values) if g.values.shape == g.shape else g.values for g in shown]
    spreads = [Mark(values, gradient.shape).spread() for values, gradient in zip(sums, shown)]
    first = bad[0]
    if first.given is None or not first.given.is_finite:
        return Found(Birth("backward", spreads=spreads), traces[-1] if traces else None)
    found = place_of([first.number], traces, "backward")
    return Found(replace(found.birth, op=first.op, spreads=spreads), found.trace)


def completed(forward: Birth, backward: Found | None) -> Birth:
    """An op that made a NaN of finite values, such as 0 / 0, does the same to its gradient, and in the same rows."""
    if backward is None or forward.input:
        return forward
    birth = backward.birth
    op = forward.op
    is_exact = not (forward.narrowed or birth.narrowed or forward.came_in)
    if is_exact and (birth.module, birth.in_loop) == (forward.module, forward.in_loop):
        op = op or birth.op
    spreads = (
        forward.spreads
        if forward.spreads and not forward.in_loop
        else [*forward.spreads, *birth.spreads]
    )
    return replace(forward, op=op, likely_op=None if op else forward.likely_op, spreads=spreads)
