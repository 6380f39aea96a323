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
from .criterion import Criterion
from .judging import judge_array

_BUDGET = 1 << 34


def _load(batch: Any, fetch: FetchRecord) -> LoadedBatch:
    with torchapi.unobserved():
        encoder = Encoder(_BUDGET)
        fetch.batch = encoder.encode(batch)
        arrays = {key: blob.to_array() for key, blob in encoder.finish()[0].items()}
    return LoadedBatch(fetch, arrays)


def field_of(batch: Any, name: str | None) -> np.ndarray | None:
    return next(
        (
            values
            for path, values in _load(batch, FetchRecord()).arrays.items()
            if path_name(path) == name
        ),
        None,
    )


def _with_tensors(sample: Any) -> Any:
    """A dataset's sample may hold plain lists and numbers."""
    if isinstance(sample, Mapping):
        return {key: _with_tensors(value) for key, value in sample.items()}
    if isinstance(sample, tuple):
        return tuple(map(_with_tensors, sample))
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        return (
            torch.as_tensor(sample)
            if isinstance(sample, (list, int, float, np.generic))
            else sample
        )
    return sample


def _fields(loaded: LoadedBatch, criterion: Criterion, column: str | None) -> list[TreePath]:
    names = {path: path_name(path) for path in loaded.arrays}
    for wanted in [column] if column else [criterion.field, *criterion.columns]:
        exact = [path for path, name in names.items() if name == wanted]
        if exact:
            return loaded.same_field_of_each_sample(exact[0])
        ending = [path for path, name in names.items() if name.endswith(f".{wanted}")]
        if ending:
            return ending
    if len(names) == 1 and not column:
        return list(names)
    raise ReplayError(
        f"the data has no field {column or criterion.field or criterion.columns[0]}; it has "
        f"{', '.join(list(names.values())[:12]) or 'no numbers'}. Name the one to read with column=."
    )


def _samples(
    loaded: LoadedBatch, path: TreePath
) -> Iterator[tuple[int | None, np.ndarray, int | None]]:
    """Each sample's part of a field, with its length before padding where that is known."""
    values, layout = loaded.arrays[path], loaded.layout(path)
    if layout is None or layout.axis is None:
        yield None if layout is None else int(layout.owners[0]), values, None
    elif layout.lengths is None and len(layout.owners) != loaded.size:  # laid end to end
        for sample in np.unique(layout.owners):
            yield int(sample), np.compress(layout.owners == sample, values, layout.axis), None
    else:
        masks = (
            m
            for p, m in loaded.arrays.items()
            if path_name(p).endswith("attention_mask") and m.shape == values.shape
        )
        mask = next(masks, None)
        for position, sample in enumerate(layout.owners):
            length = None if layout.lengths is None else int(layout.lengths[position])
            length = (
                length
                if mask is None
                else int(np.count_nonzero(np.take(mask, position, layout.axis)))
            )
            yield int(sample), np.take(values, position, layout.axis), length


def _judge(values: np.ndarray, length: int | None, criterion: Criterion) -> Json | None:
    """Return how one sample offends, or None. ``length`` is the sample's before padding."""
    if criterion.kind == "length":  # only the length counts
        values = np.empty(length if length is not None else (values.shape or (1,))[-1], np.uint8)
    result = judge_array(values[None], criterion)
    if not result.findings:
        return None
    _, position, value, count = result.findings[0]
    largest = result.extremes.highest if result.extremes else value
    position = position if criterion.kind == "range" else None
    return {"position": position, "value": spelled(value), "count": count, "largest": largest}


def _batches(data: Iterable[Any]) -> Iterator[LoadedBatch]:
    if not isinstance(data, DataLoader):
        indexed: Any = data
        is_map = hasattr(data, "__getitem__") and hasattr(data, "__len__")
        for index, sample in enumerate(
            map(indexed.__getitem__, range(len(indexed))) if is_map else data
        ):
            fetch = (
                FetchRecord(size=1, indices=[index])
                if is_map
                else FetchRecord(size=1, stream_start=index)
            )
            if is_map:
                fetch.origins, fetch.follows_rows = origins_of(data, [index], os.getcwd()), True
            yield _load(_with_tensors(sample), fetch)
        return
    with read_batches(data) as reader:
        for batch in reader:
            yield _load(batch.value, batch.provenance)


def scan_loader(
    data: Iterable[Any],
    criterion: Criterion,
    column: str | None,
    progress: Callable[[int, int | None], None],
) -> list[Json]:
    total = None
    with contextlib.suppress(TypeError):
        total = len(data)  # type: ignore[arg-type]
    hits: dict[tuple[int, int | None], Json] = {}
    with random_state_kept():
        for count, loaded in enumerate(_batches(data)):
            for path in _fields(loaded, criterion, column):
                for sample, values, length in _samples(loaded, path):
                    if hit := _judge(values, length, criterion):
                        who = {} if sample is None else vars(loaded.identify(sample))
                        hits.setdefault((count, sample), {**who, "batch": count, **hit})
            progress(count + 1, total)
    return sorted(hits.values(), key=lambda hit: hit.get("dataset_index") or 0)
