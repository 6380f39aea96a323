"""What a derivation shows. Plain values, with no torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from ...results.finding import DerivationLine
from ...store.tree import TreePath

if TYPE_CHECKING:
    import numpy as np

RootKind = Literal["input", "size", "buffer", "parameter", "attribute"]


@dataclass(frozen=True)
class Root:
    """Something that an index or a bound was made from, and that the forward pass did not make."""

    kind: RootKind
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
    indexed: str | None = None  # the indexed tensor, as the failing line names it
    bound_line: DerivationLine | None = (
        None  # the one that sets its size, unless it came with that size
    )
    layer: str | None = None  # the module whose parameter has the bound as its size
    writes: list[InputWrite] = field(default_factory=list)
