"""Check the data of a cancelled job: the loaders that it has used, its trainer's evaluation, and any other."""

from __future__ import annotations

import contextlib
import gc
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Protocol

from ...frameworks.schedules import Evaluation, evaluations_of
from ...record.samples.loaders import LoaderTrails
from ...record.session import Session
from ...shadow.run import JobPlace
from ...store.records import Gpu
from ..batches import Batch, LoaderRaised, Reader, followed, length_of
from ..findings import FIX_IT, LoaderCount, Moment, RankFindings, Unchecked, headline, read_findings
from ..inspector import Course, Inspector, plain_torch
from ..program import Program
from .files import FileWatch
from .loader_check import LoaderCheck, Loop
from .loaders import Loaders, LoaderUse
from .naming import at_line, count_of, unique_name
from .tracer import Tracer

_MOST_SUBSTITUTES = 4
_MOST_LOADERS = 64
_GIVE_IT = "give it to `replay.preflight(model, loader, step=...)`"


class CancelledJob(Protocol):
    session: Session
    files: FileWatch
    loaders: Loaders
    tracer: Tracer
    updates: int
    means_to_train: bool
    is_fed_by_a_peer: bool
    can_hand: LoaderUse | None  # the loop is waiting for this loader's next batch


class Checks:
    def __init__(self, job: CancelledJob, findings: RankFindings) -> None:
        recorder = job.session.recorder
        info = recorder.journal.info
        gpu = None if recorder.model_on_host else info.gpu or Gpu()
        place = JobPlace(gpu, findings.rank, findings.world_size, is_only_rank=True)
        self._job = job
        self._findings = findings
        self._inspector = Inspector(findings, info, place, recorder.sources, "--max-batches")
        self._trails: LoaderTrails = recorder.trails
        self._max_batches = job.session.settings.max_batches
        self._checked: list[Any] = []  # loaders

    def run(self) -> Iterator[Batch]:
        """Yields a batch where the loop must be seen with it, and goes on once that step has ended."""
        gc.freeze()  # each full collection would otherwise walk all of the job's objects
        steps = self._steps()
        while True:
            with plain_torch(), followed(self._trails):
                batch = next(steps, None)
            if batch is None:
                return
            yield batch

    def _steps(self) -> Iterator[Batch]:
        job = self._job
        uses = sorted(job.loaders.used(), key=lambda use: (not use.trains, use is not job.can_hand))
        if not (uses and uses[0] is job.can_hand):
            self._tell_peers(wants_a_step=False)
        self._note_what_was_not_seen(uses)
        loops = [Loop(use, self._inspector, job.tracer) for use in uses[:_MOST_LOADERS]]
        abandoned = []
        for loop in loops:
            use = loop.use
            if use.ran_whole and not use.trains:
                self._findings.loaders.append(count_of(use, self._findings))
                self._checked.append(use.loader)
            elif (
                use.trains or _has_faulted(use) or (use.iterator() is not None and not job.updates)
            ):
                yield from self._check_used(loop)
            else:
                abandoned.append(loop)
        main = next((loop for loop in loops if loop.programs), None)
        if main is not None:
            self._check_evaluations(main, loops)
            self._check_others(main, abandoned)

    def _note_what_was_not_seen(self, uses: list[LoaderUse]) -> None:
        job, findings = self._job, self._findings
        if len(uses) > _MOST_LOADERS:
            findings.note(
                Unchecked(f"the job went through more than {_MOST_LOADERS} loaders", _GIVE_IT)
            )
        if job.tracer.is_full:
            findings.note(
                Unchecked("the job's first steps ran too many ops outside the model", _GIVE_IT)
            )
        if job.is_fed_by_a_peer or any(use.trains for use in uses):
            return
        if job.updates or not (job.loaders.uses or job.loaders.made):
            findings.has_no_loader = True
            findings.data_files = job.files.likeliest_data()
        elif job.means_to_train and findings.first is None and not findings.unchecked:
            what = "the job was cancelled before it had trained, since what it does before takes too long"
            findings.note(Unchecked(what, "run the preflight without the evaluation at its start"))

    # Loaders that the job has used

    def _check_used(self, loop: Loop) -> Iterator[Batch]:
        use = loop.use
        assert use.start is not None
        count = count_of(use, self._findings)
        if use.start.schedule.left is not None and not use.was_preloaded:
            planned = use.start.position + use.start.schedule.left * use.dispatch.batches_a_step
            count.total = min(count.total or planned, planned)
        course = Course(
            count, loop.moment_of, loop.programs, is_limited=count.total != length_of(use.loader)
        )
        check = LoaderCheck(loop, course, self._inspector)
        self._findings.loaders.append(count)
        self._checked.append(use.loader)
        iterator = use.iterator()
        can_go_on = (
            use.passes == 1 and use.last_dropped < use.start.position and not use.was_preloaded
        )
        with self._errors_noted(count):
            if can_go_on and (iterator is not None or use.is_exhausted):
                check.judge_fetched()
                reader = Reader(
                    None if use.is_exhausted else iterator, self._trails, use.fetched, use.samples
                )
            else:
                reader = Reader.from_the_start(use.loader, self._trails)
            unlike = check.read(reader, self._max_batches)
            if use is self._job.can_hand:
                yield from self._substitutes(loop, check, unlike)
            for _ in unlike:
                pass
            self._note_limits(use.loader, count, reader)
        self._tell_peers(wants_a_step=False)

    def _substitutes(
        self, loop: Loop, check: LoaderCheck, unlike: Iterator[Batch]
    ) -> Iterator[Batch]:
        """The batches that the loop is to be seen with. If one rank runs a step, all must."""
        batch = next(unlike, None)
        if self._findings.world_size > 1:
            self._tell_peers(wants_a_step=batch is not None)
            if self._any_rank_wants_a_step():
                yield batch or loop.use.steps[0].batch.copy()
                check.learn_from_the_job()
            return
        for _ in range(_MOST_SUBSTITUTES):
            if batch is None or self._job.can_hand is not loop.use:
                return
            yield batch
            check.learn_from_the_job()
            batch = next(unlike, None)

    def _tell_peers(self, wants_a_step: bool) -> None:
        if self._findings.wants_a_step is None:
            self._findings.wants_a_step = wants_a_step
            self._findings.save()

    def _any_rank_wants_a_step(self) -> bool:
        while True:
            ranks = read_findings(self._job.files.scratch)
            answers = {
                rank.rank: rank.wants_a_step for rank in ranks if rank.wants_a_step is not None
            }
            if not any(rank.is_at_work and rank.rank not in answers for rank in ranks):
                return any(answers.values()) and len(answers) == self._findings.world_size
            time.sleep(0.1)

    @contextlib.contextmanager
    def _errors_noted(self, count: LoaderCount) -> Iterator[None]:
        try:
            yield
        except LoaderRaised as failure:
            what = f"{count.name} raises {headline(failure.error)}, at batch {count.batches:,}"
            self._findings.note(Unchecked(what, FIX_IT))

    def _note_limits(self, loader: Any, count: LoaderCount, reader: Reader) -> None:
        if getattr(getattr(loader, "batch_sampler", None), "drop_last", False):
            what = f"{count.name} drops its last, short batch, whose samples a later epoch may read"
            self._findings.note(
                Unchecked(what, "run the preflight once with drop_last=False", blocks_clean=False)
            )
        self._inspector.note_draws(count, loader, reader)

    # Loaders that the job has not got to

    def _check_evaluations(self, main: Loop, loops: list[Loop]) -> None:
        trainer = main.use.start.trainer if main.use.start else None
        if trainer is None or not main.use.trains:
            return
        try:
            evaluations = evaluations_of(trainer)
        except Exception as error:  # it runs the job's own code
            self._findings.note(
                Unchecked(
                    f"the trainer's evaluation loader cannot be made: {headline(error)}", FIX_IT
                )
            )
            return
        seen = [
            loop
            for loop in loops
            if not loop.use.trains and loop.use.start and loop.use.start.trainer
        ]
        before = 0
        for number, evaluation in enumerate(evaluations):
            own = next((loop for loop in seen if loop.use.loader is evaluation.loader), None)
            has_run = evaluation.is_made_anew and number < sum(loop.use.ran_whole for loop in seen)
            is_checked = any(loader is evaluation.loader for loader in self._checked)
            self._checked += [evaluation.loader, *evaluation.originals]
            if not (
                has_run or is_checked or (evaluation.is_whole_on_each_rank and self._findings.rank)
            ):
                before += self._check_evaluation(evaluation, main, own, before)

    def _check_evaluation(
        self, evaluation: Evaluation, main: Loop, own: Loop | None, before: int
    ) -> int:
        """Returns how many batches it has. ``before`` batches of other evaluation loaders come first."""
        loop = own if own and own.programs else main
        programs = (
            loop.programs
            if loop is own
            else [program.for_evaluation() for program in main.programs]
        )
        count = LoaderCount(
            unique_name(evaluation.name, self._findings), "eval", total=length_of(evaluation.loader)
        )
        count.ran = own.use.ran if own else 0
        if evaluation.limit is not None:
            count.total = min(count.total or evaluation.limit, evaluation.limit)
        course = Course(
            count,
            self._evaluation_moments(main, before),
            programs,
            is_limited=evaluation.limit is not None,
        )
        if evaluation.is_planned and (loop is own or evaluation.is_like_training):
            self._findings.loaders.append(count)
            with self._errors_noted(count):
                reader = Reader.from_the_start(evaluation.loader, self._trails)
                for _ in LoaderCheck(loop, course, self._inspector).read(reader, self._max_batches):
                    pass
                self._note_limits(evaluation.loader, count, reader)
        else:
            self._check_as_if(evaluation.loader, course, loop, evaluation.remedy or _GIVE_IT)
        return count.batches

    def _evaluation_moments(self, main: Loop, before: int) -> Callable[[int], Moment]:
        start = main.use.start
        assert start is not None and start.trainer is not None
        schedule = start.schedule
        epoch = math.ceil(
            (self._findings.loaders[0].batches - start.position) / main.use.dispatch.batches_a_step
        )
        batches = schedule.first_evaluation or epoch * schedule.epochs_before_evaluation
        batches = min(batches, schedule.left or batches)
        done = start.moment.global_step
        if done is not None:
            done += math.ceil(batches / schedule.accumulation) - start.trainer.kind.counts_from
        return lambda position: Moment(
            start.moment.step + batches + before + position, done, "eval"
        )

    def _check_others(self, main: Loop, abandoned: list[Loop]) -> None:
        """Nothing shows what the job does with their batches, or whether it reads them at all."""
        self._job.loaders.forget_unused()
        others = {
            id(loop.use.loader): (loop.use.loader, loop.use.source, loop) for loop in abandoned
        }
        for loader, made in list(self._job.loaders.made.items()):
            if made.dispatch.is_reader:
                others.setdefault(id(loader), (loader, made.source, main))
        for loader, source, loop in others.values():
            if not any(loader is checked for checked in self._checked):
                name = unique_name(f"the unread loader{at_line(source)}", self._findings)
                programs: list[Program] = loop.programs or main.programs
                course = Course(
                    LoaderCount(name, total=length_of(loader)), main.moment_of, programs
                )
                self._check_as_if(loader, course, loop if loop.programs else main, _GIVE_IT)

    def _check_as_if(self, loader: Any, course: Course, loop: Loop, remedy: str) -> None:
        """Its batches pass if they would pass in ``loop``. One that would not proves nothing."""
        findings, inspector, count = self._findings, self._inspector, course.count
        findings.loaders.append(count)
        with self._errors_noted(count):
            reader = Reader.from_the_start(loader, self._trails)
            for batch in inspector.batches(course, reader, self._max_batches):
                try:
                    objection = inspector.objection(course, loop.prepare(batch))
                except (KeyError, TypeError):  # it has no prompts
                    objection = "gives batches unlike those that the job was seen with"
                if objection:
                    findings.note(Unchecked(f"{count.name} {objection}", remedy))
                    return
            self._note_limits(loader, count, reader)
            note = Unchecked(f"{count.name} was checked as if the job trained on it", remedy)
            findings.note(replace(note, blocks_clean=False))


def _has_faulted(use: LoaderUse) -> bool:
    return any(step.faulted for step in use.steps)
