"""One step of the user's loop as a function of its batch: the model calls and asserting ops, and what feeds them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path as FilePath
from typing import Any, Literal

import torch
from torch import Tensor

from ..record.operands import Caller
from ..shadow.model.rebuild import Shadow, rebuild
from ..store.reader import read_record
from ..store.records import CallRecord, ModelRecord
from .structure import Leaves, Path

Layout = tuple[tuple[Path, int], ...]  # a batch's tensors, and how many dimensions each has


class Value:
    """Stands in a node's arguments for a tensor or a number that the program computes, or is given."""

    __slots__ = ()


@dataclass(eq=False)
class StoredModel:
    path: FilePath

    @functools.cached_property
    def shadow(self) -> Shadow:
        """Raises CannotRebuild. The code is this process's own, so it needs no signature."""
        return rebuild(read_record(self.path, ModelRecord), trusted=True)


@dataclass(eq=False)
class Callee:
    """A model, in the state that it had at one call."""

    model: StoredModel
    record: CallRecord
    state: dict[str, Tensor] = field(default_factory=dict)  # the tensors that ``record.state`` refers to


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
    fixed: Leaves = field(default_factory=dict)  # plain values in the batch, which must stay what they were
    on_device: frozenset[Path] = frozenset()  # leaves that arrive on the GPU

    @property
    def callees(self) -> list[Callee]:
        return [node.function for node in self.nodes if isinstance(node.function, Callee)]


def layout_of(leaves: Leaves) -> Layout:
    return tuple((path, leaf.dim()) for path, leaf in leaves.items() if isinstance(leaf, Tensor))
