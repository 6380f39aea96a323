"""One pass of the job over a loader: its first batches run for real, and the others go through the checks alone."""

from __future__ import annotations

import contextlib
import os
import sys
import weakref
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ...frameworks.schedules import Schedule
from ...frameworks.trainers import RunningTrainer
from ...shadow.stops import headline
from ...text import counted
from ..batches import Batch, Reader
from ..crash import Moment
from ..findings import LoaderCount, Unchecked
from ..inspector import DEFAULT_FOR_ENDLESS, Course, Inspector, stopped_early
from ..judge import WATCH_THE_RUN
from .learning import Lesson, lesson_of, programs_of, unexplained
from .trace import RealStep
from .tracer import Tracer

_FIRST_STEPS, _RUN_WHOLE = 3, 8  # a loader that is no longer than the second saves little by being taken over
LAST_STEPS = 2  # for batches that the loop treats otherwise. All ranks take as many, or they would wait for ever.
_MOST_WAITING, _MOST_WAITING_BYTES = 256, 1 << 30
_MOST_UNDECIDED = 64
_GENERATION = Unchecked(
    "generation was checked on its prompts only: what follows them depends on the weights", WATCH_THE_RUN
)


@dataclass
class Start:
    """The first batch on which a model was called."""

    position: int
    moment: Moment
    schedule: Schedule
    trainer: RunningTrainer | None


