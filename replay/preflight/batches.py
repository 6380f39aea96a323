"""A reader of batches that runs at the loader's own speed.

Working out which samples a batch holds can take longer than making it, and few batches fail. So
that is done only for a batch of which it is asked.
"""

from __future__ import annotations

import contextlib
import functools
import os
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from .. import torchapi
from ..record.encode import Encoder
from ..record.hostcopy import host_bytes
from ..record.patches import Patches
from ..record.samples.collate_spy import CollateSpy
from ..record.samples.loaders import IteratorState, IteratorStates, follow_loaders
from ..shadow.trees import LeafPath, Leaves, instances_in, leaves_of, mapped, paths_of
from ..store.records import FetchRecord, SampleField
from ..store.writer import Blob
from .findings import sum_if_known

RECORD_BUDGET = 1 << 30  # bytes of tensors in the record of a failing batch
_WATCHED_FOR_DRAWS = 16  # batches


@dataclass(eq=False)
class LoaderBatch:
    """A batch, its place in its loader, and a way to find which samples it holds."""

    position: int  # in its loader
    value: Any  # as the loader gave it
    find_provenance: Callable[[], FetchRecord]
    leaves: Leaves = field(init=False)  # on the host

    def __post_init__(self) -> None:
        self.leaves = leaves_of(self.value)
        for path, leaf in self.leaves.items():
            if isinstance(leaf, Tensor) and (leaf.requires_grad or not leaf.is_cpu):
                self.leaves[path] = leaf.detach().cpu()

    @functools.cached_property
    def provenance(self) -> FetchRecord:
        """Where its samples came from. That can be found only until the loader's next batch."""
        return self.find_provenance()

    def copy(self) -> LoaderBatch:
        """A copy that the loop cannot change, and that outlives the loader's next batch."""
        provenance = self.provenance
        value = mapped(self.value, Tensor, lambda tensor: tensor.detach().clone())
        return LoaderBatch(self.position, value, lambda: provenance)

    def encoded(self) -> tuple[FetchRecord, dict[str, Blob], dict[LeafPath, str]]:
        """Its record, that record's tensors, and the key of each leaf among those."""
        encoder = Encoder(RECORD_BUDGET)
        fetch = replace(self.provenance, batch=encoder.encode(self.value))
        nodes = {path: encoder.encode(tensor) for path, tensor in paths_of(self.value).items()}
        blobs = encoder.finish().blobs  # only this gives the nodes their keys
        return fetch, blobs, {path: node["key"] for path, node in nodes.items() if "key" in node}


