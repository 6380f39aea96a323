"""What the loop did with its first batches: every op that touched one, in order."""

from __future__ import annotations

import types
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...shadow.trees import LeafPath
from ...store.records import TappedOp
from ..batches import LoaderBatch
from ..program import Callee, Constant, Node, Value


class Instruction(NamedTuple):
    """An instruction of the loop's code."""

    code: types.CodeType
    offset: int
    line: int


@dataclass(eq=False)
class RealStep:
    """A batch that the job was handed."""

    batch: LoaderBatch  # a copy, as it was before the loop got it
    use: Any  # the `LoaderUse` that it came from
    is_substitute: bool = False  # the loop was handed it out of turn
    inputs: dict[LeafPath, Traced] = field(default_factory=dict)
    on_device: frozenset[LeafPath] = frozenset()  # the leaves that the loop got on the GPU
    roots: list[TraceEvent] = field(default_factory=list)  # its model calls, checks and conditions
    seen_in_models: list[TappedOp] = field(default_factory=list)
    ran: bool = False  # a model was called on it
    generates: bool = False
    faulted: bool = False  # the guard stopped an op, which then ran on other values
    is_over: bool = False  # the loop has asked for another batch since
    is_cut: bool = False  # the job was cancelled within it
    reached_backward: bool = False

    @property
    def has_trained(self) -> bool:
        """Whether a backward pass has followed a call on the batch's own tensors.

        What the loop does next without the batch, such as sampling or an evaluation by hand, is no
        part of the step.
        """
        return self.reached_backward and any(
            event.node.kind == "call" and event.owner for event in self.roots
        )

    @property
    def callees(self) -> list[Callee]:
        return [
            event.node.function for event in self.roots if isinstance(event.node.function, Callee)
        ]


@dataclass(eq=False)
class Memory:
    """What a tensor shares with its views."""

    writers: set[RealStep] = field(default_factory=set)
    weighted: bool = False  # its values depend on weights
    opaque: bool = False  # something that was not traced wrote to it


class OutsideTensor(NamedTuple):
    """A tensor that no traced op made."""

    identity: tuple[Any, ...]  # equal where the same line met the same values
    serial: int  # equal where it was the same object too


@dataclass(eq=False)
class Traced(Value):
    """A tensor, a number or a field of a batch, as the trace knows it."""

    owner: RealStep | None  # whose batch it follows from
    seen: Constant | float | None  # a tensor's shape, or the number itself
    memory: Memory = field(default_factory=Memory)
    outside: OutsideTensor | None = None


@dataclass(eq=False)
class TraceEvent:
    """One op, call or condition, as the loop ran it."""

    node: Node
    number: int
    instruction: Instruction
    owner: RealStep | None
    reads: list[Traced]
    foreign: set[Traced]  # those of them that then held another batch's values, or unknown ones
    stack: list[tuple[types.CodeType, int]]  # the user's frames and lines, the innermost first
    writes: Memory | None = None
    is_users_branch: bool = False
