"""Follow DataLoader iterators: which dataset indices each batch holds, without touching the sampler."""

from __future__ import annotations

import itertools
import numbers
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import IterableDataset, TensorDataset, default_collate

from ... import torchapi
from ...frameworks.data.fastai_loaders import DrawnRows, is_stream_of_batches
from ...frameworks.peek import defines, peek
from ...results.sample import Origin
from ...store.records import Collation, FetchRecord
from ..encode import qualified_name
from ..patches import Patches
from .collate_spy import Witness
from .lineage import origins_of

_MAX_INDICES, _MAX_REQUESTS = 1 << 16, 4096
_NAMED = (types.FunctionType, types.BuiltinFunctionType, type)


@dataclass(eq=False)
class Trail:
    """What is known of one iterator."""

    loader: int
    collate: Any
    batched: bool
    streaming: bool
    makes_batches: bool = False  # its dataset takes all of a batch's indices at once
    collate_name: str = ""  # worked out at the first batch
    witness: Witness | None = None
    drawn: DrawnRows | None = (
        None  # where a library draws the rows itself, and torch only numbers the batches
    )
    requested: dict[int, Any] = field(default_factory=dict)  # task number: indices
    yielded_samples: int | None = 0
    exhausted: bool = False
    holds_one: bool = False  # Accelerate has read a batch ahead, and not yet handed it on
    number: int = field(default_factory=itertools.count().__next__)

    def restart(self) -> None:
        self.requested.clear()
        self.yielded_samples, self.exhausted = 0, False

    def provenance(self, iterator: Any, batch: Any, root: str) -> FetchRecord:
        """Where the batch that ``iterator`` just yielded came from. The caller adds its values."""
        tasks = torchapi.open_tasks(iterator)
        done = []
        for task in list(self.requested):
            if task not in tasks:
                done.append(self.requested.pop(task))
        request = done[0] if len(done) == 1 and not self.streaming else None
        dataset = torchapi.settings_of(iterator).dataset
        if self.drawn:
            dataset, request = self.drawn.dataset, self.drawn.next_batch()
        sliced = not self.batched and isinstance(
            request, list
        )  # the dataset got a list of indices, and made the batch
        indices = _plain_indices(request, self.batched or sliced)
        evidence = self.witness.evidence_for(batch) if self.witness else None
        if self.makes_batches and indices and len(evidence or ()) != len(indices):
            # What the collator got were no samples, but a finished batch.
            sliced, evidence = _stacked_size(batch) == len(indices), None
        collation: Collation = "none"
        size: int | None = 1
        if sliced or (self.batched and self.collate is default_collate):
            collation, size = "stacked", None if indices else _stacked_size(batch)
        elif self.batched:
            collation, size = "custom", None
        size = len(indices or evidence or ()) or size
        start = self.yielded_samples if self.streaming and not self.drawn else None
        self.yielded_samples = (
            None if size is None or self.yielded_samples is None else self.yielded_samples + size
        )
        if not self.collate_name:
            collate = peek(self.collate, "__func__", self.collate)
            self.collate_name = qualified_name(
                collate if type(collate) in _NAMED else type(collate)
            )
        return FetchRecord(
            indices=indices,
            size=size,
            stream_start=start,
            collation=collation,
            collate=self.collate_name,
            samples=evidence,
            origins=_origins(dataset, indices, root),
            follows_rows=True,
        )


def _is_stream(dataset: object) -> bool:
    return issubclass(type(dataset), IterableDataset) or is_stream_of_batches(dataset)


def _origins(dataset: object, indices: list[int] | None, root: str) -> list[Origin] | None:
    if (
        not indices or type(dataset) is TensorDataset
    ):  # whose rows are the indices, and have no names
        return None
    origins = origins_of(dataset, indices, root)
    return (
        None
        if all(origin[:6] == Origin(index)[:6] for origin, index in zip(origins, indices))
        else origins
    )


def _plain_indices(request: Any, batched: bool) -> list[int] | None:
    if (
        batched
        and type(request) is list
        and len(request) <= _MAX_INDICES
        and set(map(type, request)) == {int}
    ):
        return request
    if isinstance(request, torch.Tensor) and not request.is_cpu:
        return None
    request = request.tolist() if defines(request, "tolist") else request
    items = request if batched else [request]
    if not isinstance(items, (list, tuple, range)) or len(items) > _MAX_INDICES:
        return None
    plain: list[Any] = [
        item.tolist() if isinstance(item, torch.Tensor) and item.is_cpu else item for item in items
    ]
    return (
        [int(item) for item in plain]
        if all(isinstance(item, numbers.Integral) for item in plain)
        else None
    )


