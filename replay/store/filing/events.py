"""The events that the recorder logs, and that the `EventWriter` files.

An event holds JSON values only. Tensors' bytes follow it as a row of chunks, which its docstring
lists. The names of these classes and of their fields are part of the capture format.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from ...results.finding import Finding
from ..records import (
    AuditRecord,
    CallRecord,
    EndRecord,
    FetchRecord,
    ModelRecord,
    Outline,
    TappedOp,
    WeightSample,
    Where,
)

# Whether the stack shows generation. A name such as `generate_text` counts only outside training.
Generating = Literal["yes", "unless-training", "no"]


class Event:
    """Something that happened in the job."""


class TrainerStep(NamedTuple):
    """The trainer's step number, for each phase that filing may find the job in."""

    training: int | None = None
    otherwise: int | None = None


class Piece(NamedTuple):
    """What is copied of one tensor."""

    key: str | None  # None where only its digest is wanted
    dtype: str
    shape: tuple[int, ...]
    whole_shape: tuple[int, ...]  # of the job's tensor
    # The bytes of an element, where it was clamped to int16. Its two extremes then follow it.
    narrowed_from: int = 0

    @property
    def chunks(self) -> int:
        return 2 if self.narrowed_from else 1


@dataclass
class Fetched(Event):
    """A DataLoader yielded a batch. Chunks: its pieces."""

    record: FetchRecord
    pieces: list[Piece]
    loader: int
    iterator: int
    reads_ahead: bool  # its caller holds it back, and hands on the one before
    loading: list[int]  # the iterators that may yield more


@dataclass
class LoaderStarted(Event):
    """A DataLoader began a pass over its data."""

    loader: int


@dataclass
class LoaderEnded(Event):
    """A DataLoader's iterator ran out."""

    iterator: int
    loading: list[int]


@dataclass
class BackwardRan(Event):
    """A backward pass began. Only format 2 logs it: now each entry counts the passes before it."""


@dataclass
class Described(Event):
    """A model is new or has changed. Chunks: its code, the constants, then the probes."""

    number: int  # by which calls refer to it, until its digest is known
    record: ModelRecord
    identity: str  # a digest of all but the constants
    constants: list[int]  # rows of the record's tensors
    probes: list[WeightSample]
    in_use: list[int]  # the descriptions of the job's other models


@dataclass
class Outlined(Event):
    """The first call of a described model has ended."""

    description: int
    outlines: list[Outline]


@dataclass
class Called(Event):
    """A model is about to run. Chunks: its pieces, the weight samples, then the random states."""

    number: int  # among all of the rank's calls
    record: CallRecord
    pieces: list[Piece]
    random_states: list[str]
    description: int | None
    module: int  # tells one called module from another
    training: bool
    generating: Generating
    cache_is_filled: bool | None
    trainer_step: TrainerStep
    loading: list[int]


class Summarised(NamedTuple):
    """An audited op whose lowest value, highest value and sum come with the event."""

    op: int  # its place in the audit
    has_total: bool


@dataclass
class Audited(Event):
    """A call has ended. Chunks: three int64 for each of `summarised`."""

    call: int
    record: AuditRecord
    summarised: list[Summarised]


@dataclass
class OpSite:
    """Where the job was when it launched an asserting op."""

    where: Where
    source: str | None
    resumed_from: str | None
    trainer_step: TrainerStep
    loading: list[int]
    time: int | None = None


@dataclass
class Passed(Event):
    """An op's operands are in range."""

    site: OpSite
    ops: list[TappedOp]


@dataclass
class Breached(Event):
    """An operand breaks its rule. Chunks: its pieces."""

    site: OpSite
    finding: Finding
    pieces: list[Piece]
    generating: Generating
    library_caller: str | None
    bad_weights: list[str] | None


@dataclass
class Operand:
    """An operand that is judged once its bytes have arrived.

    If it was searched on the device, its chunks are its lowest, highest and first offending value,
    then that value's place and the offenders' count. Otherwise the last chunk is the values
    themselves, after their lowest and their highest where the device took those.
    """

    finding: Finding  # but for what depends on the values
    shape: tuple[int, ...]  # of the values that were searched
    repeats: int  # how often the operand holds each of those
    floating: bool
    pieces: list[Piece]
    dtype: str | None = None  # of the values, where they were copied
    has_extremes: bool = False  # beside the copy


@dataclass
class Measured(Event):
    """An op launched whose operands are not judged yet.

    Chunks: those of each operand, then the pieces of each operand.
    """

    site: OpSite
    operands: list[Operand]
    generating: Generating
    library_caller: str | None


@dataclass
class Awaited(Event):
    """Bytes arrive for a callback in the job. They leave no record."""


@dataclass
class Ended(Event):
    """The job raised an exception, or exits."""

    record: EndRecord


EVENTS: dict[str, type[Event]] = {cls.__name__: cls for cls in Event.__subclasses__()}
