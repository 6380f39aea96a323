"""Changes to a batch or a model that a replay can try, for a fix or an experiment. No torch.

An edit names inputs by their paths among the call's arguments, so that it fits every recorded call.
`...` in a path stands for each item of a list.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..store.tree import TreePath


def is_within(path: TreePath, pattern: TreePath) -> bool:
    """Return whether ``path`` leads to the input that ``pattern`` names, or into it."""
    if len(path) < len(pattern):
        return False
    return all(wanted is ... or wanted == key for wanted, key in zip(pattern, path))


class Axis(NamedTuple):
    """One dimension of one input."""

    path: TreePath
    dim: int


@dataclass(frozen=True)
class Resize:
    """Bring these axes' sizes within ``least..most``.

    They are read from ``start`` on, in a circle.
    """

    axes: tuple[Axis, ...]
    least: int = 0
    most: int = sys.maxsize
    start: int = 0


@dataclass(frozen=True)
class Replace:
    """Write ``new`` for each ``old``."""

    paths: tuple[TreePath, ...]
    old: int
    new: int

    def apply(self, values: np.ndarray) -> np.ndarray:
        return np.where(values == self.old, self.new, values)


@dataclass(frozen=True)
class Shift:
    """Add to all values but negative marks."""

    paths: tuple[TreePath, ...]
    by: int

    def apply(self, values: np.ndarray) -> np.ndarray:
        return np.where(values < 0, values, values + self.by)


@dataclass(frozen=True)
class Renumber:
    """Write 0 for the first of ``codes``, 1 for the second, and so on. They are in rising order."""

    paths: tuple[TreePath, ...]
    codes: tuple[int, ...]

    def apply(self, values: np.ndarray) -> np.ndarray:
        return np.where(np.isin(values, self.codes), np.searchsorted(self.codes, values), values)


@dataclass(frozen=True)
class Clamp:
    """Bring all values within ``low..high``.

    It serves experiments: as a fix it would hide bad data.
    """

    paths: tuple[TreePath, ...]
    low: float | None = None
    high: float | None = None

    def apply(self, values: np.ndarray) -> np.ndarray:
        return np.clip(values, self.low, self.high)


@dataclass(frozen=True)
class Grow:
    """Give ``new`` rows to these modules' parameters.

    With ``settings``, sizes in configs follow.
    """

    layers: tuple[str, ...]
    old: int
    new: int
    settings: bool = False


@dataclass(frozen=True)
class Configure:
    """Set a key of the model's configs."""

    key: str
    value: int


@dataclass(frozen=True)
class Ignore:
    """Make a loss skip this label. Only a recorded operand can show what that does."""

    value: int


ValueEdit = Replace | Shift | Renumber | Clamp
Edit = Resize | ValueEdit | Grow | Configure | Ignore
