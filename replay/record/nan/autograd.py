"""Read autograd's graph through its private attributes.

Nothing is unpacked, since that may recompute or free it.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

GraphNode = Any
_RAW = "_raw_saved_"
_ENGINE: Any = torch._C._autograd

# Nodes are numbered as they are made, in each thread.
next_number: Callable[[], int] = getattr(_ENGINE, "_get_sequence_nr", lambda: 0)


class Edge(NamedTuple):
    """One output of a forward op."""

    node: GraphNode
    output: int


def edge_of(tensor: Tensor) -> Edge | None:
    try:
        node = tensor.grad_fn
    except RuntimeError:  # one of several views, whose base was written to
        return None
    return None if node is None else Edge(node, tensor.output_nr)


def number_of(node: GraphNode) -> int:
    return int(node._sequence_nr())


def leaf_of(node: GraphNode) -> Tensor | None:
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


def inputs_of(node: GraphNode) -> list[Edge]:
    return [Edge(*edge) for edge in node.next_functions if edge[0] is not None]


def takes_a_constant(node: GraphNode) -> bool:
    """Whether one of its tensor arguments has no gradient."""
    return any(edge[0] is None for edge in node.next_functions)


def is_custom(node: GraphNode) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def op_of(node: GraphNode) -> str:
    """Return the name of a node's op: "log_softmax" for `LogSoftmaxBackward0`."""
    return _op_name(type(node).__name__)


@functools.lru_cache(maxsize=1024)
def _op_name(kind: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", re.sub(r"Backward\d*$", "", kind)).lower()


def nodes_below(root: GraphNode) -> dict[GraphNode, tuple[GraphNode, int] | None]:
    """Return the nodes that lead to ``root``, the nearest first.

    Each comes with the last turn of the shortest path to it: a node, and which of its inputs it is.
    """
    reached: dict[GraphNode, tuple[GraphNode, int] | None] = {root: None}
    nodes = [root]
    for node in nodes:
        for turn, (below, _) in enumerate(node.next_functions):
            if below is not None and below not in reached:
                reached[below] = node, turn
                nodes.append(below)
    return reached


@functools.lru_cache(maxsize=1024)
def _saved_names(kind: type) -> list[str]:
    return [name.removeprefix(_RAW) for name in dir(kind) if name.startswith(_RAW)]


def saved_by(node: GraphNode) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors that a node has saved, but none that a checkpoint or a hook has packed."""
    for name in _saved_names(type(node)):  # type: ignore[arg-type]
        try:
            held = getattr(node, _RAW + name)
        except RuntimeError:  # an earlier backward pass has freed them
            continue
        for saved in held if isinstance(held, tuple) else (held,):
            is_packed = getattr(saved, "unpack_hook", True) is not None
            if not is_packed and isinstance(tensor := saved.data, Tensor):
                yield name, tensor


def shape_before_view(node: GraphNode) -> tuple[int, ...] | None:
    if op_of(node) not in ("view", "unsafe_view"):
        return None
    return getattr(node, "_saved_self_sym_sizes", None)


def exponent_of(node: GraphNode) -> float | None:
    """Return the exponent of a `pow`, or None where it is a tensor."""
    return None if "exponent" in _saved_names(type(node)) else node._saved_exponent  # type: ignore[arg-type]


def largest_magnitudes(tensors: list[Tensor]) -> list[Tensor]:
    """Return each tensor's largest magnitude, by one launch. A NaN carries through."""
    return list(torch._foreach_norm(tensors, float("inf")))