class _LateCollateSpy(CollateSpy):
    """A spy that keeps the samples themselves, and takes checksums only for a batch that fails."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        super().__init__(collate, workers=0, prefetch=0)
        self.samples: Any = None

    def __call__(self, samples: Any) -> Any:
        self.samples = samples
        if type(samples) is list:  # a collator may pop or replace a sample's fields
            self.samples = [_shallow_copy(sample) for sample in samples]
        return self.original(samples)

    def evidence_for(self, batch: Any) -> list[list[SampleField]] | None:
        spy = CollateSpy(lambda samples: batch, workers=0, prefetch=0)
        spy(self.samples)
        return spy.evidence_for(batch)


def _shallow_copy(sample: Any) -> Any:
    return sample.copy() if type(sample) is dict else sample


class BatchReader:
    """The rest of one pass over batches. Those of a DataLoader come with their samples' indices."""

    def __init__(
        self, iterator: Any, states: IteratorStates, count: int = 0, samples: int | None = 0
    ) -> None:
        """``iterator`` has given ``count`` batches, and is None if it has no more.

        ``states`` must be `followed`.
        """
        self.count = count
        self.samples = samples
        self.drew = False  # whether making a batch in this process drew from a global generator
        self.some_indices: list[Any] | None = None  # of one batch
        self._iterator = iter(()) if iterator is None else iterator
        self._root = os.getcwd()
        # The first batch is left out, since a sampler draws its seed then.
        self._watched = range(count + 1, count + 1 + _WATCHED_FOR_DRAWS)
        self._state = state = states.of(iterator)
        if state and type(state.spy) is CollateSpy:
            self._spy_late(state, state.spy)

    def _spy_late(self, state: IteratorState, spy: CollateSpy) -> None:
        """Put off the checksums, unless the samples are in a worker, where they cannot be kept."""
        if not torchapi.settings_of(self._iterator).workers:
            state.spy = _LateCollateSpy(spy.original)
            torchapi.replace_collate(self._iterator, state.spy)

    @classmethod
    def from_the_start(cls, loader: Iterable[Any], states: IteratorStates) -> BatchReader:
        # Accelerate's wrapper would read ahead, and move each batch to a GPU that may be dead.
        loader = getattr(loader, "base_dataloader", loader)
        start: Callable[[Any], Any] = iter
        if isinstance(loader, DataLoader):
            start = torchapi.fresh_iterator
        try:
            iterator = start(loader)
        except Exception as error:
            raise LoaderRaised(error) from None
        return cls(iterator, states)

    @property
    def is_stream(self) -> bool:
        return self._state is None or self._state.streaming

    def __iter__(self) -> Iterator[LoaderBatch]:
        """Yield the batches. An error of the loader's own is raised as LoaderRaised."""
        while True:
            before = _random_state() if self.count in self._watched else None
            try:
                value = next(self._iterator)
            except StopIteration:
                return
            except Exception as error:
                raise LoaderRaised(error) from None
            if before is not None and before != _random_state():
                self.drew = True
            if self._state:
                batch, size = self._with_indices(value, self._state)
            else:
                batch = LoaderBatch(self.count, value, functools.partial(_plain_provenance, value))
                size = None
            self.count += 1
            self.samples = sum_if_known(self.samples, size)
            yield batch

    def _with_indices(self, value: Any, state: IteratorState) -> tuple[LoaderBatch, int | None]:
        """A DataLoader's batch, and how many samples it has."""
        tasks = torchapi.open_tasks(self._iterator)
        done = {}
        for task in list(state.requested):
            if task not in tasks:
                done[task] = state.requested.pop(task)
        start = state.yielded_samples

        def provenance() -> FetchRecord:
            before = replace(state, requested=done, yielded_samples=start)
            return before.provenance(self._iterator, value, self._root)

        batch = LoaderBatch(self.count, value, provenance)
        request = next(iter(done.values()), None)
        spy = state.spy
        size: int | None
        if type(request) is list and not state.streaming:
            size = len(request)
            self.some_indices = self.some_indices or request
        elif isinstance(spy, _LateCollateSpy) and type(spy.samples) is list:
            size = len(spy.samples)
        else:
            size = batch.provenance.size
        state.yielded_samples = sum_if_known(start, size)
        return batch, size


@dataclass(eq=False)
class LoaderRaised(Exception):
    """The loader's own error, wrapped so that no handler takes it for one of ours."""

    error: Exception


def _plain_provenance(value: Any) -> FetchRecord:
    """Without a DataLoader, rows are known only where all tensors agree on how many there are."""
    sizes = {len(tensor) if tensor.dim() else None for tensor in instances_in(value, Tensor)}
    size = sizes.pop() if len(sizes) == 1 else None
    return FetchRecord(size=size, collation="stacked" if size else "custom")


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError, OverflowError):
        return None


def _random_state() -> tuple[Any, ...]:
    numpy = sys.modules.get("numpy.random")
    key, position = numpy.get_state()[1:3] if numpy else (b"", 0)
    return random.getstate(), bytes(key), position, host_bytes(torch.get_rng_state())


def draws_at_random(loader: Any, reader: BatchReader) -> bool:
    """Whether a sample may come out otherwise the next time, as with random augmentation."""
    indices = reader.some_indices
    if reader.drew or indices is None:
        return reader.drew
    loader = getattr(loader, "base_dataloader", loader)

    def make_batch() -> list[Tensor]:
        return instances_in(loader.collate_fn([loader.dataset[index] for index in indices]), Tensor)

    # Workers draw unseen, and so does a dataset's own generator, so one batch is made twice here.
    before = _random_state()
    try:
        for one, other in zip(make_batch(), make_batch()):
            if not torch.equal(one.nan_to_num(), other.nan_to_num()):
                return True
    except Exception:  # it may work only in a worker
        return False
    return before != _random_state()


@contextlib.contextmanager
def followed(states: IteratorStates) -> Iterator[None]:
    """Keep ``states`` up to date, while no recorder does."""
    patches = Patches()
    follow_loaders(patches, lambda action, *args: action(states, *args), lambda state: None)
    try:
        yield
    finally:
        patches.undo()


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    """Put the global generators back, so that the user's next run shuffles as the checked one."""
    import numpy as np

    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        yield


@contextlib.contextmanager
def read_batches(loader: Iterable[Any]) -> Iterator[BatchReader]:
    """A new pass over a loader outside a job, for `replay.preflight` and `crash.scan`.

    An error of the loader's reaches the caller as it is.
    """
    states = IteratorStates()
    with followed(states), random_state_kept():
        try:
            yield BatchReader.from_the_start(loader, states)
        except LoaderRaised as failure:
            raise failure.error from None
