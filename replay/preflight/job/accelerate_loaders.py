"""Follow Accelerate's loaders, which read a batch ahead and may send it from rank 0 to the others.

The loop's fetch is then from such a loader, and not from torch's inside it. All ranks are cancelled
there, before its broadcast, so that none waits in a collective while rank 0 reads the data.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Protocol

from ...frameworks.schedules import dispatch_of, handing_loaders
from ...record.patches import Function, Patches
from .cancellation import Cancellation
from .loaders import LoaderUse


class StepObserver(Protocol):
    """What these loaders need of `FirstSteps`."""

    cancellation: Cancellation

    def is_in_the_loop(self) -> bool: ...

    def open(self) -> None: ...

    def next_batch_wanted(self, use: LoaderUse | None) -> tuple[Any] | None: ...


class AccelerateLoaders:
    """The wrappers of those loaders' iteration."""

    def __init__(self, steps: StepObserver, patches: Patches) -> None:
        self.is_fetching = False  # one of them is making its next batch
        self._steps = steps
        self._patches = patches
        self._is_wrapped = False

    def wrap(self) -> None:
        if not self._is_wrapped:
            for feed in handing_loaders():
                self._patches.wrap(feed, "__iter__", self._feed)
                self._is_wrapped = True

    def _feed(self, original: Function) -> Function:
        def __iter__(loader: Any) -> Iterator[Any]:
            batches = original(loader)
            if not self._steps.is_in_the_loop():
                return (yield from batches)
            with contextlib.closing(batches):
                return (yield from self._fed(loader, batches))

        return __iter__

    def _fed(self, loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
        cancellation = self._steps.cancellation
        dispatch = dispatch_of(loader)
        cancellation.is_fed_by_a_peer |= bool(dispatch and not dispatch.is_reader)
        position = loader.skip_batches * (dispatch.batches_a_step if dispatch else 1)
        use = None
        while True:
            self._steps.open()
            while substitute := self._steps.next_batch_wanted(use):
                yield substitute[0]
            self.is_fetching = True
            try:
                batch = next(batches)
            except StopIteration:
                if use and use.trains and use.ran_whole:
                    cancellation.cancel_at_fetch(None)
                return
            finally:
                self.is_fetching = False
            use = use or cancellation.loaders.latest_use(loader.base_dataloader)
            if use and dispatch:
                use.dispatch = dispatch
                self._arrived(use, position, batch)
                position += dispatch.batches_a_step
            elif use:
                use.device = loader.device
            yield batch

    def _arrived(self, use: LoaderUse, position: int, batch: Any) -> None:
        """The batch has gone through a broadcast, and is still the one that was fetched."""
        use.looks_ahead = True
        for step in use.steps:
            if step.batch.position == position:
                with self._steps.cancellation.our_work():
                    self._steps.cancellation.tracer.handed(step, batch)
