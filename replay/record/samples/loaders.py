"""Follow DataLoader iterators, to learn which dataset indices each batch holds.

Reading the sampler would use it up, or draw random numbers. So the iterator's own requests are
noted as it makes them, each under its task number. Workers run ahead, and several tasks are open at
once: the batch that has just been yielded is that of the one task which is no longer open.
"""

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
from ...results.sample import SampleOrigin
from ...store.records import Collation, FetchRecord
from ..encode import qualified_name
from ..patches import Patches
from .collate_spy import CollateSpy
from .lineage import origins_of

_MAX_INDICES = 1 << 16
_MAX_REQUESTS = 4096
_NAMED = (types.FunctionType, types.BuiltinFunctionType, type)


@dataclass(eq=False)
class IteratorState:
    """What is known of one iterator."""

    loader: int
    collate: Any
    batched: bool
    streaming: bool
    makes_batches: bool = False  # its dataset takes all of a batch's indices at once
    collate_name: str = ""  # worked out at the first batch
    spy: CollateSpy | None = None
    drawn: DrawnRows | None = None  # where a library draws the rows, and torch only counts batches
    requested: dict[int, Any] = field(default_factory=dict)  # task number: indices
    yielded_samples: int | None = 0
    exhausted: bool = False
    holds_one: bool = False  # Accelerate has read a batch ahead, and not yet handed it on
    number: int = field(default_factory=itertools.count().__next__)

    def restart(self) -> None:
        self.requested.clear()
        self.yielded_samples = 0
        self.exhausted = False

    def provenance(self, iterator: Any, batch: Any, root: str) -> FetchRecord:
        """Return where the batch that ``iterator`` just yielded came from, without its values."""
        tasks = torchapi.open_tasks(iterator)
        done = []
        for task in list(self.requested):
            if task not in tasks:
                done.append(self.requested.pop(task))
        request = done[0] if len(done) == 1 and not self.streaming else None
        dataset = torchapi.settings_of(iterator).dataset
        if self.drawn:
            dataset = self.drawn.dataset
            request = self.drawn.next_batch()
        # The dataset got a list of indices, and made the batch.
        sliced = not self.batched and isinstance(request, list)
        indices = _plain_indices(request, self.batched or sliced)
        evidence = self.spy.evidence_for(batch) if self.spy else None
        if self.makes_batches and indices and len(evidence or ()) != len(indices):
            # What the collator got were no samples, but a finished batch.
            sliced = _stacked_size(batch) == len(indices)
            evidence = None
        collation: Collation = "none"
        size: int | None = 1
        if sliced or (self.batched and self.collate is default_collate):
            collation = "stacked"
            size = None if indices else _stacked_size(batch)
        elif self.batched:
            collation = "custom"
            size = None
        size = len(indices or evidence or ()) or size
        start = self.yielded_samples
        self.yielded_samples = None if size is None or start is None else start + size
        if not self.collate_name:
            collate = peek(self.collate, "__func__", self.collate)
            named = collate if type(collate) in _NAMED else type(collate)
            self.collate_name = qualified_name(named)
        return FetchRecord(
            indices=indices,
            size=size,
            stream_start=start if self.streaming and not self.drawn else None,
            collation=collation,
            collate=self.collate_name,
            samples=evidence,
            origins=_origins(dataset, indices, root),
            follows_rows=True,
        )


def _origins(dataset: object, indices: list[int] | None, root: str) -> list[SampleOrigin] | None:
    """Return the origins, or None where they would only repeat the indices."""
    if not indices or type(dataset) is TensorDataset:
        return None
    origins = origins_of(dataset, indices, root)
    if all(origin[:6] == SampleOrigin(index)[:6] for origin, index in zip(origins, indices)):
        return None
    return origins


def _plain_indices(request: Any, batched: bool) -> list[int] | None:
    """Return what the sampler gave as a list of integers, or None if it is something else."""
    if batched and type(request) is list and set(map(type, request)) == {int}:
        return request if len(request) <= _MAX_INDICES else None
    if isinstance(request, torch.Tensor) and not request.is_cpu:
        return None
    if defines(request, "tolist"):
        request = request.tolist()
    items = request if batched else [request]
    if not isinstance(items, (list, tuple, range)) or len(items) > _MAX_INDICES:
        return None
    indices = []
    for item in items:
        if isinstance(item, torch.Tensor) and item.is_cpu:
            item = item.tolist()
        if not isinstance(item, numbers.Integral):
            return None
        indices.append(int(item))
    return indices


