"""What the replay's process is asked, and what it answers. Plain values, with no torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from ..results.finding import DerivationLine, Extremes, Finding, Gap, Site, Undecided
from ..store.rank import Rank
from ..store.records import AuditRecord, CallRecord, Gpu
from ..store.tree import TreePath
from .edits import Edit

USE_GUARD = "capture the job with --guard, which checks every op as it runs"


def may_score(shape: tuple[int, ...], choices: int) -> bool:
    """Return whether an output of this shape has so many choices on an axis that a loss reads."""
    return len(shape) > 1 and choices in (shape[1], shape[-1])


@dataclass(frozen=True)
class Derive:
    """A request for how the fault's index and bound were made, or else an output's size."""

    user_lines: dict[tuple[str, int], str]  # by file and line number
    output_size: int | None = None  # for a call that passes: the size to explain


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

    @classmethod
    def as_recorded(cls, call: CallRecord, rank: Rank, world_size: int) -> Request:
        """Return the request for a call as this rank made it, with nothing changed."""
        model = rank.model_path(call.model or "")
        return cls(call, model, rank.number, world_size, gpu=rank.info.gpu)


@dataclass(frozen=True)
class CompareWeights:
    """A request to compare a checkpoint with the weights that a call sampled."""

    call: CallRecord
    model: Path
    weights: Path


@dataclass(frozen=True)
class CheckpointMatch:
    """The answer to `CompareWeights`."""

    same: bool | None  # whether these are the weights of the call; None if the capture cannot tell
    missing: list[str]  # the parameters that the checkpoint lacks


@dataclass(frozen=True)
class Stop:
    """Why a replay could not start or finish."""

    gap: Gap
    raised: str | None = None  # as ``Type: message``, if the model's code raised it on purpose
    traceback: str | None = None  # of an error in replay's own code


class InternalError(Exception):
    """A bug in replay. Its argument is the traceback."""

    def __str__(self) -> str:
        return str(self.args[0]).strip().rpartition("\n")[2][:300]

    def as_stop(self) -> Stop:
        remedy = "report it as a bug in replay, with the traceback in this report"
        gap = Gap("internal", f"replay's own code failed ({self})", remedy)
        return Stop(gap, traceback=self.args[0])


@dataclass(frozen=True)
class Tally:
    """The checks of one operand in one module, during one call."""

    times: int
    extremes: Extremes
    bound: int | None


@dataclass(frozen=True)
class InputCells:
    """The cells of one input that make the operand offend."""

    key: str
    cells: np.ndarray  # flat positions
    # "copied" allows for an added constant, and "cells" lie one to a row.
    how: Literal["copied", "computed", "cells", "rows"]


@dataclass(frozen=True)
class Lineage:
    """How the faulty operand was made."""

    operand: np.ndarray
    origins: tuple[InputCells, ...] = ()  # several where the operand joins inputs
    depends_on: tuple[str, ...] = ()  # keys of the call's inputs
    counted: bool = False  # it starts at an `arange`, a buffer of positions, or a mask's `cumsum`
    rounded_to: str | None = None  # a half-precision dtype that it passed through


@dataclass(frozen=True)
class OpDifference:
    """The first op in which a replay and the job differ."""

    what: str
    site: Site | None = None  # the replay's op, where that is what differs


class KernelArgument(NamedTuple):
    """A tensor that a custom kernel was given."""

    name: str  # of the parameter, or "" where that is unknown
    shape: tuple[int, ...]
    offsets_end: int | None  # its last value, if it is a row of integers that never decrease


class KernelCall(NamedTuple):
    """A call of a kernel that cannot run here."""

    kernel: str
    module: str | None
    source: str | None
    arguments: tuple[KernelArgument, ...]


@dataclass(frozen=True)
class Root:
    """Something that an index or a bound was made from, and that the forward pass did not make."""

    kind: Literal["input", "size", "buffer", "parameter", "attribute"]
    name: str
    value: str
    path: TreePath | None = None  # of an input, among the call's arguments
    is_saved: bool = True  # False for a buffer that `state_dict` leaves out


@dataclass(frozen=True)
class InputWrite:
    """A line that writes into one of the call's inputs, and so into the caller's tensor."""

    path: TreePath
    line: DerivationLine
    after: np.ndarray  # the input's values once the pass has reached the fault


@dataclass
class Derivation:
    """How the index and the bound of one op were made."""

    lines: list[DerivationLine] = field(default_factory=list)
    index_roots: list[Root] = field(default_factory=list)
    bound_roots: list[Root] = field(default_factory=list)
    # What the running functions call the index, the innermost first.
    index_names: list[str] = field(default_factory=list)
    index_line: DerivationLine | None = None  # the last one that changed the index's values
    rounds_to: str | None = None  # a dtype on the index's way that is too coarse for it
    is_drawn: bool = False  # a random draw has a part in the index
    indexed: str | None = None  # the indexed tensor, as the failing line names it
    bound_line: DerivationLine | None = None  # the one that sets its size, if any line does
    layer: str | None = None  # the module whose parameter has the bound as its size
    like_layers: list[str] = field(default_factory=list)  # give other outputs the same size
    writes: list[InputWrite] = field(default_factory=list)


@dataclass
class Outcome:
    """What replaying one call showed."""

    fault: Finding | None = None
    later_faults: list[Finding] = field(default_factory=list)
    doubt: Gap | None = None  # why ``fault`` is no proof; its text follows "fails in replay, but"
    undecided: list[Undecided] = field(default_factory=list)
    stop: Stop | None = None
    compared: Literal["sizes", "values"] | None = None  # with the job's own record of the call
    difference: OpDifference | None = None
    stepped_over: list[str] = field(default_factory=list)  # modules and kernels that could not run
    unchecked_kernels: list[str] = field(default_factory=list)  # those of them that got indices
    kernel_calls: list[KernelCall] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    # By `Site.operand_in_module`.
    checked: dict[tuple[str, str | None, str], Tally] = field(default_factory=dict)
    branches: int = 0  # that depend on weights, and were tried both ways
    repeated_layers: int = 0  # calls that did not run, since a layer like theirs had
    skipped_dropout: bool = False  # with real weights, since a GPU's mask cannot be drawn again
    first_non_finite: str | None = None
    output_shapes: list[tuple[int, ...]] = field(default_factory=list)
    lineage: Lineage | None = None  # only when a fault is traced
    derivation: Derivation | None = None
    # The modules that a `get_input_embeddings()` returns. Only when a fault is traced.
    input_tables: frozenset[str] = frozenset()

    @property
    def passed(self) -> bool:
        return self.fault is None and self.stop is None