@dataclass(eq=False)
class Reading:
    loader: Any
    iterator: weakref.ref[Any]
    reader: Reader
    key: tuple[Any, ...]  # equal for later epochs
    source: str | None
    steps: list[RealStep] = field(default_factory=list)
    start: Start | None = None
    is_read: bool = False  # nothing more will be taken from the loader
    has_paused: bool = False
    last_batches: list[Batch] = field(default_factory=list)  # still to be handed over
    undecided: list[Batch] = field(default_factory=list)
    lost: int = 0  # undecided batches that there was no room for
    _lessons: list[Lesson] = field(default_factory=list)
    _taught: set[Lesson] = field(default_factory=set)  # those that the programs are from
    _judged: int = 0  # the position from which real batches await their judgement

    def __post_init__(self) -> None:
        self.course = Course(LoaderCount(""), self._moment_of)
        with contextlib.suppress(TypeError, NotImplementedError):
            self.course.count.total = len(self.loader)

    def begin(self, start: Start, name: str) -> None:
        count, self.start = self.course.count, start
        count.name, count.phase = name, start.moment.phase
        if start.schedule.left is not None:
            count.total = min(count.total or sys.maxsize, start.position + start.schedule.left)

    def _moment_of(self, position: int) -> Moment:
        assert self.start is not None
        (step, global_step, phase), schedule = self.start.moment, self.start.schedule
        later = position - self.start.position
        if global_step is not None and phase == "train":
            global_step += later // schedule.accumulation
        return Moment(step + later + schedule.evaluated_before(later), global_step, phase)

    @property
    def has_read_all(self) -> bool:
        """By its length, which a stream may misstate."""
        total, is_limited = self.course.count.total, self.start is not None and self.start.schedule.left is not None
        return total is not None and self.reader.count >= total and (is_limited or not self.reader.is_stream)

    @property
    def is_ready(self) -> bool:
        """Whether enough steps have run, and more batches are left than would run afterwards anyway."""
        total = self.course.count.total
        is_nearly_over = total is not None and 0 <= total - self.reader.count <= LAST_STEPS and not self.has_paused
        is_short = total is not None and self.reader.count <= total <= _RUN_WHOLE and not self.has_paused
        return sum(step.ran for step in self.steps) >= _FIRST_STEPS and not (is_nearly_over or is_short)

    def keep(self, step: RealStep, tracer: Tracer) -> None:
        """A pass that feeds no model, as for statistics, must not fill the memory."""
        self.steps.append(step)
        waiting = [each for each in self.steps if not each.ran]
        if len(waiting) > min(_MOST_WAITING, max(8, _MOST_WAITING_BYTES // _bytes(step.batch))):
            self.steps.remove(waiting[0])
            tracer.forget(waiting[0])
            self.lost += self.start is not None

    def learn(self, inspector: Inspector, tracer: Tracer) -> None:
        """From the steps that have run since the last time. Then judge the batches that were waiting for that."""
        if self.start is None:
            return
        self._add_lessons([step for step in self.steps if step.ran], inspector, tracer)
        waiting = [step.batch for step in self.steps if step.batch.position >= max(self._judged, self.start.position)]
        self._judged = self.reader.count
        self.undecided = [batch for batch in (*self.undecided, *waiting) if not inspector.decide(self.course, batch)]
        positions = {batch.position for batch in self.undecided}
        left_out = [step for step in self.steps if step.batch.position in positions and step.is_over and step.roots]
        if self._add_lessons(left_out, inspector, tracer):  # the loop looked at these, and skipped them
            self.undecided = [batch for batch in self.undecided if not inspector.decide(self.course, batch)]
        self.update_count()

    def _add_lessons(self, steps: list[RealStep], inspector: Inspector, tracer: Tracer) -> bool:
        new = [step for step in steps if not step.learned]
        for step in new:
            step.learned = True
            self._lessons.append(lesson_of(step, tracer.events))
            if step.generates:
                inspector.note(_GENERATION)
        programs, notes = programs_of(self._lessons)
        if programs.keys() == self._taught:
            return False
        self._taught, self.course.programs = set(programs), list(programs.values())
        for lesson, program in programs.items():
            run = inspector.judge.rehearse(program, lesson.step.batch.leaves)
            if not lesson.step.faulted and (op := unexplained(list(lesson.step.seen_in_models.values()), run)):
                what = f"the job ran {op.op} at {op.source} on values that a replay of that step does not have"
                notes.append(Unchecked(what, WATCH_THE_RUN))
        for note in notes:
            inspector.note(note)
        return True

    def update_count(self) -> None:
        count = self.course.count
        count.batches, count.samples = self.reader.count, self.reader.samples
        count.ran = len({step.batch.position for step in self.steps if step.ran})
        count.complete |= self.has_read_all

    def drain(self, inspector: Inspector, max_batches: int | None, may_pause: bool) -> Batch | None:
        """Judge the loader's other batches. Returns one that the job must run first, if it pauses for that."""
        course, count, reader = self.course, self.course.count, self.reader
        limit = max_batches or (DEFAULT_FOR_ENDLESS if count.total is None or reader.is_stream else sys.maxsize)
        reader.hurry()
        while not self.has_read_all:
            if reader.count >= limit:
                inspector.note(stopped_early(count, "--max-batches"))
                break
            if (batch := self._read(inspector)) is None:
                break
            count.batches, count.samples, self._judged = reader.count, reader.samples, reader.count
            if not inspector.decide(course, batch):
                if len(self.undecided) == _MOST_UNDECIDED:
                    self.lost += 1
                    continue
                self.undecided.append(batch.copy())
                if may_pause and not self.has_paused:
                    self.has_paused = True
                    return batch
            inspector.save_now_and_then()
        self.is_read = True
        self.update_count()
        return None

    def _read(self, inspector: Inspector) -> Batch | None:
        count = self.course.count
        try:
            return self.reader.read()
        except StopIteration:
            count.complete = True
        except Exception as error:
            what = f"{count.name} raises {headline(error)}, at batch {self.reader.count:,}"
            inspector.note(Unchecked(what, "fix that, and run the preflight again"))
        return None

    def choose_last_batches(self, world_size: int) -> None:
        """A trainer takes one more step before it evaluates, so a batch is run again where none is undecided."""
        handed = {step.batch.position for step in self.steps}
        unlike = [batch for batch in self.undecided if batch.position not in handed]
        chosen = list(dict.fromkeys([*unlike[:1], *unlike[-1:]]))
        again = next(step.batch for step in self.steps if step.ran)
        wanted = LAST_STEPS if world_size > 1 else 1
        self.last_batches = [batch.copy() for batch in (*chosen, *[again] * (wanted - len(chosen)))]

    def close(self, inspector: Inspector) -> None:
        ran = {step.batch.position for step in self.steps if step.ran}
        # What was read ahead of a loop that has stopped is never used.
        is_used = self.is_read or self.course.count.complete
        left = self.lost + sum(batch.position not in ran and is_used for batch in self.undecided)
        if left:
            line = f", at {self.course.declined_at}" if self.course.declined_at else ""
            what = f"the loop treats {counted(left, 'batch', 'batches')} of {self.course.count.name} unlike its first"
            inspector.note(
                Unchecked(what + line, "give the loop's step to `replay.preflight(model, loader, step=...)`")
            )
        if getattr(getattr(self.loader, "batch_sampler", None), "drop_last", False) and self.is_read:
            what = f"{self.course.count.name} drops its last, short batch, whose samples a later epoch may read"
            inspector.note(Unchecked(what, "run the preflight once with drop_last=False", blocks_clean=False))


def _bytes(batch: Batch) -> int:
    return 1 + sum(leaf.numel() * leaf.element_size() for leaf in batch.leaves.values() if isinstance(leaf, Tensor))


def name_of(reading: Reading, phase: str | None, taken: set[str]) -> str:
    line = f" at {os.path.basename(reading.source)}" if reading.source else ""
    name = f"the {phase} loader{line}"
    return next(each for each in (name, *(f"{name} ({n})" for n in range(2, len(taken) + 3))) if each not in taken)
