"""Check one loader that the job has used: learn the loop from its real steps, and read the rest."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from ...text import counted
from ..batches import Batch, Reader
from ..findings import WATCH_THE_RUN, Moment, Unchecked
from ..inspector import Course, Inspector
from ..program import Program
from .learning import Lesson, lesson_of, programs_of, unexplained, whole_lessons
from .loaders import LoaderUse
from .prompts import prompts_of
from .trace import RealStep
from .tracer import Tracer

_MOST_UNDECIDED = 64
_GENERATION = Unchecked(
    "generation was checked on its prompts only: what follows them depends on the weights",
    WATCH_THE_RUN,
)
_GIVE_THE_STEP = "give the loop's step to `replay.preflight(model, loader, step=...)`"


class Loop:
    """What the loop does with the batches of one loader, as far as its real steps have shown."""

    def __init__(self, use: LoaderUse, inspector: Inspector, tracer: Tracer) -> None:
        self.use = use
        self.programs: list[Program] = []
        self.notes: list[Unchecked] = []  # why the programs may not stand for other batches
        self.prepare: Callable[[Batch], Batch] = lambda batch: batch
        self._inspector = inspector
        self._tracer = tracer
        self._lessons: dict[RealStep, Lesson] = {}
        self._taught: set[Lesson] = set()
        self._prompts = prompts_of(use)
        if any(step.generates for step in use.steps):
            self.notes.append(_GENERATION)
        if self._prompts:
            self.prepare = self._prompts.tokenised
            self.programs.append(self._prompts.program_for(self.prepare(use.steps[0].batch)))
        self.learn([step for step in use.steps if step.ran])

    def learn(self, steps: list[RealStep]) -> bool:
        """Returns whether these steps changed the programs."""
        if self._prompts:
            return False
        for step in steps:
            if step not in self._lessons:
                self._lessons[step] = lesson_of(step, self._tracer.events)
        lessons = whole_lessons(list(self._lessons.values()))
        programs, notes = programs_of(lessons) if lessons else ({}, [])
        if programs.keys() == self._taught:
            return False
        self._taught = set(programs)
        self.programs[:] = programs.values()
        self.notes += notes
        for lesson, program in programs.items():
            self._compare_with_the_job(lesson.step, program)
        if lessons and all(
            lesson.step.is_cut and not lesson.step.reached_backward for lesson in lessons
        ):
            self.notes.append(
                Unchecked(
                    "no step of the job ran to its end", "run the preflight again once one can"
                )
            )
        return True

    def _compare_with_the_job(self, step: RealStep, program: Program) -> None:
        run = self._inspector.judge.rehearse(program, step.batch.leaves)
        if not step.faulted and (op := unexplained(step.seen_in_models, run)):
            what = f"the job ran {op.op} at {op.source} on values that a replay of that step does not have"
            self.notes.append(Unchecked(what, WATCH_THE_RUN))

    def moment_of(self, position: int) -> Moment:
        """When the job gets to this batch of its loader."""
        assert self.use.start is not None
        start, dispatch = self.use.start, self.use.dispatch
        step, global_step, phase = start.moment[:3]
        later, share = divmod(position - start.position, dispatch.batches_a_step)
        if global_step is not None and phase != "eval":
            global_step += later // start.schedule.accumulation
        rank = share if dispatch.batches_a_step > 1 else None
        return Moment(
            step + later + start.schedule.evaluated_before(later),
            global_step,
            phase,
            rank,
            dispatch.splits,
        )


class LoaderCheck:
    """Puts each batch to the loop's programs, and keeps those that fit none."""

    def __init__(self, loop: Loop, course: Course, inspector: Inspector) -> None:
        self.course = course
        self._loop = loop
        self._inspector = inspector
        self._undecided: list[Batch] = []
        self._uncounted = 0  # undecided batches that there was no room for

    def _decide(self, batch: Batch) -> bool:
        return self._inspector.decide(self.course, self._loop.prepare(batch))

    def judge_fetched(self) -> None:
        """The batches that the job had fetched by the time it was cancelled."""
        use = self._loop.use
        assert use.start is not None
        steps = [step for step in use.steps if step.batch.position >= use.start.position]
        self._undecided = [step.batch for step in steps if not self._decide(step.batch)]
        self.learn_from_the_job()

    def learn_from_the_job(self) -> None:
        """A step that ran, or that the loop looked at and skipped, may fit the batches that are undecided."""
        positions = {batch.position for batch in self._undecided}
        steps = [step for step in self._loop.use.steps if step.batch.position in positions]
        if self._loop.learn([step for step in steps if step.ran or (step.is_over and step.roots)]):
            self._undecided = [batch for batch in self._undecided if not self._decide(batch)]

    def read(self, reader: Reader, max_batches: int | None) -> Iterator[Batch]:
        """Judge the rest of the loader. Yields each batch that fits no program, and may be taught meanwhile."""
        yield from [batch for batch in self._undecided if not self._ran(batch)][:1]
        with contextlib.closing(
            self._inspector.batches(self.course, reader, max_batches)
        ) as batches:
            for batch in batches:
                if self._decide(batch):
                    continue
                if len(self._undecided) == _MOST_UNDECIDED:
                    self._uncounted += 1
                    continue
                self._undecided.append(batch.copy())
                yield batch
        self._close()

    def _ran(self, batch: Batch) -> bool:
        """Whether the guard has seen the whole of its step."""
        return any(
            step.batch is batch and step.ran and not step.is_cut for step in self._loop.use.steps
        )

    def _close(self) -> None:
        findings, name = self._inspector.findings, self.course.count.name
        for note in self._loop.notes:
            findings.note(note)
        left = self._uncounted + sum(not self._ran(batch) for batch in self._undecided)
        if left:
            line = f", at {self.course.declined_at}" if self.course.declined_at else ""
            what = f"the loop treats {counted(left, 'batch', 'batches')} of {name} unlike its first{line}"
            findings.note(Unchecked(what, _GIVE_THE_STEP))
