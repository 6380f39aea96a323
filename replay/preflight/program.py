"""One step of the user's loop, as a function of its batch.

A program holds the step's model calls and asserting ops, and the ops that feed them, in order. For
``F.cross_entropy(model(x), y - 1)`` it has the inputs x and y, and three nodes: a call, an op and a
check. It names no size, so it fits every batch with the same layout.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from ..record.encode import is_cache
from ..record.operands import Caller
from ..shadow.trees import LeafPath, Leaves, instances_in
from ..store.records import CallRecord, ModelRecord
from ..store.tree import Tree
from ..store.writer import Blob

if TYPE_CHECKING:
    from ..shadow.model.rebuild import RebuiltModel
BatchLayout = tuple[tuple[LeafPath, int], ...]  # each tensor's path and number of dimensions
NodeKind = Literal["op", "check", "condition", "call"]


class Value:
    """A node's stand-in for a tensor or a number that the program computes, or is given."""

    __slots__ = ()


@dataclass(eq=False)
class StoredModel:
    """A model's record on disk."""

    path: Path | str

    @functools.cached_property
    def rebuilt(self) -> RebuiltModel:
        """The model without weights. Raises CannotRebuild."""
        # These need NumPy and safetensors, which the job may get only once it is cancelled.
        from ..shadow.model.rebuild import rebuild
        from ..store.reader import read_record

        # The code is this process's own, so it needs no signature.
        return rebuild(read_record(Path(self.path), ModelRecord), trusted=True)


@dataclass(eq=False)
class Callee:
    """A model, in the state that it had at one call."""

    model: StoredModel
    record: CallRecord
    blobs: dict[str, Blob] = field(default_factory=dict)  # the tensors that ``record`` refers to


@dataclass(eq=False)
class Node:
    """One operation of a program.

    A check is an op that can assert. A condition is a value that the loop's Python code read, and
    may have branched on: a batch that gives another value is not covered by the program.
    """

    kind: NodeKind
    function: Callable[..., Any] | Callee
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: dict[LeafPath, Value] = field(default_factory=dict)
    expected: Any = None  # of a condition
    caller: Caller | None = None  # of a check or a condition


@dataclass(frozen=True)
class Constant:
    """A tensor that comes from outside the step. Without ``values``, it is unknown."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    on_device: bool
    values: Tensor | None = None


@dataclass(eq=False)
class Program:
    """What one step does with a batch of this layout."""

    layout: BatchLayout
    inputs: dict[LeafPath, Value]  # the leaves that it uses
    nodes: list[Node]
    constants: dict[Value, Constant | float] = field(default_factory=dict)
    fixed: Leaves = field(default_factory=dict)  # plain values that a batch must have too
    on_device: frozenset[LeafPath] = frozenset()  # leaves that arrive on the GPU

    @classmethod
    def of_call(
        cls,
        callee: Callee,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        leaves: Leaves,
        values: dict[LeafPath, Value],
    ) -> Program:
        """A single call on the GPU, in whose arguments ``values`` stand for a batch's leaves."""
        used = set(instances_in((args, kwargs), Value))
        inputs = {path: value for path, value in values.items() if value in used}
        call = Node("call", callee, args, kwargs)
        return cls(layout_of(leaves), inputs, [call], on_device=frozenset(inputs))

    @property
    def callees(self) -> list[Callee]:
        return [node.function for node in self.nodes if isinstance(node.function, Callee)]

    def takes(self, leaves: Leaves) -> bool:
        """Whether a batch has all the inputs, and the same plain values."""
        if not self.inputs.keys() <= leaves.keys():
            return False
        return not any(leaves.get(path) != value for path, value in self.fixed.items())

    def fitted_to(self, layout: BatchLayout) -> Program | None:
        """The part of the step that other batches can take, as those of a test set lack labels."""
        lacking = {path for path, _ in set(self.layout) - set(layout)}
        missing = {value for path, value in self.inputs.items() if path in lacking}
        nodes = []
        for node in self.nodes:
            kwargs = {name: item for name, item in node.kwargs.items() if not _takes(item, missing)}
            if node.kind == "call" and len(kwargs) < len(node.kwargs):
                missing.update(node.results.values())  # it may return other things now
                node = replace(node, kwargs=kwargs, results={})
            if _takes((node.args, node.kwargs), missing):
                missing.update(node.results.values())
            else:
                nodes.append(node)
        inputs = {path: value for path, value in self.inputs.items() if path not in lacking}
        fitted = replace(self, layout=layout, inputs=inputs, nodes=nodes, fixed={})
        return fitted if inputs and fitted.callees else None

    def for_evaluation(self) -> Program:
        """The same step with its models in evaluation mode."""
        nodes = []
        for node in self.nodes:
            if isinstance(node.function, Callee):
                record = replace(node.function.record, training=False, grad=False)
                node = replace(node, function=replace(node.function, record=record))
            nodes.append(node)
        return replace(self, nodes=nodes)


def _takes(arguments: Any, values: set[Value]) -> bool:
    return not values.isdisjoint(instances_in(arguments, Value))


def layout_of(leaves: Leaves) -> BatchLayout:
    return tuple((path, leaf.dim()) for path, leaf in leaves.items() if isinstance(leaf, Tensor))


def named_inputs(names: Iterable[str]) -> Tree:
    """The inputs of a `CallRecord` that only names its arguments, since a program gives them."""
    return {"t": "dict", "pairs": [[name, None] for name in names]}


def is_empty_cache(name: str | None, argument: Any) -> bool:
    return is_cache(name, argument) and not instances_in(argument, Tensor)
