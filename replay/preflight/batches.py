"""Read a loader at its own speed, and work out where a batch came from only if that is asked."""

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
from ..record.samples.collate_spy import Witness
from ..record.samples.loaders import LoaderTrails, Trail, follow_loaders
from ..shadow.trees import Leaves, Path, instances_in, leaves_of, mapped
from ..store.records import FetchRecord, SampleField
from ..store.writer import Blob

_BUDGET = 1 << 30
_WATCHED_FOR_DRAWS = 16  # batches


@dataclass(eq=False)
class Batch:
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
        """Ask for it before the loader's next batch."""
        return self.find_provenance()

    def copy(self) -> Batch:
        """One that the loop cannot change, and that outlives the loader's next batch."""
        provenance = self.provenance
        return Batch(
            self.position,
            mapped(self.value, Tensor, lambda t: t.detach().clone()),
            lambda: provenance,
        )

    def encoded(self) -> tuple[FetchRecord, dict[str, Blob], dict[Path, str]]:
        """Its record, that record's tensors, and the key of each leaf among those."""
        encoder = Encoder(_BUDGET)
        fetch = replace(self.provenance, batch=encoder.encode(self.value))
        nodes = {
            path: encoder.encode(leaf)
            for path, leaf in leaves_of(self.value).items()
            if isinstance(leaf, Tensor)
        }
        blobs = encoder.finish()[0]
        return fetch, blobs, {path: node["key"] for path, node in nodes.items() if "key" in node}


class _LateWitness(Witness):
    """Keeps the samples themselves, and takes their checksums only for a batch that fails."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        super().__init__(collate, workers=0, prefetch=0)
        self.samples: Any = None

    def __call__(self, samples: Any) -> Any:
        # A collator may pop or replace a sample's fields.
        self.samples = (
            [_shallow_copy(sample) for sample in samples] if type(samples) is list else samples
        )
        return self.original(samples)

    def evidence_for(self, batch: Any) -> list[list[SampleField]] | None:
        witness = Witness(lambda samples: batch, workers=0, prefetch=0)
        witness(self.samples)
        return witness.evidence_for(batch)


def _shallow_copy(sample: Any) -> Any:
    return sample.copy() if type(sample) is dict else sample


class Reader:
    """The rest of one pass over batches. Those of a DataLoader come with their samples' indices."""

    def __init__(
        self, iterator: Any, trails: LoaderTrails, count: int = 0, samples: int | None = 0
    ) -> None:
        """``iterator`` has given ``count`` batches, and is None if it has no more. ``trails`` must be `followed`."""
        is_torchs = isinstance(iterator, torchapi.LoaderIterator)
        self.count = count
        self.samples = samples
        self.drew = False  # whether making a batch in this process drew from a global generator
        self.some_indices: Any = None  # of one batch
        self._iterator = iter(()) if iterator is None else iterator
        self._trail = trails.of(iterator) if is_torchs else None
        self._root = os.getcwd()
        self._watched = range(
            count + 1, count + 1 + _WATCHED_FOR_DRAWS
        )  # a sampler draws its seed at first
        trail = self._trail
        if trail and type(trail.witness) is Witness and not torchapi.settings_of(iterator).workers:
            trail.witness = _LateWitness(trail.witness.original)
            torchapi.replace_collate(iterator, trail.witness)

    @classmethod
    def from_the_start(cls, loader: Iterable[Any], trails: LoaderTrails) -> Reader:
        # Accelerate's wrapper would read ahead, and move each batch to a GPU that may be dead.
        loader = getattr(loader, "base_dataloader", loader)
        try:
            iterator = (
                torchapi.fresh_iterator(loader) if isinstance(loader, DataLoader) else iter(loader)
            )
        except Exception as error:
            raise LoaderRaised(error) from None
        return cls(iterator, trails)

    @property
    def is_stream(self) -> bool:
        return self._trail is None or self._trail.streaming

    def __iter__(self) -> Iterator[Batch]:
        """Raises LoaderRaised for an error of the loader's own."""
        while True:
            before = _random_state() if self.count in self._watched else None
            try:
                value = next(self._iterator)
            except StopIteration:
                return
            except Exception as error:
                raise LoaderRaised(error) from None
            self.drew |= before is not None and before != _random_state()
            batch, size = self._followed(value, self._trail) if self._trail else self._plain(value)
            self.count += 1
            self.samples = None if size is None or self.samples is None else self.samples + size
            yield batch

    def _plain(self, value: Any) -> tuple[Batch, None]:
        return Batch(self.count, value, lambda: _plain_provenance(value)), None

    def _followed(self, value: Any, trail: Trail) -> tuple[Batch, int | None]:
        """The batch, and how many samples it has."""
        iterator = self._iterator
        tasks = torchapi.open_tasks(iterator)
        done = {
            task: trail.requested.pop(task) for task in list(trail.requested) if task not in tasks
        }
        start = trail.yielded_samples

        def provenance() -> FetchRecord:
            return replace(trail, requested=done, yielded_samples=start).provenance(
                iterator, value, self._root
            )

        batch = Batch(self.count, value, provenance)
        request = next(iter(done.values()), None)
        size: int | None
        if type(request) is list and not trail.streaming:
            size = len(request)
            self.some_indices = self.some_indices or request
        elif isinstance(trail.witness, _LateWitness) and type(trail.witness.samples) is list:
            size = len(trail.witness.samples)
        else:
            size = batch.provenance.size
        trail.yielded_samples = None if size is None or start is None else start + size
        return batch, size


class LoaderRaised(Exception):
    """Carries the loader's own error past the handlers for ours."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


def _plain_provenance(value: Any) -> FetchRecord:
    """Without a DataLoader, rows are known only where all tensors agree on how many there are."""
    sizes = {leaf.shape[:1] for leaf in leaves_of(value).values() if isinstance(leaf, Tensor)}
    size = next(iter(sizes.pop()), None) if len(sizes) == 1 else None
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


def draws_at_random(loader: Any, reader: Reader) -> bool:
    """Whether a sample may come out otherwise the next time, as with random augmentation or masking."""
    if reader.drew or reader.some_indices is None:
        return reader.drew
    loader = getattr(loader, "base_dataloader", loader)
    before = _random_state()
    try:  # workers draw unseen, and so does a dataset's own generator, so one batch is made twice here
        first, second = (
            instances_in(
                loader.collate_fn([loader.dataset[index] for index in reader.some_indices]), Tensor
            )
            for _ in range(2)
        )
        differs = not all(
            torch.equal(one.nan_to_num(), other.nan_to_num()) for one, other in zip(first, second)
        )
    except Exception:  # it may work only in a worker
        return False
    return differs or before != _random_state()


@contextlib.contextmanager
def followed(trails: LoaderTrails) -> Iterator[None]:
    """Keep ``trails`` up to date, while no recorder does."""
    patches = Patches()
    follow_loaders(patches, lambda action, *args: action(trails, *args), lambda trail: None)
    try:
        yield
    finally:
        patches.undo()


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    """Shuffling draws numbers. With them put back, the user's next run reads the batches that were checked."""
    import numpy as np

    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        yield


@contextlib.contextmanager
def read_batches(loader: Iterable[Any]) -> Iterator[Reader]:
    """A new pass over a loader outside a job, for `replay.preflight` and `crash.scan`. Its errors are its own."""
    trails = LoaderTrails()
    with followed(trails), random_state_kept():
        try:
            yield Reader.from_the_start(loader, trails)
        except LoaderRaised as failure:
            raise failure.error from None
