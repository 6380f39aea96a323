"""What the recorder tells the `EventWriter`. Each event's docstring ends with the chunks of bytes that come with it."""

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
from .pieces import Piece

# What the stack says of generation. A name such as ``generate_text`` is a sign only outside training.
Generating = Literal["yes", "unless-training", "no"]


class Event:
    pass


class TrainerStep(NamedTuple):
    """The trainer's step number, for each phase that filing may find the job in."""

    training: int | None = None
    otherwise: int | None = None


@dataclass
class Fetched(Event):
    """A DataLoader yielded a batch. Its pieces."""

    record: FetchRecord
    pieces: list[Piece]
    loader: int
    iterator: int
    reads_ahead: bool  # its caller holds it back, and hands on the one before
    loading: list[int]  # the iterators that may yield more


@dataclass
class LoaderStarted(Event):
    loader: int


@dataclass
class LoaderEnded(Event):
    iterator: int
    loading: list[int]


@dataclass
class BackwardRan(Event):
    """In format 2. A later entry counts the backward passes before its own event."""


@dataclass
class Described(Event):
    """A model is new or has changed. Its code, the constants, then the probes."""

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
    """A model is about to run. Its pieces, the record's weight samples, then the random states."""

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
    op: int  # its place in the audit
    has_total: bool


@dataclass
class Audited(Event):
    """A call has ended. If the record has values, three int64 for each of `summarised`."""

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
    """An operand breaks its rule. Its pieces."""

    site: OpSite
    finding: Finding
    pieces: list[Piece]
    generating: Generating
    library_caller: str | None
    bad_weights: list[str] | None


@dataclass
class Operand:
    """An operand that is judged once its bytes have landed.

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
    """An op whose operands may or may not be in range. Each one's chunks, then each one's pieces."""

    site: OpSite
    operands: list[Operand]
    generating: Generating
    library_caller: str | None


@dataclass
class Awaited(Event):
    """Bytes for a callback in the job, which leave no record."""


@dataclass
class Ended(Event):
    record: EndRecord


EVENTS: dict[str, type[Event]] = {cls.__name__: cls for cls in Event.__subclasses__()}
