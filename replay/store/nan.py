"""What the recorder saw of the birth of a NaN or an infinity."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Stage = Literal["loaded", "forward", "backward", "update"]
Lasted = Literal["weights", "statistics", "losses", "fault"]

LASTING_RECORD, FAULT_RECORD = "nan", "nan-at-fault"
NAN_MARKER = (
    "nan-lasted"  # an empty file in the run's folder, made by the rank that gives the warning
)


class Spread(NamedTuple):
    """Where a tensor is not finite, along the two axes that may be the batch's. None where that was not looked at."""

    shape: list[int]
    first: list[int] | None
    second: list[int] | None = None


class Divergence(NamedTuple):
    """Losses that grew until the numbers overflowed."""

    since: int  # the first step with a raised loss
    losses: list[float]  # the one before that, and the latest


@dataclass(frozen=True)
class Birth:
    stage: Stage
    module: str | None = None  # the innermost one that is known to hold the birth
    op: str | None = None
    likely_op: str | None = (
        None  # without ``op``: the one kind of op there that can make a NaN of finite values
    )
    narrowed: bool = True  # it may lie in a part of ``module``, or anywhere if that is None
    in_loop: bool = False  # outside every model
    seen_in: str | None = None  # the first module that is known to have used it
    from_outside: bool = False  # it may have come from values without a gradient, as the data's are
    came_in: bool = False  # it did: it was made where autograd does not look
    used_by: str | None = None  # where it came in: the op that took it
    input: str | None = None  # the call's argument that already held it
    spreads: list[Spread] = field(default_factory=list)  # in the order in which it spread
