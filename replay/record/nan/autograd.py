"""Read autograd's graph through its private attributes. Nothing is unpacked, since that may recompute or free it."""

from __future__ import annotations

import functools
import heapq
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

Node = Any
_RAW = "_raw_saved_"
_ENGINE: Any = torch._C._autograd

# Nodes are numbered as they are made, in each thread.
next_number: Callable[[], int] = getattr(_ENGINE, "_get_sequence_nr", lambda: 0)


class Edge(NamedTuple):
    """One output of a forward op."""

    node: Node
    output: int


def edge_of(tensor: Tensor) -> Edge | None:
    try:
        node = tensor.grad_fn
    except RuntimeError:  # one of several views, whose base was written to
        return None
    return None if node is None else Edge(node, tensor.output_nr)


def number_of(node: Node) -> int:
    return int(node._sequence_nr())


def leaf_of(node: Node) -> Tensor | None:
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


def inputs_of(node: Node) -> list[Edge]:
    return [Edge(*edge) for edge in node.next_functions if edge[0] is not None]


def takes_a_constant(node: Node) -> bool:
    """Whether one of its tensor arguments has no gradient."""
    return any(edge[0] is None for edge in node.next_functions)


def is_custom(node: Node) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def op_of(node: Node) -> str:
    return _op_name(type(node).__name__)


@functools.lru_cache(maxsize=1024)
def _op_name(kind: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", re.sub(r"Backward\d*$", "", kind)).lower()


def newest_first(roots: list[Node]) -> Iterator[Node]:
    """The nodes below ``roots``, in the order in which a backward pass runs them."""
    seen = set(roots)
    waiting = [(-number_of(node), id(node), node) for node in seen]
    heapq.heapify(waiting)
    while waiting:
        node = heapq.heappop(waiting)[2]
        yield node
        for below, _ in node.next_functions:
            if below is not None and below not in seen:
                seen.add(below)
                heapq.heappush(waiting, (-number_of(below), id(below), below))


@functools.lru_cache(maxsize=1024)
def _saved_names(kind: type) -> list[str]:
    return [name.removeprefix(_RAW) for name in dir(kind) if name.startswith(_RAW)]


def saved_by(node: Node) -> Iterator[tuple[str, Tensor]]:
    """The tensors that it holds as they are: not those that a checkpoint or an offloading hook has packed."""
    for name in _saved_names(type(node)):  # type: ignore[arg-type]
        try:
            held = getattr(node, _RAW + name)
        except RuntimeError:  # an earlier backward pass has freed them
            continue
        for saved in held if isinstance(held, tuple) else (held,):
            if getattr(saved, "unpack_hook", True) is None and isinstance(
                tensor := saved.data, Tensor
            ):
                yield name, tensor


def shape_before_view(node: Node) -> tuple[int, ...] | None:
    return (
        getattr(node, "_saved_self_sym_sizes", None)
        if op_of(node) in ("view", "unsafe_view")
        else None
    )


def exponent_of(node: Node) -> float | None:
    """None where it is a tensor."""
    return None if "exponent" in _saved_names(type(node)) else node._saved_exponent  # type: ignore[arg-type]


def largest_magnitudes(tensors: list[Tensor]) -> list[Tensor]:
    """In one launch. A NaN carries through."""
    return list(torch._foreach_norm(tensors, float("inf")))
