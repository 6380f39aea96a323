"""Where a fault came from: the input cells, and the samples."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from ...results.finding import cell
from ...results.sample import Sample, SampleRef
from ...shadow.protocol import InputWrite
from ..facts.inputs import Input, is_float


@dataclass(frozen=True)
class BatchCells:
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
    def values(self) -> np.ndarray:
        """The whole tensor."""
        return self.tensor.values

    @property
    def is_direct(self) -> bool:
        """Whether the op saw the very values of these cells."""
        return self.copied and not self.offset

    @property
    def is_bucketed(self) -> bool:
        """Whether the op saw whole numbers that were computed from these floats."""
        return not self.copied and is_float(self.held)

    @property
    def first(self) -> str:
        """The first cell's name, such as `input_ids[2, 5]`."""
        position = np.unravel_index(self.cells[0], self.values.shape)
        return cell(self.name, tuple(map(int, position)))

    @property
    def origin(self) -> str:
        """The first cell's name, or the tensor's where no one cell is known to matter."""
        return self.name if self.is_whole_rows else self.first

    @property
    def held(self) -> np.ndarray:
        """The values of the cells."""
        return self.values.reshape(-1)[self.cells]

    @property
    def mask(self) -> np.ndarray:
        mask = np.zeros(self.values.shape, bool)
        mask.flat[self.cells] = True
        return mask


def rows_with_any(mask: np.ndarray) -> np.ndarray:
    """Return, for each position along the first axis, whether the mask holds anything there."""
    return np.asarray(mask.reshape(len(mask), -1).any(1))


class SamplePart(NamedTuple):
    """One sample's part of a field."""

    values: np.ndarray
    offending: np.ndarray


@dataclass(frozen=True)
class Attribution:
    """The samples that cause a fault."""

    samples: list[SampleRef]
    parts: dict[int, SamplePart] = field(default_factory=dict)  # by batch row
    # The cells as the loader gave them. Their offset leads to the call's input.
    in_loader: BatchCells | None = None


def as_samples(references: Iterable[SampleRef]) -> list[Sample]:
    """Return the samples in the form that a report gives them."""
    return [Sample(**vars(reference)) for reference in references]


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
    """What an index stands for.

    It decides the cause, whether a token is named, and what a scan reads.
    """

    kind: RoleKind = "other"
    # "argument" is a library's exact argument name. "seems" rests on a word of a name, or on a
    # shape alone.
    evidence: Literal["structure", "argument", "seems"] = "structure"


@dataclass(frozen=True)
class Trace:
    """What is known of the way from the batch to a faulty operand."""

    inputs: list[Input] = field(default_factory=list)
    operand: np.ndarray | None = None
    source: BatchCells | None = None
    role: Role = Role()
    attribution: Attribution | None = None
    length: Length | None = None
    placeholders: Placeholders | None = None
    # Who made the offending value, where no sample holds it.
    made_by: Literal["generation", "loop", "model"] | None = None
    maker: Maker | None = None  # without ``made_by``, it computed the value from the sample
    repeated_write: InputWrite | None = None  # the model has changed these very rows before
    sample_axis: tuple[Input, int] | None = None  # the index counts the samples, along this axis
    is_input_table: bool = False  # the table is one that `get_input_embeddings()` returns
    rounded_to: str | None = None  # a half-precision dtype that changed the value on its way

    @property
    def samples(self) -> list[SampleRef]:
        return self.attribution.samples if self.attribution else []

    @property
    def parts(self) -> dict[int, SamplePart]:
        return self.attribution.parts if self.attribution else {}

    @property
    def is_copy_of_the_data(self) -> bool:
        """Whether the operand holds the samples' own values, or those plus a constant."""
        if self.length or self.made_by or self.rounded_to or self.maker:
            return False
        if self.in_loader and not self.in_loader.copied:
            return False
        return self.source is not None and self.source.copied

    @property
    def in_loader(self) -> BatchCells | None:
        return self.attribution.in_loader if self.attribution else None

    @property
    def loader_field(self) -> str | None:
        return self.in_loader.name if self.in_loader else None