def _stacked_size(batch: Any) -> int | None:
    """Return the number of samples in a batch that was stacked along its first dimension."""
    kind = type(batch)
    if issubclass(kind, torch.Tensor):
        return len(batch) if batch.dim() else None
    if issubclass(kind, (list, tuple)):
        if batch and type(batch[0]) is str:
            return len(batch)
        return next(filter(None, map(_stacked_size, batch)), None)
    entries = batch if issubclass(kind, dict) else peek(batch, "data")
    return _stacked_size(list(dict.values(entries))) if issubclass(type(entries), dict) else None


class IteratorStates:
    """An `IteratorState` for each live iterator."""

    def __init__(self) -> None:
        # By the iterator's id. A WeakKeyDictionary would cost every step a dozen Python calls.
        self._states: dict[int, IteratorState] = {}

    def _add(self, iterator: Any, loader: Any) -> IteratorState:
        dataset, batched, collate, _ = torchapi.settings_of(iterator)
        is_stream = issubclass(type(dataset), IterableDataset) or is_stream_of_batches(dataset)
        makes_batches = batched and defines(dataset, "__getitems__")
        state = IteratorState(id(loader), collate, batched, is_stream, makes_batches)
        self._states[id(iterator)] = state
        weakref.finalize(iterator, self._states.pop, id(iterator), None).atexit = False
        return state

    def of(self, iterator: Any) -> IteratorState | None:
        return self._states.get(id(iterator))

    def started(self, iterator: Any, loader: Any) -> IteratorState:
        """Follow a new iterator, before its workers start."""
        dataset, batched, collate, workers = torchapi.settings_of(iterator)
        state = self._add(iterator, loader)
        state.drawn = DrawnRows.of(dataset, workers)
        if batched and collate is not default_collate:
            state.spy = CollateSpy(collate, workers, peek(loader, "prefetch_factor") or 2)
            torchapi.replace_collate(iterator, state.spy)
        return state

    def adopt(self, iterator: Any) -> None:
        """Follow an iterator from the middle of its data.

        What its workers were already asked for stays unknown.
        """
        _, batched, collate, workers = torchapi.settings_of(iterator)
        state = self._add(iterator, loader=iterator)  # its loader is unknown
        state.yielded_samples = None
        if issubclass(type(collate), CollateSpy):  # an earlier recording left it
            state.spy = collate
            state.collate = collate.original
        elif batched and collate is not default_collate and not workers:
            state.spy = CollateSpy(collate, workers=0, prefetch=0)
            torchapi.replace_collate(iterator, state.spy)

    def requested(self, iterator: Any, indices: Any) -> None:
        """Note the indices that the iterator is about to ask its dataset for."""
        state = self._states.get(id(iterator))
        if state is None:
            return
        if len(state.requested) > _MAX_REQUESTS:  # inside another loader, its batches go unseen
            state.requested.clear()
        if type(indices) is list:
            indices = list(indices)  # a batch sampler may reuse one list
        state.requested[torchapi.next_task(iterator)] = indices


def follow_loaders(
    patches: Patches, safely: Callable[..., Any], restarted: Callable[[IteratorState], None]
) -> None:
    """Patch torch's iterators to keep their states up to date.

    ``safely(action, *args)`` must run ``action(states, *args)``.
    """

    def start(states: IteratorStates, iterator: Any, loader: Any) -> None:
        restarted(states.started(iterator, loader))

    def restart(states: IteratorStates, iterator: Any) -> None:
        state = states.of(iterator)
        if state is not None:
            state.restart()
            restarted(state)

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
            safely(IteratorStates.requested, self, indices)
            return indices

        return _next_index

    patches.wrap(torchapi.LoaderIterator, "__init__", wrap_init)
    patches.wrap(torchapi.LoaderIterator, "_reset", wrap_reset)
    patches.wrap(torchapi.LoaderIterator, "_next_index", wrap_next_index)
