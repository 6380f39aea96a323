"""Decide which loader batch each model call and each op belongs to.

The recorder sees batches arrive and models run, but not the loop between them. The latest batch is
often the wrong guess: Accelerate reads one batch ahead, Trainer fetches a whole accumulation window
first, and a generation makes hundreds of calls on one batch.

So a fetched batch waits in a queue until a step takes it. A call takes the batch with which it
shares the most tensors, by their checksums. If it shares none, as when the loop transforms its
inputs, it takes the oldest batch of the loader, and the pairing is certain only where that batch
was alone and had just arrived. For example, after fetches A, B and C, a call on B's tensors begins
a step with B, passes over A, and leaves C waiting.

Without a new batch, a step ends at a backward pass or when the same model is called again, unless
that call goes on decoding.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from ..records import OpsRecord, TappedOp
from ..tree import Tree, leaves
from ..writer import Blob


def token_ids(tree: Tree, blobs: dict[str, Blob]) -> Blob | None:
    """The first argument that is a matrix of ids."""
    for leaf in leaves(tree):
        is_matrix = leaf.dtype == "int64" and len(leaf.shape) == 2 and 0 not in leaf.shape
        if leaf.key and is_matrix and len(leaf.path) == 1 and "mask" not in leaf.path[0]:
            return blobs[leaf.key]
    return None


def _rows(ids: Blob) -> list[bytes]:
    width = len(ids.data) // ids.shape[0]
    return [ids.data[start : start + width] for start in range(0, len(ids.data), width)]


def extends(previous: Blob, current: Blob, may_slide: bool) -> bool:
    """Whether each row is a row of the previous call plus a token, as in decoding without a cache.

    A full context slides by one token, but so do the windows of an evaluation. Hence ``may_slide``.
    """
    rows, length = current.shape
    grew = length == previous.shape[1] + 1
    slid = may_slide and length == previous.shape[1] and current != previous
    if rows != previous.shape[0] or not (grew or slid):
        return False
    if length < 3 and not may_slide:  # so few tokens may agree by chance
        return False
    token = len(current.data) // (rows * length)
    before = {row[token:] if slid else row for row in _rows(previous)}  # beam search reorders them
    return all(row[:-token] in before for row in _rows(current))


_MAX_PASSED_OVER = 2
_MAX_CALLED = 64  # modules that a step remembers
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
    """One batch's turn in the loop: what ran on it, and the ring's slots that hold its records."""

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
        slots = [*self.call_slots, *self.audit_slots.values()]
        slots += [fetch.slot for fetch in self.fetches]
        return slots if self.ops_slot is None else [*slots, self.ops_slot]


@dataclass
class Queue:
    """All that `Steps` knows, as plain data."""

    current: Step | None = None
    waiting: list[Fetch] = field(default_factory=list)
    loading: list[int] = field(default_factory=list)  # the iterators that may yield more
    passed_over: list[Fetch] = field(default_factory=list)  # the latest that the loop skipped


class Steps:
    """Pairs calls and ops with fetched batches. ``discard`` gets each batch that it gives up."""

    def __init__(self, queue: Queue, discard: Callable[[Fetch], None]) -> None:
        self.waiting = queue.waiting
        self._queue = queue
        self._discard = discard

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
        """Let a batch wait for its step."""
        # A loader that was read to its end without any model, as for statistics, makes way.
        unused = [
            other
            for other in self.waiting
            if other.loader != fetch.loader and not self.is_loading(other)
        ]
        if len(unused) > 1:
            self.forget(unused)
        self.waiting.append(fetch)
        self.forget(self.waiting[:-_MAX_WAITING])

    def for_op(self) -> Step:
        """Return the step of an op in the loop, which may begin one."""
        step = self.current
        if step is None or self._has_fresh() or (step.after_backward and self._may_move_on(step)):
            step = self._begin(None)
        self._end_freshness()
        return step

    def for_call(
        self, module: int, outermost: bool, training: bool, digests: set[int], continues: bool
    ) -> Step:
        """Return the step of a model call, which may begin one.

        ``digests`` are those of its tensors, and ``continues`` says that it goes on decoding.
        """
        step = self.current
        match = self._match(digests)
        if match and match.fresh and match in self.waiting:
            continues = False  # the loader has just handed these inputs over
        if step is None:
            step = self._begin(match)
        elif not continues and match not in step.fetches:
            is_assumed = not step.called and not all(fetch.certain for fetch in step.fetches)
            if match and is_assumed:
                self._correct(step, match)
            elif match or self._has_fresh() or self._is_over(step, module, outermost, training):
                step = self._begin(match)
        if match in step.fetches:
            match.certain = True
        if module not in step.called and len(step.called) < _MAX_CALLED:
            step.called.append(module)
        step.training |= training
        self._end_freshness()
        return step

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
        """Replace the batch that an op assumed with the one that the model's inputs show."""
        for fetch in [fetch for fetch in step.fetches if not fetch.certain]:
            step.fetches.remove(fetch)
            self._discard(fetch)
        self._take(step, match)

    def _take(self, step: Step, fetch: Fetch) -> None:
        passed_over = self._queue.passed_over
        for other in list(self.waiting):
            if other.loader == fetch.loader and other.number < fetch.number:
                self.waiting.remove(other)
                passed_over.append(other)
        while len(passed_over) > _MAX_PASSED_OVER:
            self._discard(passed_over.pop(0))
        self.waiting.remove(fetch)
        step.fetches.append(fetch)

    def _end_freshness(self) -> None:
        for fetch in self.waiting:
            fetch.fresh = False
