"""One step of the user's loop as a function of its batch: the model calls and asserting ops, and what feeds them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path as FilePath
from typing import Any, Literal

import torch
from torch import Tensor

from ..record.operands import Caller
from ..shadow.trees import Leaves, Path, instances_in
from ..store.records import CallRecord, ModelRecord
from ..store.writer import Blob

Layout = tuple[tuple[Path, int], ...]  # a batch's tensors, and how many dimensions each has


class Value:
    """Stands in a node's arguments for a tensor or a number that the program computes, or is given."""

    __slots__ = ()


@dataclass(eq=False)
class StoredModel:
    path: FilePath | str

    @functools.cached_property
    def shadow(self) -> Any:
        """Its `Shadow`. Raises CannotRebuild. The code is this process's own, so it needs no signature."""
        # These need NumPy and safetensors, which the job may get only once it is cancelled.
        from ..shadow.model.rebuild import rebuild
        from ..store.reader import read_record

        return rebuild(read_record(FilePath(self.path), ModelRecord), trusted=True)


@dataclass(eq=False)
class Callee:
    """A model, in the state that it had at one call."""

    model: StoredModel
    record: CallRecord
    blobs: dict[str, Blob] = field(default_factory=dict)  # the tensors that ``record`` refers to


@dataclass(eq=False)
class Node:
    """A check is an op that can assert. A guard is a value that the loop read, and may have branched on."""

    kind: Literal["op", "check", "guard", "call"]
    function: Callable[..., Any] | Callee
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: dict[Path, Value] = field(default_factory=dict)
    expected: Any = None  # of a guard
    caller: Caller | None = None  # of a check or a guard


@dataclass(frozen=True)
class Constant:
    """A tensor that comes from outside the step. Without ``values``, it is unknown."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    on_device: bool
    values: Tensor | None = None


@dataclass(eq=False)
class Program:
    layout: Layout
    inputs: dict[Path, Value]  # the leaves that it uses
    nodes: list[Node]
    constants: dict[Value, Constant | float] = field(default_factory=dict)
    fixed: Leaves = field(
        default_factory=dict
    )  # plain values in the batch, which must stay what they were
    on_device: frozenset[Path] = frozenset()  # leaves that arrive on the GPU

    @property
    def callees(self) -> list[Callee]:
        return [node.function for node in self.nodes if isinstance(node.function, Callee)]

    def fitted_to(self, layout: Layout) -> Program | None:
        """The part of the step that batches with other fields can take, as a test set has no labels."""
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


def layout_of(leaves: Leaves) -> Layout:
    return tuple((path, leaf.dim()) for path, leaf in leaves.items() if isinstance(leaf, Tensor))
