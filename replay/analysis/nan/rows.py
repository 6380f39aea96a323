"""The samples of a birth. A wrong row is worse than none."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

import numpy as np

from ...results.diagnosis import SampleRef
from ...results.finding import cell
from ...store.files import DamagedRecord
from ...store.nan import Spread
from ...store.rank import Batch, Rank
from ..facts.inputs import Input, call_inputs
from ..trace.layout import LoadedBatch


class SpoiledData(NamedTuple):
    field: str
    first_cell: str
    value: float
    samples: list[SampleRef]


def _loaded(batch: Batch) -> list[LoadedBatch]:
    loaded = []
    for fetch in batch.fetches:
        with contextlib.suppress(DamagedRecord):
            loaded.append(LoadedBatch(fetch, fetch.arrays()))
    return loaded


def _non_finite(values: np.ndarray) -> np.ndarray:
    """Flat positions. Data holds -inf where it is a mask."""
    return np.flatnonzero(~(values < np.inf)) if values.dtype.kind == "f" else np.zeros(0, int)


def spoiled_data(batch: Batch) -> list[SpoiledData]:
    """The fields of the loader's batch, or without a loader the model's inputs, that are not finite."""
    found = []
    for loaded in _loaded(batch):
        for path, values in loaded.arrays.items():
            if len(cells := _non_finite(values)):
                layout = None if batch.assumed_fetch else loaded.layout(path)
                owners = np.unique(layout.owner_of(values.shape, cells)) if layout else ()
                found.append(
                    _described(
                        Input(path, None, values), cells, [loaded.identify(int(n)) for n in owners]
                    )
                )
    if batch.calls and not batch.fetches:
        inputs = call_inputs(batch.calls[0])
        found += [
            _described(given, cells, [])
            for given in inputs
            if len(cells := _non_finite(given.values))
        ]
    return found


def _described(given: Input, cells: np.ndarray, samples: list[SampleRef]) -> SpoiledData:
    name = given.name if given.name[:1].isalpha() else f"batch{given.name}"
    position = tuple(int(n) for n in np.unravel_index(cells[0], given.values.shape))
    return SpoiledData(
        name, cell(name, position), float(given.values.reshape(-1)[cells[0]]), samples
    )


def unusual_data(rank: Rank, batch: Batch) -> list[SpoiledData]:
    """Not those fields that held a NaN in an earlier batch too, which the job survived."""
    usual = {
        data.field
        for earlier in rank.batches
        if earlier.step < batch.step
        for data in spoiled_data(earlier)
    }
    return [data for data in spoiled_data(batch) if data.field not in usual]


def samples_of(batch: Batch, spreads: list[Spread]) -> list[SampleRef]:
    """The rows in which it was first seen, if it was in those at each later sight too."""
    loaded = _loaded(batch)
    if len(loaded) > 1 or batch.assumed_fetch or (batch.calls and batch.calls[0].split):
        return []
    inputs = [given for call in batch.calls[:1] for given in call_inputs(call) if given.values.ndim]
    if not loaded:
        sizes = {len(given.values) for given in inputs}
        rows = _rows(spreads, sizes.pop()) if len(sizes) == 1 else []
        return [SampleRef(batch_row=row) for row in rows]
    owners = loaded[0].row_owners()
    if owners is None:
        return []
    order = _order_of_inputs(inputs, loaded[0], len(owners))
    return [
        loaded[0].identify(int(n))
        for n in sorted({owners[order[row]] for row in _rows(spreads, len(owners))})
    ]


def _order_of_inputs(inputs: list[Input], loaded: LoadedBatch, size: int) -> np.ndarray:
    """For each row of the model's input, the loader's. A loop may sort its batch by length, or shuffle it."""
    for given in inputs:
        for values in loaded.arrays.values():
            if values.shape == given.values.shape and len(values) == size and values.size > size:
                places = {
                    row.astype(given.values.dtype).tobytes(): n for n, row in enumerate(values)
                }
                order = [places.get(row.tobytes(), -1) for row in given.values]
                if sorted(order) == list(range(size)):
                    return np.array(order)
    return np.arange(size)


def _rows(spreads: list[Spread], size: int) -> list[int]:
    sights = [rows for spread in spreads if (rows := _along_the_batch(spread, size))]
    if (
        not sights
        or len(sights[0]) == size > 1
        or not all(set(sights[0]) <= set(later) for later in sights)
    ):
        return []
    return sights[0]


def _along_the_batch(spread: Spread, size: int) -> list[int] | None:
    is_first = spread.shape[:1] == [size]
    is_second = len(spread.shape) == 3 and spread.shape[1] == size  # as in a sequence-first model
    if (
        is_first and is_second
    ):  # only whole rows, or a place that reads the same both ways, leave no doubt
        is_clear = spread.second is not None and (
            len(spread.second) == size or spread.second == spread.first
        )
        rows = spread.first if is_clear else None
    else:
        rows = spread.first if is_first else spread.second if is_second else None
    return rows if rows and all(0 <= row < size for row in rows) else None
