"""Read a loader at its own speed, and work out where a batch came from only if that is asked."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from .. import torchapi
from ..record.data.loaders import LoaderTrails, Trail
from ..record.data.witness import Witness
from ..record.encode import Encoder
from ..store.records import FetchRecord, SampleField
from ..store.writer import Blob
from .structure import Leaves, Path, leaves_of, mapped

_BUDGET = 1 << 30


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
        return Batch(self.position, mapped(self.value, Tensor, lambda t: t.detach().clone()), lambda: provenance)

    def encoded(self) -> tuple[FetchRecord, dict[str, Blob], dict[Path, str]]:
        """Its record, that record's tensors, and the key of each leaf among those."""
        encoder = Encoder(_BUDGET)
        fetch = replace(self.provenance, batch=encoder.encode(self.value))
        nodes = {path: encoder.encode(leaf) for path, leaf in leaves_of(self.value).items() if isinstance(leaf, Tensor)}
        blobs = encoder.finish()[0]
        return fetch, blobs, {path: node["key"] for path, node in nodes.items() if "key" in node}


class _LateWitness(Witness):
    """Keeps the samples themselves, and takes their checksums only for a batch that fails."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        super().__init__(collate, workers=0, prefetch=0)
        self.samples: Any = None

    def __call__(self, samples: Any) -> Any:
        # A collator may pop or replace a sample's fields.
        self.samples = [_shallow_copy(sample) for sample in samples] if type(samples) is list else samples
        return self.original(samples)

    def evidence_for(self, batch: Any) -> list[list[SampleField]] | None:
        witness = Witness(lambda samples: batch, workers=0, prefetch=0)
        witness(self.samples)
        return witness.evidence_for(batch)


def _shallow_copy(sample: Any) -> Any:
    return sample.copy() if type(sample) is dict else sample


class Reader:
    """One pass over one of torch's iterators, whose trail is being kept."""

    def __init__(self, iterator: Any, trail: Trail, fetch: Callable[[Any], Any], root: str) -> None:
        """``fetch`` is the iterator's own ``__next__``."""
        self.count = 0
        self.samples: int | None = 0
        self._iterator, self._trail, self._fetch, self._root = iterator, trail, fetch, root

    @property
    def is_stream(self) -> bool:
        return self._trail.streaming

    def hurry(self) -> None:
        """Stop taking evidence of every batch, where that can be taken later."""
        trail = self._trail
        if type(trail.witness) is Witness and not torchapi.settings_of(self._iterator).workers:
            trail.witness = _LateWitness(trail.witness.original)
            torchapi.replace_collate(self._iterator, trail.witness)

    def read(self) -> Batch:
        iterator, trail = self._iterator, self._trail
        value = self._fetch(iterator)
        tasks = torchapi.open_tasks(iterator)
        done = {task: trail.requested.pop(task) for task in list(trail.requested) if task not in tasks}
        start = trail.yielded_samples

        def provenance() -> FetchRecord:
            return Trail.provenance(replace(trail, requested=done, yielded_samples=start), iterator, value, self._root)

        batch = Batch(self.count, value, provenance)
        size = self._size(batch, done)
        self.count += 1
        self.samples = None if size is None or self.samples is None else self.samples + size
        trail.yielded_samples = None if size is None or start is None else start + size
        return batch

    def _size(self, batch: Batch, requests: dict[int, Any]) -> int | None:
        request = next(iter(requests.values()), None)
        if isinstance(self._trail.witness, _LateWitness) and type(self._trail.witness.samples) is list:
            return len(self._trail.witness.samples)
        if type(request) is list and not self._trail.streaming:
            return len(request)
        return batch.provenance.size


def reader_of(loader: Any, trails: LoaderTrails) -> Reader:
    """A new pass over a DataLoader. The caller keeps ``trails`` up to date."""
    # Accelerate's wrapper would read ahead, and move each batch to a GPU that may be dead.
    iterator = torchapi.fresh_iterator(getattr(loader, "base_dataloader", loader))
    trail = trails.of(iterator) or trails.started(iterator, loader)
    reader = Reader(iterator, trail, next, os.getcwd())
    reader.hurry()
    return reader