def _stacked_size(batch: Any) -> int | None:
    kind = type(batch)
    if issubclass(kind, torch.Tensor):
        return len(batch) if batch.dim() else None
    if issubclass(kind, (list, tuple)):
        return (
            len(batch)
            if batch and type(batch[0]) is str
            else next(filter(None, map(_stacked_size, batch)), None)
        )
    entries = batch if issubclass(kind, dict) else peek(batch, "data")
    return _stacked_size(list(dict.values(entries))) if issubclass(type(entries), dict) else None


class LoaderTrails:
    """A ``Trail`` for each live iterator."""

    def __init__(self) -> None:
        # By the iterator's id. A WeakKeyDictionary would cost every step a dozen Python calls.
        self._trails: dict[int, Trail] = {}

    def _keep(self, iterator: Any, trail: Trail) -> None:
        self._trails[id(iterator)] = trail
        weakref.finalize(iterator, self._trails.pop, id(iterator), None).atexit = False

    def of(self, iterator: Any) -> Trail | None:
        return self._trails.get(id(iterator))

    def started(self, iterator: Any, loader: Any) -> Trail:
        dataset, batched, collate, workers = torchapi.settings_of(iterator)
        trail = Trail(
            id(loader), collate, batched, _is_stream(dataset), drawn=DrawnRows.of(dataset, workers)
        )
        trail.makes_batches = batched and defines(dataset, "__getitems__")
        if batched and collate is not default_collate:
            trail.witness = Witness(collate, workers, peek(loader, "prefetch_factor") or 2)
            torchapi.replace_collate(iterator, trail.witness)
        self._keep(iterator, trail)
        return trail

    def adopt(self, iterator: Any) -> None:
        """Follow an iterator from the middle of its data. What its workers were already asked for stays unknown."""
        dataset, batched, collate, workers = torchapi.settings_of(iterator)
        trail = Trail(id(iterator), collate, batched, _is_stream(dataset), yielded_samples=None)
        trail.makes_batches = batched and defines(dataset, "__getitems__")
        if issubclass(type(collate), Witness):  # an earlier recording left it
            trail.witness, trail.collate = collate, collate.original
        elif batched and collate is not default_collate and not workers:
            trail.witness = Witness(collate, workers=0, prefetch=0)
            torchapi.replace_collate(iterator, trail.witness)
        self._keep(iterator, trail)

    def requested(self, iterator: Any, indices: Any) -> None:
        trail = self._trails.get(id(iterator))
        if trail is not None:
            if (
                len(trail.requested) > _MAX_REQUESTS
            ):  # a loader inside another one, whose batches we never see
                trail.requested.clear()
            # A batch sampler may reuse one list.
            trail.requested[torchapi.next_task(iterator)] = (
                list(indices) if type(indices) is list else indices
            )


def follow_loaders(
    patches: Patches, safely: Callable[..., Any], restarted: Callable[[Trail], None]
) -> None:
    """Keep loader trails up to date. ``safely(action, *args)`` must run ``action(trails, *args)``."""

    def start(trails: LoaderTrails, iterator: Any, loader: Any) -> None:
        restarted(trails.started(iterator, loader))

    def restart(trails: LoaderTrails, iterator: Any) -> None:
        trail = trails.of(iterator)
        if trail is not None:
            trail.restart()
            restarted(trail)

    def wrap_init(original: Any) -> Any:
        def __init__(self: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
            original(self, loader, *args, **kwargs)
            safely(start, self, loader)

        return __init__

    def wrap_reset(original: Any) -> Any:
        def _reset(self: Any, *args: Any, **kwargs: Any) -> None:
            safely(restart, self)
            original(self, *args, **kwargs)

        return _reset

    def wrap_next_index(original: Any) -> Any:
        def _next_index(self: Any) -> Any:
            indices = original(self)
            safely(LoaderTrails.requested, self, indices)
            return indices

        return _next_index

    patches.wrap(torchapi.LoaderIterator, "__init__", wrap_init)
    patches.wrap(torchapi.LoaderIterator, "_reset", wrap_reset)
    patches.wrap(torchapi.LoaderIterator, "_next_index", wrap_next_index)
