"""Where a fault came from: the input cells, and the samples."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from ...results.diagnosis import SampleRef
from ...results.finding import cell
from ...shadow.derivation.result import InputWrite
from ..facts.inputs import Input


@dataclass(frozen=True)
class Source:
    """Cells of one tensor of the batch."""

    tensor: Input
    cells: np.ndarray  # flat positions
    offset: float = 0  # what was added on the way to the op
    copied: bool = True  # False where the op saw some function of these cells
    is_whole_rows: bool = False  # it is not known which cells of these rows matter

    @property
    def name(self) -> str:
        return self.tensor.name

    @property
    def is_direct(self) -> bool:
        """Whether the op saw the very values of these cells."""
        return self.copied and not self.offset

    @property
    def is_bucketed(self) -> bool:
        """Whether the op saw whole numbers that were computed from these floats."""
        return not self.copied and self.held.dtype.kind == "f"

    @property
    def first(self) -> str:
        return cell(
            self.name,
            tuple(int(n) for n in np.unravel_index(self.cells[0], self.tensor.values.shape)),
        )

    @property
    def held(self) -> np.ndarray:
        return self.tensor.values.reshape(-1)[self.cells]

    @property
    def mask(self) -> np.ndarray:
        mask = np.zeros(self.tensor.values.size, bool)
        mask[self.cells] = True
        return mask.reshape(self.tensor.values.shape)


def rows_with_any(mask: np.ndarray) -> np.ndarray:
    """For each position along the first axis, whether the mask holds anything there."""
    return np.asarray(mask.reshape(len(mask), -1).any(1))


class Sequence(NamedTuple):
    """One sample's part of a field."""

    values: np.ndarray
    offending: np.ndarray


@dataclass(frozen=True)
class Attribution:
    """The samples that cause a fault."""

    samples: list[SampleRef]
    sequences: dict[int, Sequence] = field(default_factory=dict)  # by batch row
    in_loader: Source | None = (
        None  # the cells as the loader gave them; its offset leads to the call's input
    )


@dataclass(frozen=True)
class Length:
    """The fault comes from counting positions, not from any value in the batch."""

    limit: int  # the longest input that fits
    actual: int | None  # None while generating


@dataclass(frozen=True)
class Placeholders:
    """For a count: the placeholder's id, and how many a sample may have."""

    marker: int
    allowed: int


@dataclass(frozen=True)
class Maker:
    """Another model, which made the values that the failing call got."""

    model: str | None  # its class
    prompt_length: int | None = None  # it generated each row from here on
    choices: int | None = None  # ids were drawn from so many of its scores

    @property
    def name(self) -> str:
        return self.model or "another model"


RoleKind = Literal["token", "position", "token-type", "label", "other"]


@dataclass(frozen=True)
class Role:
    """What an index stands for. It decides the cause, whether a token is named, and what a scan reads."""

    kind: RoleKind = "other"
    # "argument" is a library's exact argument name. "seems" rests on a word of a name, or on a shape alone.
    evidence: Literal["structure", "argument", "seems"] = "structure"


@dataclass(frozen=True)
class Trace:
    inputs: list[Input] = field(default_factory=list)
    operand: np.ndarray | None = None
    source: Source | None = None
    role: Role = Role()
    attribution: Attribution | None = None
    length: Length | None = None
    placeholders: Placeholders | None = None
    # Who made the offending value, where no sample holds it.
    made_by: Literal["generation", "loop", "model"] | None = None
    maker: Maker | None = None  # without ``made_by``, it computed the value from the sample
    repeated_write: InputWrite | None = None  # the model has changed these very rows before
    sample_axis: tuple[Input, int] | None = (
        None  # the index counts along this axis, which holds the samples
    )
    is_input_table: bool = False  # the table is one that `get_input_embeddings()` returns
    rounded_to: str | None = None  # a half-precision dtype that changed the value on its way

    @property
    def samples(self) -> list[SampleRef]:
        return self.attribution.samples if self.attribution else []

    @property
    def sequences(self) -> dict[int, Sequence]:
        return self.attribution.sequences if self.attribution else {}

    @property
    def in_loader(self) -> Source | None:
        return self.attribution.in_loader if self.attribution else None

    @property
    def loader_field(self) -> str | None:
        return self.in_loader.name if self.in_loader else None
