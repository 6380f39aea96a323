"""What the job has done with each of its loaders, up to where it is cancelled."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from ... import torchapi
from ...frameworks.callsite import first_argument, stack, user_source
from ...frameworks.libraries import package_of
from ...frameworks.schedules import LOADER_REBUILDERS, Dispatch, Schedule, dispatch_of
from ...frameworks.trainers import RunningTrainer
from ...record.hostcopy import byte_size
from ...record.patches import Patches
from ...results.preflight import LoaderCount
from ..batches import LoaderBatch, length_of
from ..findings import Moment, RankFindings, sum_if_known
from .trace import RealStep


def unique_name(name: str, findings: RankFindings) -> str:
    taken = {count.name for count in findings.loaders}
    candidates = itertools.chain([name], (f"{name} ({number})" for number in itertools.count(2)))
    return next(each for each in candidates if each not in taken)


def at_line(source: str | None) -> str:
    return f" at {os.path.basename(source)}" if source else ""


def count_of(use: LoaderUse, findings: RankFindings) -> LoaderCount:
    assert use.start is not None
    phase = "train" if use.trains else use.start.moment.phase
    name = unique_name(f"the {phase} loader{at_line(use.source)}", findings)
    total = length_of(use.loader)
    return LoaderCount(
        name, phase, use.fetched, use.samples, total, use.ran, complete=use.ran_whole
    )


FIRST_STEPS = 3
_MOST_WAITING = 256  # Trainer fetches a whole window of accumulation before it uses any of it
_MOST_WAITING_BYTES = 1 << 30
_FIRST_WAITING = 8


@dataclass
class FirstCall:
    """The first batch on which a model was called."""

    position: int
    moment: Moment
    schedule: Schedule
    trainer: RunningTrainer | None


@dataclass(eq=False)
class LoaderUse:
    """One loader, as one line of the job reads it. The counts are those of its latest pass."""

    loader: Any
    source: str | None
    iterator: Callable[[], Any] = lambda: None
    dispatch: Dispatch = field(default_factory=Dispatch)
    steps: list[RealStep] = field(default_factory=list)  # the first that ran, and those that wait
    start: FirstCall | None = None
    passes: int = 0
    fetched: int = 0
    samples: int | None = 0
    ran: int = 0  # of the fetched batches
    steps_run: int = 0  # in all passes
    is_exhausted: bool = False
    trains: bool = False
    device: Any = None  # to which a library moves each batch
    held: int = 0  # batches that a library has fetched and not yet handed on
    looks_ahead: bool = False  # the loop has fetched a later batch before it used an earlier one
    was_preloaded: bool = False  # it was read to its end before any of it was used
    last_dropped: int = -1  # the position of the latest unused batch that there was no room for

    @property
    def ran_whole(self) -> bool:
        """Whether the guard has seen every batch run."""
        return self.is_exhausted and self.ran >= self.fetched

    @property
    def trainer(self) -> RunningTrainer | None:
        return self.start.trainer if self.start else None

    def begin_pass(self, iterator: Any) -> None:
        self.iterator = weakref.ref(iterator)
        self.passes += 1
        self.fetched = self.ran = 0
        self.samples = 0
        self.is_exhausted = False

    def add(self, batch: LoaderBatch) -> tuple[RealStep, list[RealStep]]:
        """The step of a batch that was just fetched, and the steps that are no longer kept."""
        size = batch.provenance.size
        self.fetched += 1
        self.samples = sum_if_known(self.samples, size)
        step = RealStep(batch.copy(), self)
        dropped = [each for each in self.steps if each.ran][FIRST_STEPS + 1 : -1]
        waiting = [each for each in self.steps if not each.ran]
        room = max(2 * _FIRST_WAITING, _MOST_WAITING_BYTES // _bytes(batch))
        if len(waiting) > min(room, _MOST_WAITING):
            dropped.append(waiting[_FIRST_WAITING])
            self.last_dropped = waiting[_FIRST_WAITING].batch.position
        self.steps = [*(each for each in self.steps if each not in dropped), step]
        return step, dropped

    def step_began(self, step: RealStep) -> None:
        step.ran = True
        self.steps_run += 1
        self.ran = min(self.ran + self.dispatch.batches_a_step, self.fetched)
        self.looks_ahead |= self.fetched - self.held > step.batch.position + 1


def _bytes(batch: LoaderBatch) -> int:
    tensors = (leaf for leaf in batch.leaves.values() if isinstance(leaf, Tensor))
    return 1 + sum(map(byte_size, tensors))


@dataclass
class MadeLoader:
    """Where a loader was made, and how its batches reach the ranks."""

    source: str | None
    dispatch: Dispatch


class Loaders:
    """The loaders that the job has made, and its uses of them."""

    def __init__(self, root: str) -> None:
        self.uses: dict[tuple[int, str | None], LoaderUse] = {}
        self.made: weakref.WeakKeyDictionary[Any, MadeLoader] = weakref.WeakKeyDictionary()
        self._root = root
        # The loader of each iterator that has begun a pass, and has not been fetched from yet.
        self._beginning: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._use_of: weakref.WeakKeyDictionary[Any, LoaderUse] = weakref.WeakKeyDictionary()

    def follow(
        self, patches: Patches, is_the_jobs: Callable[[], bool], on_made: Callable[[], None]
    ) -> None:
        def wrap_start(original: Any) -> Any:
            def start(iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
                original(iterator, loader, *args, **kwargs)
                if is_the_jobs():
                    self._beginning[iterator] = loader

            return start

        def wrap_init(original: Any) -> Any:
            def __init__(loader: Any, *args: Any, **kwargs: Any) -> None:
                original(loader, *args, **kwargs)
                if is_the_jobs():
                    self._note_made(loader, sys._getframe())
                    on_made()

            return __init__

        patches.wrap(torchapi.LoaderIterator, "__init__", wrap_start)
        patches.wrap(torchapi.LoaderIterator, "_reset", wrap_start)
        patches.wrap(DataLoader, "__init__", wrap_init)

    def _note_made(self, loader: Any, frame: FrameType) -> None:
        """A loader that a library builds from another takes that one's place."""
        dispatch = Dispatch()
        for outer in itertools.islice(stack(frame), 10):
            if package_of(outer.f_globals.get("__name__")) in LOADER_REBUILDERS:
                original = outer.f_locals.get("dataloader")
                dispatch = dispatch_of(first_argument(outer)) or dispatch
                if isinstance(original, DataLoader):
                    self.made.pop(getattr(original, "base_dataloader", original), None)
        with contextlib.suppress(TypeError):  # a subclass may not be hashable
            self.made[loader] = MadeLoader(user_source(frame, self._root), dispatch)

    def use_of(self, iterator: Any, frame: FrameType) -> LoaderUse | None:
        """None for an iterator that the job's own code did not start."""
        loader = self._beginning.pop(iterator, None)
        if loader is not None:
            source = user_source(frame, self._root)
            use = self.uses.get((id(loader), source))
            if use is None or (use.ran_whole and not use.trains) or use.start is None:
                earlier = use if use and use.ran_whole else None
                use = LoaderUse(loader, source)
                self.uses[id(loader), source] = earlier or use
            use.begin_pass(iterator)
            self._use_of[iterator] = use
        return self._use_of.get(iterator)

    def latest_use(self, loader: Any) -> LoaderUse | None:
        uses = [use for use in self._use_of.values() if use.loader is loader]
        return uses[-1] if uses else None

    def forget_unused(self) -> None:
        """Let go of the loaders that fed no model, so ``made`` keeps only those the job holds."""
        for use in self.uses.values():
            if use.start is None:
                use.loader = None

    def used(self) -> Iterator[LoaderUse]:
        """Those that fed a model."""
        return (use for use in self.uses.values() if use.start)
