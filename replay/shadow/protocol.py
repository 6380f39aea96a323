"""What the replay's process is asked, and what it answers. Plain values, with no torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from ..results.finding import Extremes, Finding, Gap, Site, Undecided
from ..store.records import AuditRecord, CallRecord, Gpu
from .derivation.result import Derivation
from .edits import Edit
from .kernel_calls import KernelArgument as KernelArgument
from .kernel_calls import KernelCall as KernelCall

if TYPE_CHECKING:
    import numpy as np

USE_GUARD = "capture the job with --guard, which checks every op as it runs"


@dataclass(frozen=True)
class Derive:
    """Ask how the fault's index and bound were made or, in a call that passes, an output's ``output_size``."""

    user_lines: dict[tuple[str, int], str]  # by file and line number
    output_size: int | None = None


@dataclass(frozen=True)
class Request:
    """A call to replay, and how."""

    call: CallRecord
    model: Path
    rank: int = 0
    world_size: int = 1
    edits: tuple[Edit, ...] = ()
    weights: Path | None = None
    stop_at_fault: bool = True
    trace: bool = False  # follow the fault back to the inputs
    gpu: Gpu | None = None
    audit: AuditRecord | None = None  # what the job recorded of this call, to compare with
    derive: Derive | None = None  # the outcome then holds only the fault and the derivation
    job_error: str | None = None  # the exception that ended the rank, as ``Type: message``


@dataclass(frozen=True)
class CompareWeights:
    call: CallRecord
    model: Path
    weights: Path


@dataclass(frozen=True)
class CheckpointMatch:
    same: bool | None  # whether these are the weights of the call; None if the capture cannot tell
    missing: list[str]


@dataclass(frozen=True)
class Stop:
    """Why a replay could not start or finish."""

    gap: Gap
    raised: str | None = (
        None  # the error, as ``Type: message``, if the model's own code raised it on purpose
    )
    traceback: str | None = None  # of an error in replay's own code


class InternalError(Exception):
    """A bug in replay. Its argument is the traceback."""

    def __str__(self) -> str:
        return str(self.args[0]).strip().rpartition("\n")[2][:300]

    def as_stop(self) -> Stop:
        remedy = "report it as a bug in replay, with the traceback in this report"
        return Stop(
            Gap("internal", f"replay's own code failed ({self})", remedy), traceback=self.args[0]
        )


@dataclass(frozen=True)
class Tally:
    """The checks of one operand in one module, during one call."""

    times: int
    extremes: Extremes
    bound: int | None


@dataclass(frozen=True)
class Origin:
    """The cells of one input that make the operand offend."""

    key: str
    cells: np.ndarray  # flat positions
    how: Literal[
        "copied", "computed", "cells", "rows"
    ]  # copied allows for an added constant; cells lie one to a row


@dataclass(frozen=True)
class Lineage:
    """How the faulty operand was made."""

    operand: np.ndarray
    origins: tuple[Origin, ...] = ()  # several where the operand joins inputs
    depends_on: tuple[str, ...] = ()  # keys of the call's inputs
    counted: bool = (
        False  # it starts at an `arange`, a buffer of positions, or the running sum of a mask
    )
    rounded_to: str | None = None  # a half-precision dtype that it passed through


@dataclass(frozen=True)
class Difference:
    """The first op in which a replay and the job differ."""

    what: str
    site: Site | None  # the replay's op, where that is what differs


@dataclass
class Outcome:
    """What replaying one call showed."""

    fault: Finding | None = None
    later_faults: list[Finding] = field(default_factory=list)
    doubt: Gap | None = None  # why ``fault`` is no proof; its text follows "fails in replay, but"
    undecided: list[Undecided] = field(default_factory=list)
    stop: Stop | None = None
    compared: Literal["sizes", "values"] | None = None  # with the job's own record of the call
    difference: Difference | None = None
    stepped_over: list[str] = field(default_factory=list)  # modules and kernels that could not run
    unchecked_kernels: list[str] = field(default_factory=list)  # those of them that got indices
    kernel_calls: list[KernelCall] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    checked: dict[tuple[str, str | None, str], Tally] = field(
        default_factory=dict
    )  # by Site.operand_in_module
    branches: int = 0  # that depend on weights, and were tried both ways
    repeated_layers: int = 0  # calls that did not run, since a twin's had
    skipped_dropout: bool = (
        False  # with real weights, in place of a mask that cannot be drawn again
    )
    first_non_finite: str | None = None
    output_shapes: list[tuple[int, ...]] = field(default_factory=list)
    lineage: Lineage | None = None  # only when a fault is traced
    derivation: Derivation | None = None
    input_tables: frozenset[str] = (
        frozenset()
    )  # modules that a `get_input_embeddings()` returns; only when traced

    @property
    def passed(self) -> bool:
        return self.fault is None and self.stop is None
