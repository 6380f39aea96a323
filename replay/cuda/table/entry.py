"""What an entry of the table holds, and the few pieces that entries share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol

from ..limit import Limit

if TYPE_CHECKING:
    from torch import Tensor

Limits = Iterator[Limit]
# Takes the op's arguments by their names in its schema, and `backend`. An argument left at its
# default is absent. It runs in the job before each op, so it reads shapes only, and leaves the
# values to `Limit.derive`. That runs on the device, and must not wait for it: no `item()`,
# `nonzero`, mask index or blocking upload.
Conditions = Callable[..., Limits]


class Backend(Protocol):
    """What picks an op's kernel, besides its arguments."""

    def is_deterministic(self) -> bool: ...

    def could_run_on(self, tensor: Tensor, generations: tuple[int, ...]) -> bool:
        """Whether the tensor is on no GPU, or on NVIDIA's of such a major compute capability."""


@dataclass(frozen=True)
class Repair:
    """What to tell the user whose counts or offsets break a rule."""

    text: str
    code: str | None = None


@dataclass(frozen=True, eq=False)
class Rule:
    """All that is known of one op's asserts."""

    op: str  # what the user called
    kernels: Mapping[str, Conditions]  # by the aten ops that it arrives as: `name[.overload] ...`
    source: str  # the files that hold its asserts, under aten/src/ATen/native
    valid: str  # what passes, in the words of docs/rules.md
    # An expression that triggers the assert. It can use `torch`, `F`, `device`, and the fault's
    # `value` and `bound`. Where it names `operand`, `position` or `ignore_index`, the exported
    # script sets those up as in the fault.
    example: str | None = None
    example_by_operand: Mapping[str, str] = field(default_factory=dict)  # these come first
    # What Inductor's kernel does: the same, count a negative index from the end, or check nothing.
    compiled: Literal["same", "wraps", "unchecked"] = "same"
    compiled_wraps_before: tuple[int, int] | None = None  # the torch release in which that ended
    takes_class_labels: bool = False
    # Its operand comes from the weights, so no replay can decide it: it is recorded inside the
    # model too.
    needs_recording: bool = False
    repair: Repair | None = None


def index_into(
    size: int, name: str, index: Tensor, wraps: bool = False, ignore: int | None = None
) -> Limits:
    """Yield the limit of an index into ``size`` places. One that ``wraps`` may be negative."""
    if not index.is_floating_point():  # which is an ordinary error on the host
        yield Limit("index", name, index, -size if wraps else 0, size - 1, size, ignore)


def ones(shape: str) -> str:
    """Code for a tensor in an example."""
    return f"torch.ones({shape}, device=device)"
