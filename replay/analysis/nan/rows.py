"""The samples in which a NaN was born. A wrong row is worse than none."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...results.finding import cell
from ...results.sample import SampleRef
from ...store.rank import Batch, Rank
from ...store.records import Spread
from ..facts.inputs import Input, first_inputs, is_float
from ..trace.layout import LoadedBatch, read_fetches


class SpoiledData(NamedTuple):
    """A field of a batch that holds NaN or infinity."""

    field: str
    first_cell: str
    value: float
    samples: list[SampleRef]


def _non_finite(values: np.ndarray) -> np.ndarray:
    """Return the flat positions of NaN and +inf. Data holds -inf where it is a mask."""
    return np.flatnonzero(~(values < np.inf)) if is_float(values) else np.zeros(0, int)


def spoiled_data(batch: Batch) -> list[SpoiledData]:
    """Return the non-finite fields of the loader's batch or, without one, the model's inputs."""
    found = []
    for loaded in read_fetches(batch.fetches):
        for path, values in loaded.arrays.items():
            cells = _non_finite(values)
            if len(cells):
                owners = [] if batch.assumed_fetch else loaded.owning(path, cells)
                samples = list(map(loaded.identify, owners))
                found.append(_described(Input(path, None, values), cells[0], samples))
    if not batch.fetches:
        for given in first_inputs(batch):
            found += [_described(given, first, []) for first in _non_finite(given.values)[:1]]
    return found


def _described(given: Input, first: int, samples: list[SampleRef]) -> SpoiledData:
    name = given.name if given.name[:1].isalpha() else f"batch{given.name}"
    position = tuple(map(int, np.unravel_index(first, given.values.shape)))
    return SpoiledData(name, cell(name, position), float(given.values[position]), samples)


def unusual_data(rank: Rank, batch: Batch) -> list[SpoiledData]:
    """Return the non-finite fields, less those in which the job has survived a NaN before."""
    earlier = (other for other in rank.batches if other.step < batch.step)
    usual = {data.field for other in earlier for data in spoiled_data(other)}
    return [data for data in spoiled_data(batch) if data.field not in usual]


def samples_at_birth(batch: Batch, spreads: list[Spread]) -> list[SampleRef]:
    """Return the samples where a NaN was first seen, if it was in them at each later sight too."""
    loaded = read_fetches(batch.fetches)
    if len(loaded) > 1 or batch.assumed_fetch or (batch.calls and batch.calls[0].split):
        return []
    inputs = [given for given in first_inputs(batch) if given.values.ndim]
    if not loaded:
        sizes = {len(given.values) for given in inputs}
        rows = _rows(spreads, sizes.pop()) if len(sizes) == 1 else []
        return [SampleRef(batch_row=row) for row in rows]
    owners = loaded[0].row_owners()
    if owners is None:
        return []
    order = _order_of_inputs(inputs, loaded[0], len(owners))
    samples = {int(owners[order[row]]) for row in _rows(spreads, len(owners))}
    return list(map(loaded[0].identify, sorted(samples)))


def _order_of_inputs(inputs: list[Input], loaded: LoadedBatch, size: int) -> list[int]:
    """Return the loader's row for each of the model's, since a loop may sort or shuffle them."""
    unchanged = list(range(size))
    for given in inputs:
        for values in loaded.arrays.values():
            if values.shape != given.values.shape or len(values) != size or values.size <= size:
                continue
            rows = values.astype(given.values.dtype)
            places = {row.tobytes(): number for number, row in enumerate(rows)}
            order = [places.get(row.tobytes(), -1) for row in given.values]
            if sorted(order) == unchanged:
                return order
    return unchanged


def _rows(spreads: list[Spread], size: int) -> list[int]:
    sights = [rows for spread in spreads if (rows := _along_the_batch(spread, size))]
    if not sights or len(sights[0]) == size > 1:
        return []
    return sights[0] if all(map(set(sights[0]).issubset, sights)) else []


def _along_the_batch(spread: Spread, size: int) -> list[int] | None:
    is_first = spread.shape[:1] == [size]
    is_second = len(spread.shape) == 3 and spread.shape[1] == size  # as in a sequence-first model
    # Only whole rows, or a place that reads the same both ways, leave no doubt between the two.
    is_clear = len(spread.second or ()) == size or spread.second == spread.first
    rows = None
    if is_first and (not is_second or is_clear):
        rows = spread.first
    elif is_second and not is_first:
        rows = spread.second
    return rows if rows and all(0 <= row < size for row in rows) else None
