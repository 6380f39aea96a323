"""What checking an op can show.

The recorder, the replay and the analysis all speak in these values.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from ..jsonform import INTERNAL

if TYPE_CHECKING:
    import numpy as np

LimitKind = Literal["index", "probability", "count", "condition"]
Phase = Literal["train", "eval", "generate"]


class Extremes(NamedTuple):
    """The lowest and the highest value of an operand, inclusive. One NaN in it makes both NaN."""

    lowest: float
    highest: float

    @property
    def are_finite(self) -> bool:
        return math.isfinite(self.lowest) and math.isfinite(self.highest)

    def joined(self, other: Extremes) -> Extremes:
        return Extremes(min(self.lowest, other.lowest), max(self.highest, other.highest))


@dataclass(frozen=True)
class Allowed:
    """The values that a kernel accepts: ``low..high`` inclusive, and ``ignore``.

    NaN is never one.
    """

    low: float
    high: float
    ignore: int | None = None

    def covers(self, lowest: float, highest: float) -> bool:
        return self.low <= lowest and highest <= self.high

    def offenders(self, values: np.ndarray) -> np.ndarray:
        """A mask of the values that are not allowed."""
        wide = values.astype("float64")  # or the bounds would be rounded to the array's precision
        inside = (wide >= self.low) & (wide <= self.high)
        if self.ignore is None:
            return ~inside
        return ~inside & (wide != self.ignore)

    def describe(self) -> str:
        if self.high > 2**62:
            text = "above 0" if 0 < self.low < 1e-300 else f"{show(self.low)} or more"
        elif self.low == self.high:
            text = show(self.low)
        else:
            text = f"{show(self.low)}..{show(self.high)}"
        return text if self.ignore is None else f"{text} or {self.ignore}"


@dataclass(frozen=True)
class Site:
    """Where an operand was checked.

    Two sites can be the same in several senses, and each has a name here.
    """

    op: str
    module: str | None  # None is outside any model, and "" is the model's own forward
    source: str | None
    operand: str

    @property
    def op_in_module(self) -> tuple[str, str | None]:
        """The same across replays of an edited model or batch."""
        return self.op, self.module

    @property
    def operand_in_module(self) -> tuple[str, str | None, str]:
        """The same across batches, whichever line called the model."""
        return self.op, self.module, self.operand

    @property
    def op_at_line(self) -> tuple[str, str | None, str | None]:
        """One entry in a list that the user reads."""
        return self.op, self.module, self.source

    @property
    def operand_at_line(self) -> tuple[str, str, str | None]:
        """The same as a tapped op, of which the recorder does not note the module."""
        return self.op, self.operand, self.source

    def describe(self) -> str:
        if self.module is None:
            return f"{self.op} outside the model"
        if not self.module:
            return f"{self.op} in the model's own forward"
        return f"{self.op} in {self.module}"


@dataclass(frozen=True)
class PassedOperand:
    """An operand that met its rule."""

    site: Site
    bound: int | None
    extremes: Extremes
    after_guess: bool = False
    # For a comparison with the job:
    exact: bool = field(default=True, compare=False)  # or else it only lies within ``extremes``
    size: int = field(default=0, compare=False)
    total: int | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Undecided:
    """An operand whose values depend on weights or chance."""

    site: Site
    bound: int | None = None
    range: Extremes | None = None  # what it can hold, where that says anything
    shape: tuple[int, ...] | None = None
    recorded: bool = False  # the recorder checks this op as it runs, so no replay has to
    after_guess: bool = False


@dataclass(frozen=True)
class BriefFinding:
    """What users get of a fault other than the report's own."""

    op: str
    module: str | None
    value: float
    bound: int | None
    position: tuple[int, ...]
    source: str | None


@dataclass(frozen=True)
class Finding:
    """An operand that breaks its rule. The fields are those of a stored fault."""

    op: str
    module: str | None
    source: str | None
    operand: str
    kind: LimitKind
    shape: tuple[int, ...]
    dtype: str
    derived: bool  # the rule is on a function of the operand, such as its row sums
    value: float  # the first offender, in row-major order
    position: tuple[int, ...]
    bound: int | None
    low: float
    high: float
    ignore: int | None
    count: int
    min: float
    max: float
    unchecked: bool  # CUDA reads out of bounds here without asserting
    after_guess: bool = field(default=False, metadata=INTERNAL)
    # It lay on the host of a job with a GPU, where the op raises an ordinary error.
    on_host: bool = field(default=False, metadata=INTERNAL)

    @property
    def site(self) -> Site:
        return Site(self.op, self.module, self.source, self.operand)

    @property
    def allowed(self) -> Allowed:
        return Allowed(self.low, self.high, self.ignore)

    @property
    def extremes(self) -> Extremes:
        return Extremes(self.min, self.max)

    @property
    def brief(self) -> BriefFinding:
        return BriefFinding(
            self.op, self.module, self.value, self.bound, self.position, self.source
        )

    def is_same_fault(self, other: Finding) -> bool:
        is_same_op = self.site.op_in_module == other.site.op_in_module and self.bound == other.bound
        is_same_value = str(self.value) == str(other.value)  # as numbers, NaN equals no NaN
        return is_same_op and is_same_value and self.position == other.position

    def describe_value(self, name: str | None = None) -> str:
        """Say what is wrong. ``name`` is the offending cell as the user knows it, if known."""
        if self.kind == "count" and self.operand == "mask":
            return f"the mask selects {self.value} elements, and the source has {self.bound}"
        name = name or cell(self.operand, self.position)
        return f"{name} = {show(self.value)}, allowed {self.allowed.describe()}"

    def describe(self) -> str:
        return f"{self.site.describe()}: {self.describe_value()}"


DerivationPart = Literal["op", "index", "bound"]


@dataclass(frozen=True)
class DerivationLine:
    """A line of code that took part in making an index or its bound."""

    source: str
    text: str | None  # None where the capture does not hold the line
    values: dict[str, str]  # what it read, by name
    part: DerivationPart


GapKind = Literal[
    "weights",  # an operand or a branch depends on weights or chance
    "unreplayable",  # the model cannot be rebuilt, or stops in replay
    "unwritten",  # an index is read from memory that nothing wrote
    "differs",  # the replay does not do what the job did
    "unseen",  # the job ran code that the recorder cannot see into
    "missing",  # records are absent
    "damaged",
    "time",
    "internal",  # an error in replay's own code
]


@dataclass(frozen=True)
class Gap:
    """Something that was not checked, and what would settle it.

    Any gap rules out `not-reproduced`.
    """

    kind: GapKind = field(metadata=INTERNAL)
    what: str
    remedy: str


def show(value: object) -> str:
    """Return a value as a report prints it: a float has up to seven digits."""
    if not isinstance(value, float):
        return str(value)
    short = f"{value:.7g}"
    if short == "1" and value != 1:
        return repr(value)  # or it would seem to lie within 0..1
    return short


def cell(name: str, position: tuple[int, ...] | None) -> str:
    """Return the name of one element, as in ``labels[3, 7]``."""
    return f"{name}[{', '.join(map(str, position))}]" if position else name


def position_in(shape: Sequence[int], flat_index: int) -> tuple[int, ...]:
    """Return the position of the element that has this place in row-major order."""
    position: list[int] = []
    for size in reversed(shape):
        flat_index, index = divmod(flat_index, size)
        position.insert(0, index)
    return tuple(position)
