"""Scan what a DataLoader or a dataset yields, with the same evidence for rows as a capture has."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from .. import torchapi
from ..analysis.trace.layout import LoadedBatch
from ..errors import ReplayError
from ..jsonform import Json, spelled
from ..preflight.batches import random_state_kept, read_batches
from ..record.encode import Encoder
from ..record.samples.lineage import origins_of
from ..store.records import FetchRecord
from ..store.tree import TreePath, path_name
from .chunks import from_array
from .criterion import Criterion
from .judging import judge

_BUDGET = 1 << 34


def scan_loader(
    data: Iterable[Any],
    criterion: Criterion,
    column: str | None,
    progress: Callable[[int, int | None], None],
) -> list[Json]:
    """Return who each offending sample is, and how it offends. Progress is in batches."""
    total = None
    with contextlib.suppress(TypeError):
        total = len(data)  # type: ignore[arg-type]
    hits: dict[tuple[int, int | None], Json] = {}
    with random_state_kept():
        for count, loaded in enumerate(_batches(data)):
            for path in _fields(loaded, criterion, column):
                for sample, values, length in _samples(loaded, path):
                    if hit := _offence(values, length, criterion):
                        who = {} if sample is None else vars(loaded.identify(sample))
                        hits.setdefault((count, sample), {**who, "batch": count, **hit})
            progress(count + 1, total)
    return sorted(hits.values(), key=lambda hit: hit.get("dataset_index") or 0)


def field_of(batch: Any, name: str | None) -> np.ndarray | None:
    """Return the field of a live batch that has this path, or None."""
    for path, values in _load(batch, FetchRecord()).arrays.items():
        if path_name(path) == name:
            return values
    return None


def _batches(data: Any) -> Iterator[LoadedBatch]:
    """Yield a loader's batches, or each sample of a dataset as a batch of one."""
    if isinstance(data, DataLoader):
        with read_batches(data) as reader:
            for batch in reader:
                yield _load(batch.value, batch.provenance)
    elif hasattr(data, "__getitem__") and hasattr(data, "__len__"):
        for index in range(len(data)):
            sample = data[index]
            origins = origins_of(data, [index], os.getcwd())
            fetch = FetchRecord(size=1, indices=[index], origins=origins, follows_rows=True)
            yield _load(_with_tensors(sample), fetch)
    else:
        for index, sample in enumerate(data):
            yield _load(_with_tensors(sample), FetchRecord(size=1, stream_start=index))


def _load(batch: Any, fetch: FetchRecord) -> LoadedBatch:
    """Return a live batch as a capture would hold it."""
    with torchapi.unobserved():
        encoder = Encoder(_BUDGET)
        fetch.batch = encoder.encode(batch)
        arrays = {key: blob.to_array() for key, blob in encoder.finish()[0].items()}
    return LoadedBatch(fetch, arrays)


def _with_tensors(sample: Any) -> Any:
    """Return a dataset's sample with tensors in place of its plain lists and numbers."""
    if isinstance(sample, Mapping):
        return {key: _with_tensors(value) for key, value in sample.items()}
    if isinstance(sample, tuple):
        return tuple(map(_with_tensors, sample))
    if isinstance(sample, (list, int, float, np.generic)):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            return torch.as_tensor(sample)
    return sample


def _fields(loaded: LoadedBatch, criterion: Criterion, column: str | None) -> list[TreePath]:
    """Return the fields to test. In a batch that is a list of samples, each has its own."""
    names = {path: path_name(path) for path in loaded.arrays}
    for wanted in [column] if column else [criterion.field, *criterion.columns]:
        if exact := [path for path, name in names.items() if name == wanted]:
            return loaded.same_field_of_each_sample(exact[0])
        if nested := [path for path, name in names.items() if name.endswith(f".{wanted}")]:
            return nested
    if len(names) == 1 and not column:
        return list(names)
    present = ", ".join(list(names.values())[:12]) or "no numbers"
    raise ReplayError(
        f"the data has no field {column or criterion.field or criterion.columns[0]}; "
        f"it has {present}. Name the one to read with column=."
    )


def _samples(
    loaded: LoadedBatch, path: TreePath
) -> Iterator[tuple[int | None, np.ndarray, int | None]]:
    """Yield each sample, its part of a field, and its length before padding if that is known."""
    values = loaded.arrays[path]
    layout = loaded.layout(path)
    if layout is None:
        yield None, values, None
    elif layout.axis is None:
        yield int(layout.owners[0]), values, None
    elif layout.lengths is None and len(layout.owners) != loaded.size:  # laid end to end
        for sample in np.unique(layout.owners):
            yield int(sample), np.compress(layout.owners == sample, values, layout.axis), None
    else:
        masks = [
            mask
            for other, mask in loaded.arrays.items()
            if path_name(other).endswith("attention_mask") and mask.shape == values.shape
        ]
        for position, sample in enumerate(layout.owners):
            length = None if layout.lengths is None else layout.lengths[position]
            if masks:
                length = np.count_nonzero(masks[0].take(position, layout.axis))
            yield int(sample), values.take(position, layout.axis), length


def _offence(values: np.ndarray, length: int | None, criterion: Criterion) -> Json | None:
    """Return how one sample offends, or None. ``length`` is the sample's before padding."""
    if criterion.kind == "length":  # only the length counts
        if length is None:
            length = np.atleast_1d(values).shape[-1]
        values = np.empty(length, np.uint8)
    result = judge(from_array(values[None]), criterion)
    if not result.offences:
        return None
    _, position, value, count = result.offences[0]
    largest = result.extremes.highest if result.extremes else value
    position = position if criterion.kind == "range" else None
    return {"position": position, "value": spelled(value), "count": count, "largest": largest}
