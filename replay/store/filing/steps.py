"""Decide which batch each model call and op belongs to. Loaders run ahead, so the latest fetch may not be it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from ..records import OpsRecord, TappedOp

_MAX_PASSED_OVER = 2
_MAX_WAITING = 256  # Trainer fetches a whole accumulation window before it uses any of it


@dataclass(eq=False)
class Fetch:
    """A batch that a DataLoader handed over."""

    number: int
    slot: int
    loader: int
    iterator: int
    digests: list[int]
    fresh: bool = True  # nothing has run since it arrived
    certain: bool = True  # its step is known, not assumed from the order of arrival


@dataclass(eq=False)
class Step:
    number: int
    fetches: list[Fetch] = field(default_factory=list)
    called: list[int] = field(default_factory=list)  # ids of the modules called on it
    training: bool = False
    after_backward: bool = False
    call_slots: list[int] = field(default_factory=list)
    audit_slots: dict[str, int] = field(default_factory=dict)  # by the call's index
    calls: int = 0
    first_call: int = 0  # its number among all of the rank's calls
    ops: dict[str, TappedOp] = field(default_factory=dict)  # by site and bound
    ops_slot: int | None = None
    ops_unsaved: bool = False
    ops_record: OpsRecord | None = None
    models: list[str] = field(default_factory=list)

    def slots(self) -> list[int]:
        own = [
            *self.call_slots,
            *self.audit_slots.values(),
            *(fetch.slot for fetch in self.fetches),
        ]
        return own if self.ops_slot is None else [*own, self.ops_slot]


@dataclass
class Queue:
    """All that `Steps` knows, as plain data."""

    current: Step | None = None
    waiting: list[Fetch] = field(default_factory=list)
    loading: list[int] = field(default_factory=list)  # the iterators that may yield more
    passed_over: list[Fetch] = field(default_factory=list)  # the latest that the loop skipped


class Steps:
    def __init__(self, queue: Queue, discard: Callable[[Fetch], None]) -> None:
        self.waiting = queue.waiting
        self._queue, self._discard = queue, discard

    @property
    def current(self) -> Step | None:
        return self._queue.current

    def note_loading(self, iterators: list[int]) -> None:
        self._queue.loading = iterators

    def is_loading(self, fetch: Fetch) -> bool:
        return fetch.iterator in self._queue.loading

    def forget(self, fetches: list[Fetch]) -> None:
        for fetch in fetches:
            self.waiting.remove(fetch)
            self._discard(fetch)

    def add(self, fetch: Fetch) -> None:
        """A loader that was read to its end without any model, as for statistics, makes way for the next one."""
        unused = [
            other
            for other in self.waiting
            if other.loader != fetch.loader and not self.is_loading(other)
        ]
        self.forget(unused if len(unused) > 1 else [])
        self.waiting.append(fetch)
        self.forget(self.waiting[:-_MAX_WAITING])

    def for_op(self) -> Step:
        step = self.current
        if step is None or self._has_fresh() or (step.after_backward and self._may_move_on(step)):
            step = self._begin(None)
        return self._settle(step)

    def for_call(
        self, module: int, outermost: bool, training: bool, digests: set[int], continues: bool
    ) -> Step:
        step, match = self.current, self._match(digests)
        if match and match.fresh and match in self.waiting:
            continues = False  # the loader has just handed these inputs over
        if step is not None and (continues or match in step.fetches):
            pass
        elif (
            step is not None
            and match
            and not step.called
            and not all(f.certain for f in step.fetches)
        ):
            self._correct(step, match)
        elif (
            step is None
            or match
            or self._has_fresh()
            or self._is_over(step, module, outermost, training)
        ):
            step = self._begin(match)
        if match in step.fetches:
            match.certain = True
        if module not in step.called:
            step.called.append(module)
            del step.called[64:]
        step.training |= training
        return self._settle(step)

    def _match(self, digests: set[int]) -> Fetch | None:
        """The one batch that shares the most tensors with these inputs."""
        candidates = [*(self.current.fetches if self.current else ()), *self.waiting]
        scores = [len(digests.intersection(fetch.digests)) for fetch in candidates]
        best = max(scores, default=0)
        return candidates[scores.index(best)] if best and scores.count(best) == 1 else None

    def _has_fresh(self) -> bool:
        return any(fetch.fresh for fetch in self.waiting)

    def _may_move_on(self, step: Step) -> bool:
        """While a loader drives the loop, only the loader starts a new batch."""
        return bool(self.waiting) or not any(map(self.is_loading, step.fetches))

    def _is_over(self, step: Step, module: int, outermost: bool, training: bool) -> bool:
        again = module in step.called and (outermost or module == step.called[0])
        if again and step.after_backward and step.training and not training:
            return True  # an evaluation by hand, between two training batches
        return (again or step.after_backward) and self._may_move_on(step)

    def _begin(self, match: Fetch | None) -> Step:
        step = Step(self.current.number + 1 if self.current else 0)
        if match:
            self._take(step, match)
        loaders = dict.fromkeys(fetch.loader for fetch in self.waiting if fetch.fresh)
        if not loaders and not match and self.waiting:
            loaders = {self.waiting[0].loader: None}
        for loader in loaders:
            queue = [fetch for fetch in self.waiting if fetch.loader == loader]
            if not (match and match.loader == loader):
                queue[0].certain = len(queue) == 1 and queue[0].fresh
                self._take(step, queue[0])
        self._queue.current = step
        return step

    def _correct(self, step: Step, match: Fetch) -> None:
        """An op opened this step on an assumed batch, and now the model's inputs show the real one."""
        for fetch in [fetch for fetch in step.fetches if not fetch.certain]:
            step.fetches.remove(fetch)
            self._discard(fetch)
        self._take(step, match)

    def _take(self, step: Step, fetch: Fetch) -> None:
        passed_over = self._queue.passed_over
        for skipped in [
            f for f in self.waiting if f.loader == fetch.loader and f.number < fetch.number
        ]:
            self.waiting.remove(skipped)
            passed_over.append(skipped)
        while len(passed_over) > _MAX_PASSED_OVER:
            self._discard(passed_over.pop(0))
        self.waiting.remove(fetch)
        step.fetches.append(fetch)

    def _settle(self, step: Step) -> Step:
        for fetch in self.waiting:
            fetch.fresh = False
        return step
